// Training's term by relative position, for one head. briskbert/spec/relative.py has the mathematics.
//
// The table has a row for each distance. So a few neighbouring tokens meet all the others through one band of its rows,
// and each token's part of that band begins one place earlier than the last's. A product with the band therefore lands
// in the scores if it steps through their rows by one float too many, and nothing is gathered. It spills past both ends
// of each row, which need kSpill spare floats between them.
#pragma once

#include "attention_shape.h"
#include "multiply.h"

namespace ISA {

constexpr Index kQueries = 48;  // So many have their scores at a time.
constexpr Index kSpill = 48;

// The products of some tokens with a table [distances, width], whose row `reach + other - token` is for that pair.
class DistanceProducts {
 public:
  static Index floats(Index reach, Index width) { return 3 * width * column_stride(reach); }

  // `memory` is cleared.
  DistanceProducts(const MicroKernel& kernel, Index reach, Index width, float* memory)
      : table(memory),
        table_grad(memory + width * column_stride(reach)),
        kernel_(kernel),
        reach_(reach),
        width_(width),
        columns_(memory + 2 * width * column_stride(reach)) {}

  // This follows the filling of `table`.
  void prepare() const { transpose(2 * reach_ + 1, width_, table, width_, columns_, column_stride(reach_)); }

  // scores [tokens, others] = or += their products. `vectors` is [length, width].
  void multiply(const float* vectors, Range tokens, Range others, float* scores, Index stride, bool add) const {
    for_bands(tokens, others, stride, [&](Index token, Index rows, Index distance, Index band, Index at) {
      ISA::multiply(kernel_, {rows, round_up(band, kLanes), width_, {vectors + token * width_, width_, 1}, columns_ + distance,
                              column_stride(reach_), scores + at, stride + 1, add});
    });
  }

  // Adds to the table's gradient, and to that of the tokens' vectors, [tokens, width].
  void backward(const float* vectors, Range tokens, Range others, float* score_grad, Index stride, float* grad) const {
    for (Index row = 0; row < tokens.end - tokens.begin; ++row) {
      std::memset(score_grad + row * stride - kTokens, 0, kTokens * sizeof(float));
      std::memset(score_grad + row * stride + others.end - others.begin, 0, kTokens * sizeof(float));
    }
    for_bands(tokens, others, stride, [&](Index token, Index rows, Index distance, Index band, Index at) {
      ISA::multiply(kernel_, {rows, width_, band, {score_grad + at, stride + 1, 1}, table + distance * width_, width_,
                              grad + (token - tokens.begin) * width_, width_, true});
      ISA::multiply(kernel_, {band, width_, rows, {score_grad + at, 1, stride + 1}, vectors + token * width_, width_,
                              table_grad + distance * width_, width_, true});
    });
  }

  float *const table, *const table_grad;

 private:
  static constexpr Index kTokens = 12;  // More in one product would make its band wider than their rows by more.
  static_assert(3 * kTokens + kLanes - 4 <= kSpill);

  static Index column_stride(Index reach) { return spread_stride(2 * reach + 1 + kLanes); }

  // Calls body(the first token, how many, the band's first row of the table, its rows, its first place in the scores).
  template <class Body>
  void for_bands(Range tokens, Range others, Index stride, Body body) const {
    for (Index token = tokens.begin; token < tokens.end; token += kTokens) {
      const Index rows = min(kTokens, tokens.end - token), extra = rows - 1;
      body(token, rows, reach_ + others.begin - token - extra, others.end - others.begin + extra,
           (token - tokens.begin) * stride - extra);
    }
  }

  const MicroKernel& kernel_;
  const Index reach_, width_;
  float* const columns_;  // the table transposed
};

// The products are in fp32, so they go with an attention that is too. A thread has one of these at a time.
class RelativeTerm {
 public:
  template <class T>
  RelativeTerm(const Attention& shape, Index head, const T* table)
      : shape_(shape),
        head_(head),
        width_(round_up(shape.head_size, kLanes)),
        distances_(2 * shape.reach + 1),
        memory_(cleared_memory()),
        of_queries_(*shape.kernel, shape.reach, width_, memory_),
        of_keys_(*shape.kernel, shape.reach, width_, memory_ + side_floats()) {
    for (Index distance = 0; has_bias() && distance < distances_; ++distance) {
      memory_[distance] = load(table + distance * shape.heads + head, 1)[0] * shape.divisor();
    }
    if (!has_products()) return;
    for_table([&](const DistanceProducts& side, Index own, Index theirs, int count) {
      store(side.table + own, load(table + theirs, count));
    });
    of_queries_.prepare();
    of_keys_.prepare();
  }

