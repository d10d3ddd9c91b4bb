// The thin vector layer. Kernels are written once over `Floats`, whose width follows the instruction set.
//
// Everything lives in the namespace ISA, and kernels use no inline function of the standard library: the linker keeps
// one copy of such a function, and it might be the one compiled for AVX-512.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

// The Makefile defines BUILD_avx2 and so on for each build, and USES_AVX2 and so on where it may use those intrinsics.
#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(USES_NEON)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define LAMBDA_INLINE __attribute__((always_inline))
#define PASTE_NAME(isa, name) briskbert_##isa##_##name
#define KERNEL_NAME(isa, name) PASTE_NAME(isa, name)
// KERNEL(void, attention) exports briskbert_avx2_attention, and so on.
#define KERNEL(result, name) extern "C" __attribute__((visibility("default"))) result KERNEL_NAME(ISA, name)
// Exports the size of a struct that Python mirrors, which briskbert/base/native.py compares on loading.
#define MIRRORED(Struct) KERNEL(int, size_of_##Struct)() { return sizeof(Struct); }
namespace ISA {

#if defined(BUILD_avx512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(BUILD_avx2)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Index = int64_t;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

struct BFloat16 {
  uint16_t bits;
};

constexpr float kInfinity = __builtin_inff();

template <class T>
INLINE T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
INLINE T max(T a, T b) {
  return b > a ? b : a;
}
INLINE Index divide_up(Index count, Index size) { return (count + size - 1) / size; }
INLINE Index round_up(Index count, Index size) { return divide_up(count, size) * size; }

// Subtracting zero broadcasts, and unlike adding zero it changes no value, so it compiles to nothing.
INLINE Floats splat(float value) { return value - Floats{}; }

using LaneSequence = std::make_integer_sequence<int, kLanes>;

template <int... Lane>
INLINE Ints lane_numbers(std::integer_sequence<int, Lane...>) {
  return Ints{Lane...};
}
INLINE Ints lane_numbers() { return lane_numbers(LaneSequence{}); }

// `value` in the first `count` lanes, and `fill` in the rest.
INLINE Floats first(Floats value, int count, float fill = 0) {
  return count == kLanes ? value : lane_numbers() < count ? value : splat(fill);
}

// Loads and stores touch only `count` elements, at any alignment. The other lanes load as zero.
template <class Vector, class T>
INLINE Vector load_lanes(const T* from, int count) {
  Vector value{};
  if (count == kLanes) {
    std::memcpy(&value, from, sizeof value);
#if defined(USES_AVX512)
  } else if constexpr (sizeof(T) == 4) {
    value = (Vector)_mm512_maskz_loadu_epi32((1u << count) - 1, from);
  } else if constexpr (sizeof(T) == 2) {
    value = (Vector)_mm256_maskz_loadu_epi16((1u << count) - 1, from);
#endif
  } else {
    Vector part{};  // a copy of unknown size needs memory, which `value` is spared on the usual path
    std::memcpy(&part, from, count * sizeof(T));
    value = part;
  }
  return value;
}

template <class Vector, class T>
INLINE void store_lanes(T* to, Vector value, int count) {
  if (count == kLanes) {
    std::memcpy(static_cast<void*>(to), &value, sizeof value);
#if defined(USES_AVX512)
  } else if constexpr (sizeof(T) == 4) {
    _mm512_mask_storeu_epi32(to, (1u << count) - 1, (__m512i)value);
  } else if constexpr (sizeof(T) == 2) {
    _mm256_mask_storeu_epi16(to, (1u << count) - 1, (__m256i)value);
#endif
  } else {
    const Vector part = value;
    std::memcpy(static_cast<void*>(to), &part, count * sizeof(T));
  }
}

// The compiler would convert these in pieces.
#if defined(USES_AVX512)
INLINE Bits widen(Halves halves) { return (Bits)_mm512_maskz_cvtepu16_epi32(0xFFFF, (__m256i)halves); }
INLINE Bits widen(Bytes bytes) { return (Bits)_mm512_maskz_cvtepu8_epi32(0xFFFF, (__m128i)bytes); }
INLINE Halves low_halves(Bits bits) { return (Halves)_mm512_maskz_cvtepi32_epi16(0xFFFF, (__m512i)bits); }
INLINE Bytes low_bytes(Bits bits) { return (Bytes)_mm512_maskz_cvtepi32_epi8(0xFFFF, (__m512i)bits); }
#elif defined(USES_AVX2)
INLINE Bits widen(Halves halves) { return (Bits)_mm256_cvtepu16_epi32((__m128i)halves); }
INLINE Bits widen(Bytes bytes) { return (Bits)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)bytes)); }
INLINE Halves low_halves(Bits bits) {
  const __m256i parts = _mm256_shuffle_epi8((__m256i)bits, _mm256_set1_epi64x(0x0D0C090805040100));
  return (Halves)_mm256_castsi256_si128(_mm256_permute4x64_epi64(parts, 0x08));
}
INLINE Bytes low_bytes(Bits bits) {
  const __m256i parts = _mm256_shuffle_epi8((__m256i)bits, _mm256_set1_epi32(0x0C080400));
  return (Bytes)_mm_cvtsi128_si64(_mm_unpacklo_epi32(_mm256_castsi256_si128(parts), _mm256_extracti128_si256(parts, 1)));
}
#elif defined(USES_NEON)
INLINE Bits widen(Halves halves) { return vmovl_u16(halves); }
INLINE Bits widen(Bytes bytes) { return vmovl_u16(vget_low_u16(vmovl_u8((uint8x8_t)vdup_n_u32((uint32_t)bytes)))); }
INLINE Halves low_halves(Bits bits) { return vmovn_u32(bits); }
INLINE Bytes low_bytes(Bits bits) {
  return (Bytes)((uint32x2_t)vqtbl1_u8((uint8x16_t)bits, (uint8x8_t)vdup_n_u32(0x0C080400)))[0];
}
#else
INLINE Bits widen(Halves halves) { return __builtin_convertvector(halves, Bits); }
INLINE Bits widen(Bytes bytes) { return __builtin_convertvector(bytes, Bits); }
INLINE Halves low_halves(Bits bits) { return __builtin_convertvector(bits, Halves); }
INLINE Bytes low_bytes(Bits bits) { return __builtin_convertvector(bits, Bytes); }
#endif

INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }

INLINE Floats load(const float* from, int count = kLanes) { return load_lanes<Floats>(from, count); }
INLINE Floats load(const BFloat16* from, int count = kLanes) {
  return (Floats)(widen(load_lanes<Halves>(from, count)) << 16);
}

INLINE void store(float* to, Floats value, int count = kLanes) { store_lanes(to, value, count); }
// bf16 in each lane's low half. `rounding` is added to the 16 bits that are cut off.
INLINE Bits bfloat16_bits(Floats value, Bits rounding) {
  return value == value ? ((Bits)value + rounding) >> 16 : Bits{} + 0x7FC0;
}
// Rounds to nearest, with ties to even.
INLINE Bits bfloat16_bits(Floats value) { return bfloat16_bits(value, 0x7FFF + ((Bits)value >> 16 & 1)); }

INLINE void store_rounded(BFloat16* to, Floats value, Bits rounding, int count) {
  store_lanes(to, low_halves(bfloat16_bits(value, rounding)), count);
}
INLINE void store(BFloat16* to, Floats value, int count = kLanes) {
  store_lanes(to, low_halves(bfloat16_bits(value)), count);
}

// The first and the second of the two bf16 in each word.
INLINE Floats low_bf16(Floats pair) { return (Floats)((Bits)pair << 16); }
INLINE Floats high_bf16(Floats pair) { return (Floats)((Bits)pair & 0xFFFF0000u); }

// For code that runs only on a CPU that multiplies bf16. With AVX-512 it then rounds in one instruction.
struct HardwareBFloat16 : BFloat16 {};
#if defined(USES_AVX512)
INLINE void store(HardwareBFloat16* to, Floats value, int count = kLanes) {
  Halves halves;
  asm("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(value));
  store_lanes(to, halves, count);
}
#endif

// Adds a vector that may be null, such as a bias.
INLINE Floats plus(Floats value, const float* vector, Index at, int count) {
  return vector ? value + load(vector + at, count) : value;
}
INLINE void add_to(float* to, Floats value, int count = kLanes) { store(to, load(to, count) + value, count); }

// Calls body(index, count) over `size` elements. The count is a constant on all but the last call.
template <class Body>
INLINE void for_lanes(Index size, Body body) {
  Index index = 0;
  for (; index + kLanes <= size; index += kLanes) body(index, kLanes);
  if (index < size) body(index, static_cast<int>(size - index));
}

// Lanes of a and b in turn, starting at lane Start of each.
template <int Start, int... Lane>
INLINE Floats interleave(Floats a, Floats b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (Start + Lane / 2 + Lane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Ints{(Start + Lane / 2 + Lane % 2 * kLanes)...});
#endif
}

// Interleaving a list's halves rotates the bits of each element's index; log2(lanes) rotations swap row and column.
INLINE void transpose(Floats (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int width = 1; width < kLanes; width *= 2) {
    Floats mixed[kLanes];
#pragma GCC unroll 8
    for (int row = 0; row < kLanes / 2; ++row) {
      mixed[2 * row] = interleave<0>(rows[row], rows[row + kLanes / 2], LaneSequence{});
      mixed[2 * row + 1] = interleave<kLanes / 2>(rows[row], rows[row + kLanes / 2], LaneSequence{});
    }
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row) rows[row] = mixed[row];
  }
}

