// The input of an int8 product: x [rows, columns] as bytes [rows, whole groups], and a scale for each row. The bytes
// have the `offset` that the product's micro-kernel wants.

#include "activation.h"
#include "parallel.h"
#include "rotation.h"

namespace ISA {
namespace {

template <class Value>
INLINE void round_row(Index row, Index columns, Index offset, uint8_t* bytes, float* scales, Value value) {
  static thread_local Scratch scratch;
  const Index width = round_up(columns, kGroup);
  float* const rotated = scratch.get(width);
  const float inverse = 1 / (scales[row] = rotate_row(columns, kLevels, rotated, value));
  for (Index at = 0; at < width; at += kLanes) {
    store_lanes(bytes + row * width + at, low_bytes(with_offset(load(rotated + at) * inverse, offset)), kLanes);
  }
}

}  // namespace

KERNEL(void, round_rows)(Type type, Index rows, Index columns, Index offset, const void* x, uint8_t* bytes, float* scales) {
  with_type(type, [&](auto tag) {
    for_rows(rows, columns, [=](Index row) {
      const auto* from = static_cast<const decltype(tag)*>(x) + row * columns;
      round_row(row, columns, offset, bytes, scales, [=](Index at, int count) LAMBDA_INLINE { return load(from + at, count); });
    });
  });
}

// Does the same for activation(x + bias), which is never stored. `slopes` [rows, columns] gets its derivative.
KERNEL(void, round_activated_rows)
(Type type, Index rows, Index columns, ActivationKind kind, double leak, Index offset, const void* x, const float* bias,
 uint8_t* bytes, float* scales, uint8_t* slopes) {
  with_type(type, [&](auto tag) {
    with_activation(kind, leak, [&](auto function) {
      for_rows(rows, columns, [=](Index row) {
        static thread_local Scratch scratch;
        float* const values = scratch.get(columns);
        const auto* from = static_cast<const decltype(tag)*>(x) + row * columns;
        for_lanes(columns, [=](Index at, int count) LAMBDA_INLINE {
          prefetch(from, at + 1024, 1);
          const Floats input = load(from + at, count) + load(bias + at, count);
          const Floats value = function.value(input), slope = function.slope(input);
          store(values + at, value, count);
          store_lanes(slopes + row * columns + at, low_bytes(with_offset(slope * kSlopeLevels, kSlopeOffset)), count);
        });
        round_row(row, columns, offset, bytes, scales,
                  [=](Index at, int count) LAMBDA_INLINE { return load(values + at, count); });
      });
    });
  });
}

}  // namespace ISA
