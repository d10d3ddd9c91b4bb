// What the parts of check.cpp share. They take only the structs from custom_ops/, and call the libraries by name.
#pragma once

#include <dlfcn.h>

#include <cmath>
#include <cstdio>
#include <random>
#include <string>
#include <type_traits>
#include <vector>

#include "../../custom_ops/micro_kernel.h"

using namespace ISA;
using Values = std::vector<float>;

// One instruction set's functions in one library.
struct Build {
  void* library;
  std::string name;

  template <class Result = void, class... Arguments>
  Result call(const std::string& function, Arguments... arguments) const {
    void* const address = dlsym(library, ("briskbert_" + name + "_" + function).c_str());
    if (!address) std::fprintf(stderr, "%s\n", dlerror()), std::exit(2);
    return reinterpret_cast<Result (*)(Passed<Arguments>...)>(address)(arguments...);
  }

  // Returns the micro-kernels that this CPU runs.
  std::vector<const MicroKernel*> table() const {
    std::vector<const MicroKernel*> kernels;
    for (Index index = 0; const auto* kernel = call<const MicroKernel*>("micro_kernel", index); ++index) {
      if (!kernel->is_supported || kernel->is_supported()) kernels.push_back(kernel);
    }
    return kernels;
  }

  const MicroKernel* floats() const {
    for (const MicroKernel* kernel : table()) {
      if (kernel->operands == kFloats) return kernel;
    }
    return nullptr;
  }

 private:
  template <class T>
  using Passed = std::conditional_t<std::is_integral_v<T>, int64_t, T>;
};

// The same seed gives the same values.
inline Values noise(Index count, unsigned seed, float size = 1) {
  std::minstd_rand random(seed * 7919 + 1);
  Values values(count);
  for (float& value : values) value = size * (random() % 20001 / 10000.f - 1);
  return values;
}

inline float from_bf16(uint32_t half) {
  float value;
  half <<= 16;
  std::memcpy(&value, &half, 4);
  return value;
}

inline uint32_t bits_of(float word) {
  uint32_t bits;
  std::memcpy(&bits, &word, 4);
  return bits;
}

// The definition of a product, one value at a time. Integers are summed with wrapping, as in the instructions.
inline void define_product(Operands operands, bool is_signed, const Product& product) {
  for (Index row = 0; row < product.rows; ++row) {
    for (Index column = 0; column < product.columns; ++column) {
      float& result = product.c[row * product.c_stride + column];
      float sum = product.add && operands <= kBFloat16s ? result : 0;
      uint32_t total = product.add ? bits_of(result) : 0;
      for (Index k = 0; k < product.depth; ++k) {
        const float left = product.a.data[row * product.a.row_stride + k * product.a.depth_stride];
        const float right = product.b[k * product.b_stride + column];
        const uint32_t a = bits_of(left), b = bits_of(right);
        if (operands == kFloats) sum += left * right;
        for (int at = 0; operands == kBFloat16s && at < 32; at += 16) sum += from_bf16(a >> at) * from_bf16(b >> at);
        for (int at = 0; operands == kInt16s && at < 32; at += 16) total += int16_t(a >> at) * int16_t(b >> at);
        for (int at = 0; operands >= kBytes && at < 32; at += 8)
          total += (is_signed ? int8_t(a >> at) : uint8_t(a >> at)) * int8_t(b >> at);
      }
      operands <= kBFloat16s ? std::memcpy(&result, &sum, 4) : std::memcpy(&result, &total, 4);
    }
  }
}

// Returns a micro-kernel that is the definition, with which the portable build has the arithmetic of any other.
const MicroKernel* definition_of(const MicroKernel& kernel);

// Counts a failure unless the distance between the two, relative to the second's length, is within the tolerance.
void expect_close(const std::string& what, const Values& ours, const Values& right, double tolerance);

void check_micro_kernels(const Build& build);
void check_training(const Build& build, const Build& portable);
void check_engine(const Build& build, const Build& portable);
void check_threads(const Build& build);
