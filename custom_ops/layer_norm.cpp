// y = layer_norm(dropout(x + bias) + residual) over [rows, columns]. The bias, the residual and beta may be null.
// `x_type` is that of x and the residual, and of their gradients; `type` is that of y.

#include "layer_norm.h"

#include "parallel.h"
#include "random.h"

namespace ISA {

// `normalised` [rows, columns] and `inverse_stds` [rows] are all that the backward pass needs.
KERNEL(void, add_norm)
(Type x_type, Type type, Index rows, Index columns, double eps, const Dropout* dropout, const void* x, const float* bias,
 const void* residual, const float* gamma, const float* beta, void* y, void* normalised, float* inverse_stds) {
  with_types(x_type, type, [&](auto x_tag, auto tag) {
    using X = decltype(x_tag);
    using T = decltype(tag);
    for_rows(rows, columns, [=](Index row) {
      static thread_local Scratch scratch;
      const RowDropout drop = dropout->row(row);
      const Index start = row * columns;
      const auto input = [=](Index at, int count) LAMBDA_INLINE {
        const Floats value = drop(plus(load(static_cast<const X*>(x) + start + at, count), bias, at, count), at);
        return residual ? value + load(static_cast<const X*>(residual) + start + at, count) : value;
      };
      const auto output = [=](Index at, int count, Floats value) LAMBDA_INLINE {
        store(static_cast<T*>(normalised) + start + at, value, count);
        store(static_cast<T*>(y) + start + at, plus(value * load(gamma + at, count), beta, at, count), count);
      };
      inverse_stds[row] = normalise(scratch.get(columns), columns, eps, input, output);
    });
  });
}

// Without dropout, `x_grad` and `residual_grad` may be the same memory. The three parameter gradients are added to.
KERNEL(void, add_norm_backward)
(Type x_type, Type type, Index rows, Index columns, const Dropout* dropout, const void* y_grad, const void* normalised,
 const float* inverse_stds, const float* gamma, void* x_grad, void* residual_grad, float* bias_grad, float* gamma_grad,
 float* beta_grad) {
  with_types(x_type, type, [&](auto x_tag, auto tag) {
    using X = decltype(x_tag);
    using T = decltype(tag);
    for_rows_summing(rows, columns, {bias_grad, gamma_grad, beta_grad}, [=](Index row, float* sums) {
      const Index start = row * columns;
      const T* incoming = static_cast<const T*>(y_grad) + start;
      const T* unit = static_cast<const T*>(normalised) + start;
      Floats plain{}, along_unit{};
      for_lanes(columns, [&](Index at, int count) LAMBDA_INLINE {
        const Floats grad = load(incoming + at, count), u = load(unit + at, count);
        add_to(sums + columns + at, grad * u, count);
        add_to(sums + 2 * columns + at, grad, count);
        const Floats scaled = grad * load(gamma + at, count);
        plain += scaled;
        along_unit += scaled * u;
      });
      const float mean = sum_of(plain) / columns, projection = sum_of(along_unit) / columns;
      const float inverse_std = inverse_stds[row];
      const RowDropout drop = dropout->row(row);
      for_lanes(columns, [&](Index at, int count) LAMBDA_INLINE {
        const Floats scaled = load(incoming + at, count) * load(gamma + at, count);
        const Floats grad = (scaled - mean - load(unit + at, count) * projection) * inverse_std;
        const Floats dropped = drop(grad, at);
        if (residual_grad) store(static_cast<X*>(residual_grad) + start + at, grad, count);
        store(static_cast<X*>(x_grad) + start + at, dropped, count);
        add_to(sums + at, dropped, count);
      });
    });
  });
}

}  // namespace ISA