  bool has_bias() const { return shape_.relative_kind == kRelativeBias; }
  bool has_products() const { return shape_.relative_kind == kRelativeProducts; }

  // Writes the term of these queries and keys, times the scores' divisor. Both matrices are [length, width].
  void write(const float* queries, const float* keys, Range own, Range near, float* scores, Index stride) const {
    const Index rows = own.end - own.begin, seen = near.end - near.begin;
    for (Index row = 0; has_bias() && row < rows; ++row) {
      const float* const bias = memory_ + shape_.reach + near.begin - own.begin - row;
      for (Index at = 0; at < seen; at += kLanes) store(scores + row * stride + at, load(bias + at));
    }
    if (!has_products()) return;
    of_keys_.multiply(keys, near, own, by_key(), kByKeyStride, false);
    transpose(seen, rows, by_key(), kByKeyStride, scores, stride);
    of_queries_.multiply(queries, own, near, scores, stride, true);
  }

  // The bias's gradient from one query's, whose lanes past the last key are zero.
  void add_bias_gradient(Index query, Range near, const float* score_grad) const {
    float* const to = memory_ + side_floats() + shape_.reach + near.begin - query;
    for (Index at = 0; at < near.end - near.begin; at += kLanes) add_to(to + at, load(score_grad + at));
  }

  // Adds to the gradients of these queries and of these keys, which both still lack the divisor.
  void add_product_gradients(const float* queries, const float* keys, Range own, Range near, float* score_grad, Index stride,
                             float* query_grad, float* key_grad) const {
    transpose(own.end - own.begin, near.end - near.begin, score_grad, stride, by_key(), kByKeyStride);
    of_queries_.backward(queries, own, near, score_grad, stride, query_grad);
    of_keys_.backward(keys, near, own, by_key(), kByKeyStride, key_grad);
  }

  // Writes this head's part of a gradient that has the table's shape.
  void write_gradient(float* grad) const {
    for (Index distance = 0; has_bias() && distance < distances_; ++distance) {
      grad[distance * shape_.heads + head_] = memory_[side_floats() + distance];
    }
    if (!has_products()) return;
    for_table([&, scale = 1 / shape_.divisor()](const DistanceProducts& side, Index own, Index theirs, int count) {
      store(grad + theirs, load(side.table_grad + own) * scale, count);
    });
  }

 private:
  static constexpr Index kByKeyStride = kQueries + kSpill + 16;

  // The memory holds the bias and its gradient, or else the two kinds of product and the scores of the second.
  Index side_floats() const {
    return has_products() ? DistanceProducts::floats(shape_.reach, width_) : has_bias() ? distances_ + kLanes : 0;
  }
  float* by_key() const { return memory_ + 2 * side_floats() + kSpill; }  // [keys, kQueries]

  float* cleared_memory() const {
    static thread_local Scratch scratch;
    float* const memory = scratch.get(2 * side_floats() + has_products() * (shape_.reach + 2) * kByKeyStride);
    std::memset(memory, 0, 2 * side_floats() * sizeof(float));
    return memory;
  }

  // Calls body(side, a place in its table, that place in the given table, lanes). Queries meet the table's keys, and
  // keys meet its queries, from the other direction.
  template <class Body>
  void for_table(Body body) const {
    const Index size = shape_.head_size, hidden = shape_.heads * size;
    for (Index distance = 0; distance < distances_; ++distance) {
      for_lanes(size, [&](Index at, int count) {
        const Index theirs = distance * 3 * hidden + head_ * size + at;
        body(of_queries_, distance * width_ + at, theirs + hidden, count);
        body(of_keys_, (distances_ - 1 - distance) * width_ + at, theirs, count);
      });
    }
  }

  const Attention& shape_;
  const Index head_, width_, distances_;
  float* const memory_;
  const DistanceProducts of_queries_, of_keys_;
};

}  // namespace ISA
