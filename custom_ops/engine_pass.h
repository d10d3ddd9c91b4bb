// An encoder's whole forward pass on some threads. Barriers part its stages.
#pragma once

#include "engine.h"
#include "engine_attention.h"
#include "layer_norm.h"
#include "rotary.h"
#include "thread_pool.h"

namespace ISA {

// Some of a request's sequences, whose tokens count from 0 again.
struct Part {
  Index sequences, tokens, masked_count;
  const int64_t *ids, *segments, *offsets, *masked;
  Index first_sequence, first_token, first_masked;  // in the whole request
};

// With so many tiles of rows for each thread, the quick narrow types go through all between two attentions on rows of
// their own, in parts that stay in a core's cache. Each thread then reads every weight, which costs less than trading
// activations.
constexpr Index kLeastOwnTiles = 8, kMostOwnTiles = 12;
// Weights of this size stay in the cache that the cores share. Reading them twice is then worth it for a single tile.
constexpr Index kCachedWeightBytes = 12 << 20;

// Each thread has a copy of the pass. The two widest activations, qkv and the feed-forward's inner one, are stored as
// `Wide`. In bf16 they crowd the cache less, and attention need not round them.
template <class Wide>
class Pass {
 public:
  // Returns the rows of each buffer for a part of this size, or a smaller one, on so many threads.
  static Index rows_for(const Model& model, const Part& part, Index threads) {
    Index rows_read = 0;
    for (Index index = 0; index < model.output_count; ++index) rows_read += row_count(model.outputs[index], part);
    return round_up(max(part.tokens, rows_read) + threads, 16);
  }

  static Index floats_for(const Model& model, Index rows) {
    return rows * (7 * model.widest + model.layers[0].ff_in.outputs + most_words(model) + 3) + kPanel;
  }

  // The threads share `memory`, which has room for so many rows, and two cleared cursors for each of them.
  Pass(const Model& model, const Part& part, const thread_pool::Member& member, Cursor* cursors, float* memory, Index rows)
      : model_(model),
        part_(part),
        hidden_(model.hidden),
        inner_size_(model.layers[0].ff_in.outputs),
        words_(most_words(model)),
        reads_tokens_(model.outputs[0].rows == kTokens || model.pooling_count),
        member_(member),
        team_{member.index, member.size},
        cursors_(cursors) {
    const Index widest = model.widest;
    x_ = memory;
    context_ = x_ + rows * widest;
    summed_ = context_ + rows * widest;
    residual_ = model.pre_norm ? summed_ + rows * widest : x_;
    spare_ = summed_ + 2 * rows * widest;
    qkv_ = reinterpret_cast<Wide*>(spare_);
    inner_ = reinterpret_cast<Wide*>(spare_ + rows * 3 * widest);
    operand_.words = spare_ + rows * (3 * widest + inner_size_);
    operand_.lows = operand_.words + rows * words_;
    operand_.scales = operand_.lows + rows;
    positions_ = reinterpret_cast<int32_t*>(operand_.scales + rows);
  }

  // `results` are those of the whole request.
  void run(float* const* results) {
    embed();
    for (Index index = 0; index < model_.layer_count; ++index) layer(index);
    const float* x = model_.pooling_count ? pool_sequences() : x_;
    for (Index index = 0; index < model_.output_count; ++index) {
      const HeadOutput& output = model_.outputs[index];
      const Index first = by_rows(output, part_.first_token, part_.first_masked, part_.first_sequence);
      apply_head(output, x, results[index] + first * output.width);
      if (!reads_tokens_) x += row_count(output, part_) * hidden_;
    }
  }

 private:
  static Index by_rows(const HeadOutput& output, Index of_tokens, Index of_masked, Index of_sequences) {
    return output.rows == kTokens ? of_tokens : output.rows == kMaskedTokens ? of_masked : of_sequences;
  }

  static Index row_count(const HeadOutput& output, const Part& part) {
    return by_rows(output, part.tokens, part.masked_count, part.sequences);
  }

  static Index most_words(const Model& model) {
    return divide_up(max(model.hidden, model.layers[0].ff_in.outputs), model.layers[0].qkv.precision());
  }

