// The gradient's norm, and the optimizer steps. A step clips, updates and zeroes the gradient in one pass over memory.
// The fields of AdamStep and SgdStep are explained in briskbert/ops/settings.py.

#include "parallel.h"
#include "random.h"

namespace ISA {

// Some rows of a table, in ascending order. Where a kernel is given none, it takes the whole tensor.
struct TableRows {
  Index count, width;
  const int64_t* indices;
};

namespace {

constexpr Index kChunk = 4096;

struct Sums {
  double first = 0, second = 0;
};

// Calls body(at, count, first, second) over a tensor, or over some rows of it, and totals what it adds to those two
// vectors. Chunks are of a fixed size and are added in order, so the totals do not depend on the number of threads.
template <class Body>
Sums over_chunks(Index size, const TableRows* rows, Body body) {
  static thread_local Scratch scratch;
  const Index chunks = rows ? rows->count : divide_up(size, kChunk), width = rows ? rows->width : kChunk;
  float* const parts = scratch.get(2 * chunks);
  for_rows(chunks, width, [=](Index chunk) {
    const Body local = body;  // a copy that no store can alias, so its fields stay in registers
    const Index start = (rows ? rows->indices[chunk] : chunk) * width;
    Floats first{}, second{};
    for_lanes(min(width, size - start), [&](Index at, int count) LAMBDA_INLINE { local(start + at, count, first, second); });
    parts[2 * chunk] = sum_of(first);
    parts[2 * chunk + 1] = sum_of(second);
  });
  Sums sums;
  for (Index chunk = 0; chunk < chunks; ++chunk) {
    sums.first += parts[2 * chunk];
    sums.second += parts[2 * chunk + 1];
  }
  return sums;
}

INLINE void store_moment(float* to, Index at, Floats value, int count, uint32_t) { store(to + at, value, count); }
INLINE void store_moment(BFloat16* to, Index at, Floats value, int count, uint32_t key) {
  store_rounded(to + at, value, random_bits(key, at) >> 16, count);
}

}  // namespace

struct AdamStep {
  double rate, grad_scale, beta1, beta2, eps, l2, decay, correction1, correction2, max_weight_norm;
  int64_t key;
};

struct SgdStep {
  double rate, grad_scale, momentum, dampening, l2;
};

template <bool Lamb, class M, class V>
void adam(Index size, const TableRows* rows, const AdamStep& step, float* weight, float* grad, M* m, V* v) {
  const float rate = step.rate, grad_scale = step.grad_scale, eps = step.eps, l2 = step.l2, decay = step.decay;
  const float beta1 = step.beta1, beta2 = step.beta2, rest1 = 1 - step.beta1, rest2 = 1 - step.beta2;
  const float unbias1 = 1 / step.correction1, unbias2 = 1 / step.correction2;
  const uint32_t key = step.key;
  const auto update = [=](Index at, int count, Floats& of_weight, Floats& of_x) LAMBDA_INLINE {
    const Floats w = load(weight + at, count), g = load(grad + at, count) * grad_scale + l2 * w;
    const Floats first = beta1 * load(m + at, count) + rest1 * g, second = beta2 * load(v + at, count) + rest2 * g * g;
    store_moment(m, at, first, count, key);
    store_moment(v, at, second, count, key + 1);
    const Floats x = first * unbias1 / (sqrt(second * unbias2) + eps) + decay * w;
    if constexpr (Lamb) {  // the gradient's memory holds x until both norms are known
      store(grad + at, x, count);
      of_weight += w * w;
      of_x += x * x;
    } else {
      store(weight + at, w - rate * x, count);
      store(grad + at, Floats{}, count);
    }
  };
  [[maybe_unused]] const Sums squares = over_chunks(size, rows, update);
  if constexpr (Lamb) {
    const double weight_norm = __builtin_sqrt(squares.first), x_norm = __builtin_sqrt(squares.second);
    const float trusted = rate * (weight_norm * x_norm > 0 ? min(weight_norm, step.max_weight_norm) / x_norm : 1);
    over_chunks(size, rows, [=](Index at, int count, Floats&, Floats&) LAMBDA_INLINE {
      store(weight + at, load(weight + at, count) - trusted * load(grad + at, count), count);
      store(grad + at, Floats{}, count);
    });
  }
}

KERNEL(void, adam_step)
(Index size, const TableRows* rows, Type m_type, Type v_type, const AdamStep* step, float* weight, float* grad, void* m,
 void* v) {
  with_type(m_type, [&](auto m_tag) {
    with_type(v_type, [&](auto v_tag) {
      using M = decltype(m_tag);
      using V = decltype(v_tag);
      const auto rule = step->max_weight_norm != 0 ? adam<true, M, V> : adam<false, M, V>;
      rule(size, rows, *step, weight, grad, static_cast<M*>(m), static_cast<V*>(v));
    });
  });
}

KERNEL(void, sgd_step)(Index size, const SgdStep* step, float* weight, float* grad, float* velocity) {
  const float rate = step->rate, grad_scale = step->grad_scale, momentum = step->momentum, l2 = step->l2;
  const float undamped = 1 - step->dampening;
  over_chunks(size, nullptr, [=](Index at, int count, Floats&, Floats&) LAMBDA_INLINE {
    const Floats w = load(weight + at, count), g = load(grad + at, count) * grad_scale + l2 * w;
    const Floats v = momentum * load(velocity + at, count) + undamped * g;
    store(velocity + at, v, count);
    store(weight + at, w - rate * v, count);
    store(grad + at, Floats{}, count);
  });
}

// Gives some rows the AdamW steps that they have missed, bit for bit. Without a gradient or moments, those only decay.
// A row takes the `rates` from its entry of `done` up to `steps`.
KERNEL(void, decay_rows)
(const TableRows* rows, const int64_t* done, Index steps, const float* rates, double decay, float* table) {
  const float share = decay;
  for_rows(rows->count, rows->width, [=](Index index) {
    const Index row = rows->indices[index], width = rows->width;
    float* const weight = table + row * width;
    for (Index step = done[row]; step < steps; ++step) {
      for_lanes(width, [=, rate = rates[step]](Index at, int count) LAMBDA_INLINE {
        const Floats w = load(weight + at, count);
        store(weight + at, w - rate * (share * w), count);
      });
    }
  });
}

// `rows` may name all that are not zero. Only their chunks are then read, which gives the same bits.
KERNEL(void, squared_norm)(Index size, const TableRows* rows, const float* x, double* result) {
  static thread_local Scratch scratch;
  int64_t* const chunks = scratch.get<int64_t>(divide_up(size, kChunk));
  TableRows wanted{0, kChunk, chunks};
  for (Index index = 0, chunk = 0; rows && index < rows->count; ++index) {
    const Index start = rows->indices[index] * rows->width;
    for (chunk = max(chunk, start / kChunk); chunk * kChunk < start + rows->width; ++chunk) chunks[wanted.count++] = chunk;
  }
  *result = over_chunks(size, rows ? &wanted : nullptr, [=](Index at, int count, Floats& squares, Floats&) LAMBDA_INLINE {
              const Floats value = load(x + at, count);
              squares += value * value;
            }).first;
}

MIRRORED(TableRows)
MIRRORED(AdamStep)
MIRRORED(SgdStep)

}  // namespace ISA
