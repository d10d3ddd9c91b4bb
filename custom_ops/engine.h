// What the engine is given: a packed model and a request. The structs mirror those of briskbert/ops/abi.py.
#pragma once

#include "activation.h"
#include "dense.h"
#include "pooling.h"

namespace ISA {

struct Norm {
  const float *gamma, *beta;  // beta may be null
};

// A norm follows each block. In a pre-norm model that is the next block's own norm, or the final one.
struct Layer {
  Dense qkv, attention_out, ff_in, ff_out;
  Norm after_attention, after_feed_forward;
  Index window;  // as in attention.h
  const float* angles;  // [positions, head size] for rotary.h, or null
};

// layer_norm(activation(x * weights + bias)), in fp32. It has no norm if `gamma` is null.
struct HeadStep {
  Dense dense;
  int64_t activation;  // an ActivationKind, or one of these
  Norm norm;
};
constexpr int64_t kIdentity = -1, kTanh = -2;

// In the order of Rows in briskbert/spec/heads.py. Either every output of a head reads all tokens, or none does.
enum Rows : int64_t { kTokens, kMaskedTokens, kFirstTokens };

struct HeadOutput {
  Rows rows;
  Index step_count, width;  // the width of its result
  int64_t unit_length;
  const HeadStep* steps;
};

struct Model {
  Index hidden, embedding_width, widest, heads, layer_count, output_count;  // no step but a last one is wider
  Index word_rows, longest, segment_rows;
  Index padding_id;  // positions count from the next row, and pass over tokens with this id. BERT's is -1.
  int64_t pre_norm;  // whether the residual is the sum before each norm, and not the norm's result
  int64_t attends_in_bf16;  // only with the CPU's own instruction, and never in an fp32 engine
  ActivationKind activation;
  double leak, eps;
  const void* words;  // floats; or, if there are steps, bytes with an offset of 128
  const float *word_steps, *positions, *segments;  // a model may lack any of these
  Norm embedding_norm;
  Dense projection;  // without outputs, unless the embeddings have a width of their own
  const Layer* layers;
  const HeadOutput* outputs;
  Index pooling_count;  // if not 0, the head's one output gets these of each sequence, in place of its first token
  const Pooling* poolings;
};

struct Request {
  Index sequences, tokens, masked_count, threads;
  const int64_t *ids, *segments, *offsets, *masked;
  float* const* results;  // for each output: [its rows, its width]
  int64_t fault, culprit;
};

enum Fault : int64_t { kNone, kEmpty, kTooLong, kId, kSegment, kMasked };

}  // namespace ISA
