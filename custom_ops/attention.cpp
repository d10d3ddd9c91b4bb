// Probabilities exist for one block of queries at a time, in fp32, and the backward pass computes them again from each
// row's log-sum. So memory grows with the tokens, not with their square.

#include "attention.h"

#include "multiply.h"
#include "parallel.h"

namespace ISA {
namespace {

constexpr Index kQueries = 8 * kTileRows;

// One head of one sequence, with scratch matrices that are padded with zeros to whole vectors.
class Task {
 public:
  Task(const Attention& shape, Index task, int matrices)
      : head(task % shape.heads),
        start(shape.offsets[task / shape.heads]),
        length(shape.offsets[task / shape.heads + 1] - start),
        size(shape.head_size),
        hidden(shape.heads * size),
        padded_length(round_up(length, kLanes)),
        width(round_up(size, kLanes)),
        stride(padded_length + 16),  // off a power of two, whose rows would share cache sets
        scale(1 / __builtin_sqrtf(size)) {
    static thread_local Scratch scratch;
    next_ = scratch.get(stride * (matrices * width + 2 * kQueries));
  }

  float* matrix() { return take(stride * width); }  // [padded_length, width], or its transpose [width, stride]
  float* block() { return take(stride * kQueries); }  // [kQueries, stride]

  // This head's columns of a [tokens, columns] tensor, from `column` on.
  template <class T>
  float* gather(const T* tensor, Index columns, Index column, float factor) {
    float* const to = matrix();
    for (Index row = 0; row < length; ++row) {
      const T* from = tensor + (start + row) * columns + column;
      for_lanes(size, [&](Index at, int count) LAMBDA_INLINE {
        __builtin_prefetch(from + at + min<Index>(8, length - 1 - row) * columns);
        store(to + row * width + at, load(from + at, count) * factor);
      });
    }
    std::memset(to + length * width, 0, (padded_length - length) * width * sizeof(float));
    return to;
  }

  // Part 0 is the queries, already scaled; 1 the keys; 2 the values.
  template <class T>
  float* gather_part(const T* qkv, int part) {
    return gather(qkv, 3 * hidden, part * hidden + head * size, part ? 1 : scale);
  }

  template <class T>
  void scatter(const float* from, T* tensor, Index columns, Index column, float factor) const {
    for (Index row = 0; row < length; ++row) {
      T* to = tensor + (start + row) * columns + column;
      for_lanes(size,
                [&](Index at, int count) LAMBDA_INLINE { store(to + at, load(from + row * width + at) * factor, count); });
    }
  }

  float* transposed(const float* from) {
    float* const to = matrix();
    transpose(padded_length, width, from, width, to, stride);
    return to;
  }

  const Index head, start, length, size, hidden, padded_length, width, stride;
  const float scale;

 private:
  float* take(Index count) { return (next_ += count) - count; }

