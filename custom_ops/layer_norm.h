// Layer normalisation of one row.
#pragma once

#include "vector.h"

namespace ISA {

// Reads the row through input(at, count), once, keeping it in `row`. Hands output(at, count, value) the normalised
// values, before gamma and beta. Returns 1 / standard deviation.
template <class Input, class Output>
INLINE float normalise(float* row, Index columns, float eps, Input input, Output output) {
  Floats sum{}, squares{};
  for_lanes(columns, [&](Index at, int count) LAMBDA_INLINE {
    const Floats value = input(at, count);
    store(row + at, value, count);
    sum += first(value, count);
  });
  // The variance takes a second pass: a few of BERT's channels are so large that one pass would cancel badly.
  const float mean = sum_of(sum) / columns;
  for_lanes(columns, [&](Index at, int count) LAMBDA_INLINE {
    const Floats centred = first(load(row + at, count) - mean, count);
    squares += centred * centred;
  });
  const float inverse_std = 1 / __builtin_sqrtf(sum_of(squares) / columns + eps);
  for_lanes(columns,
            [&](Index at, int count) LAMBDA_INLINE { output(at, count, (load(row + at, count) - mean) * inverse_std); });
  return inverse_std;
}

}  // namespace ISA
