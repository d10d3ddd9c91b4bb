// A linear layer's forward product and its input's gradient, on a weight that weights.cpp has packed. No size is 0.

#include "packed.h"

namespace ISA {
namespace {

// A float matrix [rows, depth] as words: where it lies if it has their type, or else converted by all threads.
template <Precision P, class T>
class FloatRows {
 public:
  FloatRows(const T* x, Index rows, Index depth) : x_(x), rows_(rows), depth_(depth), words_(divide_up(depth, P)) {
    static thread_local Scratch scratch;
    if (sizeof(T) * P != 4 || depth % P) copy_ = scratch.get(rows * words_);
  }

  Blocks blocks(const MicroKernel& kernel) const {
    if (!copy_) return Blocks::of_rows(kernel, reinterpret_cast<const float*>(x_), rows_, words_);
    const Range share = omp_team().share(rows_);
    for (Index row = share.begin; row < share.end; ++row) {
      float* const to = copy_ + row * words_;
      to[words_ - 1] = 0;
      for_lanes(depth_, [&](Index at, int count)
                            LAMBDA_INLINE { store_narrow<P>(to, at, load_narrow<P>(x_ + row * depth_ + at, count), count); });
    }
    barrier();
    return Blocks::of_rows(kernel, copy_, rows_, words_);
  }

 private:
  const T* x_;
  Index rows_, depth_, words_;
  float* copy_ = nullptr;
};

template <class T>
INLINE auto expect_in(const T* result, Index columns) {
  return [=](Index row, Index column) LAMBDA_INLINE { prefetch_far(result, row * columns + column, kGroup); };
}

template <Precision P, class T>
void float_product(Index rows, const T* x, const Packed& right, const float* bias, T* y) {
  const FloatRows<P, T> left(x, rows, right.depth);
  const Index columns = right.columns;
  const auto finish = [=](Index row, Index column, Group& sums) LAMBDA_INLINE {
    for_group(columns - column, [&](int vector, Index at, int count) LAMBDA_INLINE {
      store(y + row * columns + column + at, plus(sums[vector], bias, column + at, count), count);
    });
  };
  Cursor* const cursors = fresh_cursors();
  in_parallel(rows * (right.depth + columns),
              [&] { multiply_packed<P>(cursors, rows, left.blocks(*right.kernel), right, expect_in(y, columns), finish); });
}

// Each output's scale moves from the weights into the gradient, so the forward product's integers serve here too.
template <class T>
INLINE float round_gradient_row(const T* from, const Packed& weight, float* to) {
  static thread_local Scratch scratch;
  const Index outputs = weight.depth;
  const float* const scales = weight.scales;
  float* const scaled = scratch.get(outputs);
  Ints peak{};
  for_lanes(outputs, [&](Index at, int count) LAMBDA_INLINE {
    prefetch(from, at + 1024, 1);
    const Floats value = load(from + at, count) * load(scales + at, count);
    store(scaled + at, value, count);
    peak = max_magnitude(peak, value);
  });
  const float scale = scale_for(peak, kLevels), inverse = 1 / scale;
  const int offset = weight.kernel->left_offset;
  to[weight.words() - 1] = 0;
  for_lanes(outputs, [=](Index at, int count) LAMBDA_INLINE {
    store_narrow<kInt8Words>(to, at, with_offset(load(scaled + at, count) * inverse, offset), count);
  });
  return scale;
}

}  // namespace

// y [rows, columns] = x [rows, depth] * right + bias, in fp32 or bf16. The bias may be null.
KERNEL(void, float_product)(Type type, Index rows, const void* x, const Packed* right, const float* bias, void* y) {
  with_type(type, [&](auto tag) {
    using T = decltype(tag);
    const auto product = right->kernel->operands == kFloats ? float_product<kFloatWords, T> : float_product<kBFloat16Words, T>;
    product(rows, static_cast<const T*>(x), *right, bias, static_cast<T*>(y));
  });
}

// Computes the same product in int8, for the bytes and scales of rounding.cpp.
KERNEL(void, int8_product)
(Type type, Index rows, const void* bytes, const float* scales, const Packed* weight, const float* bias, void* y) {
  with_type(type, [&](auto tag) {
    auto* const result = static_cast<decltype(tag)*>(y);
    const Index outputs = weight->columns;
    const float* const weight_scales = weight->scales;
    const auto finish = [=](Index row, Index column, Group& sums) LAMBDA_INLINE {
      const float scale = scales[row];
      for_group(outputs - column, [&](int vector, Index at, int count) LAMBDA_INLINE {
        const Floats value = sums[vector] * scale * load(weight_scales + column + at, count);
        store(result + row * outputs + column + at, plus(value, bias, column + at, count), count);
      });
    };
    const Blocks left = Blocks::of_rows(*weight->kernel, static_cast<const float*>(bytes), rows, weight->words());
    Cursor* const cursors = fresh_cursors();
    in_parallel(rows * (weight->depth + outputs),
                [&] { multiply_packed<kInt8Words>(cursors, rows, left, *weight, expect_in(result, outputs), finish); });
  });
}

// x_grad [rows, inputs] = y_grad [rows, outputs] * weight, times the `slopes` of rounding.cpp unless they are null.
KERNEL(void, int8_input_gradient)
(Type type, Index rows, const void* y_grad, const Packed* weight, const uint8_t* slopes, void* x_grad) {
  static thread_local Scratch scratch;
  const Index outputs = weight->depth, inputs = weight->columns, words = weight->words();
  float *const rounded = scratch.get(rows * (words + 1)), *const scales = rounded + rows * words;
  with_type(type, [&](auto tag) {
    using T = decltype(tag);
    T* const result = static_cast<T*>(x_grad);
    const auto expect = [=](Index row, Index column) LAMBDA_INLINE {
      prefetch_far(result, row * inputs + column, kGroup);
      if (slopes) prefetch_far(slopes, row * inputs + column, kGroup);
    };
    const auto finish = [=](Index row, Index column, Group& sums) LAMBDA_INLINE {
      const float scale = slopes ? scales[row] / kSlopeLevels : scales[row];
      rotate(sums);
      for_group(inputs - column, [&](int vector, Index at, int count) LAMBDA_INLINE {
        const Index place = row * inputs + column + at;
        Floats value = sums[vector] * scale;
        if (slopes) value *= to_floats((Ints)widen(load_lanes<Bytes>(slopes + place, count)) - kSlopeOffset);
        store(result + place, value, count);
      });
    };
    Cursor* const cursors = fresh_cursors();
    in_parallel(rows * (outputs + inputs), [&] {
      const Range share = omp_team().share(rows);
      for (Index row = share.begin; row < share.end; ++row) {
        scales[row] = round_gradient_row(static_cast<const T*>(y_grad) + row * outputs, *weight, rounded + row * words);
      }
      barrier();
      multiply_packed<kInt8Words>(cursors, rows, Blocks::of_rows(*weight->kernel, rounded, rows, words), *weight, expect,
                                  finish);
    });
  });
}

}  // namespace ISA
