// Softmax cross-entropy over [rows, classes]. A negative label is ignored; the caller has checked the others.

#include "parallel.h"

namespace ISA {

// `results` is [3, rows]: each row's loss, whether it is right, and the log of its sum of exponentials.
KERNEL(void, cross_entropy)
(Type type, Index rows, Index classes, const void* logits, const int64_t* labels, float* results) {
  with_type(type, [&](auto tag) {
    for_rows(rows, classes, [=](Index row) {
      const auto* x = static_cast<const decltype(tag)*>(logits) + row * classes;
      const Index label = labels[row];
      results[row] = results[rows + row] = results[2 * rows + row] = 0;
      if (label < 0) return;
      const auto highest = [=](Index begin, Index end) LAMBDA_INLINE {
        Floats peak = splat(-kInfinity);
        for_lanes(end - begin, [&](Index at, int count) LAMBDA_INLINE {
          peak = max(peak, first(load(x + begin + at, count), count, -kInfinity));
        });
        return max_of(peak);
      };
      const float wanted = load(x + label, 1)[0], before = highest(0, label), from_label = highest(label, classes);
      const float peak = max(before, from_label);
      Floats sum{};
      for_lanes(classes,
                [&](Index at, int count) LAMBDA_INLINE { sum += first(exp(load(x + at, count) - peak), count); });
      const float log_sum = __builtin_logf(sum_of(sum));
      results[row] = log_sum + (peak - wanted);
      results[rows + row] = wanted > before && wanted == from_label;  // a tie goes to the first, as in argmax
      results[2 * rows + row] = log_sum + peak;
    });
  });
}

// Overwrites the logits with scale * (softmax - one hot), so the largest tensor of a step exists only once.
KERNEL(void, cross_entropy_backward)
(Type type, Index rows, Index classes, double loss_grad, const int64_t* labels, const float* log_sums, void* logits) {
  with_type(type, [&](auto tag) {
    for_rows(rows, classes, [=](Index row) {
      auto* x = static_cast<decltype(tag)*>(logits) + row * classes;
      const float log_sum = log_sums[row], scale = loss_grad;
      const Index label = labels[row];
      if (label < 0) {
        std::memset(static_cast<void*>(x), 0, classes * sizeof *x);
        return;
      }
      const Floats wanted = load(x + label, 1);
      for_lanes(classes, [=](Index at, int count)
                             LAMBDA_INLINE { store(x + at, exp(load(x + at, count) - log_sum) * scale, count); });
      store(x + label, (exp(wanted - log_sum) - 1) * scale, 1);
    });
  });
}

}  // namespace ISA
