// custom_ops/x86_instructions.h in plain C++, so that any CPU with AVX2 can run the kernels for VNNI, BF16 and AMX.
// It follows the instruction reference of Intel's Software Developer's Manual, and aborts wherever a CPU would fault.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>

// The instructions only do arithmetic on their own copies, which the sanitizers would slow down tenfold.
#define ARITHMETIC __attribute__((noinline, no_sanitize("address", "undefined"), optimize("O3")))

namespace x86 {

inline bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
inline bool has_avx512() { return has_avx2(); }
inline bool has_feature(unsigned, char, int) { return true; }

inline bool tiles_are_granted = false;

inline bool request_tiles() { return tiles_are_granted = !std::getenv("SOFTWARE_REFUSES_TILES"); }

inline void require(bool holds, const char* fault) {
  if (holds) return;
  std::fprintf(stderr, "The CPU would fault: %s.\n", fault);
  std::abort();
}

template <int Lanes>
struct Lane {
  typedef float Floats __attribute__((vector_size(4 * Lanes)));
  typedef int32_t Ints __attribute__((vector_size(4 * Lanes)));
  typedef uint32_t Bits __attribute__((vector_size(4 * Lanes)));
};

// The dot products of one word in each lane. Denormals are flushed by the callers' own mode.
template <class Vector>
ARITHMETIC Vector vdpbf16ps(Vector sum, Vector a, Vector b) {
  using Bits = typename Lane<sizeof(Vector) / 4>::Bits;
  sum += (Vector)((Bits)a & 0xFFFF0000u) * (Vector)((Bits)b & 0xFFFF0000u);
  return sum + (Vector)((Bits)a << 16) * (Vector)((Bits)b << 16);
}

template <class Vector>
ARITHMETIC Vector vpdpbusd(Vector sum, Vector a, Vector b) {
  using Bits = typename Lane<sizeof(Vector) / 4>::Bits;
  using Ints = typename Lane<sizeof(Vector) / 4>::Ints;
  Bits total = (Bits)sum;
  for (int shift = 0; shift < 32; shift += 8) total += ((Bits)a << shift >> 24) * (Bits)((Ints)((Bits)b << shift) >> 24);
  return (Vector)total;
}

template <class Vector>
ARITHMETIC Vector vpdpwssd(Vector sum, Vector a, Vector b) {
  using Bits = typename Lane<sizeof(Vector) / 4>::Bits;
  using Ints = typename Lane<sizeof(Vector) / 4>::Ints;
  Bits total = (Bits)sum;
  for (int shift = 0; shift < 32; shift += 16)
    total += (Bits)((Ints)((Bits)a << shift) >> 16) * (Bits)((Ints)((Bits)b << shift) >> 16);
  return (Vector)total;
}

template <class Vector>
Vector vex_vpdpbusd(Vector sum, Vector a, Vector b) {
  return vpdpbusd(sum, a, b);
}
template <class Vector>
Vector vex_vpdpwssd(Vector sum, Vector a, Vector b) {
  return vpdpwssd(sum, a, b);
}

// A thread's tile registers. The 64 bytes of the configuration are the palette, the starting row, 14 reserved bytes,
// 16 widths of two bytes, and 16 heights of one. Palette 1 has 8 tiles of up to 16 rows of 64 bytes.
struct Tiles {
  uint8_t config[64];
  uint32_t words[8][16][16];

  int bytes(int tile) const { return config[16 + 2 * tile] | config[17 + 2 * tile] << 8; }
  int rows(int tile) const { return config[48 + tile]; }

  void check(int tile) const {
    require(tiles_are_granted, "Linux has not granted the tiles");
    require(config[0] == 1, "this thread has no tile configuration");
    require(tile < 8 && rows(tile) > 0, "the tile is not configured");
    require(bytes(tile) % 4 == 0, "the tile's rows are not whole words");
  }
};

inline thread_local Tiles tiles{};

inline void ldtilecfg(const void* config) {
  tiles = {};
  std::memcpy(tiles.config, config, 64);
  require(tiles.config[0] == 1, "only palette 1 has tiles");
  for (int at = 1; at < 16; ++at) require(!tiles.config[at], "the starting row or a reserved byte is not 0");
  for (int tile = 0; tile < 16; ++tile) {
    require(tiles.bytes(tile) <= (tile < 8 ? 64 : 0) && tiles.rows(tile) <= (tile < 8 ? 16 : 0), "a tile is too large");
    require(!tiles.bytes(tile) == !tiles.rows(tile), "a tile has rows or columns, but not both");
  }
}

inline void sttilecfg(void* config) { std::memcpy(config, tiles.config, 64); }

template <int Tile>
void tilezero() {
  tiles.check(Tile);
  std::memset(tiles.words[Tile], 0, sizeof tiles.words[Tile]);
}

template <int Tile>
void tileloadd(const void* from, int64_t stride) {
  tilezero<Tile>();
  for (int row = 0; row < tiles.rows(Tile); ++row) {
    std::memcpy(tiles.words[Tile][row], static_cast<const char*>(from) + row * stride, tiles.bytes(Tile));
  }
}

template <int Tile>
void tilestored(void* to, int64_t stride) {
  tiles.check(Tile);
  for (int row = 0; row < tiles.rows(Tile); ++row) {
    std::memcpy(static_cast<char*>(to) + row * stride, tiles.words[Tile][row], tiles.bytes(Tile));
  }
}

// In bf16, the first and the second values of the words are summed apart, and then added to the tile.
template <bool BFloat16>
ARITHMETIC void multiply_tiles(int sums, int a, int b) {
  using Floats = Lane<16>::Floats;
  using Bits = Lane<16>::Bits;
  Tiles& own = tiles;
  for (int tile : {sums, a, b}) own.check(tile);
  require(sums != a && sums != b && a != b, "a product needs three different tiles");
  require(own.rows(sums) == own.rows(a) && own.bytes(sums) == own.bytes(b) && own.bytes(a) == 4 * own.rows(b),
          "the tiles' shapes do not fit each other");
  for (int row = 0; row < own.rows(sums); ++row) {
    Floats total, first{}, second{};
    __builtin_memcpy(&total, own.words[sums][row], 64);
    for (int k = 0; k < own.rows(b); ++k) {
      Bits left = Bits{} + own.words[a][row][k], right;
      __builtin_memcpy(&right, own.words[b][k], 64);
      if (BFloat16) {
        first += (Floats)(left << 16) * (Floats)(right << 16);
        second += (Floats)(left & 0xFFFF0000u) * (Floats)(right & 0xFFFF0000u);
      } else {
        total = vpdpbusd(total, (Floats)left, (Floats)right);
      }
    }
    if (BFloat16) total += first + second;
    __builtin_memcpy(own.words[sums][row], &total, own.bytes(sums));
  }
}

template <int Sums, int A, int B>
void tdpbusd() {
  multiply_tiles<false>(Sums, A, B);
}
template <int Sums, int A, int B>
void tdpbf16ps() {
  multiply_tiles<true>(Sums, A, B);
}

}  // namespace x86
