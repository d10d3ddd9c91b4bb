// Threads and their scratch memory. No result depends on which thread finishes first.
#pragma once

#include <omp.h>
#include <sys/mman.h>

#include <cstdlib>

#include "vector.h"

namespace ISA {

// Below so many elements, waking the threads costs more than they save.
constexpr Index kParallelElements = 1 << 14;

// Denormals are flushed to zero while this lives. The moments of a word that stopped appearing decay into them, and
// x86 takes about 150 cycles over each.
class FlushDenormals {
#if defined(__x86_64__)
 public:
  FlushDenormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#else
 public:
  FlushDenormals() {}
#endif
};

// Aligned memory that grows and is kept, so that a kernel in its steady state allocates nothing.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch() { std::free(data_); }

  template <class T = float>
  T* get(Index count) {
    const Index bytes = round_up(max<Index>(count, 1) * sizeof(T), 64);
    if (bytes > bytes_) {
      std::free(data_);
      // On small pages, which lie anywhere, a block that should fit the L2 cache overflows some of its sets.
      const bool large = bytes >= kHugePage / 8;
      bytes_ = large ? round_up(bytes, kHugePage) : bytes;
      data_ = std::aligned_alloc(large ? kHugePage : 64, bytes_);
      if (!data_) std::abort();
#if defined(MADV_HUGEPAGE)
      if (large) madvise(data_, bytes_, MADV_HUGEPAGE);
#endif
    }
    return static_cast<T*>(data_);
  }

 private:
  static constexpr Index kHugePage = 2 << 20;

  void* data_ = nullptr;
  Index bytes_ = 0;
};

struct Range {
  Index begin, end;
};

// Threads that share some work, as one of them sees it: all those of the parallel region, or just itself.
struct Team {
  Index member, size;

  static Team everyone() { return {omp_get_thread_num(), omp_get_num_threads()}; }
  static Team alone() { return {0, 1}; }

  Range share(Index count) const { return {count * member / size, count * (member + 1) / size}; }
  void meet() const {
    if (size > 1) {
#pragma omp barrier
    }
  }
};

// How far a member's share of some tasks has been taken. Each has a cache line of its own.
struct alignas(64) Cursor {
  Index taken;
};

// One for each thread of the caller's next parallel region.
inline Cursor* fresh_cursors() {
  static thread_local Scratch scratch;
  Cursor* const cursors = scratch.get<Cursor>(omp_get_max_threads());
  std::memset(cursors, 0, omp_get_max_threads() * sizeof(Cursor));
  return cursors;
}

// Calls body(task) for each task once. A member works through its own share in order and then helps the others, as
// cores seldom run at one speed. `cursors` has one for each member, all 0.
template <class Body>
void share_tasks(Team team, Cursor* cursors, Index tasks, Body body) {
  for (Index turn = 0; turn < min<Index>(team.size, 4); ++turn) {
    const Index owner = (team.member + turn) % team.size;
    const Range share = Team{owner, team.size}.share(tasks);
    Index task;
    while ((task = share.begin + __atomic_fetch_add(&cursors[owner].taken, 1, __ATOMIC_RELAXED)) < share.end) body(task);
  }
}

template <class Body>
void in_parallel(Index elements, Body body) {
#pragma omp parallel if (elements >= kParallelElements)
  {
    FlushDenormals flush;
    body();
  }
}

// Calls body(row) for each row.
template <class Body>
void for_rows(Index rows, Index columns, Body body) {
  in_parallel(rows * columns, [&] {
    const Range share = Team::everyone().share(rows);
    for (Index row = share.begin; row < share.end; ++row) body(row);
  });
}

// Calls body(row, sums) for each row, where `sums` is the thread's own Count x columns floats. Then adds each of the
// Count parts, in thread order, to its total, unless that is null.
template <int Count, class Body>
void for_rows_summing(Index rows, Index columns, float* const (&totals)[Count], Body body) {
  static thread_local Scratch scratch;
  const Index stride = round_up(Count * columns, 16);
  float* const sums = scratch.get(omp_get_max_threads() * stride);
  in_parallel(rows * columns, [&] {
    float* const partial = sums + omp_get_thread_num() * stride;
    std::memset(partial, 0, stride * sizeof(float));
    const Range share = Team::everyone().share(rows);
    for (Index row = share.begin; row < share.end; ++row) body(row, partial);
#pragma omp barrier
    const Range part = Team::everyone().share(columns);
    for (int total = 0; total < Count; ++total) {
      for (int thread = 0; totals[total] && thread < omp_get_num_threads(); ++thread) {
        const float* from = sums + thread * stride + total * columns + part.begin;
        for_lanes(part.end - part.begin, [&](Index at, int count) LAMBDA_INLINE {
          add_to(totals[total] + part.begin + at, load(from + at, count), count);
        });
      }
    }
  });
}

}  // namespace ISA
