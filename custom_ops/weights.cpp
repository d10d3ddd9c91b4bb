// Packing a weight [outputs, inputs] for the forward product and for the input's gradient, in one pass over it.

#include "packed.h"

namespace ISA {
namespace {

// Packs kLanes outputs from `start` on. In int8 each is rotated, and has a scale of its own.
template <Precision P>
void pack_outputs(const Packed& forward, const Packed* backward, const float* weight, Index inputs, Index start) {
  static thread_local Scratch scratch;
  const bool transposes = forward.panels;
  const Index width = round_up(inputs, kGroup), stride = width + 16, words = forward.words();
  const Index count = max<Index>(0, min<Index>(kLanes, forward.columns - start));
  float* const rows = scratch.get((kLanes + P) * stride);  // [kLanes][stride] words, for the forward product
  float* const rotated = rows + kLanes * stride;  // [P][stride]
  if (transposes && count < kLanes) std::memset(rows, 0, kLanes * stride * sizeof(float));

  for (Index line = 0; line < count; line += P) {
    const float* const from = weight + (start + line) * inputs;
    const Index lines = min<Index>(P, count - line);
    float inverse[P] = {};
    for (Index row = 0; P == kInt8Words && row < lines; ++row) {
      const auto value = [=](Index at, int lanes) LAMBDA_INLINE {
        prefetch(from, row * inputs + at + 512, 1);
        return load(from + row * inputs + at, lanes);
      };
      const float scale = rotate_row(inputs, forward.narrow_levels(), rotated + row * stride, value);
      inverse[row] = 1 / scale;
      forward.scales[start + line + row] = scale / kGroup;  // which undoes the growth by both operands' rotations
    }
    const auto pack = [&](Index at, int lanes) LAMBDA_INLINE {
      const Floats joined = join_rows<P>([&](int row) LAMBDA_INLINE {
        if (row >= lines) return Bits{};
        Floats value{};
        if constexpr (P == kInt8Words) {
          value = load(rotated + row * stride + at) * inverse[row];
        } else if (lanes > 0) {
          prefetch(from, (row + P) * inputs + at, 1);
          value = load(from + row * inputs + at, lanes);
        }
        const Bits bits = narrow<P>(value);
        if (transposes) store_narrow<P>(rows + (line + row) * stride, at, bits);
        return bits;
      });
      if (backward) store(backward->at((start + line) / P, at), joined);
    };
    for_lanes(inputs, pack);
    for (Index at = round_up(inputs, kLanes); at < width; at += kLanes) pack(at, 0);
  }
  if (transposes) transpose(kLanes, words, rows, stride, forward.at(0, start), kPanel);
}

}  // namespace

// `forward` has the inputs as its depth, and `backward` the outputs. One whose panels are null is left out.
KERNEL(void, pack_weight)(Index inputs, const float* weight, const Packed* forward, const Packed* backward) {
  const MicroKernel& kernel = *forward->kernel;
  auto pack = pack_outputs<kFloatWords>;
  with_precision(kernel.precision(), [&](auto precision) { pack = pack_outputs<decltype(precision)::value>; });
  Cursor cursor{};
  in_parallel(forward->columns * inputs, [&] {
    take_tasks(cursor, forward->padded_columns() / kGroup, [&](Index group) {
      for (Index start = group * kGroup; start < (group + 1) * kGroup; start += kLanes) {
        pack(*forward, backward->panels ? backward : nullptr, weight, inputs, start);
      }
      if (forward->panels) finish_columns(*forward, kernel.left_offset, group * kGroup, kGroup);
    });
    if (!backward->panels) return;
    barrier();
    const Range share = omp_team().share(backward->padded_columns() / kGroup);
    finish_columns(*backward, kernel.left_offset, share.begin * kGroup, (share.end - share.begin) * kGroup);
  });
}

MIRRORED(Packed)

}  // namespace ISA