  float* next_;
};

template <class T>
void attend_backward(const Attention& shape, Index index, const Dropout& dropout, const T* qkv, const float* log_sums,
                     const T* context_grad, T* qkv_grad) {
  Task task(shape, index, 9);
  const Index length = task.length, width = task.width, stride = task.stride, column = task.head * task.size;
  const float *queries = task.gather_part(qkv, 0), *keys = task.gather_part(qkv, 1);
  const float *keys_t = task.transposed(keys), *values_t = task.transposed(task.gather_part(qkv, 2));
  const float* incoming = task.gather(context_grad, task.hidden, column, 1);
  float *query_grad = task.matrix(), *key_grad = task.matrix(), *value_grad = task.matrix();
  float *weights = task.block(), *score_grad = task.block();

  for (Index begin = 0; begin < length; begin += kQueries) {
    const Index rows = min(kQueries, length - begin), offset = begin * width;
    multiply(rows, task.padded_length, task.size, {queries + offset, width, 1}, keys_t, stride, weights, stride);
    multiply(rows, task.padded_length, task.size, {incoming + offset, width, 1}, values_t, stride, score_grad, stride);
    for (Index row = 0; row < rows; ++row) {
      const Index token = task.start + begin + row;
      const float log_sum = log_sums[token * shape.heads + task.head];
      const RowDropout drop = dropout.row(token, task.head);
      float *w = weights + row * stride, *g = score_grad + row * stride;
      // With p the probability and w = dropout(p): score_grad = w * g - p * sum(w * g). Until that sum is known, `g`
      // holds w * g, and `w` holds p with a minus sign where it was dropped.
      Floats dot{};
      for_lanes(length, [&](Index at, int count) LAMBDA_INLINE {
        const Floats p = first(exp(load(w + at) - log_sum), count), kept = drop(p, at);
        const Floats product = kept * load(g + at);
        dot += product;
        store(g + at, product);
        store(w + at, kept > 0 ? p : -p);
      });
      const float expected = sum_of(dot);
      for_lanes(length, [&](Index at, int) LAMBDA_INLINE {
        const Floats signed_p = load(w + at);
        store(g + at, load(g + at) - abs(signed_p) * expected);
        store(w + at, max(signed_p, Floats{}) * drop.scale);
      });
    }
    multiply(rows, width, length, {score_grad, stride, 1}, keys, width, query_grad + offset, width);
    multiply(length, width, rows, {score_grad, 1, stride}, queries + offset, width, key_grad, width, begin > 0);
    multiply(length, width, rows, {weights, 1, stride}, incoming + offset, width, value_grad, width, begin > 0);
  }
  task.scatter(query_grad, qkv_grad, 3 * task.hidden, column, task.scale);
  task.scatter(key_grad, qkv_grad, 3 * task.hidden, task.hidden + column, 1);
  task.scatter(value_grad, qkv_grad, 3 * task.hidden, 2 * task.hidden + column, 1);
}

// Sequences differ in length, so tasks go to whichever thread is free. None reads another's result.
template <class Body>
void for_tasks(const Attention& shape, Body body) {
  in_parallel(4 * shape.offsets[shape.sequences] * shape.heads * shape.head_size, [&] {
#pragma omp for schedule(dynamic) nowait
    for (Index task = 0; task < shape.sequences * shape.heads; ++task) body(task);
  });
}

}  // namespace

template <class T>
void attend(const Attention& shape, Index index, const Dropout& dropout, const T* qkv, T* context, float* log_sums) {
  Task task(shape, index, 5);
  const Index length = task.length, width = task.width, stride = task.stride;
  const float *queries = task.gather_part(qkv, 0), *keys_t = task.transposed(task.gather_part(qkv, 1));
  const float* values = task.gather_part(qkv, 2);
  float *result = task.matrix(), *weights = task.block();

  for (Index begin = 0; begin < length; begin += kQueries) {
    const Index rows = min(kQueries, length - begin);
    float inverse_sums[kQueries];
    multiply(rows, task.padded_length, task.size, {queries + begin * width, width, 1}, keys_t, stride, weights, stride);
    for (Index row = 0; row < rows; ++row) {
      const Index token = task.start + begin + row;
      const RowDropout drop = dropout.row(token, task.head);
      float* w = weights + row * stride;
      Floats peaks = splat(-kInfinity), sums{};
      for_lanes(length,
                [&](Index at, int count) LAMBDA_INLINE { peaks = max(peaks, first(load(w + at), count, -kInfinity)); });
      const float peak = max_of(peaks);
      for_lanes(length, [&](Index at, int count) LAMBDA_INLINE {
        const Floats weight = first(exp(load(w + at) - peak), count);
        sums += weight;
        store(w + at, drop(weight, at));
      });
      const float sum = sum_of(sums);
      inverse_sums[row] = 1 / sum;
      if (log_sums) log_sums[token * shape.heads + task.head] = peak + __builtin_logf(sum);
    }
    float* const part = result + begin * width;
    multiply(rows, width, length, {weights, stride, 1}, values, width, part, width);
    for (Index row = 0; row < rows; ++row) {  // dividing here is cheaper: a head is narrower than a sequence is long
      for (Index at = row * width; at < (row + 1) * width; at += kLanes) {
        store(part + at, load(part + at) * inverse_sums[row]);
      }
    }
  }
  task.scatter(result, context, task.hidden, task.head * task.size, 1);
}

template void attend(const Attention&, Index, const Dropout&, const float*, float*, float*);

KERNEL(void, attention)
(Type type, const Attention* shape, const Dropout* dropout, const void* qkv, void* context, float* log_sums) {
  with_type(type, [&](auto tag) {
    using T = decltype(tag);
    for_tasks(*shape, [=](Index task) {
      attend(*shape, task, *dropout, static_cast<const T*>(qkv), static_cast<T*>(context), log_sums);
    });
  });
}

KERNEL(void, attention_backward)
(Type type, const Attention* shape, const Dropout* dropout, const void* qkv, const float* log_sums,
 const void* context_grad, void* qkv_grad) {
  with_type(type, [&](auto tag) {
    using T = decltype(tag);
    for_tasks(*shape, [=](Index task) {
      attend_backward(*shape, task, *dropout, static_cast<const T*>(qkv), log_sums,
                      static_cast<const T*>(context_grad), static_cast<T*>(qkv_grad));
    });
  });
}

MIRRORED(Attention)

}  // namespace ISA
