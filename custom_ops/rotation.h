// The rounding of int8 training, as briskbert/ops/int8.py defines it.
#pragma once

#include "words.h"

namespace ISA {

constexpr int kGroup = 64, kGroupVectors = kGroup / kLanes;  // the values that are rotated together
constexpr float kSmallestScale = 1e-30f;
using Group = Floats[kGroupVectors];

// Lanes Distance apart become their sum and their difference.
template <int Distance, int... Lane>
INLINE Floats butterfly(Floats value, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  const Floats partner = __builtin_shufflevector(value, value, (Lane ^ Distance)...);
#else
  const Floats partner = __builtin_shuffle(value, Ints{(Lane ^ Distance)...});
#endif
  return partner + value * Floats{(Lane & Distance ? -1.f : 1.f)...};
}

// Multiplies by Hadamard's matrix of ones and minus ones. Doing it twice multiplies by kGroup.
INLINE void rotate(Group& group) {
#pragma GCC unroll 16
  for (Floats& value : group) {
    value = butterfly<2>(butterfly<1>(value, LaneSequence{}), LaneSequence{});
    if constexpr (kLanes > 4) value = butterfly<4 % kLanes>(value, LaneSequence{});
    if constexpr (kLanes > 8) value = butterfly<8 % kLanes>(value, LaneSequence{});
  }
#pragma GCC unroll 4
  for (int distance = 1; distance < kGroupVectors; distance *= 2) {
#pragma GCC unroll 16
    for (int low = 0; low < kGroupVectors; ++low) {
      if (low & distance) continue;
      const Floats a = group[low], b = group[low + distance];
      group[low] = a + b;
      group[low + distance] = a - b;
    }
  }
}

// Calls body(vector, at, count) for the vectors that hold a group's first `size` values.
template <class Body>
INLINE void for_group(Index size, Body body) {
  if (size >= kGroup) {
#pragma GCC unroll 16
    for (int vector = 0; vector < kGroupVectors; ++vector) body(vector, vector * kLanes, kLanes);
  } else {
#pragma GCC unroll 16
    for (int vector = 0; vector < kGroupVectors; ++vector) {
      if (vector * kLanes < size) body(vector, vector * kLanes, min<Index>(kLanes, size - vector * kLanes));
    }
  }
}

// Writes input(at, count) to `row` as `rotated` in briskbert/ops/quantization.py does. Each whole group keeps its length.
template <class Input>
INLINE void rotate_whole_groups(Input input, Index size, float* row) {
  for (Index start = 0; start < size; start += kGroup) {
    const bool whole = start + kGroup <= size;
    Group group = {};
    for_group(size - start, [&](int vector, Index at, int count) LAMBDA_INLINE { group[vector] = input(start + at, count); });
    if (whole) rotate(group);
    for_group(size - start, [&](int vector, Index at, int count)
                                LAMBDA_INLINE { store(row + start + at, group[vector] * (whole ? 0.125f : 1), count); });
  }
}

// Returns the greater magnitude in each lane. Compared as integers, NaN is the greatest, so it reaches the results.
INLINE Ints max_magnitude(Ints peak, Floats value) { return max(peak, (Ints)abs(value)); }

INLINE Floats scales_for(Ints peak, float levels) { return max((Floats)peak / levels, splat(kSmallestScale)); }

INLINE float scale_for(Ints peak, float levels) {
  const float most = reduce((Floats)peak, [](Floats a, Floats b) LAMBDA_INLINE { return (Floats)max((Ints)a, (Ints)b); });
  return max(most / levels, kSmallestScale);
}

// Writes value(at, count) to `row`, rotated and filled up to whole groups, and gives the scale that fits it.
template <class Value>
INLINE float rotate_row(Index size, float levels, float* row, Value value) {
  Ints peak{};
  for (Index start = 0; start < size; start += kGroup) {
    Group group = {};
    for_group(size - start, [&](int vector, Index at, int count)
                                LAMBDA_INLINE { group[vector] = first(value(start + at, count), count); });
    rotate(group);
    for_group(kGroup, [&](int vector, Index at, int) LAMBDA_INLINE {
      store(row + start + at, group[vector]);
      peak = max_magnitude(peak, group[vector]);
    });
  }
  return scale_for(peak, levels);
}

constexpr int kLevels = 127;

// Each value's nearest integer plus the offset, in the low byte of its lane.
INLINE Bits with_offset(Floats levels, int offset) { return (Bits)(levels + (kRoundingShift + offset)); }

// An activation's slope, which lies from -0.14 to 1.135, as a byte. Both 0 and 1 are exact.
constexpr float kSlopeLevels = 200;
constexpr int kSlopeOffset = 28;

}  // namespace ISA
