// How threads divide work and keep scratch memory, whoever runs them. No result depends on which one finishes first.
#pragma once

#include <sys/mman.h>

#include <cstdlib>

#include "vector.h"

namespace ISA {

constexpr Index kHugePage = 2 << 20;

// Asks for huge pages. `start` and `bytes` are multiples of kHugePage.
inline void use_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] Index bytes) {
#if defined(MADV_HUGEPAGE)
  madvise(start, bytes, MADV_HUGEPAGE);
#endif
}

// Denormals are flushed to zero while this lives. The moments of a word that stopped appearing decay into them, and
// x86 takes about 150 cycles over each.
class FlushDenormals {
#if defined(__x86_64__)
 public:
  FlushDenormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#elif defined(__aarch64__)
 public:
  FlushDenormals() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    set(saved_ | 1 << 24);
  }
  ~FlushDenormals() { set(saved_); }

 private:
  static void set(uint64_t control) { asm volatile("msr fpcr, %0" : : "r"(control) : "memory"); }
  uint64_t saved_;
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
      if (large) use_huge_pages(data_, bytes_);
    }
    return static_cast<T*>(data_);
  }

 private:
  void* data_ = nullptr;
  Index bytes_ = 0;
};

struct Range {
  Index begin, end;
};

// One thread's view of the threads that share some work.
struct Team {
  Index member, size;

  static Team alone() { return {0, 1}; }

  Range share(Index count) const { return {count * member / size, count * (member + 1) / size}; }
};

// How far a member's share of some tasks has been taken. Each has a cache line of its own.
struct alignas(64) Cursor {
  Index taken;
};

// Calls body(task) for each task once, on whichever thread is free. All of them are given the same cursor, which is 0.
template <class Body>
void take_tasks(Cursor& cursor, Index tasks, Body body) {
  for (Index task; (task = __atomic_fetch_add(&cursor.taken, 1, __ATOMIC_RELAXED)) < tasks;) body(task);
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

}  // namespace ISA
