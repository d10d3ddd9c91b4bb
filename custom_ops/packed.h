// The product that all of training's linear layers go through, in fp32, bf16 or int8.
#pragma once

#include "multiply.h"
#include "parallel.h"
#include "rotation.h"

namespace ISA {

// A right matrix [depth, columns], with zeros up to whole words and whole groups of columns.
struct Packed {
  Index depth, columns;
  const MicroKernel* kernel;
  float* panels;  // [panels][words][kPanel]
  // Only int8 has these: each column's sum times the left matrix's offset, as int32, and each output's scale.
  float *offset_sums, *scales;

  Index words() const { return divide_up(depth, kernel->precision()); }
  Index padded_columns() const { return round_up(columns, kGroup); }
  float* at(Index word, Index column) const { return panels + (column / kPanel * words() + word) * kPanel + column % kPanel; }
  int narrow_levels() const { return kernel->operands == kSevenBitBytes ? 63 : kLevels; }
};

// A task is one group of columns on a block of so many rows, whose sums stay in the nearest caches.
constexpr Index kTaskRows = 96, kTaskWords = 768;

// A left matrix, in blocks of `height` rows that lie `block_stride` words apart.
struct Blocks {
  LeftMatrix first;
  Index height, block_stride;

  // The words lie row after row. The blocks come out even, as a low one would wait for the right matrix.
  static Blocks of_rows(const MicroKernel& kernel, const float* words, Index rows, Index stride) {
    const Index height = min(kTaskRows, round_up(divide_up(rows, divide_up(rows, kTaskRows)), kernel.tile_rows));
    return {{words, stride, 1}, height, height * stride};
  }
};

// Packs so many columns for the micro-kernel, once they are filled. For int8 it also sets their `offset_sums`, by
// multiplying a row of offsets with them.
inline void finish_columns(const Packed& right, int offset, Index start, Index count) {
  static thread_local Scratch scratch;
  const Index words = right.words();
  float* const offsets = right.kernel->precision() == kInt8Words ? scratch.get(words) : nullptr;
  if (offsets) std::memset(offsets, offset, words * sizeof(float));
  for (Index column = start; column < start + count; column += kPanel) {
    float* const panel = right.at(0, column);
    pack_for(*right.kernel, panel, words, kPanel, kPanel);
    if (offsets)
      multiply(*right.kernel, {1, kPanel, words, {offsets, words, 1}, panel, kPanel, right.offset_sums + column, kPanel});
  }
}

// Each thread of a parallel region calls this. It calls finish(row, column, group) with the sums of left * right, in
// floats, for each group of columns of each row; and expect(row, column) for the group that is likely to come next.
// No sum depends on who computes it.
template <Precision P, class Expect, class Finish>
void multiply_packed(Cursor* cursors, Index rows, const Blocks& left, const Packed& right, Expect expect, Finish finish) {
  const Index words = right.words(), groups = right.padded_columns() / kGroup;
  const Index step = round_up(divide_up(words, divide_up(words, kTaskWords)), kDepthStep);
  share_tasks(omp_team(), cursors, divide_up(rows, left.height) * groups, [&](Index task) {
    alignas(64) float sums[kTaskRows * kGroup];
    const Index block = task / groups, start = block * left.height, height = min(left.height, rows - start);
    const Index column = task % groups * kGroup;
    for (Index at = 0; at < kGroup; at += kPanel) {
      for (Index word = 0; word < words; word += step) {
        const Index depth = min(step, words - word);
        LeftMatrix part = left.first;
        part.data += block * left.block_stride + word * part.depth_stride;
        const float* panel = right.at(word, column + at);
        multiply(*right.kernel, {height, kPanel, depth, part, panel, kPanel, sums + at, kGroup, word > 0},
                 panel + depth * kPanel);
      }
    }
    for (Index row = 0; row < height; ++row) {
      Group group;
      for_group(kGroup, [&](int vector, Index at, int) LAMBDA_INLINE {
        group[vector] = load(sums + row * kGroup + at);
        if constexpr (P == kInt8Words) {
          group[vector] = to_floats((Ints)((Bits)group[vector] - (Bits)load(right.offset_sums + column + at)));
        }
      });
      finish(start + row, column, group);
      expect(start + row, column + kGroup);
    }
  });
}

}  // namespace ISA
