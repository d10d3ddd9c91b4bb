// The micro-kernels of this build. Of those that can multiply the same operands, the quickest comes first. The
// entries of one instruction set stand together, before those of the slower sets.

#include "../multiply.h"
#include "plain.h"

#if defined(BUILD_avx512) && defined(ASSEMBLES_AMX)
#include "amx.h"
#elif defined(BUILD_avx512) || defined(BUILD_avx2)
#include "x86.h"
#elif defined(BUILD_neon)
#include "arm.h"
#endif

#define TEXT(name) #name
#define TEXT_OF(name) TEXT(name)

namespace ISA {
namespace {

constexpr const char* kBuild = TEXT_OF(ISA);

constexpr MicroKernel kTable[] = {
#if defined(BUILD_avx512) && defined(ASSEMBLES_AMX)
    amx_kernel<kBytes>("amx_int8"),
    amx_kernel<kBFloat16s>("amx_bf16"),
#endif
#if defined(BUILD_avx512)
    word_kernel<Avx512Int8Dot>("vnni", kBuild, kBytes, has_avx512_vnni),
    word_kernel<Avx512Int16Dot>("vnni_int16", kBuild, kInt16s, has_avx512_vnni),
    word_kernel<Avx512BFloat16Dot>("bf16", kBuild, kBFloat16s, has_avx512_bf16),
#endif
#if defined(BUILD_avx2) && defined(ASSEMBLES_AVX_VNNI)
    word_kernel<AvxInt8Dot>("vnni", "avx_vnni", kBytes, has_avx_vnni),
    word_kernel<AvxInt16Dot>("vnni_int16", "avx_vnni", kInt16s, has_avx_vnni),
#endif
#if defined(BUILD_avx512) || defined(BUILD_avx2)
    word_kernel<Int16Dot>("int16", kBuild, kInt16s),
#endif
#if defined(BUILD_neon) && defined(ASSEMBLES_MMLA) && defined(__linux__)
    pair_kernel<Smmla>("smmla", kBytes, has_smmla),
    pair_kernel<Bfmmla>("bfmmla", kBFloat16s, has_bfmmla),
#endif
#if defined(BUILD_neon)
    word_kernel<SignedInt8Dot>("sdot", kBuild, kBytes, has_sdot, 0),
    word_kernel<NeonFloatDot>("fp32", kBuild, kFloats),
#else
    word_kernel<FloatDot>("fp32", kBuild, kFloats),
#endif
    word_kernel<WidenedBFloat16Dot>("widened_bf16", kBuild, kBFloat16s),
    word_kernel<SevenBitDot>("seven_bit_int8", kBuild, kSevenBitBytes),
    grouped_bytes_kernel(kBuild),
};

}  // namespace

KERNEL(int, lanes)() { return kLanes; }
KERNEL(int, panel)() { return kPanel; }

// Returns null after the last one.
KERNEL(const MicroKernel*, micro_kernel)(Index index) {
  return index < Index{sizeof kTable / sizeof *kTable} ? kTable + index : nullptr;
}

// Packs B and computes the product so many times. This lets a test or a benchmark reach one micro-kernel by itself.
KERNEL(void, multiply)(const MicroKernel* kernel, const Product* product, float* b, Index times) {
  pack_for(*kernel, b, product->depth, product->columns, product->b_stride);
  while (times--) multiply(*kernel, *product, b);
}

MIRRORED(MicroKernel)
MIRRORED(Product)

}  // namespace ISA
