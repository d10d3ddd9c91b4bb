// Laying values out as the words that a micro-kernel takes, in any precision.
#pragma once

#include <type_traits>

#include "micro_kernel.h"

namespace ISA {

// Calls body(p), where p is the precision as a constant.
template <class Body>
INLINE void with_precision(Precision precision, Body body) {
  if (precision == kFloatWords) return body(std::integral_constant<Precision, kFloatWords>{});
  if (precision == kBFloat16Words) return body(std::integral_constant<Precision, kBFloat16Words>{});
  body(std::integral_constant<Precision, kInt8Words>{});
}

// Each value rounded to the precision, in the low bits of its lane. For int8 it is already scaled to its levels.
template <Precision P>
INLINE Bits narrow(Floats value) {
  if constexpr (P == kFloatWords) return (Bits)value;
  if constexpr (P == kBFloat16Words) return bfloat16_bits(value);
  return (Bits)(value + kRoundingShift) & 255;
}

template <Precision P, class T>
INLINE Bits load_narrow(const T* from, int count) {
  if constexpr (P == kBFloat16Words && sizeof(T) == 2) return widen(load_lanes<Halves>(from, count));
  return narrow<P>(load(from, count));
}

// For a matrix whose rows run along the depth: the values `at` onward of one row of words.
template <Precision P>
INLINE void store_narrow(float* words, Index at, Bits bits, int count = kLanes) {
  if constexpr (P == kFloatWords) store(words + at, (Floats)bits, count);
  if constexpr (P == kBFloat16Words) store_lanes(reinterpret_cast<BFloat16*>(words) + at, low_halves(bits), count);
  if constexpr (P == kInt8Words) store_lanes(reinterpret_cast<uint8_t*>(words) + at, low_bytes(bits), count);
}

// For a matrix whose columns run along the depth: one word for each lane, from bits(row) of P rows in turn.
template <Precision P, class Row>
INLINE Floats join_rows(Row bits) {
  Bits words = bits(0);
#pragma GCC unroll 3
  for (int row = 1; row < P; ++row) words |= bits(row) << (32 / P * row);
  return (Floats)words;
}

// Joins all rows of a matrix [depth, columns], which is filled up with zeros to whole words and to `padded` columns.
// bits(row, column, count) reads it, and place(word, column) says where each vector of words goes.
template <Precision P, class Read, class Place>
INLINE void join_all_rows(Index depth, Index columns, Index padded, Read bits, Place place) {
  const auto one_word = [&](Index word, Index rows) LAMBDA_INLINE {
    for_lanes(columns, [&](Index at, int count) LAMBDA_INLINE {
      const auto read = [&](int row) LAMBDA_INLINE { return row < rows ? bits(word * P + row, at, count) : Bits{}; };
      store(place(word, at), first(join_rows<P>(read), count));
    });
    for (Index at = round_up(columns, kLanes); at < padded; at += kLanes) store(place(word, at), Floats{});
  };
  for (Index word = 0; word < depth / P; ++word) one_word(word, P);
  if (depth % P) one_word(depth / P, depth % P);
}

}  // namespace ISA
