// What the engine is given: a model and a request. briskbert/backends/engine/abi.py mirrors these structs.
//
// Python describes a model with pointers to its fp32 tensors. `engine_pack` then points each at its packed copy.
#pragma once

#include "activation.h"
#include "attention_shape.h"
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
  Index window;  // as in attention_shape.h
  double theta;  // of rotary positions, or 0 for none
  const float* angles;  // Packing sets this table [longest, head size] for rotary.h.
  const float* relative;  // Packing sets these tables for engine_relative.h.
};

// layer_norm(activation(x * weights + bias)), in fp32. It has no norm if `gamma` is null.
struct HeadLayer {
  Dense dense;
  int64_t activation;  // an ActivationKind, or one of these
  Norm norm;
};
constexpr int64_t kIdentity = -1, kTanh = -2;

// In the order of Rows in briskbert/spec/heads.py. Either every output of a head reads all tokens, or none does.
enum Rows : int64_t { kTokens, kMaskedTokens, kFirstTokens };

struct HeadOutput {
  Rows rows;
  Index layer_count, width;  // the width of its result
  int64_t unit_length;
  HeadLayer* layers;
};

constexpr int kWordOffset = 128;

struct Model {
  Index hidden, embedding_width, widest, heads, layer_count, output_count;  // Only a head's last layer may exceed `widest`.
  Index word_rows, position_rows, segment_rows, longest;
  Index padding_id;  // positions count from the next row, and pass over tokens with this id. BERT's is -1.
  int64_t pre_norm;  // whether the residual is the sum before each norm, and not the norm's result
  int64_t quantizes_words;
  ActivationKind activation;
  double leak, eps;
  const MicroKernel* attention;  // It multiplies fp32, int16, or bf16 with the CPU's own instruction.
  const float* words;  // If there are scales, these are bytes with kWordOffset added.
  const float *word_scales, *positions, *segments;  // a model may lack any of these
  Norm embedding_norm;
  Dense projection;  // without outputs, unless the embeddings have a width of their own
  Layer* layers;
  HeadOutput* outputs;
  Index pooling_count;  // if not 0, the head's one output gets these of each sequence, in place of its first token
  const Pooling* poolings;
  // Only packing reads the table [rows, heads or hidden], and its norm. A pair has the row `buckets[reach + key - query]`.
  RelativeKind relative_kind;
  Index relative_rows, reach;
  const int64_t* buckets;
  const float* relative_table;
  Norm relative_norm;

  Attention attention_of(const Layer& layer, Index sequences = 0, const int64_t* offsets = nullptr) const {
    return {sequences, heads, hidden / heads, attention, layer.window, offsets, relative_kind, reach, layer.relative};
  }
};

struct Request {
  Index sequences, tokens, masked_count;
  Index cores, threads;  // as in thread_pool.h
  Index groups, parts;  // The sequences are cut into so many parts, which so many groups of the threads take in turn.
  const int64_t *ids, *segments, *offsets, *masked;
  float* const* results;  // for each output: [its rows, its width]
  int64_t fault, culprit;
};

enum Fault : int64_t { kNone, kEmpty, kTooLong, kId, kSegment, kMasked };

}  // namespace ISA
