// The functions of the OpenMP runtime that PyTorch has loaded, which briskbert/ops/library.py hands over. GNU's, LLVM's
// and Intel's runtimes all have them. So the compiler needs no OpenMP, and no second runtime enters the process.
#pragma once

struct OpenMp {
  void (*parallel)(void (*body)(void*), void* context, unsigned threads, unsigned flags);  // GOMP_parallel
  void (*barrier)();  // GOMP_barrier
  int (*thread_num)(), (*num_threads)(), (*max_threads)();  // omp_get_thread_num, and so on
};

extern OpenMp openmp;