  void barrier() const {
    if (team_.size > 1) thread_pool::barrier(member_);
  }

  // Returns a cleared cursor for each member. Two sets take turns, so that one is cleared while the other is in use.
  Cursor* next_cursors() const {
    Cursor* const cursors = cursors_ + stages_ % 2 * team_.size;
    cursors_[++stages_ % 2 * team_.size + team_.member].taken = 0;
    return cursors;
  }

  // Each task goes to whichever thread is free.
  template <class Body>
  void each_task(Index tasks, Body body) const {
    take_tasks(*next_cursors(), tasks, body);
    barrier();
  }

  template <class Body>
  void each_row(Index rows, Body body) const {
    const Range share = team_.share(rows);
    for (Index row = share.begin; row < share.end; ++row) body(row);
    barrier();
  }

  void copy_row(const float* from, Index from_row, float* to, Index to_row) const {
    std::memcpy(to + to_row * hidden_, from + from_row * hidden_, hidden_ * sizeof(float));
  }

  template <class Input>
  void norm_into(float* to, Index width, const Norm& norm, Input input) const {
    normalise(to, width, model_.eps, input, [=](Index at, int count, Floats value) LAMBDA_INLINE {
      store(to + at, plus(value * load(norm.gamma + at, count), norm.beta, at, count), count);
    });
  }

  // x[row] = layer_norm(input), and the same as the operand of the layer that reads it next.
  template <class Input>
  void norm_row(const Norm& norm, Index row, const Dense* next, Input input) const {
    norm_into(x_ + row * hidden_, hidden_, norm, input);
    if (next) prepare_row(*next, x_ + row * hidden_, row, operand_);
  }

  template <class X>
  void prepare(const Dense& dense, Index rows, const X* x) const {
    if (dense.precision() == kFloatWords) return;
    each_row(rows, [&](Index row) { prepare_row(dense, x + row * dense.inputs, row, operand_); });
  }

  // y = function(x * weights + bias), where `x` is prepared. Only an fp32 layer reads `x` itself. `following` is the
  // layer whose weights are needed next, or null.
  template <class Y, class Function>
  void project(const Dense& dense, const Dense* following, Index rows, const void* x, Y* y, Function function) const {
    Cursor alone{};
    Cursor* const cursors = team_.size > 1 ? next_cursors() : &alone;
    const float* const floats = static_cast<const float*>(x);
    if (rows) apply(team_, cursors, dense, following ? *following : dense, rows, floats, operand_, y, function);
    barrier();
  }

  template <class Y>
  void project(const Dense& dense, const Dense* following, Index rows, const void* x, Y* y) const {
    project(dense, following, rows, x, y, [](Floats value) LAMBDA_INLINE { return value; });
  }

  template <class Y>
  void activate(const Dense& dense, const Dense* following, int64_t kind, Index rows, const float* x, Y* y) const {
    if (kind == kIdentity) return project(dense, following, rows, x, y);
    if (kind == kTanh) {
      return project(dense, following, rows, x, y, [](Floats sum) LAMBDA_INLINE { return 1 - 2 / (1 + exp(2 * sum)); });
    }
    if (kind == kGeluErf && dense.precision() != kFloatWords) {
      return project(dense, following, rows, x, y, [](Floats value) LAMBDA_INLINE { return RoughGelu{}.value(value); });
    }
    with_activation(static_cast<ActivationKind>(kind), kind == kLRelu ? model_.leak : 0, [&](auto function) {
      project(dense, following, rows, x, y, [=](Floats value) LAMBDA_INLINE { return function.value(value); });
    });
  }

  // x = layer_norm(input * weights + bias + residual)
  template <class X>
  void add_norm(const Dense& dense, const Norm& norm, Index rows, const X* input, const Dense* next) const {
    prepare(dense, rows, input);
    project(dense, next, rows, input, summed_);
    each_row(rows, [&](Index row) {
      float *const product = summed_ + row * hidden_, *const residual = residual_ + row * hidden_;
      const bool keeps_sum = model_.pre_norm;
      norm_row(norm, row, next, [=](Index at, int count) LAMBDA_INLINE {
        const Floats sum = load(product + at, count) + load(residual + at, count);
        if (keeps_sum) store(residual + at, sum, count);
        return sum;
      });
    });
  }

