// The fp32 matrix product of one thread.
#pragma once

#include "vector.h"

namespace ISA {

// A register tile is kTileRows x kPanel: its sums, a row of B and one broadcast value of A fill the registers.
constexpr int kTileRows = 6, kTileVectors = kRegisters == 32 ? 4 : 2;
constexpr int kPanel = kTileVectors * kLanes;

// Element (i, k) is data[i * row_stride + k * depth_stride], so a transposed matrix costs nothing.
struct LeftMatrix {
  const float* data;
  Index row_stride, depth_stride;
};

// C [rows, columns] = A [rows, depth] * B [depth, columns], or += if `add`. `columns` is a multiple of kLanes.
void multiply(Index rows, Index columns, Index depth, LeftMatrix a, const float* b, Index b_stride, float* c,
              Index c_stride, bool add = false);

// to [columns, rows] = from [rows, columns], where both are multiples of kLanes.
void transpose(Index rows, Index columns, const float* from, Index from_stride, float* to, Index to_stride);

}  // namespace ISA
