// Products that need no extension. The narrow types are widened, or their products are added in 16 bits.
#pragma once

#include "word_tile.h"

namespace ISA {

struct FloatDot : FloatSums {
  static INLINE Floats dot(Floats sum, Floats a, Floats b) {
#if defined(USES_AVX2) || defined(USES_AVX512)
    // A tile leaves hardly a register free. The compiler would move the sums around, and need more.
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return sum + a * b;
#endif
  }
};

struct WidenedBFloat16Dot : FloatSums {
  static INLINE Floats dot(Floats sum, Floats a, Floats b) {
    return sum + high_bf16(a) * high_bf16(b) + low_bf16(a) * low_bf16(b);
  }
};

using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using UnsignedShorts = uint16_t __attribute__((vector_size(4 * kLanes)));

// Multiplies unsigned bytes with signed ones, and adds each pair.
INLINE UnsignedShorts byte_pairs(Floats a, Floats b) {
#if defined(USES_AVX512)
  return (UnsignedShorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
#elif defined(USES_AVX2)
  return (UnsignedShorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
#else
  const UnsignedShorts low = (UnsignedShorts)((Shorts)((UnsignedShorts)b << 8) >> 8), high = (UnsignedShorts)((Shorts)b >> 8);
  return ((UnsignedShorts)a & 255) * low + ((UnsignedShorts)a >> 8) * high;
#endif
}

// Multiplies signed 16-bit integers, and adds each pair.
INLINE Floats short_pairs(Floats a, Floats b) {
#if defined(USES_AVX512)
  return (Floats)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(USES_AVX2)
  return (Floats)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
  const auto low = [](Floats pair) LAMBDA_INLINE { return (Ints)((Bits)pair << 16) >> 16; };
  return (Floats)(low(a) * low(b) + ((Ints)a >> 16) * ((Ints)b >> 16));
#endif
}

INLINE Floats widen_pairs(UnsignedShorts sums) { return short_pairs((Floats)sums, (Floats)(Shorts{} + 1)); }

struct Int16Dot : IntegerSums {
  static INLINE Floats dot(Floats sum, Floats a, Floats b) {
#if defined(USES_AVX2) || defined(USES_AVX512)
    Floats part;
    asm volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(part) : "v"(a), "v"(b));
    return sum;
#else
    return add(sum, short_pairs(a, b));
#endif
  }
};

#if defined(USES_AVX2)
#define ONES "m"  // No register is left for them.
#else
#define ONES "v"
#endif

struct SevenBitDot : IntegerSums {
  static INLINE Floats dot(Floats sum, Floats a, Floats b) {
#if defined(USES_AVX2) || defined(USES_AVX512)
    static const Shorts kOnes = Shorts{} + 1;
    Floats part;
    asm volatile("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
                 : "+v"(sum), "=&v"(part)
                 : "v"(a), "v"(b), ONES(kOnes));
    return sum;
#else
    return add(sum, widen_pairs(byte_pairs(a, b)));
#endif
  }
};

// Widening costs as much as multiplying, so this tile first adds up the pairs of several words. It is B that stays in
// the registers here, and the sums in the nearest cache. B and C must each be one whole panel.
struct GroupedBytesTile {
  static constexpr Index kRows = 16;

  template <int Words>
  static INLINE void add_words(const Product& product, Index start) {
    Floats right[Words][kPanelVectors];
#pragma GCC unroll 16
    for (int at = 0; at < Words * kPanelVectors; ++at) {
      const int word = at / kPanelVectors, v = at % kPanelVectors;
      right[word][v] = load(product.b + (start + word) * kPanel + v * kLanes);
    }
    const float* a = product.a.data + start;
    float* c = product.c;
#pragma GCC unroll 2
    for (Index row = 0; row < product.rows; ++row, a += product.a.row_stride, c += kPanel) {
      UnsignedShorts sums[kPanelVectors] = {};
#pragma GCC unroll 4
      for (int word = 0; word < Words; ++word) {
        const Floats value = broadcast(a + word);
#pragma GCC unroll 4
        for (int v = 0; v < kPanelVectors; ++v) sums[v] += byte_pairs(value, right[word][v]);
      }
#pragma GCC unroll 4
      for (int v = 0; v < kPanelVectors; ++v)
        store(c + v * kLanes, IntegerSums::add(load(c + v * kLanes), widen_pairs(sums[v])));
    }
  }

  static void run(const Product& given, Prefetch ahead) {
    const Product product = given;  // a copy that no store can alias, so its fields stay in registers
    if (!product.add) std::memset(product.c, 0, product.rows * kPanel * sizeof(float));
    Index word = 0;
    for (; word + kGroupedWords <= product.depth; word += kGroupedWords) {
      prefetch_far(reinterpret_cast<const char*>(ahead.address), word * ahead.step, kGroupedWords * ahead.step);
      add_words<kGroupedWords>(product, word);
    }
    for (; word < product.depth; ++word) add_words<1>(product, word);
  }
};

constexpr MicroKernel grouped_bytes_kernel(const char* instruction_set) {
  MicroKernel kernel{"grouped_int8", instruction_set, kGroupedBytes, nullptr, GroupedBytesTile::run, GroupedBytesTile::kRows};
  kernel.reads_rows = true;
  return kernel;
}

}  // namespace ISA
