// One head's vectors as the words that the engine's attention multiplies: fp32, bf16 or int16.
#pragma once

#include "multiply.h"
#include "rotation.h"
#include "words.h"

namespace ISA {

// In int16, a head's queries, keys and values each have one scale, which is chosen so that no sum can overflow.
constexpr float kLargestSum = 2147483520.f, kLargestShort = 32767, kValueLevels = 2047;

// Returns the levels of the two vectors whose product is a score.
INLINE float score_levels(Index size) { return min(kLargestShort, __builtin_floorf(__builtin_sqrtf(kLargestSum / size)) - 1); }

template <Operands Kind>
INLINE Floats as_floats(Floats sums) {
  return Kind == kInt16s ? to_floats((Ints)sums) : sums;
}

template <Operands Kind>
constexpr Precision kPrecisionOf = Kind == kFloats ? kFloatWords : kBFloat16Words;

INLINE Bits short_bits(Floats value) { return (Bits)(value + kRoundingShift) & 0xFFFF; }

// The queries, the keys or the values of one head: `length` rows of `size`, which lie `stride` apart.
template <Operands Kind, class T>
class HeadPart {
 public:
  // In int16 the greatest magnitude becomes `levels`.
  HeadPart(const T* data, Index length, Index size, Index stride, float levels) : data_(data), size_(size), stride_(stride) {
    if (Kind != kInt16s) return;
    Ints peak{};
    for (Index row = 0; row < length; ++row) {
      prefetch(data, (row + kRowsAhead) * stride, size);
      for_lanes(size, [&](Index at, int count)
                          LAMBDA_INLINE { peak = max_magnitude(peak, load(data + row * stride + at, count)); });
    }
    scale = max(scale_for(peak, levels), 1e-15f);
    inverse_ = 1 / scale;
  }

  // Writes some rows as words, for a product over the head's size.
  void copy_rows(Index begin, Index end, float* to, Index words) const {
    const HeadPart part = *this;  // a copy that no store can alias, so its fields stay in registers
    for (Index row = begin; row < end; ++row, to += words) {
      for_lanes(part.size_, [&](Index at, int count)
                                LAMBDA_INLINE { store_narrow<P>(to, at, part.bits(row, at, count), round_up(count, P)); });
    }
  }

  // Writes the transpose of some rows as words [size, rows], for a product over the rows.
  void copy_columns(Index begin, Index end, float* to, Index words) const {
    const HeadPart part = *this;
    const auto joined = [&](Index word, Index at, int count) LAMBDA_INLINE {
      const Index row = begin + word * P;
      return join_rows<P>([&](int next) LAMBDA_INLINE { return row + next < end ? part.bits(row + next, at, count) : Bits{}; });
    };
    transpose(divide_up(end - begin, P), size_, joined,
              [=](Index line, Index at, Floats vector, int) LAMBDA_INLINE { store(to + line * words + at, vector); });
  }

  float scale = 1;  // A value is its integer times this.

 private:
  static constexpr Precision P = kPrecisionOf<Kind>;
  static constexpr Index kRowsAhead = 16;  // Rows lie too far apart for the hardware to see them coming.

  INLINE Bits bits(Index row, Index at, int count) const {
    const T* const from = data_ + row * stride_ + at;
    if constexpr (Kind == kInt16s) return short_bits(load(from, count) * inverse_);
    prefetch(from, kRowsAhead * stride_, 1);
    return load_narrow<P>(from, count);
  }

  const T* data_;
  Index size_, stride_;
  float inverse_ = 1;
};

}  // namespace ISA
