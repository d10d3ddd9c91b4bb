// The engine's own threads. They start at the first job that needs them, and sleep when there is none.
//
// Any thread may run a job, also after a fork. Jobs run side by side while their threads fit the cores, and otherwise
// wait for each other in the order of their arrival. A job of one thread never waits.
#pragma once

#include <cstdint>

namespace thread_pool {

struct Worker;

// One thread's view of the threads that it works with. The caller of a job has index 0.
struct Member {
  Worker* first;
  int64_t index, size;
  bool may_spin;
};

// Calls job(context, member) on so many threads, or on fewer if the system refuses to start more. Returns when all are
// done. `cores` is how many CPUs the process may keep busy.
using Job = void (*)(const void* context, const Member& member);
void run(int64_t threads, int64_t cores, Job job, const void* context);

template <class Body>
void run(int64_t threads, int64_t cores, const Body& body) {
  run(threads, cores, [](const void* context, const Member& member) { (*static_cast<const Body*>(context))(member); }, &body);
}

// Returns this thread's place among `size` of its fellows from `first` on. They have a barrier of their own, so the job
// must not use the old one after this.
Member subgroup(const Member& member, int64_t first, int64_t size);

// Returns once each of the threads has called it.
void barrier(const Member& member);

}  // namespace thread_pool
