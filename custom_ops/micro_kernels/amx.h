// AMX has eight registers of 16 rows of 16 words. Four hold the sums of 32 rows and 32 columns, and two hold 16 words
// of each operand. B's words already lie as the instructions want them.
#pragma once

#include "x86.h"

namespace ISA {

struct alignas(64) TileConfig {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

template <Operands Kind>
class AmxTile {
 public:
  static constexpr Index kSide = 16;

  static bool is_supported() {
    // The engine rounds to bf16 with AVX-512 BF16 wherever a bf16 kernel has a test of the CPU.
    const bool has_type = Kind == kBytes ? x86::has_feature(0, 'd', 25) : x86::has_feature(0, 'd', 22) && has_avx512_bf16();
    return x86::has_feature(0, 'd', 24) && has_type && x86::request_tiles();
  }

  static void run(const Product& product, Prefetch ahead) {
    const bool tall = product.rows > kSide;
    configure(min(product.rows, kSide), tall ? product.rows - kSide : product.rows);
    for (Index column = 0; column < product.columns; column += 2 * kSide) {
      const bool wide = column + kSide < product.columns;
      const auto of_shape = tall   ? (wide ? block<true, true> : block<true, false>)
                            : wide ? block<false, true>
                                   : block<false, false>;
      of_shape(product, column, ahead);
    }
  }

 private:
  enum Register { kUpperLeft, kUpperRight, kLowerLeft, kLowerRight, kUpperA, kLowerA, kLeftB, kRightB };

  // The configuration belongs to the thread, and PyTorch changes it too. Loading one takes far longer than reading it.
  static void configure(Index upper_rows, Index lower_rows) {
    const uint8_t upper = upper_rows, lower = lower_rows;
    const TileConfig wanted{
        1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {upper, upper, lower, lower, upper, lower, kSide, kSide}};
    TileConfig present;
    x86::sttilecfg(&present);
    if (std::memcmp(&present, &wanted, sizeof wanted)) x86::ldtilecfg(&wanted);
  }

  template <Register Sums, Register A, Register B>
  static INLINE void dot() {
    Kind == kBytes ? x86::tdpbusd<Sums, A, B>() : x86::tdpbf16ps<Sums, A, B>();
  }

  // Adds 16 words of depth. The strides count words.
  template <bool Tall, bool Wide>
  static INLINE void add_words(const float* a, Index a_stride, const float* b, Index b_stride) {
    x86::tileloadd<kUpperA>(a, 4 * a_stride);
    x86::tileloadd<kLeftB>(b, 4 * b_stride);
    dot<kUpperLeft, kUpperA, kLeftB>();
    if (Wide) x86::tileloadd<kRightB>(b + kSide, 4 * b_stride), dot<kUpperRight, kUpperA, kRightB>();
    if (Tall) x86::tileloadd<kLowerA>(a + kSide * a_stride, 4 * a_stride), dot<kLowerLeft, kLowerA, kLeftB>();
    if (Tall && Wide) dot<kLowerRight, kLowerA, kRightB>();
  }

  // Calls body(register, its place in C) for each register of sums that the block uses.
  template <bool Tall, bool Wide, class Body>
  static INLINE void for_sums(float* c, Index c_stride, Body body) {
    body(std::integral_constant<int, kUpperLeft>{}, c);
    if (Wide) body(std::integral_constant<int, kUpperRight>{}, c + kSide);
    if (Tall) body(std::integral_constant<int, kLowerLeft>{}, c + kSide * c_stride);
    if (Tall && Wide) body(std::integral_constant<int, kLowerRight>{}, c + kSide * c_stride + kSide);
  }

  template <bool Tall, bool Wide>
  static void block(const Product& given, Index column, Prefetch ahead) {
    const Product product = given;  // a copy that the instructions cannot alias, so its fields stay in registers
    const float *const a = product.a.data, *const b = product.b + column;
    const Index a_stride = product.a.row_stride, b_stride = product.b_stride, c_bytes = 4 * product.c_stride;
    for_sums<Tall, Wide>(product.c + column, product.c_stride, [&](auto sums, float* c) LAMBDA_INLINE {
      product.add ? x86::tileloadd<decltype(sums)::value>(c, c_bytes) : x86::tilezero<decltype(sums)::value>();
    });
    // Each of a panel's two blocks fetches half of the tile's share.
    const Index share = ahead.step / 2, start = column ? share * product.depth : 0;
    Index word = 0;
    for (; word + kSide <= product.depth; word += kSide) {
      add_words<Tall, Wide>(a + word, a_stride, b + word * b_stride, b_stride);
      prefetch_far(reinterpret_cast<const char*>(ahead.address), start + word * share, kSide * share);
    }
    if (const int rest = product.depth - word) {  // The last words are copied, with zeros after them.
      alignas(64) float a_rest[2 * kSide * kSide], b_rest[kSide * 2 * kSide];
      for (Index row = 0; row < product.rows; ++row) store(a_rest + row * kSide, load(a + row * a_stride + word, rest));
      for (Index line = 0; line < kSide; ++line) {
        for (Index at = 0; at < (1 + Wide) * kSide; at += kSide) {
          store(b_rest + line * 2 * kSide + at, line < rest ? load(b + (word + line) * b_stride + at) : Floats{});
        }
      }
      add_words<Tall, Wide>(a_rest, kSide, b_rest, 2 * kSide);
    }
    for_sums<Tall, Wide>(product.c + column, product.c_stride,
                         [&](auto sums, float* c) LAMBDA_INLINE { x86::tilestored<decltype(sums)::value>(c, c_bytes); });
  }
};

// Every CPU with AMX has 2 MB of L2 cache for each core, and multiplies so quickly that a panel should serve many rows.
template <Operands Kind>
constexpr MicroKernel amx_kernel(const char* name) {
  using Tile = AmxTile<Kind>;
  MicroKernel kernel{name, "amx", Kind, Tile::is_supported, Tile::run, 2 * Tile::kSide, Tile::kSide, kMostBlockRows};
  kernel.reads_rows = true;
  return kernel;
}

}  // namespace ISA
