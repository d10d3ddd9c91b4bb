#include "openmp.h"

// Until it is given a runtime, the library works on the calling thread.
OpenMp openmp{[](void (*body)(void*), void* context, unsigned, unsigned) { body(context); }, [] {}, [] { return 0; },
              [] { return 1; }, [] { return 1; }};

extern "C" __attribute__((visibility("default"))) void briskbert_use_openmp(const OpenMp* runtime) { openmp = *runtime; }
