// What attention is given, in training and in the engine.
#pragma once

#include "micro_kernel.h"

namespace ISA {

// qkv is [tokens, 3 * heads * head_size]: all queries, all keys, then all values.
struct Attention {
  Index sequences, heads, head_size;
  const MicroKernel* kernel;  // In training it multiplies fp32 or bf16, and has no packing.
  Index window;  // a query sees the keys that are at most so far away. If it is negative, it sees all.
  const int64_t* offsets;  // [sequences + 1]
};

}  // namespace ISA
