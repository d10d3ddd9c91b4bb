// A dense layer on packed weights, shared out over the threads of a parallel region.
#pragma once

#include "multiply.h"
#include "parallel.h"

namespace ISA {

// So many words of a panel, and the next so many, stay in a core's L2 cache while a block of rows streams past them.
constexpr Index kBlockDepth = 768, kBlockRows = 144;

// Packed by briskbert/backends/engine/packing.py, as [panels][words][kPanel].
// The vectors over outputs are padded to whole panels.
struct Dense {
  Index inputs, outputs;
  Precision precision;
  int64_t hardware_dot;  // whether to use VNNI or AVX-512 BF16
  // If gated, half of each panel is activated and multiplied by the other half. `outputs` counts those products.
  int64_t gated;
  int64_t rotates;  // whether int8 inputs go through rotation.h first
  const float* packed;
  const float* bias;
  // For int8 alone: each input's factor before rounding, each output's step, and the sum of its rounded weights.
  const float *input_factors, *steps, *weight_sums;

  Index words() const { return divide_up(inputs, precision); }
};

// A layer's input in its own precision. An int8 row is low + step * q, with q from 0 to 255: each token has a range of
// its own, so the huge values that a few tokens carry cost the others nothing.
struct Operand {
  float* words;  // [rows, words]
  float *lows, *steps;  // [rows]
};

// Rounds one row into the operand. An fp32 layer reads its input where it lies.
void prepare_row(const Dense& dense, const float* x, Index row, const Operand& operand);

// The raw sums of one block, by the instruction that suits the layer.
void multiply_block(const Dense& dense, Index rows, Index depth, LeftMatrix a, const float* panel, float* sums, bool add);

// y [rows, outputs] = function(x * weights + bias), applied while the sums are in the cache. A task is one panel on
// one block of rows, and its result does not depend on who runs it.
template <class Function>
void apply(Team team, Cursor* cursors, const Dense& dense, Index rows, const float* x, const Operand& operand, float* y,
           Function function) {
  const Index words = dense.words(), outputs = dense.outputs;
  const Index width = dense.gated ? kPanel / 2 : kPanel, panels = divide_up(outputs, width);
  const Index blocks = max(divide_up(rows, kBlockRows), min(divide_up(team.size, panels), divide_up(rows, kTileRows)));
  const bool int8 = dense.precision == kInt8Words;
  const float* const left = dense.precision == kFloatWords ? x : operand.words;
  const float *bias = dense.bias, *steps = dense.steps, *weight_sums = dense.weight_sums;

  share_tasks(team, cursors, blocks * panels, [&](Index task) {
    alignas(64) float sums[kBlockRows * kPanel];
    const Range block = Team{task / panels, blocks}.share(rows);
    const Index column = task % panels * kPanel, first_output = task % panels * width;
    for (Index word = 0; word < words; word += kBlockDepth) {
      multiply_block(dense, block.end - block.begin, min(kBlockDepth, words - word),
                     {left + block.begin * words + word, words, 1}, dense.packed + column * words + word * kPanel, sums,
                     word > 0);
    }
    for (Index row = block.begin; row < block.end; ++row) {
      const float* from = sums + (row - block.begin) * kPanel;
      float* const to = y + row * outputs + first_output;
      const float step = int8 ? operand.steps[row] : 0, low = int8 ? operand.lows[row] : 0;
      const auto sum = [=](Index at) LAMBDA_INLINE {
        Floats value = load(from + at);
        if (int8) {
          value = __builtin_convertvector((Ints)value, Floats) * step + load(weight_sums + column + at) * low;
          value *= load(steps + column + at);
        }
        return value + load(bias + column + at);
      };
      for_lanes(min(width, outputs - first_output), [=](Index at, int count) LAMBDA_INLINE {
        const Floats value = function(sum(at));
        store(to + at, width == kPanel ? value : value * sum(at + width), count);
        __builtin_prefetch(to + at + width, 1, 2);  // rows lie too far apart for the hardware to see this coming
      });
    }
  });
}

}  // namespace ISA
