// Multiply-and-add on 32-bit words: a word holds one float, two bf16 or four int8 along the depth. So one register
// tile serves every type. Words and sums travel as `Floats`, whatever their bits mean.
#pragma once

#include "vector.h"

namespace ISA {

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
// multiplying. So the pairs of kWords words are added up first; briskbert/ops/quantization.py makes sure that they fit.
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
  static INLINE Floats add(Floats a, Floats b) { return (Floats)((Ints)a + (Ints)b); }
};

#if defined(__AVX512F__)
// In assembly, so that the rest of the AVX-512 build runs on CPUs without these two extensions.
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
#endif

}  // namespace ISA
