#include "multiply.h"

namespace ISA {
namespace {

INLINE Floats broadcast(const float* from) {
  uint32_t word;
  std::memcpy(&word, from, sizeof word);
  return (Floats)(Bits{} + word);
}

template <class Dot, int Rows, int Vectors, bool Fetches>
void tile(Index depth, const LeftMatrix& a, const float* b, Index b_stride, float* c, Index c_stride, bool add,
          Prefetch ahead) {
  Floats sums[Rows][Vectors] = {};
  const float* left = a.data;
  const Index row_stride = a.row_stride, depth_stride = a.depth_stride;
#pragma GCC unroll 2
  for (Index k = 0; k < depth; ++k, left += depth_stride, b += b_stride, ahead.address += ahead.step) {
    if (Fetches) __builtin_prefetch(reinterpret_cast<const void*>(ahead.address), 0, 2);
    Floats right[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * kLanes);
#pragma GCC unroll 6
    for (int row = 0; row < Rows; ++row) {
      const Floats value = broadcast(left + row * row_stride);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[row][v] = Dot::dot(sums[row][v], value, right[v]);
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      float* to = c + row * c_stride + v * kLanes;
      store(to, add ? Dot::add(load(to), sums[row][v]) : sums[row][v]);
    }
  }
}

// Adds Words words of depth to each row. It is B that stays in the registers here, and the sums in the nearest cache.
template <int Words>
INLINE void add_int8_words(Index rows, const float* a, Index row_stride, const float* b, float* c) {
  Floats right[Words][kTileVectors];
#pragma GCC unroll 16
  for (int at = 0; at < Words * kTileVectors; ++at) right[at / kTileVectors][at % kTileVectors] = load(b + at * kLanes);
#pragma GCC unroll 2
  for (Index row = 0; row < rows; ++row, a += row_stride, c += kPanel) {
    Int8Dot::Shorts sums[kTileVectors] = {};
#pragma GCC unroll 4
    for (int word = 0; word < Words; ++word) {
      const Floats value = broadcast(a + word);
#pragma GCC unroll 4
      for (int v = 0; v < kTileVectors; ++v) sums[v] += Int8Dot::pairs(value, right[word][v]);
    }
#pragma GCC unroll 4
    for (int v = 0; v < kTileVectors; ++v) store(c + v * kLanes, Int8Dot::add(load(c + v * kLanes), Int8Dot::widen(sums[v])));
  }
}

using Shapes = std::make_integer_sequence<int, kTileRows * kTileVectors>;

template <class Dot, int... Shape>
Tile tile_of(int rows, int vectors, bool fetches, std::integer_sequence<int, Shape...>) {
  static constexpr Tile kTiles[][2] = {
      {tile<Dot, Shape / kTileVectors + 1, Shape % kTileVectors + 1, false>,
       tile<Dot, Shape / kTileVectors + 1, Shape % kTileVectors + 1, true>}...};
  return kTiles[(rows - 1) * kTileVectors + vectors - 1][fetches];
}

template <class Dot>
void multiply(Index rows, Index columns, Index depth, LeftMatrix a, const float* b, Index b_stride, float* c,
              Index c_stride, bool add, const float* next) {
  if (rows == 0) return;
  const Index tiles = divide_up(rows, kTileRows);
  const Index low = rows / tiles, higher = rows % tiles;  // even heights: a tile of one row would starve the units
  const uintptr_t step = next ? prefetch_step(tiles) : 0;
  for (Index column = 0; column < columns; column += kPanel) {
    Prefetch ahead{reinterpret_cast<uintptr_t>(next), step};
    for (Index index = 0, row = 0; index < tiles; ++index, ahead.address += step * depth) {
      const Index height = low + (index < higher);
      const auto run = tile_of<Dot>(height, min<Index>(kPanel, columns - column) / kLanes, next, Shapes{});
      const LeftMatrix part{a.data + row * a.row_stride, a.row_stride, a.depth_stride};
      run(depth, part, b + column, b_stride, c + row * c_stride + column, c_stride, add, ahead);
      row += height;
    }
  }
}

}  // namespace

Multiply multiplier(Precision precision, bool hardware_dot) {
  if (precision == kInt8Words) return hardware_dot ? multiply<HardwareInt8Dot> : multiply<Int8Dot>;
  if (precision == kBFloat16Words) return hardware_dot ? multiply<HardwareBFloat16Dot> : multiply<BFloat16Dot>;
  return multiply<FloatDot>;
}

Tile panel_tile(Precision precision, bool hardware_dot, Index rows) {
  const auto of = [=](auto dot) { return tile_of<decltype(dot)>(rows, kTileVectors, true, Shapes{}); };
  if (precision == kInt8Words) return hardware_dot ? of(HardwareInt8Dot{}) : of(Int8Dot{});
  if (precision == kBFloat16Words) return hardware_dot ? of(HardwareBFloat16Dot{}) : of(BFloat16Dot{});
  return of(FloatDot{});
}

void multiply_int8(Index rows, Index depth, LeftMatrix a, const float* panel, float* c, bool add, const float* next) {
  constexpr Index kWords = Int8Dot::kWords, kRows = 16;
  if (!add) std::memset(c, 0, rows * kPanel * sizeof(float));
  const Index tiles = divide_up(rows, kRows), ahead = divide_up(kWords * kPanel, max<Index>(tiles, 1));
  for (Index tile = 0; tile < tiles; ++tile) {
    const Index row = rows * tile / tiles, height = rows * (tile + 1) / tiles - row;
    const float* const left = a.data + row * a.row_stride;
    Index word = 0;
    for (; word + kWords <= depth; word += kWords) {
      for (Index at = 0; at < ahead; at += 16) __builtin_prefetch(next + at, 0, 2);
      next += ahead;
      add_int8_words<kWords>(height, left + word, a.row_stride, panel + word * kPanel, c + row * kPanel);
    }
    for (; word < depth; ++word) add_int8_words<1>(height, left + word, a.row_stride, panel + word * kPanel, c + row * kPanel);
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
