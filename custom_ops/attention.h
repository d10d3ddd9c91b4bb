// Training's attention over unpadded sequences. One head of one sequence is a task that fits a core's own cache.
//
// Probabilities exist for one block of queries at a time, in fp32, and the backward pass computes them again from each
// row's log-sum. So memory grows with the tokens, not with their square. With a window, so does the time: a block of
// queries meets only the keys near it.
#pragma once

#include "attention_shape.h"
#include "multiply.h"
#include "random.h"
#include "relative_term.h"
#include "team.h"
#include "words.h"

namespace ISA {

// A task is one head of one sequence. Its scratch matrices hold words of precision P, and zeros up to whole vectors.
template <Precision P>
class AttentionTask {
 public:
  AttentionTask(const Attention& shape, Index sequence, Index its_head, int matrices, int blocks)
      : head(its_head),
        start(shape.offsets[sequence]),
        length(shape.offsets[sequence + 1] - start),
        size(shape.head_size),
        hidden(shape.heads * size),
        padded_length(round_up(length, kLanes)),
        width(round_up(size, kLanes)),
        row_words(round_up(words(size), kLanes)),
        // Rows that lay a power of two apart would share cache sets.
        stride(padded_length + (shape.relative_kind == kRelativeProducts ? kSpill : 16)),
        window(shape.window < 0 ? length : min(shape.window, length)),
        scale(1 / shape.divisor()),
        kernel_(*shape.kernel) {
    static thread_local Scratch scratch;
    next_ = scratch.get(stride * (matrices * width + blocks * kQueries));
  }

  static Index words(Index values) { return divide_up(values, P); }

  bool is_local() const { return window < length - 1; }

  // Returns the keys that any of these queries sees. The first one starts a vector.
  Range keys_near(Index begin, Index rows) const {
    return {max<Index>(0, begin - window) / kLanes * kLanes, min(length, begin + rows + window)};
  }

  // `centre` is the place of the query's own key among these scores.
  void mask_outside_window(float* scores, Index count, Index centre) const {
    if (!is_local()) return;
    const int32_t reach = window;
    for_lanes(count, [=](Index at, int) LAMBDA_INLINE {
      const Ints distance = lane_numbers() + static_cast<int32_t>(at - centre);
      store(scores + at, max(distance, -distance) <= reach ? load(scores + at) : splat(-kInfinity));
    });
  }

  float* matrix() { return take(stride * width); }
  float* block() { return take(stride * kQueries); }  // [kQueries, stride]

  // c [rows, columns] = a * b, or += if `add`, over `depth` values.
  void multiply(Index rows, Index columns, Index depth, LeftMatrix a, const float* b, Index b_stride, float* c,
                Index c_stride, bool add = false) const {
    ISA::multiply(kernel_, {rows, columns, words(depth), a, b, b_stride, c, c_stride, add});
  }

  // Writes the scores of some queries, still to be multiplied by `scale`. `keys_t` is the transpose of `keys`.
  void score(const RelativeTerm& relative, const float* queries, const float* keys, const float* keys_t, Range own, Range near,
             float* scores) const {
    relative.write(queries, keys, own, near, scores, stride);
    multiply(own.end - own.begin, round_up(near.end - near.begin, kLanes), size, {queries + own.begin * row_words, row_words, 1},
             keys_t + near.begin, stride, scores, stride, relative.has_bias() || relative.has_products());
  }

  // Returns this head's part of a [tokens, columns] tensor. Of qkv, part 0 is the queries, 1 the keys and 2 the values.
  template <class T>
  T* part_of(T* tensor, Index columns, int part = 0) const {
    return tensor + start * columns + part * hidden + head * size;
  }

  // Copies a part as [padded_length, row_words], for a product over the head's size.
  template <class T>
  float* by_rows(const T* from, Index columns) {
    float* const to = matrix();
    for (Index row = 0; row < length; ++row) {
      if (P > 1) store(to + (row + 1) * row_words - kLanes, Floats{});
      for_lanes(size, [&](Index at, int count) LAMBDA_INLINE {
        prefetch(from, (row + 8) * columns + at, 1);
        store_narrow<P>(to + row * row_words, at, load_narrow<P>(from + row * columns + at, count));
      });
    }
    std::memset(to + length * row_words, 0, (padded_length - length) * row_words * sizeof(float));
    return to;
  }

  // Transposes the result of `by_rows` to [row_words, stride].
  float* transposed(const float* from) {
    float* const to = matrix();
    transpose(padded_length, row_words, from, row_words, to, stride);
    return to;
  }

