// The dot products of AVX-512 BF16, AVX-512 VNNI and AVX-VNNI.
#pragma once

#include <x86_instructions.h>

#include "word_tile.h"

namespace ISA {

template <class Sums, Floats (*Instruction)(Floats, Floats, Floats)>
struct InstructionDot : Sums {
  static INLINE Floats dot(Floats sum, Floats a, Floats b) { return Instruction(sum, a, b); }
};

using Avx512BFloat16Dot = InstructionDot<FloatSums, x86::vdpbf16ps>;
using Avx512Int8Dot = InstructionDot<IntegerSums, x86::vpdpbusd>;
using Avx512Int16Dot = InstructionDot<IntegerSums, x86::vpdpwssd>;
using AvxInt8Dot = InstructionDot<IntegerSums, x86::vex_vpdpbusd>;
using AvxInt16Dot = InstructionDot<IntegerSums, x86::vex_vpdpwssd>;

inline bool has_avx512_bf16() { return x86::has_feature(1, 'a', 5); }
inline bool has_avx512_vnni() { return x86::has_feature(0, 'c', 11); }
inline bool has_avx_vnni() { return x86::has_feature(1, 'a', 4); }

}  // namespace ISA
