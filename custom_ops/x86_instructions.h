// What x86 CPUs have beyond the instruction sets of the builds, and how to ask for it. The instructions are in assembly,
// so that the rest of each build runs without them. tests/native/software/ has this header's twin in plain C++.
#pragma once

#include <cpuid.h>

#include <cstdint>

#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

#define X86_INLINE static inline __attribute__((always_inline))

namespace x86 {

X86_INLINE bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

X86_INLINE bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

// Reads one bit of CPUID's leaf 7, from eax, ebx, ecx or edx. Older compilers have no names for these features.
X86_INLINE bool has_feature(unsigned subleaf, char name, int bit) {
  unsigned values[4] = {};
  return __get_cpuid_count(7, subleaf, values, values + 1, values + 2, values + 3) && values[name - 'a'] >> bit & 1;
}

// Asks Linux to let this process use AMX's registers, without which their first use is a SIGILL. It refuses if it does
// not manage them, or if a signal stack is too small for them.
X86_INLINE bool request_tiles() {
#if defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

#define X86_DOT(name, assembly, kind)                                        \
  template <class Vector>                                                    \
  X86_INLINE Vector name(Vector sum, Vector a, Vector b) {                   \
    asm volatile(assembly " %2, %1, %0" : "+" kind(sum) : kind(a), kind(b)); \
    return sum;                                                              \
  }
X86_DOT(vdpbf16ps, "vdpbf16ps", "v")
X86_DOT(vpdpbusd, "vpdpbusd", "v")
X86_DOT(vpdpwssd, "vpdpwssd", "v")
X86_DOT(vex_vpdpbusd, "%{vex%} vpdpbusd", "x")
X86_DOT(vex_vpdpwssd, "%{vex%} vpdpwssd", "x")
#undef X86_DOT

// The compilers' own intrinsics for these do not tell the optimizer which memory they touch.
X86_INLINE void ldtilecfg(const void* config) { asm volatile("ldtilecfg (%0)" : : "r"(config) : "memory"); }
X86_INLINE void sttilecfg(void* config) { asm volatile("sttilecfg (%0)" : : "r"(config) : "memory"); }

template <int Tile>
X86_INLINE void tilezero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}
template <int Tile>
X86_INLINE void tileloadd(const void* from, int64_t stride) {
  asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(Tile), "r"(from), "r"(stride) : "memory");
}
template <int Tile>
X86_INLINE void tilestored(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(Tile), "r"(to), "r"(stride) : "memory");
}
template <int Sums, int A, int B>
X86_INLINE void tdpbusd() {
  asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(A), "i"(B));
}
template <int Sums, int A, int B>
X86_INLINE void tdpbf16ps() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(A), "i"(B));
}

}  // namespace x86
