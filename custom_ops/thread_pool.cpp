// This is compiled once, for the baseline instruction set. It uses pthreads, whose objects need no destructor: workers
// are detached and nothing here is ever freed, so neither an exit nor a fork has anything to wait for.

#include "thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

#include <atomic>
#include <new>

namespace thread_pool {
namespace {

// This outlasts most waits at a barrier and the gap between two requests in a loop, and is well under a time slice.
constexpr int64_t kSpinNanoseconds = 500'000;

int64_t nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Returns -1 where the system does not say.
int current_cpu() {
#if defined(__linux__)
  return sched_getcpu();
#else
  return -1;
#endif
}

// A counter that threads can wait on. A waiter spins for a while and then sleeps. It never yields, as that would hand a
// whole time slice to any busy process at every barrier.
class alignas(64) Event {
 public:
  uint64_t count() const { return count_; }

  void advance() {
    ++count_;
    if (!sleepers_) return;
    pthread_mutex_lock(&mutex_);
    waker_cpu_ = current_cpu();
    pthread_mutex_unlock(&mutex_);
    pthread_cond_broadcast(&advanced_);
  }

  void wait_past(uint64_t seen, bool may_spin) {
    // If this thread was last woken from its own CPU, spinning would keep that CPU from the thread that it waits for.
    static thread_local bool shares_cpu = false;
    if (may_spin && !shares_cpu && spin_past(seen)) return;
    pthread_mutex_lock(&mutex_);
    ++sleepers_;  // Either `advance` sees this, or the loop below sees its count.
    shares_cpu = false;
    while (count_ == seen) {
      pthread_cond_wait(&advanced_, &mutex_);
      shares_cpu = waker_cpu_ >= 0 && waker_cpu_ == current_cpu();
    }
    --sleepers_;
    pthread_mutex_unlock(&mutex_);
  }

 private:
  bool spin_past(uint64_t seen) const {
    for (int64_t deadline = 0;;) {
      for (int spin = 0; spin < 64; ++spin) {
        if (count_ != seen) return true;
        cpu_relax();
      }
      const int64_t now = nanoseconds();
      if (!deadline) deadline = now + kSpinNanoseconds;
      if (now > deadline) return false;
    }
  }

  std::atomic<uint64_t> count_{0};
  std::atomic<int> sleepers_{0};
  int waker_cpu_ = -1;
  pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t advanced_ = PTHREAD_COND_INITIALIZER;
};

class Barrier {
 public:
  void wait(int64_t threads, bool may_spin) {
    const uint64_t passed = passes_.count();
    if (++arrived_ < threads) return passes_.wait_past(passed, may_spin);
    arrived_.store(0, std::memory_order_relaxed);
    passes_.advance();
  }

 private:
  alignas(64) std::atomic<int64_t> arrived_{0};
  Event passes_;
};

}  // namespace

struct Group;

struct Worker {
  Event jobs;
  Barrier barrier;  // of the threads whose first it is
  Group* group;
  int64_t index;
  Worker* next;
};

Member subgroup(const Member& member, int64_t first, int64_t size) {
  Worker* worker = member.first;
  for (int64_t passed = 0; passed < first; ++passed) worker = worker->next;
  return {worker, member.index - first, size, member.may_spin};
}

void barrier(const Member& member) {
  if (member.size > 1) member.first->barrier.wait(member.size, member.may_spin);
}

// The threads of one job. A worker keeps its index from job to job, so its share of a small model's weights stays in its
// core's cache.
struct Group {
  Worker caller{};  // It stands for the thread that runs the job, and heads the list of workers.
  Barrier end;
  Job job = nullptr;
  const void* context = nullptr;
  int64_t size = 0;
  bool may_spin = false;
  Group* next_idle = nullptr;
};

namespace {

// Returns whether the job's threads may spin. Once it has ended, the next job may already be setting the group's fields.
bool take_part(Group& group, int64_t index) {
  const Member member{&group.caller, index, group.size, group.may_spin};
  group.job(group.context, member);
  group.end.wait(member.size, member.may_spin);
  return member.may_spin;
}

void* work(void* argument) {
  Worker& worker = *static_cast<Worker*>(argument);
  bool may_spin = false;
  for (uint64_t done = 0;; ++done) {
    worker.jobs.wait_past(done, may_spin);
    may_spin = take_part(*worker.group, worker.index);
  }
  return nullptr;
}

// Returns null if the system refuses. Workers block every signal, so signals reach the program's own threads.
Worker* start_worker(Group& group, int64_t index) {
  Worker* const worker = new (std::nothrow) Worker{{}, {}, &group, index, nullptr};
  if (!worker) return nullptr;
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread;
  const int error = pthread_create(&thread, nullptr, work, worker);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (error) {
    delete worker;
    return nullptr;
  }
  pthread_detach(thread);
  return worker;
}

// Starts the workers that the group lacks for so many threads, and returns how many threads it can offer.
int64_t grow(Group& group, int64_t threads) {
  int64_t size = 1;
  for (Worker** worker = &group.caller.next; size < threads; worker = &(*worker)->next, ++size) {
    if (!*worker && !(*worker = start_worker(group, size))) break;
  }
  return size;
}

// Lends a group to each job.
class Pool {
 public:
  // Waits for the jobs that came earlier, until there are cores for this one. Returns null if memory has run out.
  Group* acquire(int64_t threads, int64_t cores) {
    pthread_mutex_lock(&mutex_);
    const uint64_t ticket = arrivals_++;
    while (ticket != admissions_ || (busy_ && busy_ + threads > cores)) pthread_cond_wait(&changed_, &mutex_);
    ++admissions_;
    Group* const group = idle_ ? idle_ : new (std::nothrow) Group;
    if (group) {
      idle_ = group->next_idle;
      busy_ += threads;
    }
    pthread_mutex_unlock(&mutex_);
    pthread_cond_broadcast(&changed_);
    return group;
  }

  void release(Group& group, int64_t threads) {
    pthread_mutex_lock(&mutex_);
    group.next_idle = idle_;
    idle_ = &group;
    busy_ -= threads;
    pthread_mutex_unlock(&mutex_);
    pthread_cond_broadcast(&changed_);
  }

 private:
  pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t changed_ = PTHREAD_COND_INITIALIZER;
  uint64_t arrivals_ = 0, admissions_ = 0;
  int64_t busy_ = 0;  // the threads of the jobs that are running
  Group* idle_ = nullptr;
};

Pool pool;

// A child has none of its parent's threads, and may have been copied while one of them held a lock. It starts afresh.
__attribute__((constructor)) void reset_after_each_fork() {
  pthread_atfork(nullptr, nullptr, [] { new (&pool) Pool; });
}

}  // namespace

void run(int64_t threads, int64_t cores, Job job, const void* context) {
  Group* const group = threads > 1 ? pool.acquire(threads, cores) : nullptr;
  if (!group) return job(context, {nullptr, 0, 1, false});
  const int64_t size = grow(*group, threads);
  group->job = job;
  group->context = context;
  group->size = size;
  group->may_spin = size <= cores;
  for (Worker* worker = group->caller.next; worker && worker->index < size; worker = worker->next) worker->jobs.advance();
  take_part(*group, 0);
  pool.release(*group, threads);
}

}  // namespace thread_pool
