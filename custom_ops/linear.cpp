// A dense layer's fp32 products for a weight [outputs, inputs] that fits a core's cache, where they beat MKL's by 5 to
// 25%. Both sizes are multiples of 16. The weight's gradient stays with the library, which is as quick at it.

#include "multiply.h"
#include "parallel.h"

namespace ISA {
namespace {

constexpr Index kRows = 4 * kTileRows;  // of one task

// y [rows, columns] = x [rows, depth] * B, where pack(column, width, panel) writes B's columns as [depth, kPanel].
template <class Pack>
void multiply_packed(Index rows, Index columns, Index depth, const float* x, float* y, Pack pack) {
  static thread_local Scratch scratch;
  float* const packed = scratch.get(round_up(columns, kPanel) * depth);
  in_parallel(rows * (columns + depth), [=] {
#pragma omp for
    for (Index column = 0; column < columns; column += kPanel) {
      pack(column, min<Index>(kPanel, columns - column), packed + column * depth);
    }
#pragma omp for schedule(dynamic) nowait
    for (Index row = 0; row < rows; row += kRows) {
      for (Index column = 0; column < columns; column += kPanel) {
        multiply(min(kRows, rows - row), min<Index>(kPanel, columns - column), depth, {x + row * depth, depth, 1},
                 packed + column * depth, kPanel, y + row * columns + column, columns);
      }
    }
  });
}

}  // namespace

KERNEL(void, linear)(Index rows, Index outputs, Index inputs, const float* x, const float* weight, float* y) {
  multiply_packed(rows, outputs, inputs, x, y, [=](Index column, Index width, float* panel) {
    transpose(width, inputs, weight + column * inputs, inputs, panel, kPanel);
  });
}

KERNEL(void, linear_input_gradient)
(Index rows, Index outputs, Index inputs, const float* y_grad, const float* weight, float* x_grad) {
  multiply_packed(rows, inputs, outputs, y_grad, x_grad, [=](Index column, Index width, float* panel) {
    for (Index row = 0; row < outputs; ++row) {
      for (Index at = 0; at < width; at += kLanes) store(panel + row * kPanel + at, load(weight + row * inputs + column + at));
    }
  });
}

}  // namespace ISA