  void embed() const {
    const Index width = model_.embedding_width, padding = model_.padding_id;
    const Dense& first = model_.layers[0].qkv;
    Index sequence = 0, seen = 0, counted = 0;
    each_row(part_.tokens, [&](Index token) {
      while (part_.offsets[sequence + 1] <= token) seen = part_.offsets[++sequence], counted = 0;
      for (; seen <= token; ++seen) counted += part_.ids[seen] != padding;
      positions_[token] = token - part_.offsets[sequence];
      const Index word = part_.ids[token] * width;
      const float* const scale = model_.word_scales ? model_.word_scales + part_.ids[token] : nullptr;
      const auto word_row = [=, table = model_.words](Index at, int count) LAMBDA_INLINE {
        if (!scale) return load(table + word + at, count);
        const Bytes bytes = load_lanes<Bytes>(reinterpret_cast<const uint8_t*>(table) + word + at, count);
        return to_floats((Ints)widen(bytes) - kWordOffset) * *scale;
      };
      const Index position = (part_.ids[token] == padding ? padding : padding + counted) * width;
      const Index segment = part_.segments[token] * width;
      const float *positions = model_.positions, *segments = model_.segments;
      const auto sum = [=](Index at, int count) LAMBDA_INLINE {
        return plus(plus(word_row(at, count), positions, position + at, count), segments, segment + at, count);
      };
      if (model_.projection.outputs) {
        norm_into(summed_ + token * width, width, model_.embedding_norm, sum);
      } else {
        norm_row(model_.embedding_norm, token, &first, sum);
        if (model_.pre_norm) copy_row(x_, token, residual_, token);
      }
    });
    if (model_.projection.outputs) {
      project(model_.projection, &first, part_.tokens, summed_, x_);
      prepare(first, part_.tokens, x_);
    }
    project_qkv(model_.layers[0], part_.tokens);
  }

  void layer(Index index) {
    const Layer& weights = model_.layers[index];
    const bool last = index + 1 == model_.layer_count, first_tokens_only = last && !reads_tokens_ && !part_.masked_count;
    const AttentionTasks attention(model_.attention_of(weights, part_.sequences, part_.offsets), team_.size, first_tokens_only);
    each_task(attention.count(), [&](Index task) { attention.run(task, qkv_, context_); });
    const Index rows = last && !reads_tokens_ ? keep_rows_read() : part_.tokens;
    const Layer* next = last ? nullptr : &model_.layers[index + 1];
    const MicroKernel& kernel = *weights.qkv.kernel;
    const bool quick = kernel.is_supported;
    if (!quick || rows < least_own_rows() * team_.size) return after_attention(weights, rows, next);

    const Index parts = round_up(divide_up(rows, min(kMostOwnTiles * kernel.tile_rows, kernel.block_rows)), team_.size);
    each_task(parts, [&](Index part) {
      const Range share = Team{part, parts}.share(rows);
      alone(share.begin, team_.member * divide_up(rows, parts)).after_attention(weights, share.end - share.begin, next);
    });
  }

  Index least_own_rows() const {
    const Layer& layer = model_.layers[0];
    const Index bytes = layer.qkv.bytes() + layer.attention_out.bytes() + layer.ff_in.bytes() + layer.ff_out.bytes();
    const Index tile = layer.qkv.kernel->tile_rows;
    return model_.layer_count * bytes <= kCachedWeightBytes ? tile - 1 : kLeastOwnTiles * tile;
  }

  void project_qkv(const Layer& weights, Index rows) const {
    project(weights.qkv, &weights.attention_out, rows, x_, qkv_);
    if (!weights.angles) return;
    const Index size = hidden_ / model_.heads;
    each_row(rows, [&](Index row) {
      Wide* const queries_and_keys = qkv_ + row * 3 * hidden_;
      for (Index at = 0; at < 2 * hidden_; at += size) {
        apply_rope(queries_and_keys + at, weights.angles + positions_[row] * size, size, 1, queries_and_keys + at);
      }
    });
  }

