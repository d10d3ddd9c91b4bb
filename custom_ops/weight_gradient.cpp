// total [outputs, inputs] += y_grad [rows, outputs] transposed * x [rows, inputs], summed in fp32 or int32 inside the
// product. The rows are its depth, so both operands are packed here, some rows at a time. No size is 0.

#include "packed.h"

namespace ISA {
namespace {

constexpr Index kChunkWords = 512;  // for int8 that is CHUNK of briskbert/ops/int8.py
constexpr Index kPackedColumns = 192;  // of x, by one task
constexpr Index kRowsAhead = 16;

struct Chunk {
  Packed x;
  float *grad, *grad_scales;  // the blocks of `left`, and [outputs]

  // Each block is [words][kTaskRows], which is how the gradient comes, unless the micro-kernel needs the transpose.
  Blocks left() const {
    const Index stride = spread_stride(x.words());
    return {x.kernel->reads_rows ? LeftMatrix{grad, stride, 1} : LeftMatrix{grad, 1, kTaskRows}, kTaskRows, kTaskRows * stride};
  }
};

int gradient_offset(const Packed& x) { return x.kernel->left_offset ? x.narrow_levels() + 1 : 0; }

template <Precision P, class X>
void pack_input(const Packed& packed, const X* x, Index stride, Index start) {
  const Index columns = min(kPackedColumns, (P == kInt8Words ? packed.padded_columns() : packed.columns) - start);
  [[maybe_unused]] const uint32_t offset = packed.kernel->left_offset;
  const auto bits = [=](Index row, Index at, int count) LAMBDA_INLINE {
    const X* from = x + row * stride + start + at;
    prefetch(from, kRowsAhead * stride, 1);
    if constexpr (P == kInt8Words) {
      return widen(load_lanes<Bytes>(from, count)) ^ offset;  // the right matrix is signed
    } else {
      return load_narrow<P>(from, count);
    }
  };
  const Packed local = packed;
  join_all_rows<P>(packed.depth, columns, round_up(columns, kGroup), bits,
                   [=](Index word, Index at) LAMBDA_INLINE { return local.at(word, start + at); });
  finish_columns(packed, gradient_offset(packed), start, round_up(columns, kGroup));
}

// The dither is from -1/2 to 1/2, spread evenly over any run of rows. See `_dither` in briskbert/ops/int8.py.
INLINE float dither(Index row) { return ((row * 633 + 512) % 1024 - 511.5f) / 1024; }

// In int8 each row's scale moves from x into the gradient, which is then rounded with a scale for each output.
template <Precision P, class T>
void pack_gradient(const Chunk& chunk, const T* grad, [[maybe_unused]] const float* x_scales, Index outputs, Index start) {
  const Index rows = chunk.x.depth, columns = min(kTaskRows, outputs - start);
  static thread_local Scratch scratch;
  const Blocks left = chunk.left();
  float* const block = chunk.grad + start / kTaskRows * left.block_stride;
  float* const joined = chunk.x.kernel->reads_rows ? scratch.get(left.block_stride) : block;
  const auto place = [=](Index word, Index at) LAMBDA_INLINE { return joined + word * kTaskRows + at; };
  grad += start;
  if constexpr (P != kInt8Words) {
    const auto bits = [=](Index row, Index at, int count) LAMBDA_INLINE {
      prefetch(grad, (row + kRowsAhead) * outputs + at, 1);
      return load_narrow<P>(grad + row * outputs + at, count);
    };
    join_all_rows<P>(rows, columns, 0, bits, place);
  } else {
    const auto scaled = [=](Index row, Index at, int count)
                            LAMBDA_INLINE { return load(grad + row * outputs + at, count) * x_scales[row]; };
    Ints peaks[kTaskRows / kLanes] = {};
    for (Index row = 0; row < rows; ++row) {
      prefetch(grad, (row + kRowsAhead) * outputs, kTaskRows);
      for_lanes(columns, [&](Index at, int count)
                             LAMBDA_INLINE { peaks[at / kLanes] = max_magnitude(peaks[at / kLanes], scaled(row, at, count)); });
    }
    const int levels = chunk.x.narrow_levels(), offset = gradient_offset(chunk.x);
    Floats inverses[kTaskRows / kLanes];
    for (Index at = 0; at < kTaskRows; at += kLanes) {
      const Floats scales = scales_for(peaks[at / kLanes], levels);
      inverses[at / kLanes] = 1 / scales;
      store(chunk.grad_scales + start + at, scales / float{kGroup});
    }
    const auto bits = [&](Index row, Index at, int count) LAMBDA_INLINE {
      return with_offset(scaled(row, at, count) * inverses[at / kLanes] + dither(row), offset) & 255;
    };
    join_all_rows<P>(rows, columns, 0, bits, place);
  }
  if (joined != block) transpose(chunk.x.words(), columns, joined, kTaskRows, block, left.first.row_stride);
}

template <Precision P, class T, class X>
void add_gradient(const MicroKernel* kernel, Index rows, Index outputs, Index inputs, const T* grad, const X* x,
                  const float* x_scales, float* total) {
  static thread_local Scratch scratch;
  const Index words = spread_stride(min(kChunkWords, divide_up(rows, P)));
  const Index width = round_up(inputs, kGroup), height = round_up(outputs, kTaskRows);
  const Index x_stride = P == kInt8Words ? width : inputs;
  float* const memory = scratch.get((words + 1) * (width + height));
  float* const vectors = memory + words * (width + height);
  const auto expect = [=](Index row, Index column) LAMBDA_INLINE { prefetch_far(total, row * inputs + column, kGroup); };
  const auto finish = [=](Index row, Index column, Group& sums) LAMBDA_INLINE {
    const float scale = P == kInt8Words ? vectors[width + row] : 1;
    if (P == kInt8Words) rotate(sums);
    for_group(inputs - column, [&](int vector, Index at, int count)
                                   LAMBDA_INLINE { add_to(total + row * inputs + column + at, sums[vector] * scale, count); });
  };
  for (Index row = 0; row < rows; row += kChunkWords * P) {
    Cursor* const cursors = fresh_cursors();
    Cursor packing{};
    in_parallel(rows * (outputs + inputs), [&] {
      const Packed packed{min(kChunkWords * P, rows - row), inputs, kernel, memory, vectors, nullptr};
      const Chunk chunk{packed, memory + words * width, vectors + width};
      const Index blocks = height / kTaskRows;
      take_tasks(packing, blocks + divide_up(inputs, kPackedColumns), [&](Index task) {
        if (task < blocks) {
          pack_gradient<P>(chunk, grad + row * outputs, x_scales ? x_scales + row : nullptr, outputs, task * kTaskRows);
        } else {
          pack_input<P>(packed, x + row * x_stride, x_stride, (task - blocks) * kPackedColumns);
        }
      });
      barrier();
      multiply_packed<P>(cursors, outputs, chunk.left(), packed, expect, finish);
    });
  }
}

}  // namespace

// For int8, `x` and `x_scales` are the bytes and scales of rounding.cpp. Otherwise `x` has the gradient's type.
KERNEL(void, weight_gradient)
(Type type, const MicroKernel* kernel, Index rows, Index outputs, Index inputs, const void* y_grad,
 const void* x, const float* x_scales, float* total) {
  with_type(type, [&](auto tag) {
    using T = decltype(tag);
    with_precision(kernel->precision(), [&](auto precision) {
      constexpr Precision P = decltype(precision)::value;
      using X = std::conditional_t<P == kInt8Words, uint8_t, T>;
      add_gradient<P>(kernel, rows, outputs, inputs, static_cast<const T*>(y_grad), static_cast<const X*>(x), x_scales, total);
    });
  });
}

}  // namespace ISA
