// Which builds this CPU can run. It is compiled once, for the baseline instruction set, and goes into both libraries.

#include <cstdint>

#if defined(__x86_64__)
#include <x86_instructions.h>
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))

// Raise this whenever a signature changes, so that briskbert/base/native.py refuses a stale build.
EXPORT int64_t briskbert_interface_version() { return 11; }

// From bit 0: AVX-512, AVX2, NEON, made by Intel. Each micro-kernel tests for its own extension.
EXPORT int64_t briskbert_cpu_features() {
#if defined(__x86_64__)
  return x86::has_avx512() | x86::has_avx2() << 1 | !!__builtin_cpu_is("intel") << 3;
#elif defined(__aarch64__)
  return 1 << 2;
#else
  return 0;
#endif
}
