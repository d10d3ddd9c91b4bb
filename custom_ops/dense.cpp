#include "dense.h"

#include "rotation.h"

namespace ISA {
namespace {

// A row's least and greatest value, with 0 among them.
struct Bounds {
  float low, high;
};

template <class Input>
INLINE Bounds bounds_of(Input input, Index size) {
  Floats least{}, most{};
  Index done = 0;
  for (; done + 4 * kLanes <= size; done += 4 * kLanes) {  // four at a time, as each comparison waits for the last
    const Floats a = input(done, kLanes), b = input(done + kLanes, kLanes);
    const Floats c = input(done + 2 * kLanes, kLanes), d = input(done + 3 * kLanes, kLanes);
    least = min(least, min(min(a, b), min(c, d)));
    most = max(most, max(max(a, b), max(c, d)));
  }
  for_lanes(size - done, [&](Index at, int count) LAMBDA_INLINE {
    least = min(least, input(done + at, count));
    most = max(most, input(done + at, count));
  });
  return {-max_of(-least), max_of(most)};
}

// This has the mathematics of `round_inputs` in briskbert/ops/quantization.py. The 256 levels start at
// `least`, which is 0 for unsigned bytes and -128 for signed ones.
template <class Input>
INLINE void round_to_int8(Input input, Index size, float least, uint8_t* to, float& low, float& scale) {
  const Bounds bounds = bounds_of(input, size);
  const float lowest = bounds.low;
  scale = max((bounds.high - lowest) / 255, 1e-20f);
  low = lowest - least * scale;
  const float inverse = 1 / scale, shift = kRoundingShift + least;
  for_lanes(size, [=](Index at, int count) LAMBDA_INLINE {
    const Floats shifted = (input(at, count) - lowest) * inverse + shift;
    store_lanes(to + at, low_bytes((Bits)shifted), count);
  });
}

}  // namespace

template <class T>
void prepare_row(const Dense& dense, const T* x, Index row, const Operand& operand) {
  if (dense.precision() == kFloatWords) return;
  float* const words = operand.words + row * dense.words();
  std::memset(words + dense.words() - 1, 0, sizeof(float));  // the last word may be part empty
  if (dense.precision() == kInt8Words) {
    const auto round = [&](auto input) LAMBDA_INLINE {
      const float least = dense.kernel->left_offset - 128;
      round_to_int8(input, dense.inputs, least, reinterpret_cast<uint8_t*>(words), operand.lows[row], operand.scales[row]);
    };
    const auto plain = [](const auto* values) LAMBDA_INLINE {
      return [=](Index at, int count) LAMBDA_INLINE { return load(values + at, count); };
    };
    const auto rotated = [&](auto input) LAMBDA_INLINE {
      static thread_local Scratch scratch;
      float* const values = scratch.get(dense.inputs);
      rotate_whole_groups(input, dense.inputs, values);
      return plain(values);
    };
    const float* const factors = dense.smoothing;
    if (!factors) return dense.rotates ? round(rotated(plain(x))) : round(plain(x));
    const auto smoothed = [=](Index at, int count) LAMBDA_INLINE { return load(x + at, count) * load(factors + at, count); };
    return dense.rotates ? round(rotated(smoothed)) : round(smoothed);
  }
  for_lanes(dense.inputs, [=](Index at, int count) LAMBDA_INLINE {
    store_narrow<kBFloat16Words>(words, at, load_narrow<kBFloat16Words>(x + at, count), count);
  });
}

template void prepare_row(const Dense&, const float*, Index, const Operand&);
template void prepare_row(const Dense&, const HardwareBFloat16*, Index, const Operand&);

}  // namespace ISA