  // Up to the next layer's queries, keys and values, no row depends on another.
  void after_attention(const Layer& weights, Index rows, const Layer* next) const {
    add_norm(weights.attention_out, weights.after_attention, rows, context_, &weights.ff_in);
    activate(weights.ff_in, &weights.ff_out, model_.activation, rows, x_, inner_);
    add_norm(weights.ff_out, weights.after_feed_forward, rows, inner_, next ? &next->qkv : nullptr);
    if (next) project_qkv(*next, rows);
  }

  // Returns a pass for this thread alone, on the rows from `row` on, with the temporaries of those from `spare` on.
  Pass alone(Index row, Index spare) const {
    Pass own = *this;
    own.team_ = Team::alone();
    own.x_ += row * hidden_;
    own.residual_ += row * hidden_;
    own.context_ += row * hidden_;
    own.qkv_ += row * 3 * hidden_;
    own.positions_ += row;
    own.summed_ += spare * hidden_;
    own.inner_ += spare * inner_size_;
    own.operand_ = {operand_.words + spare * words_, operand_.lows + spare, operand_.scales + spare};
    return own;
  }

  // Goes on with just the rows that the head reads, copied into two buffers that the last attention has freed.
  Index keep_rows_read() {
    Index kept = 0;
    for (Index index = 0; index < model_.output_count; ++index) {
      const HeadOutput& output = model_.outputs[index];
      const int64_t* tokens = output.rows == kMaskedTokens ? part_.masked : part_.offsets;
      each_row(row_count(output, part_), [&](Index row) {
        copy_row(context_, tokens[row], spare_, kept + row);
        copy_row(residual_, tokens[row], summed_, kept + row);
      });
      kept += row_count(output, part_);
    }
    float* const freed = residual_;
    residual_ = summed_;
    summed_ = freed;
    if (!model_.pre_norm) x_ = residual_;
    context_ = spare_;
    return kept;
  }

  const float* pool_sequences() const {
    each_row(part_.sequences * model_.pooling_count, [&](Index part) {
      const int64_t* const offsets = part_.offsets + part / model_.pooling_count;
      pool(model_.poolings[part % model_.pooling_count], x_ + offsets[0] * hidden_, offsets[1] - offsets[0], hidden_,
           context_ + part * hidden_);
    });
    return context_;
  }

  // A head's layers are fp32 in every engine, so their inputs need no preparing.
  void apply_head(const HeadOutput& output, const float* x, float* result) const {
    const Index rows = row_count(output, part_);
    if (!rows) return;
    const Index width = output.width;
    if (!output.layer_count) {
      each_row(rows, [&](Index row) { std::memcpy(result + row * width, x + row * width, width * sizeof(float)); });
    }
    for (Index index = 0; index < output.layer_count; ++index) {
      const HeadLayer& layer = output.layers[index];
      float* const y = index + 1 == output.layer_count ? result : index % 2 ? spare_ : summed_;
      activate(layer.dense, nullptr, layer.activation, rows, x, y);
      if (layer.norm.gamma) {
        each_row(rows, [&](Index row) {
          float* const values = y + row * layer.dense.outputs;
          norm_into(values, layer.dense.outputs, layer.norm,
                    [=](Index at, int count) LAMBDA_INLINE { return load(values + at, count); });
        });
      }
      x = y;
    }
    if (output.unit_length) each_row(rows, [&](Index row) { scale_to_unit_length(result + row * width, width); });
  }

  const Model& model_;
  const Part& part_;
  const Index hidden_, inner_size_, words_;
  const bool reads_tokens_;
  const thread_pool::Member member_;
  Team team_;
  Cursor* cursors_;
  mutable Index stages_ = 0;  // how often the cursors have taken turns
  float *x_, *residual_, *context_, *summed_;  // each [rows, hidden], with room for the head's widest layer
  Wide *qkv_, *inner_;  // [rows, 3 * hidden] and [rows, inner size]
  float* spare_;  // qkv's memory, once the last layer has attended
  Operand operand_;
  int32_t* positions_;  // of each token in its sequence
};

}  // namespace ISA
