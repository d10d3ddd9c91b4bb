// Training's parallel loops, which run on PyTorch's OpenMP threads. The engine has its own, in thread_pool.h.
#pragma once

#include "openmp.h"
#include "team.h"

namespace ISA {

// Below so many elements, waking the threads costs more than they save.
constexpr Index kParallelElements = 1 << 14;

inline Team omp_team() { return {openmp.thread_num(), openmp.num_threads()}; }

inline void barrier() { openmp.barrier(); }

// Returns a cleared cursor for each thread of the caller's next parallel region.
inline Cursor* fresh_cursors() {
  static thread_local Scratch scratch;
  Cursor* const cursors = scratch.get<Cursor>(openmp.max_threads());
  std::memset(cursors, 0, openmp.max_threads() * sizeof(Cursor));
  return cursors;
}

template <class Body>
void in_parallel(Index elements, Body body) {
  const auto run = [](void* context) {
    FlushDenormals flush;
    (*static_cast<Body*>(context))();
  };
  openmp.parallel(run, &body, elements < kParallelElements, 0);  // one thread, or with 0 the usual number
}

// Calls body(row) for each row.
template <class Body>
void for_rows(Index rows, Index columns, Body body) {
  in_parallel(rows * columns, [&] {
    const Range share = omp_team().share(rows);
    for (Index row = share.begin; row < share.end; ++row) body(row);
  });
}

// Calls body(row, sums) for each row, where `sums` is the thread's own Count x columns floats. Then adds each of the
// Count parts, in thread order, to its total, unless that is null.
template <int Count, class Body>
void for_rows_summing(Index rows, Index columns, float* const (&totals)[Count], Body body) {
  static thread_local Scratch scratch;
  const Index stride = round_up(Count * columns, 16);
  float* const sums = scratch.get(openmp.max_threads() * stride);
  in_parallel(rows * columns, [&] {
    float* const partial = sums + openmp.thread_num() * stride;
    std::memset(partial, 0, stride * sizeof(float));
    const Range share = omp_team().share(rows);
    for (Index row = share.begin; row < share.end; ++row) body(row, partial);
    barrier();
    const Range part = omp_team().share(columns);
    for (int total = 0; total < Count; ++total) {
      for (int thread = 0; totals[total] && thread < openmp.num_threads(); ++thread) {
        const float* from = sums + thread * stride + total * columns + part.begin;
        for_lanes(part.end - part.begin, [&](Index at, int count) LAMBDA_INLINE {
          add_to(totals[total] + part.begin + at, load(from + at, count), count);
        });
      }
    }
  });
}

}  // namespace ISA
