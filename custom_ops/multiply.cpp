#include "multiply.h"

namespace ISA {
namespace {

template <int Rows, int Vectors>
void tile(Index depth, LeftMatrix a, const float* b, Index b_stride, float* c, Index c_stride, bool add) {
  Floats sums[Rows][Vectors] = {};
  const float* left = a.data;
#pragma GCC unroll 2
  for (Index k = 0; k < depth; ++k, left += a.depth_stride, b += b_stride) {
    Floats right[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * kLanes);
#pragma GCC unroll 6
    for (int row = 0; row < Rows; ++row) {
      const Floats value = splat(left[row * a.row_stride]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[row][v] += value * right[v];
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      float* to = c + row * c_stride + v * kLanes;
      store(to, add ? load(to) + sums[row][v] : sums[row][v]);
    }
  }
}

using Tile = decltype(&tile<1, 1>);

template <int... Shape>
Tile tile_of(int rows, int vectors, std::integer_sequence<int, Shape...>) {
  static constexpr Tile kTiles[] = {tile<Shape / kTileVectors + 1, Shape % kTileVectors + 1>...};
  return kTiles[(rows - 1) * kTileVectors + vectors - 1];
}

}  // namespace

void multiply(Index rows, Index columns, Index depth, LeftMatrix a, const float* b, Index b_stride, float* c,
              Index c_stride, bool add) {
  for (Index column = 0; column < columns; column += kPanel) {
    for (Index row = 0; row < rows; row += kTileRows) {
      const Tile run = tile_of(min<Index>(kTileRows, rows - row), min<Index>(kPanel, columns - column) / kLanes,
                               std::make_integer_sequence<int, kTileRows * kTileVectors>{});
      const LeftMatrix part{a.data + row * a.row_stride, a.row_stride, a.depth_stride};
      run(depth, part, b + column, b_stride, c + row * c_stride + column, c_stride, add);
    }
  }
}

void transpose(Index rows, Index columns, const float* from, Index from_stride, float* to, Index to_stride) {
  for (Index row = 0; row < rows; row += kLanes) {
    for (Index column = 0; column < columns; column += kLanes) {
      Floats block[kLanes];
#pragma GCC unroll 16
      for (int line = 0; line < kLanes; ++line) block[line] = load(from + (row + line) * from_stride + column);
      transpose(block);
#pragma GCC unroll 16
      for (int line = 0; line < kLanes; ++line) store(to + (column + line) * to_stride + row, block[line]);
    }
  }
}

}  // namespace ISA
