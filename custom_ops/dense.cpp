#include "dense.h"

namespace ISA {
namespace {

// The mathematics of `round_inputs` in briskbert/ops/quantization.py.
void round_to_int8(const float* x, const float* factors, Index size, uint8_t* to, float& low, float& step) {
  const auto input = [=](Index at, int count) LAMBDA_INLINE { return load(x + at, count) * load(factors + at, count); };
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

}  // namespace

void prepare_row(const Dense& dense, const float* x, Index row, const Operand& operand) {
  if (dense.precision == kFloatWords) return;
  float* const words = operand.words + row * dense.words();
  std::memset(words + dense.words() - 1, 0, sizeof(float));  // the last word may be part empty
  if (dense.precision == kInt8Words) {
    round_to_int8(x, dense.input_factors, dense.inputs, reinterpret_cast<uint8_t*>(words), operand.lows[row],
                  operand.steps[row]);
    return;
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
