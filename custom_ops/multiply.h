// The matrix product of one thread, tile by tile.
#pragma once

#include "micro_kernel.h"
#include "team.h"

namespace ISA {

// Returns one of so many parts of the rows. The parts come out even, as a low tile would starve the units.
INLINE Range share_rows(const MicroKernel& kernel, Team parts, Index rows) {
  const Range steps = parts.share(divide_up(rows, kernel.row_step));
  return {min(rows, steps.begin * kernel.row_step), min(rows, steps.end * kernel.row_step)};
}

// Computes a product of at most one panel, whose A suits the kernel. Meanwhile the panel of the same size at `next`, if
// there is one, is drawn into the cache. finish(row) is called for each row as soon as its tile is done, so that its
// stores and their cache misses pass while the next tile multiplies.
template <class Finish>
INLINE void multiply_panel(const MicroKernel& kernel, Product product, const float* next, Finish finish) {
  const uint32_t rows = product.rows, step = kernel.row_step, tile_rows = kernel.tile_rows;  // 32 bits divide sooner
  if (!rows) return;
  const uint32_t tiles = (rows + tile_rows - 1) / tile_rows, steps = (rows + step - 1) / step;
  const uint32_t low = steps / tiles, higher = steps % tiles, share = (kPanel * 4 + tiles - 1) / tiles;
  Prefetch ahead{reinterpret_cast<uintptr_t>(next ? next : product.b), next ? min(64u, share) : 0};
  for (uint32_t tile = 0, row = 0; tile < tiles; ++tile, ahead.address += ahead.step * product.depth) {
    product.rows = min(rows - row, (low + (tile < higher)) * step);
    kernel.tile(product, ahead);
    for (const uint32_t end = row + product.rows; row < end; ++row) finish(row);
    if (row == rows) break;
    product.a.data += product.rows * product.a.row_stride;
    product.c += product.rows * product.c_stride;
  }
}

// Computes any product. B has been packed for the kernel.
void multiply(const MicroKernel& kernel, Product product, const float* next = nullptr);

INLINE void pack_for(const MicroKernel& kernel, float* b, Index depth, Index columns, Index stride) {
  if (kernel.pack) kernel.pack(b, depth, columns, stride);
}

// Reads a matrix [rows, columns] through read(row, column, count), and hands each part of each of its columns to
// write(column, row, vector, count). The lanes past `count` are zero.
template <class Read, class Write>
INLINE void transpose(Index rows, Index columns, Read read, Write write) {
  for_lanes(rows, [&](Index row, int height) LAMBDA_INLINE {
    for_lanes(columns, [&](Index column, int width) LAMBDA_INLINE {
      Floats block[kLanes];
#pragma GCC unroll 16
      for (int line = 0; line < kLanes; ++line) block[line] = line < height ? read(row + line, column, width) : Floats{};
      transpose(block);
#pragma GCC unroll 16
      for (int line = 0; line < kLanes; ++line) {
        if (line < width) write(column + line, row, block[line], height);
      }
    });
  });
}

// to [columns, rows] = from [rows, columns], with zeros up to whole vectors of rows. A single block may be its own target.
void transpose(Index rows, Index columns, const float* from, Index from_stride, float* to, Index to_stride);

// A stride of so many floats or more that is an odd number of cache lines, so that rows do not share cache sets.
INLINE Index spread_stride(Index floats) { return (divide_up(floats, 16) | 1) * 16; }

}  // namespace ISA
