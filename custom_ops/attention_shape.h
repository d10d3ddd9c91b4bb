// What attention is given, in training and in the engine.
#pragma once

#include "micro_kernel.h"

namespace ISA {

// In the order of RelativeKind in briskbert/spec/relative.py.
enum RelativeKind : int64_t { kNotRelative, kRelativeBias, kRelativeProducts };

// qkv is [tokens, 3 * heads * head_size]: all queries, all keys, then all values.
struct Attention {
  Index sequences, heads, head_size;
  const MicroKernel* kernel;  // In training it multiplies fp32 or bf16, and has no packing.
  Index window;  // a query sees the keys that are at most so far away. If it is negative, it sees all.
  const int64_t* offsets;  // [sequences + 1]
  RelativeKind relative_kind = kNotRelative;
  // In training the table has qkv's type, and the row `reach + key - query` for any pair. It has a column for each head,
  // or for products those of qkv. The engine's is laid out by engine_relative.h.
  Index reach = 0;
  const void* relative = nullptr;

  // Returns what the scores are divided by.
  float divisor() const { return __builtin_sqrtf(head_size * (relative_kind == kRelativeProducts ? 3 : 1)); }
};

}  // namespace ISA
