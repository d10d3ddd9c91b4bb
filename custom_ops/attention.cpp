// Training's attention, forward and backward.

#include "attention.h"

#include "parallel.h"

namespace ISA {
namespace {

template <Precision P, class T>
void attend_backward(const Attention& shape, Index sequence, Index head, const RelativeTerm& relative, const Dropout& dropout,
                     const T* qkv, const float* log_sums, const T* context_grad, T* qkv_grad) {
  AttentionTask<P> task(shape, sequence, head, 11, 3);
  const Index length = task.length, width = task.width, stride = task.stride, columns = 3 * task.hidden;
  const float *queries = task.by_rows(task.part_of(qkv, columns, 0), columns);
  const float *keys = task.by_rows(task.part_of(qkv, columns, 1), columns);
  float* const query_grad = task.by_rows(task.part_of(qkv, columns, 2), columns);  // holds the values until they are transposed
  const float *incoming = task.by_rows(task.part_of(context_grad, task.hidden), task.hidden);
  const float *keys_t = task.transposed(keys), *values_t = task.transposed(query_grad);
  const float *query_columns = task.by_columns(queries), *key_columns = task.by_columns(keys);
  const float* incoming_columns = task.by_columns(incoming);
  float *key_grad = task.matrix(), *value_grad = task.matrix(), *weights = task.block(), *score_grad = task.block();
  float* const score_words = P == kFloatWords ? score_grad : task.block();
  const float scale = task.scale;
  const auto scaled = [=](Index) LAMBDA_INLINE { return scale; };
  if (task.is_local()) {  // no one block reaches every key
    std::memset(key_grad, 0, length * width * sizeof(float));
    std::memset(value_grad, 0, length * width * sizeof(float));
  }

  for (Index begin = 0; begin < length; begin += kQueries) {
    const Index rows = min(kQueries, length - begin), words = task.row_words;
    const Range near = task.keys_near(begin, rows);
    const Index seen = near.end - near.begin, padded = round_up(seen, kLanes);
    task.score(relative, queries, keys, keys_t, {begin, begin + rows}, near, weights);
    task.multiply(rows, padded, task.size, {incoming + begin * words, words, 1}, values_t + near.begin, stride, score_grad,
                  stride);
    for (Index row = 0; row < rows; ++row) {
      const Index token = task.start + begin + row;
      const float log_sum = log_sums[token * shape.heads + task.head];
      const RowDropout drop = dropout.row(token, task.head);
      float *w = weights + row * stride, *g = score_grad + row * stride;
      task.mask_outside_window(w, seen, begin + row - near.begin);
      // With p the probability and w = dropout(p): score_grad = w * g - p * sum(w * g). Until that sum is known, `g`
      // holds w * g, and `w` holds p with a minus sign where it was dropped.
      Floats dot{};
      for_lanes(seen, [&](Index at, int count) LAMBDA_INLINE {
        const Floats p = first(exp(load(w + at) * scale - log_sum), count), kept = drop(p, near.begin + at);
        const Floats product = kept * load(g + at);
        dot += product;
        store(g + at, product);
        store(w + at, kept > 0 ? p : -p);
      });
      const float expected = sum_of(dot);
      for_lanes(seen, [&](Index at, int) LAMBDA_INLINE {
        const Floats signed_p = load(w + at), grad = load(g + at) - abs(signed_p) * expected;
        store(g + at, grad);
        if (P != kFloatWords) store_narrow<P>(score_words + row * stride, at, narrow<P>(grad));
        store(w + at, max(signed_p, Floats{}) * drop.scale);
      });
      if (relative.has_bias()) relative.add_bias_gradient(begin + row, near, g);
    }
    task.multiply(rows, width, seen, {score_words, stride, 1}, key_columns + near.begin / P * width, width, query_grad, width);
    task.join_in_place(score_grad, rows, padded);
    task.join_in_place(weights, rows, padded);
    const Index offset = begin / P * width, first_key = near.begin * width;
    const bool add = begin > 0;
    task.multiply(seen, width, rows, {score_grad, 1, stride}, query_columns + offset, width, key_grad + first_key, width, add);
    task.multiply(seen, width, rows, {weights, 1, stride}, incoming_columns + offset, width, value_grad + first_key, width,
                  add);
    if (relative.has_products()) {
      relative.add_product_gradients(queries, keys, {begin, begin + rows}, near, score_grad, stride, query_grad,
                                     key_grad + first_key);
    }
    task.scatter(query_grad, rows, task.part_of(qkv_grad, columns, 0) + begin * columns, columns, scaled);
  }
  task.scatter(key_grad, length, task.part_of(qkv_grad, columns, 1), columns, scaled);
  task.scatter(value_grad, length, task.part_of(qkv_grad, columns, 2), columns, [](Index) LAMBDA_INLINE { return 1.f; });
}

// Calls body(group, head, its relative term) for each head of each group of sequences. Sequence s is in group s % groups.
// Sequences differ in length, so these go to whichever thread is free. None reads another's result.
template <class T, class Body>
void for_groups(const Attention& shape, Index groups, Body body) {
  Cursor cursor{};
  in_parallel(4 * shape.offsets[shape.sequences] * shape.heads * shape.head_size, [&] {
    take_tasks(cursor, groups * shape.heads, [&](Index task) {
      const Index head = task % shape.heads;
      body(task / shape.heads, head, RelativeTerm(shape, head, static_cast<const T*>(shape.relative)));
    });
  });
}

}  // namespace

KERNEL(void, attention)
(Type type, const Attention* shape, Index groups, const Dropout* dropout, const void* qkv, void* context, float* log_sums) {
  with_type(type, [&](auto tag) {
    using T = decltype(tag);
    const auto run = shape->kernel->operands == kFloats ? attend<kFloatWords, T> : attend<kBFloat16Words, T>;
    for_groups<T>(*shape, groups, [=](Index group, Index head, const RelativeTerm& relative) {
      for (Index sequence = group; sequence < shape->sequences; sequence += groups) {
        run(*shape, sequence, head, relative, *dropout, static_cast<const T*>(qkv), static_cast<T*>(context), log_sums);
      }
    });
  });
}

// Each group writes a gradient of the relative table of its own, so their sum does not depend on who finishes first.
KERNEL(void, attention_backward)
(Type type, const Attention* shape, Index groups, const Dropout* dropout, const void* qkv, const float* log_sums,
 const void* context_grad, void* qkv_grad, float* relative_grads) {
  with_type(type, [&](auto tag) {
    using T = decltype(tag);
    const auto run = shape->kernel->operands == kFloats ? attend_backward<kFloatWords, T> : attend_backward<kBFloat16Words, T>;
    for_groups<T>(*shape, groups, [=](Index group, Index head, const RelativeTerm& relative) {
      for (Index sequence = group; sequence < shape->sequences; sequence += groups) {
        run(*shape, sequence, head, relative, *dropout, static_cast<const T*>(qkv), log_sums, static_cast<const T*>(context_grad),
            static_cast<T*>(qkv_grad));
      }
      const Index columns = shape->heads * (relative.has_products() ? 3 * shape->head_size : 1);
      if (relative_grads) relative.write_gradient(relative_grads + group * (2 * shape->reach + 1) * columns);
    });
  });
}

MIRRORED(Attention)

}  // namespace ISA
