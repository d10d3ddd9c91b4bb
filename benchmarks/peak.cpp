// Prints the GOP/s of the engine's multiply-and-add instructions on registers alone, on all cores: fp32, bf16, int8.

#include <omp.h>

#include <cstdio>

#include "../custom_ops/dot.h"

using namespace ISA;

struct WideningInt8Dot : Int8Dot {
  static INLINE Floats dot(Floats sum, Floats a, Floats b) {
    Shorts part{};
#pragma GCC unroll 4
    for (int word = 0; word < kWords; ++word) {
      asm volatile("" : "+v"(a));
      part += pairs(a, b);
    }
    return add(sum, widen(part));
  }
};

template <class Dot, int kChains = 12>
double peak(int values_in_a_word) {
  constexpr int kRounds = 2'000'000;
  double best = 0;
  for (int attempt = 0; attempt < 20; ++attempt) {
    const double started = omp_get_wtime();
#pragma omp parallel
    {
      Floats sums[kChains] = {}, a{}, b{};
      for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
        for (Floats& sum : sums) {
          asm volatile("" : "+v"(a), "+v"(b), "+v"(sum));  // so that no product is hoisted or shared
          sum = Dot::dot(sum, a, b);
        }
      }
    }
    const double operations = 2.0 * kChains * kRounds * kLanes * values_in_a_word * omp_get_max_threads();
    best = max(best, operations / (omp_get_wtime() - started) / 1e9);
  }
  return best;
}

int main() {
  double bf16 = peak<BFloat16Dot>(2), int8 = peak<WideningInt8Dot, 8>(4 * Int8Dot::kWords);
#if defined(__AVX512BF16__)
  bf16 = peak<HardwareBFloat16Dot>(2);
#endif
#if defined(__AVX512VNNI__)
  int8 = peak<HardwareInt8Dot>(4);
#endif
  std::printf("%f %f %f\n", peak<FloatDot>(1), bf16, int8);
}
