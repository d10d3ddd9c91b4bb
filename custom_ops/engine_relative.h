// The engine's term by relative position. briskbert/spec/relative.py has the mathematics.
//
// Packing lays each head's table out by distance, once. A bias is then one vector for each key. For the products, a block
// of tokens meets a block of others through two neighbouring panels of distances, in which each token's part begins one
// place earlier than the last's. Beyond the reach all distances are alike, so the outermost panel serves for the rest.
#pragma once

#include "attention_shape.h"
#include "head_part.h"

namespace ISA {

// A head's table in the arena. A bias is by query minus key. The products have two scales, and then two sides of panels
// [words, kPanel] by other minus token: the keys that queries meet, and the queries that keys meet.
class RelativeLayout {
 public:
  explicit RelativeLayout(const Attention& shape)
      : words(divide_up(shape.head_size, shape.kernel->precision())),
        half(shape.relative_kind == kRelativeBias ? shape.reach + kLanes : divide_up(shape.reach, kPanel) + 1),
        head_floats(shape.relative_kind == kRelativeBias ? 2 * half : kScales + 4 * half * words * kPanel) {}

  Index bias_at(Index distance) const { return half + max(-half, min(distance, half - kLanes)); }

  // Panel 0 begins at distance 0.
  Index panel_at(int side, Index panel) const {
    return kScales + ((2 * side + 1) * half + max(-half, min(panel, half - 1))) * words * kPanel;
  }

  const Index words, half, head_floats;  // So many distances or panels lie on either side of 0.

 private:
  static constexpr Index kScales = 16;  // Two floats would leave the panels unaligned.
};

// Fills one layer's tables. `table` is [rows, heads] for a bias, and [rows, 3 * hidden] for products. A pair has its row
// `buckets[reach + key - query]`.
template <Operands Kind>
void pack_relative(const Attention& shape, const int64_t* buckets, const float* table, Index rows, float* to) {
  const RelativeLayout layout(shape);
  const Index size = shape.head_size, hidden = shape.heads * size, words = layout.words;
  const auto row_of = [&](Index distance) { return buckets[shape.reach + max(-shape.reach, min(distance, shape.reach))]; };
  Scratch scratch;
  float* const row_words = scratch.get(rows * words);
  for (Index head = 0; head < shape.heads; ++head, to += layout.head_floats) {
    if (shape.relative_kind == kRelativeBias) {
      for (Index at = 0; at < layout.head_floats; ++at) to[at] = table[row_of(layout.half - at) * shape.heads + head];
      continue;
    }
    for (int side = 0; side < 2; ++side) {
      const HeadPart<Kind, float> part(table + (1 - side) * hidden + head * size, rows, size, 3 * hidden, score_levels(size));
      part.copy_rows(0, rows, row_words, words);
      to[side] = part.scale;
      for (Index panel = -layout.half; panel < layout.half; ++panel) {
        float* const columns = to + layout.panel_at(side, panel);
        const auto read = [&](Index column, Index at, int count) LAMBDA_INLINE {
          return load(row_words + row_of((side ? -1 : 1) * (panel * kPanel + column)) * words + at, count);
        };
        transpose(kPanel, words, read,
                  [=](Index word, Index at, Floats vector, int) LAMBDA_INLINE { store(columns + word * kPanel + at, vector); });
        pack_for(*shape.kernel, columns, words, kPanel, kPanel);
      }
    }
  }
}

// Finishes the scores of one head of one sequence, for its blocks of kPanel queries in turn.
template <Operands Kind>
class RelativeScores {
 public:
  // In int16, a query or a key is its integers times these scales.
  RelativeScores(const Attention& shape, Index head, Index length, float query_scale, float key_scale)
      : shape_(shape),
        layout_(shape),
        table_(static_cast<const float*>(shape.relative) + (shape.relative_kind ? head * layout_.head_floats : 0)),
        query_scale_(query_scale),
        key_scale_(key_scale),
        blocks_(divide_up(length, kPanel)) {}

  // `scores` [the near keys, stride] are the raw sums of queries times keys. Products take all keys to be near.
  void finish(float* scores, Index stride, Range own, Range near, const float* query_words, const float* key_words) {
    const float scale = query_scale_ * key_scale_ / shape_.divisor();
    const Index lanes = round_up(own.end - own.begin, kLanes);
    const auto add = [=](auto term) LAMBDA_INLINE {
      for (Index key = near.begin; key < near.end; ++key) {
        float* const row = scores + (key - near.begin) * stride;
        for (Index at = 0; at < lanes; at += kLanes) store(row + at, as_floats<Kind>(load(row + at)) * scale + term(key, at));
      }
    };
    if (shape_.relative_kind == kRelativeBias) {
      return add([own, layout = layout_, table = table_](Index key, Index lane)
                     LAMBDA_INLINE { return load(table + layout.bias_at(own.begin + lane - key)); });
    }

    static thread_local Scratch scratch;
    const Index length = near.end, block = own.begin / kPanel, rows = own.end - own.begin;
    const Index query_stride = spread_stride((blocks_ + 1) * kPanel), key_stride = spread_stride(2 * kPanel);
    float* const by_query = scratch.get(kPanel * query_stride + length * key_stride);
    float* const by_key = by_query + kPanel * query_stride;
    for (Index key = 0; key < length; key += kPanel) {
      const Index count = min<Index>(kPanel, length - key), panel = block - key / kPanel;
      float* const to = by_key + key * key_stride;
      if (block != next_block_) multiply_by_panel(key_words + key * layout_.words, count, 1, panel - 1, to, key_stride);
      for (Index row = 0; block == next_block_ && row < count; ++row) {  // The last block's second panel is this one's first.
        std::memcpy(to + row * key_stride, to + row * key_stride + kPanel, kPanel * sizeof(float));
      }
      multiply_by_panel(key_words + key * layout_.words, count, 1, panel, to + kPanel, key_stride);
    }
    next_block_ = block + 1;
    const float of_keys = key_scale_ * table_[1] / shape_.divisor(), of_queries = query_scale_ * table_[0] / shape_.divisor();
    add([=](uint64_t key, Index lane)
            LAMBDA_INLINE { return as_floats<Kind>(load(by_key + key * key_stride + kPanel - key % kPanel + lane)) * of_keys; });

    for (Index at = 0; at <= blocks_; ++at) {
      multiply_by_panel(query_words, rows, 0, at - block - 1, by_query + at * kPanel, query_stride);
    }
    transpose(
        rows, length,
        [=](Index row, Index key, int) LAMBDA_INLINE { return load(by_query + row * query_stride + kPanel - row + key); },
        [=](Index key, Index lane, Floats sums, int)
            LAMBDA_INLINE { add_to(scores + key * stride + lane, as_floats<Kind>(sums) * of_queries); });
  }

 private:
  void multiply_by_panel(const float* tokens, Index rows, int side, Index panel, float* to, Index stride) const {
    const float* const columns = table_ + layout_.panel_at(side, panel);
    multiply(*shape_.kernel, {rows, kPanel, layout_.words, {tokens, layout_.words, 1}, columns, kPanel, to, stride});
  }

  const Attention& shape_;
  const RelativeLayout layout_;
  const float* const table_;
  const float query_scale_, key_scale_;
  const Index blocks_;
  Index next_block_ = -1;
};

}  // namespace ISA
