#include "dense.h"

#include "rotation.h"

namespace ISA {
namespace {

// The mathematics of `round_inputs` in briskbert/ops/quantization.py.
template <class Input>
INLINE void round_to_int8(Input input, Index size, uint8_t* to, float& low, float& step) {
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
  const float lowest = low = -max_of(-least);
  step = max((max_of(most) - lowest) / 255, 1e-20f);
  const float inverse = 1 / step;
  for_lanes(size, [=](Index at, int count) LAMBDA_INLINE {
    const Floats shifted = (input(at, count) - lowest) * inverse + kRoundingShift;
    store_lanes(to + at, low_bytes((Bits)shifted), count);
  });
}

// `rotated` of the same file: the whole groups turn, and keep their lengths.
template <class Input>
INLINE const float* rotated(Input input, Index size) {
  static thread_local Scratch scratch;
  float* const row = scratch.get(size);
  for (Index start = 0; start < size; start += kGroup) {
    const bool whole = start + kGroup <= size;
    Group group = {};
    for_group(size - start, [&](int vector, Index at, int count) LAMBDA_INLINE { group[vector] = input(start + at, count); });
    if (whole) rotate(group);
    for_group(size - start, [&](int vector, Index at, int count)
                                LAMBDA_INLINE { store(row + start + at, group[vector] * (whole ? 0.125f : 1), count); });
  }
  return row;
}

}  // namespace

void prepare_row(const Dense& dense, const float* x, Index row, const Operand& operand) {
  if (dense.precision == kFloatWords) return;
  float* const words = operand.words + row * dense.words();
  std::memset(words + dense.words() - 1, 0, sizeof(float));  // the last word may be part empty
  if (dense.precision == kInt8Words) {
    const float* const factors = dense.input_factors;
    const auto balanced = [=](Index at, int count) LAMBDA_INLINE { return load(x + at, count) * load(factors + at, count); };
    uint8_t* const bytes = reinterpret_cast<uint8_t*>(words);
    if (!dense.rotates) return round_to_int8(balanced, dense.inputs, bytes, operand.lows[row], operand.steps[row]);
    const float* const values = rotated(balanced, dense.inputs);
    return round_to_int8([=](Index at, int count) LAMBDA_INLINE { return load(values + at, count); }, dense.inputs, bytes,
                         operand.lows[row], operand.steps[row]);
  }
  for_lanes(dense.inputs, [=](Index at, int count) LAMBDA_INLINE {
    store(reinterpret_cast<BFloat16*>(words) + at, load(x + at, count), count);
  });
}

void multiply_block(const Dense& dense, Index rows, Index depth, LeftMatrix a, const float* panel, float* sums, bool add) {
  const bool int8 = dense.precision == kInt8Words;
  if (int8 && !dense.hardware_dot) return multiply_int8(rows, depth, a, panel, sums, add, panel + depth * kPanel);
  multiplier(dense.precision, dense.hardware_dot)(rows, kPanel, depth, a, panel, kPanel, sums, kPanel, add,
                                                  panel + depth * kPanel);
}

KERNEL(void, panel_width)(int64_t* width) { *width = kPanel; }

}  // namespace ISA
