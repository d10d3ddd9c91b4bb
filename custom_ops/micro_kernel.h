// A micro-kernel multiplies one tile of two matrices with one kind of instruction. Every product of training, of
// attention and of the engine goes through one of those in micro_kernels/table.cpp, which Python chooses.
//
// Matrices are made of 32-bit words, each of which holds one, two or four values along the depth. Words and sums travel
// as floats, whatever their bits mean.
#pragma once

#include "vector.h"

namespace ISA {

// The number of values in a word. Words of int16 have the layout of bf16's.
enum Precision : int64_t { kFloatWords = 1, kBFloat16Words = 2, kInt8Words = 4 };

// What a micro-kernel multiplies, in the order of `Operands` in briskbert/base/native.py. Floats are summed in fp32, and
// integers in int32. A CPU without a dot product of bytes adds them in 16 bits first, which limits their size.
enum Operands : int64_t {
  kFloats,
  kBFloat16s,
  kInt16s,
  kBytes,
  kSevenBitBytes,  // One of the two matrices has only 7 bits, so that each pair of products fits.
  kGroupedBytes,  // B is limited as in briskbert/ops/quantization.py, so that the pairs of kGroupedWords words fit.
};
constexpr int kGroupedWords = 4;

// B is cut into panels of so many columns.
constexpr int kPanelVectors = kRegisters == 32 ? 4 : 2, kPanel = kPanelVectors * kLanes;
// A product that is cut along its depth is cut at multiples of this, which suits every instruction.
constexpr Index kDepthStep = 16;
constexpr Index kMostBlockRows = 256;  // of any micro-kernel

// Word (i, k) is data[i * row_stride + k * depth_stride]. One of the two strides is 1.
struct LeftMatrix {
  const float* data;
  Index row_stride, depth_stride;
};

// C [rows, columns] = A [rows, depth] * B [depth, columns], or += if `add`. `columns` is a multiple of kLanes. A row of
// C has the same bits whatever the other rows are.
struct Product {
  Index rows, columns, depth;
  LeftMatrix a;
  const float* b;
  Index b_stride;
  float* c;
  Index c_stride;
  bool add = false;
};

// A tile fetches `step` bytes from `address` on for each word of depth, so that memory works while the units multiply.
struct Prefetch {
  uintptr_t address, step;

  // Fetches one line, and moves on by so many words.
  INLINE void fetch(Index words) {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    address += words * step;
  }
};

struct MicroKernel {
  const char* name;
  const char* instruction_set;  // the least value of --kernels that uses it
  Operands operands;
  // Tests the CPU for an instruction that the build does not assume. It is null if there is none.
  bool (*is_supported)() = nullptr;
  // Computes a product of up to `tile_rows` rows and one panel. It is quickest on multiples of `row_step` rows.
  void (*tile)(const Product& product, Prefetch ahead);
  Index tile_rows, row_step = 1;
  Index block_rows = 144;  // So many rows should pass over a panel while it is in a core's cache.
  int64_t left_offset = 128;  // The bytes of A are stored with this added. If it is 0, they are signed.
  int64_t reads_rows = false;  // whether the tile needs A's words side by side
  // Packs B [depth, columns] in place. It is null if the tile reads B as it is.
  void (*pack)(float* b, Index depth, Index columns, Index stride) = nullptr;

  Precision precision() const { return operands == kFloats ? kFloatWords : operands < kBytes ? kBFloat16Words : kInt8Words; }
};

}  // namespace ISA
