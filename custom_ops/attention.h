// Attention over unpadded sequences. One head of one sequence is a task that fits a core's own cache.
#pragma once

#include "dot.h"
#include "random.h"

namespace ISA {

// qkv is [tokens, 3 * heads * head_size]: all queries, all keys, then all values.
struct Attention {
  Index sequences, heads, head_size;
  Precision precision;  // of the products: fp32 or bf16
  int64_t hardware_dot;
  Index window;  // a query sees the keys that are at most so far away. Negative for all.
  const int64_t* offsets;  // [sequences + 1]
};

// Writes the task's part of context [tokens, heads * head_size] and, unless null, of log_sums [tokens, heads].
// Task t is head t % heads of sequence t / heads.
template <class T>
void attend(const Attention& shape, Index task, const Dropout& dropout, const T* qkv, T* context, float* log_sums);

// The same for the engine's narrow types. It needs AVX-512 BF16 and an even head size.
void attend_in_bf16(const Attention& shape, Index task, const BFloat16* qkv, float* context);

}  // namespace ISA
