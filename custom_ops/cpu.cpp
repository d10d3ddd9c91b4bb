// What this CPU can run. Compiled once, for the baseline instruction set.

#include <cstdint>

#define EXPORT extern "C" __attribute__((visibility("default")))

// Raised whenever a signature changes, so that Python refuses a stale build. See briskbert/ops/abi.py.
EXPORT int64_t briskbert_interface_version() { return 5; }

// Bit 0: AVX2. Bit 1: AVX-512. Bit 2: its VNNI extension. Bit 3: its BF16 extension. Bit 4: made by Intel.
EXPORT int64_t briskbert_cpu_features() {
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  const bool bf16 = avx512 && __builtin_cpu_supports("avx512bf16");
  return avx2 | avx512 << 1 | vnni << 2 | bf16 << 3 | (__builtin_cpu_is("intel") != 0) << 4;
#else
  return 0;
#endif
}