  // Copies a part as [words of the length, width], for a product over the tokens.
  template <class T>
  float* by_columns(const T* from, Index columns) {
    float* const to = matrix();
    const auto bits = [=](Index row, Index at, int count) LAMBDA_INLINE {
      prefetch(from, (row + 8) * columns + at, 1);
      return load_narrow<P>(from + row * columns + at, count);
    };
    join_all_rows<P>(length, size, width, bits, [=](Index word, Index at) LAMBDA_INLINE { return to + word * width + at; });
    return to;
  }

  // Does the same from the result of `by_rows`, which in fp32 is that already.
  const float* by_columns(const float* rows) {
    if constexpr (P == kFloatWords) return rows;
    return by_columns(reinterpret_cast<const BFloat16*>(rows), P * row_words);
  }

  // Makes the first rows of a block of floats into words, in place, for a product over those rows.
  void join_in_place(float* block, Index rows, Index columns) const {
    if constexpr (P == kFloatWords) return;
    join_all_rows<P>(
        rows, columns, 0, [=](Index row, Index at, int) LAMBDA_INLINE { return narrow<P>(load(block + row * stride + at)); },
        [=](Index word, Index at) LAMBDA_INLINE { return block + word * stride + at; });
  }

  // Writes each row of from [rows, width] times factor(row).
  template <class T, class Factor>
  void scatter(const float* from, Index rows, T* to, Index columns, Factor factor) const {
    for (Index row = 0; row < rows; ++row) {
      const float times = factor(row);
      for_lanes(size, [&](Index at, int count) LAMBDA_INLINE {
        prefetch(to, (row + 8) * columns + at, 1);
        store(to + row * columns + at, load(from + row * width + at) * times, count);
      });
    }
  }

  const Index head, start, length, size, hidden, padded_length, width, row_words, stride, window;
  const float scale;

 private:
  float* take(Index count) { return (next_ += count) - count; }

  const MicroKernel& kernel_;
  float* next_;
};

// Writes the task's part of context [tokens, heads * head_size] and of log_sums [tokens, heads].
template <Precision P, class T>
void attend(const Attention& shape, Index sequence, Index head, const RelativeTerm& relative, const Dropout& dropout,
            const T* qkv, T* context, float* log_sums) {
  AttentionTask<P> task(shape, sequence, head, 5, 1);
  const Index length = task.length, width = task.width, stride = task.stride, columns = 3 * task.hidden;
  const float* queries = task.by_rows(task.part_of(qkv, columns, 0), columns);
  float* const keys = task.by_rows(task.part_of(qkv, columns, 1), columns);
  float* const result = relative.has_products() ? task.matrix() : keys;  // Only those read the keys after their transposing.
  const float *keys_t = task.transposed(keys), *values = task.by_columns(task.part_of(qkv, columns, 2), columns);
  float* const weights = task.block();
  const float scale = task.scale;

  for (Index begin = 0; begin < length; begin += kQueries) {
    const Index rows = min(kQueries, length - begin);
    const Range near = task.keys_near(begin, rows);
    const Index seen = near.end - near.begin;
    float inverse_sums[kQueries];
    task.score(relative, queries, keys, keys_t, {begin, begin + rows}, near, weights);
    for (Index row = 0; row < rows; ++row) {
      const Index token = task.start + begin + row;
      const RowDropout drop = dropout.row(token, task.head);
      float* w = weights + row * stride;
      task.mask_outside_window(w, seen, begin + row - near.begin);
      Floats peaks = splat(-kInfinity), sums{};
      for_lanes(seen, [&](Index at, int count) LAMBDA_INLINE { peaks = max(peaks, first(load(w + at), count, -kInfinity)); });
      const float peak = max_of(peaks) * scale;
      for_lanes(seen, [&](Index at, int count) LAMBDA_INLINE {
        const Floats weight = first(exp(load(w + at) * scale - peak), count);
        sums += weight;
        store_narrow<P>(w, at, narrow<P>(drop(weight, near.begin + at)));
      });
      const float sum = sum_of(sums);
      inverse_sums[row] = 1 / sum;
      log_sums[token * shape.heads + task.head] = peak + __builtin_logf(sum);
    }
    task.multiply(rows, width, seen, {weights, stride, 1}, values + near.begin / P * width, width, result, width);
    // Dividing here is cheaper: a head is narrower than a sequence is long.
    task.scatter(result, rows, task.part_of(context, task.hidden) + begin * task.hidden, task.hidden,
                 [&](Index row) LAMBDA_INLINE { return inverse_sums[row]; });
  }
}

}  // namespace ISA
