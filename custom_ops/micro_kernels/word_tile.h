// The tile for every instruction that multiplies one word of A with a vector of B's words. Its sums, a row of B and the
// word of A fill the registers.
#pragma once

#include "../micro_kernel.h"

namespace ISA {

constexpr int kWordTileRows = 6;

INLINE Floats broadcast(const float* from) {
  uint32_t word;
  std::memcpy(&word, from, sizeof word);
  return (Floats)(Bits{} + word);
}

// A `Dot` derives from one of these two, and defines dot(sums, word(a), b).
struct FloatSums {
  static INLINE Floats word(const float* from) { return broadcast(from); }
  static INLINE Floats add(Floats a, Floats b) { return a + b; }
};

struct IntegerSums : FloatSums {
  static INLINE Floats add(Floats a, Floats b) { return (Floats)((Bits)a + (Bits)b); }
};

template <class Dot>
struct WordTile {
  template <int Rows, int Vectors, bool Fetches>
  static void run(const Product& product, Prefetch ahead) {
    Floats sums[Rows][Vectors] = {};
    const float *left = product.a.data, *b = product.b;
    const Index row_stride = product.a.row_stride, depth_stride = product.a.depth_stride, b_stride = product.b_stride;
#pragma GCC unroll 2
    for (Index k = product.depth; k > 0; --k, left += depth_stride, b += b_stride, ahead.address += ahead.step) {
      if (Fetches) __builtin_prefetch(reinterpret_cast<const void*>(ahead.address), 0, 2);
      Floats right[Vectors];
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * kLanes);
#pragma GCC unroll 6
      for (int row = 0; row < Rows; ++row) {
        const auto word = Dot::word(left + row * row_stride);
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) sums[row][v] = Dot::dot(sums[row][v], word, right[v]);
      }
    }
    float* const c = product.c;
    const Index c_stride = product.c_stride;
    const bool add = product.add;
#pragma GCC unroll 6
    for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        float* const to = c + row * c_stride + v * kLanes;
        store(to, add ? Dot::add(load(to), sums[row][v]) : sums[row][v]);
      }
    }
  }
};

template <class Tile, int... Shape>
INLINE void run_shape(const Product& product, Prefetch ahead, std::integer_sequence<int, Shape...>) {
  static constexpr void (*kTiles[][2])(const Product&, Prefetch) = {
      {Tile::template run<Shape / kPanelVectors + 1, Shape % kPanelVectors + 1, false>,
       Tile::template run<Shape / kPanelVectors + 1, Shape % kPanelVectors + 1, true>}...};
  kTiles[(product.rows - 1) * kPanelVectors + product.columns / kLanes - 1][ahead.step != 0](product, ahead);
}

// Calls the form of Tile::run that has the product's shape as constants.
template <class Tile>
void of_any_shape(const Product& product, Prefetch ahead) {
  run_shape<Tile>(product, ahead, std::make_integer_sequence<int, kWordTileRows * kPanelVectors>{});
}

// Returns the entry for a dot product of words.
template <class Dot>
constexpr MicroKernel word_kernel(const char* name, const char* instruction_set, Operands operands,
                                  bool (*is_supported)() = nullptr, int64_t left_offset = 128) {
  MicroKernel kernel{name, instruction_set, operands, is_supported, of_any_shape<WordTile<Dot>>, kWordTileRows};
  kernel.left_offset = left_offset;
  return kernel;
}

}  // namespace ISA
