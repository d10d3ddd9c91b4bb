#include "multiply.h"

namespace ISA {

void multiply(const MicroKernel& kernel, Product product, const float* next) {
  if (kernel.reads_rows && product.a.depth_stride != 1) {
    static thread_local Scratch scratch;
    const Index stride = spread_stride(product.depth);
    float* const rows = scratch.get(product.rows * stride);
    transpose(product.depth, product.rows, product.a.data, product.a.depth_stride, rows, stride);
    product.a = {rows, stride, 1};
  }
  for (Index column = 0; column < product.columns; column += kPanel) {
    Product panel = product;
    panel.columns = min<Index>(kPanel, product.columns - column);
    panel.b += column;
    panel.c += column;
    multiply_panel(kernel, panel, next, [](Index) LAMBDA_INLINE {});
  }
}

void transpose(Index rows, Index columns, const float* from, Index from_stride, float* to, Index to_stride) {
  transpose(
      rows, columns, [=](Index row, Index at, int count) LAMBDA_INLINE { return load(from + row * from_stride + at, count); },
      [=](Index row, Index at, Floats words, int) LAMBDA_INLINE { store(to + row * to_stride + at, words); });
}

}  // namespace ISA
