// The engine's attention, which has no dropout and no backward pass.
#pragma once

#include "attention_shape.h"

namespace ISA {

// Cuts attention into tasks for so many threads. A task is one head of one sequence, or some of its queries if there
// are too few of those to go round. No result depends on the cut.
class AttentionTasks {
 public:
  // If only each sequence's first token is read afterwards, only the block of queries that holds it attends.
  AttentionTasks(const Attention& shape, Index threads, bool first_tokens_only = false);

  Index count() const { return shape_.sequences * shape_.heads * most_pieces_; }

  // Writes one task's part of context [tokens, heads * head_size]. qkv is in bf16 if and only if the products are.
  void run(Index task, const float* qkv, float* context) const;
  void run(Index task, const BFloat16* qkv, float* context) const;

 private:
  Index query_blocks(Index length) const;
  Index pieces(Index length) const;

  template <Operands Kind, class T>
  void attend(Index task, const T* qkv, float* context) const;

  const Attention shape_;
  const bool first_tokens_only_;
  Index fair_scores_, most_pieces_ = 1;  // A task should compute no more scores than the first.
};

}  // namespace ISA
