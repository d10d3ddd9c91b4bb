// The tile for every instruction that multiplies one word of A with a vector of B's words. Its sums, a row of B and the
// word of A fill the registers.
#pragma once

#include "../micro_kernel.h"

namespace ISA {

constexpr int kWordTileRows = 6;
// Usually A's words lie side by side, B is one panel, and the tile's share of the next panel is a line for so many words.
constexpr int kUsualWordsPerFetch = kPanel > 16 ? 1 : 4;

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

// Writes sum(row, vector) to C, or adds it.
template <class Sums, int Rows, int Vectors, class Sum>
INLINE void store_tile(const Product& product, Sum sum) {
  float* const c = product.c;
  const Index c_stride = product.c_stride;
  const bool add = product.add;
#pragma GCC unroll 6
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      float* const to = c + row * c_stride + v * kLanes;
      store(to, add ? Sums::add(load(to), sum(row, v)) : sum(row, v));
    }
  }
}

template <class Dot>
struct WordTile {
  template <int Rows, int Vectors, bool Usual>
  static void run(const Product& product, Prefetch ahead) {
    Floats sums[Rows][Vectors] = {};
    const float *left = product.a.data, *b = product.b;
    const Index row_stride = product.a.row_stride, depth_stride = Usual ? 1 : product.a.depth_stride;
    const Index b_stride = Usual ? kPanel : product.b_stride;
    const auto add_word = [&]() LAMBDA_INLINE {
      Floats right[Vectors];
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * kLanes);
#pragma GCC unroll 6
      for (int row = 0; row < Rows; ++row) {
        const auto word = Dot::word(left + row * row_stride);
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) sums[row][v] = Dot::dot(sums[row][v], word, right[v]);
      }
      left += depth_stride, b += b_stride;
      asm volatile("" ::: "memory");  // A load that moved to an earlier word would need a register, and none is free.
    };
    // A round takes several words, as a core that shares its front end with another thread feels every instruction.
    constexpr int kWords = Usual ? 4 : 2, kWordsPerFetch = Usual ? kUsualWordsPerFetch : 1;
    for (Index rounds = product.depth / kWords; rounds > 0; --rounds) {
#pragma GCC unroll 4
      for (int word = 0; word < kWords; ++word) {
        if (word % kWordsPerFetch == 0) ahead.fetch(kWordsPerFetch);
        add_word();
      }
    }
#pragma GCC unroll 1
    for (Index rest = product.depth % kWords; rest > 0; --rest) add_word();
    store_tile<Dot, Rows, Vectors>(product, [&](int row, int v) LAMBDA_INLINE { return sums[row][v]; });
  }
};

template <class Tile, int... Shape>
INLINE void run_shape(const Product& product, Prefetch ahead, std::integer_sequence<int, Shape...>) {
  static constexpr void (*kTiles[][2])(const Product&, Prefetch) = {
      {Tile::template run<Shape / kPanelVectors + 1, Shape % kPanelVectors + 1, false>,
       Tile::template run<Shape / kPanelVectors + 1, Shape % kPanelVectors + 1, true>}...};
  const bool usual = product.a.depth_stride == 1 && product.b_stride == kPanel && ahead.step * kUsualWordsPerFetch <= 64;
  kTiles[(product.rows - 1) * kPanelVectors + product.columns / kLanes - 1][usual](product, ahead);
}

// Calls the form of Tile::run that has the product's shape as constants, and its strides too in the usual case.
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
