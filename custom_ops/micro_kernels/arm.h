// NEON's multiply-and-add, `sdot`, `smmla` and `bfmmla`. The extensions are in assembly, so that the rest of the build
// runs without them.
#pragma once

#if defined(__linux__)
#include <sys/auxv.h>
#endif

#include "word_tile.h"

namespace ISA {

#if defined(__linux__)
// The bits are those of Linux's arch/arm64/include/uapi/asm/hwcap.h, for which older C libraries have no names.
inline bool has_sdot() { return getauxval(AT_HWCAP) >> 20 & 1; }

// Apple's cores, which Linux also runs on in a container, gain nothing from the matrix instructions.
inline bool has_quick_matrix_instruction(int bit) {
  constexpr uint64_t kApple = 0x61;
  uint64_t identity = 0;
  if (getauxval(AT_HWCAP) >> 11 & 1) asm volatile("mrs %0, midr_el1" : "=r"(identity));
  return getauxval(AT_HWCAP2) >> bit & 1 && (identity >> 24 & 255) != kApple;
}
inline bool has_smmla() { return has_quick_matrix_instruction(13); }
inline bool has_bfmmla() { return has_quick_matrix_instruction(14); }
#elif defined(__APPLE__)
inline bool has_sdot() { return true; }  // from the M1 on
#else
inline bool has_sdot() { return false; }
#endif

// The instructions take a word from any lane. So it is loaded as a scalar, which needs none of the units that multiply.
template <class Sums>
struct ByElement : Sums {
  static INLINE float word(const float* from) {
    float word;
    std::memcpy(&word, from, sizeof word);
    return word;
  }
};

struct NeonFloatDot : ByElement<FloatSums> {
  static INLINE Floats dot(Floats sum, float a, Floats b) {
    asm volatile("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(sum) : "w"(b), "w"(a));
    return sum;
  }
};

struct SignedInt8Dot : ByElement<IntegerSums> {
  static INLINE Floats dot(Floats sum, float a, Floats b) {
    asm volatile(".arch armv8.4-a\n\tsdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(b), "w"(a));
    return sum;
  }
};

// Each of these multiplies two words of two rows with two words of two columns, into the sums [2 rows, 2 columns].
struct Smmla : IntegerSums {
  static INLINE Floats dot(Floats sums, Floats a, Floats b) {
    asm volatile(".arch armv8.6-a\n\tsmmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
    return sums;
  }
};

struct Bfmmla : FloatSums {
  static INLINE Floats dot(Floats sums, Floats a, Floats b) {
    asm volatile(".arch armv8.6-a\n\tbfmmla %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(a), "w"(b));
    return sums;
  }
};

// Puts each column's word beside its next one. Of each vector of columns, an even row of B then holds the first two,
// and the following row the other two. An odd last row stays as it is.
inline void pair_words(float* b, Index depth, Index columns, Index stride) {
  for (Index word = 0; word + 2 <= depth; word += 2, b += 2 * stride) {
    for (Index at = 0; at < columns; at += kLanes) {
      const Floats even = load(b + at), odd = load(b + stride + at);
      store(b + at, vzip1q_f32(even, odd));
      store(b + stride + at, vzip2q_f32(even, odd));
    }
  }
}

template <class Matrix>
struct PairTile {
  template <int Rows, int Vectors, bool Usual>
  static void run(const Product& product, Prefetch ahead) {
    constexpr int kPairs = (Rows + 1) / 2;  // An odd last row is paired with itself.
    Floats sums[kPairs][Vectors][2] = {};
    const float *left = product.a.data, *b = product.b;
    const Index row_stride = product.a.row_stride, b_stride = Usual ? kPanel : product.b_stride;
    const auto add_words = [&](auto words_of, auto columns_of) LAMBDA_INLINE {
      Floats rows[kPairs];
#pragma GCC unroll 3
      for (int pair = 0; pair < kPairs; ++pair) {
        const float32x2_t upper = words_of(left + 2 * pair * row_stride);
        const float32x2_t lower = words_of(left + min(2 * pair + 1, Rows - 1) * row_stride);
        asm volatile("zip1 %0.2d, %1.2d, %2.2d" : "=w"(rows[pair]) : "w"(upper), "w"(lower) : "memory");
      }
#pragma GCC unroll 8
      for (int at = 0; at < 2 * Vectors; ++at) {
        const int half = at / Vectors, v = at % Vectors;
        const Floats columns = columns_of(v * kLanes, half);
#pragma GCC unroll 3
        for (int pair = 0; pair < kPairs; ++pair) sums[pair][v][half] = Matrix::dot(sums[pair][v][half], rows[pair], columns);
        if (at % 2) asm volatile("" ::: "memory");  // A load that moved ahead would need a register, and none is free.
      }
    };
    for (Index k = product.depth / 2; k > 0; --k, left += 2, b += 2 * b_stride) {
      Usual ? ahead.fetch(2) : (ahead.fetch(1), ahead.fetch(1));
      add_words([](const float* from) LAMBDA_INLINE { return vld1_f32(from); },
                [&](int at, int half) LAMBDA_INLINE { return load(b + half * b_stride + at); });
    }
    if (product.depth % 2) {
      add_words([](const float* from) LAMBDA_INLINE { return vld1_lane_f32(from, vdup_n_f32(0), 0); },
                [&](int at, int half) LAMBDA_INLINE {
                  return half ? vzip2q_f32(load(b + at), Floats{}) : vzip1q_f32(load(b + at), Floats{});
                });
    }
    store_tile<Matrix, Rows, Vectors>(product, [&](int row, int v) LAMBDA_INLINE {
      const Floats first = sums[row / 2][v][0], second = sums[row / 2][v][1];
      return (Floats)(row % 2 ? vcombine_f32(vget_high_f32(first), vget_high_f32(second))
                              : vcombine_f32(vget_low_f32(first), vget_low_f32(second)));
    });
  }
};

template <class Matrix>
constexpr MicroKernel pair_kernel(const char* name, Operands operands, bool (*is_supported)()) {
  MicroKernel kernel{name, "neon_mmla", operands, is_supported, of_any_shape<PairTile<Matrix>>, kWordTileRows, 2};
  kernel.left_offset = 0;
  kernel.reads_rows = true;
  kernel.pack = pair_words;
  return kernel;
}

}  // namespace ISA
