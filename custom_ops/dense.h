// A dense layer on packed weights, shared out over the threads of a parallel region.
#pragma once

#include "multiply.h"
#include "parallel.h"

namespace ISA {

// A block of A and one panel of B stay in a core's L2 cache: at least 1 MB where there is AVX-512, else 256 KB.
constexpr Index kBlockDepth = kLanes == 16 ? 768 : 256, kBlockRows = kLanes == 16 ? 192 : 144;

// The number of values in a 32-bit word.
enum Precision : int64_t { kFloatWords = 1, kBFloat16Words = 2, kInt8Words = 4 };

// Packed by briskbert/backends/engine/packing.py, as [depth blocks][panels][words of the block][kPanel].
// The vectors over outputs are padded to whole panels.
struct Dense {
  Index inputs, outputs;
  Precision precision;
  int64_t hardware_dot;  // whether to use VNNI or AVX-512 BF16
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
void multiply_block(const Dense& dense, Index rows, Index depth, LeftMatrix a, const float* panel, float* sums,
                    Index stride, bool add);

// Calls finish(row, column, count, value) on this thread's share of x * weights + bias, while the sums are in the cache.
// Threads share out the columns, so that each weight comes from memory once.
template <class Finish>
void apply(const Dense& dense, Index rows, const float* x, const Operand& operand, Finish finish) {
  static thread_local Scratch scratch;
  const Index words = dense.words(), panels = divide_up(dense.outputs, kPanel);
  const Index thread = omp_get_thread_num(), threads = omp_get_num_threads();
  const Index across = min(threads, panels), down = threads / across;
  if (thread >= across * down) return;
  const Range own_panels{panels * (thread % across) / across, panels * (thread % across + 1) / across};
  const Range own_rows{rows * (thread / across) / down, rows * (thread / across + 1) / down};
  const float* const left = dense.precision == kFloatWords ? x : operand.words;
  const Index kept_panels = words > kBlockDepth ? own_panels.end - own_panels.begin : 1;
  float* const all_sums = scratch.get(kept_panels * kBlockRows * kPanel);

  for (Index row = own_rows.begin, height; row < own_rows.end; row += height) {
    height = divide_up(own_rows.end - row, divide_up(own_rows.end - row, kBlockRows));
    for (Index word = 0; word < words; word += kBlockDepth) {
      const Index depth = min(kBlockDepth, words - word);
      for (Index panel = own_panels.begin; panel < own_panels.end; ++panel) {
        float* const sums = all_sums + (panel - own_panels.begin) % kept_panels * kBlockRows * kPanel;
        const float* weights = dense.packed + (word * panels + panel * depth) * kPanel;
        multiply_block(dense, height, depth, {left + row * words + word, words, 1}, weights, sums, kPanel, word > 0);
        if (word + depth < words) continue;

        for_lanes(min<Index>(kPanel, dense.outputs - panel * kPanel), [&](Index at, int count) LAMBDA_INLINE {
          const Index column = panel * kPanel + at;
          const Floats bias = load(dense.bias + column);
          if (dense.precision != kInt8Words) {
            for (Index i = 0; i < height; ++i) finish(row + i, column, count, load(sums + i * kPanel + at) + bias);
            return;
          }
          const Floats steps = load(dense.steps + column), weight_sums = load(dense.weight_sums + column);
          const float *row_steps = operand.steps + row, *row_lows = operand.lows + row;
          for (Index i = 0; i < height; ++i) {
            const Floats sum = __builtin_convertvector((Ints)load(sums + i * kPanel + at), Floats);
            finish(row + i, column, count, (sum * row_steps[i] + weight_sums * row_lows[i]) * steps + bias);
          }
        });
      }
    }
  }
}

}  // namespace ISA
