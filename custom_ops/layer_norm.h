// Layer normalisation of one row.
#pragma once

#include "vector.h"

namespace ISA {

// The sum of term(at, count) over a row. There are four running sums, as each addition waits for the last.
template <class Term>
INLINE float sum_over(Index columns, Term term) {
  Floats sums[4] = {};
  Index done = 0;
  for (; done + 4 * kLanes <= columns; done += 4 * kLanes) {
#pragma GCC unroll 4
    for (int part = 0; part < 4; ++part) sums[part] += term(done + part * kLanes, kLanes);
  }
  for_lanes(columns - done, [&](Index at, int count) LAMBDA_INLINE { sums[0] += term(done + at, count); });
  return sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Reads the row through input(at, count), once, keeping it in `row`. Hands output(at, count, value) the normalised
// values, before gamma and beta. Returns 1 / standard deviation.
template <class Input, class Output>
INLINE float normalise(float* row, Index columns, float eps, Input input, Output output) {
  const float total = sum_over(columns, [&](Index at, int count) LAMBDA_INLINE {
    const Floats value = input(at, count);
    store(row + at, value, count);
    return first(value, count);
  });
  // The variance takes a second pass: a few of BERT's channels are so large that one pass would cancel badly.
  const float mean = total / columns;
  const float squares = sum_over(columns, [&](Index at, int count) LAMBDA_INLINE {
    const Floats centred = first(load(row + at, count) - mean, count);
    return centred * centred;
  });
  const float inverse_std = 1 / __builtin_sqrtf(squares / columns + eps);
  for_lanes(columns,
            [&](Index at, int count) LAMBDA_INLINE { output(at, count, (load(row + at, count) - mean) * inverse_std); });
  return inverse_std;
}

}  // namespace ISA
