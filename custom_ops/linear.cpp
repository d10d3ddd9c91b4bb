// A dense layer's three fp32 products, for a weight [outputs, inputs].
//
// A task packs one block of the right matrix at a time, which stays in its core's L2 cache, and streams the rows of the
// left matrix past it. No thread waits for another, and each sum is taken in one order, whatever their number.

#include "multiply.h"
#include "parallel.h"

namespace ISA {
namespace {

constexpr Index kLine = 16;  // floats in a cache line
constexpr Index kDepth = 256, kColumns = 256;  // of a block
constexpr Index kRowStride = kDepth + kLine;  // off a power of two, whose rows would share cache sets
constexpr Index kTurnedTiles = 16;  // packed together, so that whole lines are read
constexpr Index kTileSize = kTileRows * kRowStride;

// Element (i, j) is data[i * stride + j], or data[j * stride + i] if it is turned.
template <bool Turned>
struct Matrix {
  const float* data;
  Index stride;

  Matrix from(Index row, Index column) const {
    return {data ? data + (Turned ? column * stride + row : row * stride + column) : nullptr, stride};
  }
};
using Plain = Matrix<false>;
using Turned = Matrix<true>;

// The last vector is filled up with zeros.
INLINE void copy(const float* from, float* to, Index count) {
  for_lanes(count, [=](Index at, int lanes) LAMBDA_INLINE { store(to + at, load(from + at, lanes)); });
}

// Rows lie too far apart for the hardware to see them coming. `ahead` may lead past the end, which does no harm.
INLINE void prefetch(const float* from, Index ahead, Index count) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(from) + ahead * sizeof(float);
  for (Index at = 0; at < count; at += kLine) __builtin_prefetch(reinterpret_cast<const float*>(start) + at);
}

// b [depth, columns] as [panels][depth][kPanel], with zeros in the columns past the end.
void pack_right(Plain b, Index depth, Index columns, float* panels) {
  for (Index k = 0; k < depth; ++k) {
    const float* from = b.from(k, 0).data;
    float* to = panels + k * kPanel;
    prefetch(from, 6 * b.stride, columns);
    Index at = 0;
    for (; at + kPanel <= columns; at += kPanel) copy(from + at, to + at * depth, kPanel);
    if (at < columns) {
      std::memset(to + at * depth, 0, kPanel * sizeof(float));
      copy(from + at, to + at * depth, columns - at);
    }
  }
}

void pack_right(Turned b, Index depth, Index columns, float* panels) {
  for (Index column = 0; column < round_up(columns, kPanel); column += kLanes) {
    float* const to = panels + column / kPanel * kPanel * depth + column % kPanel;
    const Index whole = column + kLanes <= columns ? depth / kLanes * kLanes : 0;
    if (whole) {
      for (Index line = 0; line < kLanes; ++line) prefetch(b.data, (column + kLanes + line) * b.stride, depth);
      transpose(kLanes, whole, b.from(0, column).data, b.stride, to, kPanel);
    }
    for (Index k = whole; k < depth; ++k) {
      for (Index at = 0; at < kLanes; ++at) to[k * kPanel + at] = column + at < columns ? *b.from(k, column + at).data : 0;
    }
  }
}

// The tile of a [rows, depth] that starts at `row`, as [kTileRows][kRowStride].
INLINE const float* pack_left(Plain a, Index row, Index rows, Index depth, float* tiles) {
  for (Index line = 0; line < min<Index>(kTileRows, rows - row); ++line) {
    copy(a.from(row + line, 0).data, tiles + line * kRowStride, depth);
  }
  return tiles;
}

// The same as [depth][kTileRows]. Tiles are asked for in order.
INLINE const float* pack_left(Turned a, Index row, Index rows, Index depth, float* tiles) {
  const Index tile = row / kTileRows % kTurnedTiles, count = min(kTurnedTiles * kTileRows, rows - row);
  for (Index k = 0; tile == 0 && k < depth; ++k) {
    const float* from = a.from(row, k).data;
    float* to = tiles + k * kTileRows;
    prefetch(from, 8 * a.stride, count + kLine - 1);
    Index at = 0;
    for (; at + 8 <= count; at += kTileRows, to += kTileSize) std::memcpy(to, from + at, 8 * sizeof(float));  // one move
    for (; at < count; at += kTileRows, to += kTileSize) {
      for (Index line = 0; line < min<Index>(kTileRows, count - at); ++line) to[line] = from[at + line];
    }
  }
  return tiles + tile * kTileSize;
}

// c [Rows, columns] = start + a * b, for a packed tile and a packed block. Meanwhile `next` [Rows, depth] is fetched.
template <bool TurnedLeft, int Rows>
void multiply_tile(Index columns, Index depth, const float* a, const float* b, Plain start, float* c, Index c_stride,
                   Plain next) {
  const Index share = round_up(divide_up(depth, divide_up(columns, kPanel)), kLine);
  for (Index column = 0, fetched = 0; column < columns; column += kPanel, fetched += share) {
#pragma GCC unroll 6
    for (int row = 0; row < Rows; ++row) {
      prefetch(c, row * c_stride + column + kPanel - 1, kPanel);
      if (!TurnedLeft) prefetch(next.data, row * next.stride + fetched, share);
    }
    Floats sums[Rows][kTileVectors] = {};
#pragma GCC unroll 4
    for (Index k = 0; k < depth; ++k, b += kPanel) {
      Floats right[kTileVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kTileVectors; ++v) right[v] = load(b + v * kLanes);
#pragma GCC unroll 6
      for (int row = 0; row < Rows; ++row) {
        const Floats value = splat(a[TurnedLeft ? k * kTileRows + row : row * kRowStride + k]);
#pragma GCC unroll 4
        for (int v = 0; v < kTileVectors; ++v) sums[row][v] += value * right[v];
      }
    }
    const auto finish = [&](Index width) LAMBDA_INLINE {
#pragma GCC unroll 24
      for (int at = 0; at < Rows * kTileVectors; ++at) {
        const int row = at / kTileVectors, v = at % kTileVectors, count = min<Index>(kLanes, width - v * kLanes);
        if (count <= 0) continue;
        const Floats before = start.data ? load(start.from(row, column + v * kLanes).data, count) : Floats{};
        store(c + row * c_stride + column + v * kLanes, before + sums[row][v], count);
      }
    };
    column + kPanel <= columns ? finish(kPanel) : finish(columns - column);
  }
}

template <bool TurnedLeft, int... Row>
auto tile_of(Index rows, std::integer_sequence<int, Row...>) {
  static constexpr decltype(&multiply_tile<TurnedLeft, 1>) kTiles[] = {multiply_tile<TurnedLeft, Row + 1>...};
  return kTiles[rows - 1];
}

template <bool TurnedLeft, class Right>
void multiply_task(Index rows, Index columns, Index depth, Matrix<TurnedLeft> a, Right b, Plain start, float* c,
                   Index c_stride, float* scratch) {
  float *const panels = scratch, *const tiles = scratch + kDepth * kColumns;
  const Index step = round_up(divide_up(depth, divide_up(depth, kDepth)), kLine);
  for (Index k = 0; k < depth; k += step, start = {c, c_stride}) {
    const Index count = min(step, depth - k);
    pack_right(b.from(k, 0), count, columns, panels);
    for (Index row = 0; row < rows; row += kTileRows) {
      const auto run = tile_of<TurnedLeft>(min<Index>(kTileRows, rows - row), std::make_integer_sequence<int, kTileRows>{});
      run(columns, count, pack_left(a.from(0, k), row, rows, count, tiles), panels, start.from(row, 0), c + row * c_stride,
          c_stride, {a.from(min(row + kTileRows, rows - 1), k).data, a.stride});
    }
  }
}

float* own_scratch() {
  static thread_local Scratch scratch;
  return scratch.get(kDepth * kColumns + kTurnedTiles * kTileSize);
}

// c [rows, columns] = start + a [rows, depth] * b [depth, columns], where `start` may be null, and no size is 0.
template <class Left, class Right>
void product(Index rows, Index columns, Index depth, Left a, Right b, Plain start, float* c) {
  in_parallel(rows * (columns + depth), [=] {
    // Each task packs its own blocks, so there are few, and none is much wider than high. They come out even.
    const Index threads = omp_get_num_threads();
    Index across = divide_up(columns, kColumns);
    while (rows * across * across < threads * columns && across < threads) ++across;
    const Index width = round_up(divide_up(columns, across), kPanel);
    across = divide_up(columns, width);
    Index down = divide_up(threads, across);
    while (12 * (round_up(down * across, threads) - down * across) >= down * across) ++down;
    const Index height = round_up(divide_up(rows, down), kTileRows);
#pragma omp for schedule(dynamic) collapse(2) nowait
    for (Index row = 0; row < rows; row += height) {
      for (Index column = 0; column < columns; column += width) {
        multiply_task(min(height, rows - row), min(width, columns - column), depth, a.from(row, 0), b.from(0, column),
                      start.from(row, column), c + row * columns + column, columns, own_scratch());
      }
    }
  });
}

}  // namespace

KERNEL(void, linear)
(Index rows, Index outputs, Index inputs, const float* x, const float* weight, const float* bias, float* y) {
  product(rows, outputs, inputs, Plain{x, inputs}, Turned{weight, inputs}, {bias, 0}, y);
}

KERNEL(void, linear_input_gradient)
(Index rows, Index outputs, Index inputs, const float* y_grad, const float* weight, float* x_grad) {
  product(rows, inputs, outputs, Plain{y_grad, outputs}, Plain{weight, inputs}, {}, x_grad);
}

KERNEL(void, linear_weight_gradient)
(Index rows, Index outputs, Index inputs, const float* y_grad, const float* x, float* total) {
  product(outputs, inputs, rows, Turned{y_grad, outputs}, Plain{x, inputs}, {total, inputs}, total);
}

}  // namespace ISA
