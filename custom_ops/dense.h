// A dense layer on packed weights, shared out over the engine's threads.
#pragma once

#include "multiply.h"
#include "team.h"

namespace ISA {

// So many words of a panel, and the next so many, stay in a core's L2 cache while a block of rows streams past them.
constexpr Index kBlockDepth = 768;

// A layer's weights start as fp32 [outputs, inputs]. packing.cpp makes them [panels][words][kPanel], and pads the
// vectors over outputs to whole panels.
struct Dense {
  Index inputs, outputs;
  const MicroKernel* kernel;
  // If gated, half of each panel is activated and multiplied by the other half. `outputs` counts those products.
  int64_t gated;
  int64_t rotates;  // whether int8 inputs go through rotation.h first
  const float *weights, *bias;  // The bias may be null before packing.
  const float *balance, *clip;  // Packing for int8 reads these learned scales, unless they are null.
  // Packing for int8 sets each input's factor (null if all are 1), each output's scale, and the sum of its integers.
  const float *smoothing, *scales, *weight_sums;

  Precision precision() const { return kernel->precision(); }
  Index words() const { return divide_up(inputs, precision()); }
  Index panel_outputs() const { return gated ? kPanel / 2 : kPanel; }
  Index panels() const { return divide_up(outputs, panel_outputs()); }
  Index bytes() const { return panels() * kPanel * words() * sizeof(float); }
  // Returns the weights of a task of `apply`.
  const float* panel_of(Index task) const { return weights + task % panels() * kPanel * words(); }

  // `apply` cuts the rows into so many parts. More parts keep more threads busy to the end, but each fetches the weights.
  Index blocks(Team team, Index rows) const {
    const Index fewest = divide_up(rows, kernel->block_rows), count = panels();
    if (fewest * count % team.size == 0) return fewest;
    const Index tile = kernel->tile_rows, most = min(fewest + team.size, divide_up(rows, tile));
    const auto time = [=](Index parts) { return divide_up(parts * count, team.size) * (divide_up(rows, parts) + 2 * tile); };
    Index best = fewest;
    for (Index parts = fewest + 1; parts <= most; ++parts) best = time(parts) < time(best) ? parts : best;
    return best;
  }
};

// A layer's input in its own precision. An int8 row is low + scale * q, with 256 levels of q: each token has a range of
// its own, so the huge values that a few tokens carry cost the others nothing.
struct Operand {
  float* words;  // [rows, words]
  float *lows, *scales;  // [rows]
};

// Rounds one row into the operand. An fp32 layer reads its input where it lies.
template <class T>
void prepare_row(const Dense& dense, const T* x, Index row, const Operand& operand);

// y [rows, outputs] = function(x * weights + bias). A task is one panel on one block of rows, and its result does not
// depend on who runs it. There is at least one row. A thread's last task fetches its first weights of `following`.
template <class T, class Function>
void apply(Team team, Cursor* cursors, const Dense& dense, const Dense& following, Index rows, const float* x,
           const Operand& operand, T* y, Function function) {
  const Index words = dense.words(), outputs = dense.outputs;
  const Index width = dense.panel_outputs(), panels = dense.panels(), blocks = dense.blocks(team, rows);
  const Index last_task = team.share(blocks * panels).end - 1;
  const float* const afterwards = following.panel_of(team.share(following.blocks(team, rows) * following.panels()).begin);
  const bool int8 = dense.precision() == kInt8Words;
  const float* const left = dense.precision() == kFloatWords ? x : operand.words;

  share_tasks(team, cursors, blocks * panels, [&](Index task) {
    alignas(64) float sums[kMostBlockRows * kPanel];
    const Range block = share_rows(*dense.kernel, {task / panels, blocks}, rows);
    const Index column = task % panels * kPanel, first_output = task % panels * width;
    const Index count = min(width, outputs - first_output), stride = outputs;
    const float *const bias = dense.bias + column, *const raw = sums;
    const float* const scales = int8 ? dense.scales + column : nullptr;
    const float* const weight_sums = int8 ? dense.weight_sums + column : nullptr;
    const float *const row_scales = operand.scales + block.begin, *const lows = operand.lows + block.begin;
    T* const results = y + block.begin * outputs + first_output;
    const auto finish = [=](Index row) LAMBDA_INLINE {
      const float scale = int8 ? row_scales[row] : 0, low = int8 ? lows[row] : 0;
      const auto sum = [=](Index at) LAMBDA_INLINE {
        Floats value = load(raw + row * kPanel + at);
        if (int8) value = (to_floats((Ints)value) * scale + load(weight_sums + at) * low) * load(scales + at);
        return value + load(bias + at);
      };
      T* const to = results + row * stride;
      if (count == kPanel) {
#pragma GCC unroll 4
        for (Index at = 0; at < kPanel; at += kLanes) store(to + at, function(sum(at)));
      } else {
        for_lanes(count, [=](Index at, int lanes) LAMBDA_INLINE {
          const Floats value = function(sum(at));
          store(to + at, width == kPanel ? value : value * sum(at + width), lanes);
        });
      }
      prefetch_far(to, width, width);  // rows lie too far apart for the hardware to see this coming
    };
    const float* const next = task == last_task ? afterwards : dense.panel_of(task + 1);
    for (Index word = 0; word < words; word += kBlockDepth) {
      const Index depth = min(kBlockDepth, words - word);
      const bool last = word + depth == words;
      const float* const panel = dense.panel_of(task) + word * kPanel;
      const LeftMatrix part{left + block.begin * words + word, words, 1};
      const Product product{block.end - block.begin, kPanel, depth, part, panel, kPanel, sums, kPanel, word > 0};
      multiply_panel(*dense.kernel, product, last ? next : panel + depth * kPanel, [=](Index row) LAMBDA_INLINE {
        if (last) finish(row);
      });
    }
  });
}

}  // namespace ISA
