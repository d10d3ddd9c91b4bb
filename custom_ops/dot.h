// Multiply-and-add on 32-bit words: a word holds one float, two bf16 or four int8 along the depth. So one register
// tile serves every type. Words and sums travel as `Floats`, whatever their bits mean.
#pragma once

#include "vector.h"

namespace ISA {

// The number of values in a word.
enum Precision : int64_t { kFloatWords = 1, kBFloat16Words = 2, kInt8Words = 4 };

struct FloatDot {
  static INLINE Floats dot(Floats sum, Floats a, Floats b) { return sum + a * b; }
  static INLINE Floats add(Floats a, Floats b) { return a + b; }
};

struct BFloat16Dot : FloatDot {
  static INLINE Floats dot(Floats sum, Floats a, Floats b) {
    const auto low = [](Floats pair) LAMBDA_INLINE { return (Floats)((Bits)pair << 16); };
    const auto high = [](Floats pair) LAMBDA_INLINE { return (Floats)((Bits)pair & 0xFFFF0000u); };
    return sum + high(a) * high(b) + low(a) * low(b);
  }
};

// `a` is unsigned and `b` signed. Without VNNI, products come in pairs of 16 bits, and widening them costs as much as
// multiplying. `dot` needs one operand to have 7 bits, so that a pair fits. The engine first adds up the pairs of
// kWords words; briskbert/ops/quantization.py makes sure that those fit.
struct Int8Dot {
  static constexpr int kWords = 4;
  using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));

  static INLINE Shorts pairs(Floats a, Floats b) {
#if defined(__AVX512F__)
    return (Shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
    return (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
#else
    using Unsigned = uint16_t __attribute__((vector_size(4 * kLanes)));
    return (Shorts)((Unsigned)a & 255) * ((Shorts)((Unsigned)b << 8) >> 8) + (Shorts)((Unsigned)a >> 8) * ((Shorts)b >> 8);
#endif
  }
  static INLINE Floats widen(Shorts sums) {
#if defined(__AVX512F__)
    return (Floats)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1));
#elif defined(__AVX2__)
    return (Floats)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
#else
    return (Floats)(((Ints)((Bits)sums << 16) >> 16) + ((Ints)sums >> 16));
#endif
  }
  static INLINE Floats add(Floats a, Floats b) { return (Floats)((Bits)a + (Bits)b); }
  static INLINE Floats dot(Floats sum, Floats a, Floats b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    // A tile leaves one register free, so the ones must be read from memory.
    static const Shorts kOnes = Shorts{} + 1;
    Floats part;
    asm("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
        : "+x"(sum), "=&x"(part)
        : "x"(a), "x"(b), "m"(kOnes));
    return sum;
#else
    return add(sum, widen(pairs(a, b)));
#endif
  }
};

// In assembly, so that the rest of each build runs on CPUs without these extensions.
#if defined(__AVX512F__)
struct HardwareBFloat16Dot : BFloat16Dot {
  static INLINE Floats dot(Floats sum, Floats a, Floats b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};

struct HardwareInt8Dot : Int8Dot {
  static INLINE Floats dot(Floats sum, Floats a, Floats b) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};
#elif defined(__AVX2__) && defined(ASSEMBLES_AVX_VNNI)
using HardwareBFloat16Dot = BFloat16Dot;

struct HardwareInt8Dot : Int8Dot {
  static INLINE Floats dot(Floats sum, Floats a, Floats b) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
  }
};
#else
using HardwareBFloat16Dot = BFloat16Dot;
using HardwareInt8Dot = Int8Dot;
#endif

}  // namespace ISA
