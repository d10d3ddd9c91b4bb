// Checks the libraries where no Python is at hand, as under an emulator:
//
//   check FOLDER REFERENCE BUILD KERNEL...
//
// compares the BUILD in the folder's libraries with the portable build in REFERENCE's. The KERNELs are the extensions
// that it must choose on this CPU. With only a FOLDER, it runs the engine's threads, which is for ThreadSanitizer.

#include "check.h"

#include <algorithm>

namespace {

int comparisons = 0, failures = 0;

template <Operands Kind>
constexpr MicroKernel kDefinition{"definition", "portable", Kind, nullptr,
                                  [](const Product& product, Prefetch) { define_product(Kind, false, product); }, 6};

void* open(const std::string& folder, const char* name) {
  void* const library = dlopen((folder + "/" + name).c_str(), RTLD_NOW);
  if (!library) std::fprintf(stderr, "%s\n", dlerror()), std::exit(2);
  return library;
}

// Returns words of the kernel's operands, as large as it takes them.
Values words_for(const MicroKernel& kernel, Index count, unsigned seed, bool is_b) {
  if (kernel.operands <= kBFloat16s) {
    Values words = noise(count, seed);
    const Values low = noise(count, seed + 1);
    for (Index at = 0; kernel.operands == kBFloat16s && at < count; ++at) {
      const uint32_t pair = (bits_of(words[at]) & 0xFFFF0000u) | bits_of(low[at]) >> 16;
      std::memcpy(&words[at], &pair, 4);
    }
    return words;
  }
  const int most = !is_b ? 127 : kernel.operands == kGroupedBytes ? 15 : kernel.operands == kSevenBitBytes ? 63 : 127;
  std::vector<int8_t> bytes;
  for (const float value : noise(4 * count, seed)) bytes.push_back(std::lround(value * most));
  Values words(count);
  std::memcpy(words.data(), bytes.data(), 4 * count);
  return words;
}

// Every buffer has exactly the size that the product needs, so AddressSanitizer sees a step past its end.
void check_product(const Build& build, const MicroKernel& kernel, Index rows, Index columns, Index depth, unsigned seed) {
  const bool transposed = seed & 1, add = seed & 2, is_float = kernel.operands <= kBFloat16s;
  const Index gap = seed & 4 && kernel.operands != kGroupedBytes ? 3 : 0, stride = columns + gap;
  const Values a = words_for(kernel, rows * depth, seed, false);
  Values b = words_for(kernel, depth * stride - gap, seed + 2, true), ours = noise(rows * stride - gap, seed), right = ours;
  Product product{rows,         columns, depth, {a.data(), transposed ? 1 : depth, transposed ? rows : 1}, b.data(), stride,
                  right.data(), stride,  add};
  define_product(kernel.operands, !kernel.left_offset, product);
  product.c = ours.data();
  build.call("multiply", &kernel, &product, b.data(), 1);
  const std::string shape = std::to_string(rows) + " x " + std::to_string(depth) + " x " + std::to_string(columns);
  if (!is_float) ours = {float(std::memcmp(ours.data(), right.data(), 4 * ours.size()) == 0)}, right = {1};
  expect_close(kernel.name + (" on " + shape), ours, right, is_float ? 2e-6 : 0);
}

}  // namespace

const MicroKernel* definition_of(const MicroKernel& kernel) {
  static constexpr const MicroKernel* kAll[] = {&kDefinition<kFloats>,        &kDefinition<kBFloat16s>,
                                                &kDefinition<kInt16s>,        &kDefinition<kBytes>,
                                                &kDefinition<kSevenBitBytes>, &kDefinition<kGroupedBytes>};
  return kAll[kernel.operands];
}

void expect_close(const std::string& what, const Values& ours, const Values& right, double tolerance) {
  double distance = 0, length = 0;
  for (size_t at = 0; at < right.size(); ++at)
    distance += std::pow(ours.at(at) - right[at], 2), length += std::pow(right[at], 2);
  __atomic_add_fetch(&comparisons, 1, __ATOMIC_RELAXED);
  if (length > 0 && distance <= tolerance * tolerance * length) return;  // Zeros or a NaN fail too.
  __atomic_add_fetch(&failures, 1, __ATOMIC_RELAXED);
  std::printf("FAILED %s: a relative error of %g, where %g is allowed\n", what.c_str(), std::sqrt(distance / length),
              tolerance);
}

void check_micro_kernels(const Build& build) {
  const Index lanes = build.call<int>("lanes"), panel = build.call<int>("panel");
  for (const MicroKernel* kernel : build.table()) {
    unsigned seed = 0;
    for (Index rows = 1; rows <= 2 * kernel->tile_rows + 1; ++rows) {
      for (Index columns = lanes; columns <= panel + lanes; columns += lanes) {
        if (kernel->operands == kGroupedBytes && columns != panel) continue;
        for (const Index depth : {1, 7, 16, 34}) check_product(build, *kernel, rows, columns, depth, seed++ * 2654435761u >> 8);
      }
    }
  }
}

int main(int count, char** words) {
  if (count == 2) check_threads({open(words[1], "libengine.so"), "portable"});
  if (count > 3) {
    const Build engine{open(words[1], "libengine.so"), words[3]};
    std::vector<std::string> chosen;
    for (const MicroKernel* kernel : engine.table()) {
      if (kernel->is_supported) chosen.push_back(kernel->name);
    }
    expect_close("the choice of extensions", {float(std::equal(chosen.begin(), chosen.end(), words + 4, words + count))}, {1},
                 0);
    check_micro_kernels(engine);
    check_engine(engine, {open(words[2], "libengine.so"), "portable"});
    check_training({open(words[1], "custom_ops.so"), words[3]}, {open(words[2], "custom_ops.so"), "portable"});
  }
  std::printf("%d of %d comparisons failed.\n", failures, comparisons);
  return failures || !comparisons;
}