template <class Combine>
INLINE float reduce(Floats value, Combine combine) {
#pragma GCC unroll 4
  for (int width = 1; width < kLanes; width *= 2) {
    value = combine(interleave<0>(value, value, LaneSequence{}), interleave<kLanes / 2>(value, value, LaneSequence{}));
  }
  return value[0];
}

// The compiler would compare and blend. Like the templates, these give NaN if `a` is NaN.
#if defined(USES_AVX512)
INLINE Floats min(Floats a, Floats b) { return _mm512_maskz_min_ps(0xFFFF, b, a); }
INLINE Floats max(Floats a, Floats b) { return _mm512_maskz_max_ps(0xFFFF, b, a); }
#elif defined(USES_AVX2)
INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(b, a); }
INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(b, a); }
#elif defined(USES_NEON)
INLINE Floats min(Floats a, Floats b) { return vminq_f32(a, b); }
INLINE Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
#endif

INLINE float sum_of(Floats value) {
  return reduce(value, [](Floats a, Floats b) LAMBDA_INLINE { return a + b; });
}
INLINE float max_of(Floats value) {
  return reduce(value, [](Floats a, Floats b) LAMBDA_INLINE { return max(a, b); });
}

INLINE Floats abs(Floats value) { return (Floats)((Bits)value & 0x7FFFFFFF); }

INLINE Floats sqrt(Floats value) {
#if defined(USES_AVX512)
  return _mm512_maskz_sqrt_ps(0xFFFF, value);
#elif defined(USES_AVX2)
  return _mm256_sqrt_ps(value);
#elif defined(USES_NEON)
  return vsqrtq_f32(value);
#else
  for (int lane = 0; lane < kLanes; ++lane) value[lane] = __builtin_sqrtf(value[lane]);
  return value;
#endif
}

// Adding this leaves a float's nearest integer in the low bits of its mantissa.
constexpr float kRoundingShift = 0x1.8p23f;

// This is right to about 2 ulp, and NaN stays NaN. It is exactly 0 below -60: softmax's tails would otherwise become
// denormal gradients, which slow the matrix products that follow a hundredfold.
INLINE Floats exp(Floats x) {
  const Floats bounded = min(x, splat(88));
  const Floats shifted = bounded * 1.44269504f + kRoundingShift;
  const Floats power = shifted - kRoundingShift;
  const Floats r = bounded - power * 0.693359375f + power * 2.12194440e-4f;  // ln 2 in two parts; |r| <= 0.35
  const Floats series = 1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
  return x < -60 ? Floats{} : series * (Floats)(((Bits)shifted + 127) << 23);
}

// 2 to the power x, for x up to 0, to within 0.01%: enough for a result that is rounded to 16 bits.
INLINE Floats rough_exp2(Floats x) {
  const Floats shifted = x + (kRoundingShift + 127), r = x - (shifted - (kRoundingShift + 127));
  const Floats series = 0.99992807f + r * (0.69326099f + r * (0.24261112f + r * 0.05517167f));
  return x < -86 ? Floats{} : series * (Floats)((Bits)shifted << 23);
}

// Fetches memory that the hardware cannot see coming. `ahead` may lead past a tensor's end, which does no harm.
template <class T>
INLINE void prefetch(const T* from, Index ahead, Index count) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(from) + ahead * sizeof(T);
  for (Index at = 0; at < count * Index{sizeof(T)}; at += 64) __builtin_prefetch(reinterpret_cast<const void*>(start + at));
}

// Does the same for memory that is needed later, which should not crowd the nearest cache until then.
template <class T>
INLINE void prefetch_far(const T* from, Index ahead, Index count) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(from) + ahead * sizeof(T);
  for (Index at = 0; at < count * Index{sizeof(T)}; at += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(start + at), 0, 2);
}

// How Python names a tensor's type.
enum Type : int64_t { kFloat32 = 0, kBFloat16 = 1 };

// Calls body(float{}) or body(BFloat16{}).
template <class Body>
INLINE void with_type(Type type, Body body) {
  type == kFloat32 ? body(float{}) : body(BFloat16{});
}

template <class Body>
INLINE void with_types(Type one, Type other, Body body) {
  with_type(one, [&](auto one_tag) { with_type(other, [&](auto other_tag) { body(one_tag, other_tag); }); });
}

}  // namespace ISA
