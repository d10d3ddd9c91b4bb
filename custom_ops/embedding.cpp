// The sum of one row from each of several tables, and its sparse gradient. The caller has checked the indices.

#include "parallel.h"

namespace ISA {

KERNEL(void, embed)
(Type type, Index tokens, Index columns, Index table_count, const float* const* tables, const int64_t* const* indices,
 void* y) {
  with_type(type, [&](auto tag) {
    for_rows(tokens, columns, [=](Index token) {
      for_lanes(columns, [=](Index at, int count) LAMBDA_INLINE {
        Floats sum{};
        for (Index table = 0; table < table_count; ++table) {
          sum += load(tables[table] + indices[table][token] * columns + at, count);
        }
        store(static_cast<decltype(tag)*>(y) + token * columns + at, sum, count);
      });
    });
  });
}

// Adds to the rows that were looked up and touches no others. Each row belongs to one thread, which adds its tokens
// in order: no atomics, and the same sum whatever the number of threads.
KERNEL(void, embed_backward)
(Type type, Index tokens, Index columns, const int64_t* indices, const void* y_grad, float* table_grad) {
  with_type(type, [&](auto tag) {
    in_parallel(tokens * columns, [=] {
      const Team team = omp_team();
      for (Index token = 0; token < tokens; ++token) {
        if (indices[token] % team.size != team.member) continue;
        const auto* from = static_cast<const decltype(tag)*>(y_grad) + token * columns;
        float* to = table_grad + indices[token] * columns;
        for_lanes(columns, [=](Index at, int count) LAMBDA_INLINE { add_to(to + at, load(from + at, count), count); });
      }
    });
  });
}

}  // namespace ISA
