// BERT's whole forward pass in one parallel region: the threads meet at barriers and never go back to sleep.
// The structs mirror those of briskbert/backends/engine/.

#include "activation.h"
#include "attention.h"
#include "dense.h"
#include "layer_norm.h"

namespace ISA {

struct Norm {
  const float *gamma, *beta;
};

struct Layer {
  Dense qkv, attention_out, ff_in, ff_out;
  Norm attention_norm, ff_norm;
};

// A head's layer that the model lacks has no outputs.
struct Model {
  Index hidden, heads, layer_count, word_rows, position_rows, segment_rows;
  ActivationKind activation;
  double leak, eps;
  const float *words, *positions, *segments;
  Norm embedding_norm;
  const Layer* layers;
  Dense transform, decoder, pooler, classifier, span;
  Norm transform_norm;
};

struct Request {
  Index sequences, tokens, masked_count, threads;
  const int64_t *ids, *segments, *offsets, *masked;
  // [masked, words], [sequences, labels], and [tokens, 2] or, without a head, [tokens, hidden].
  float *word_logits, *sequence_logits, *token_logits;
  int64_t fault, culprit;
};

enum Fault : int64_t { kNone, kEmpty, kTooLong, kId, kSegment, kMasked };

namespace {

bool is_sound(const Model& model, Request& request) {
  const auto refuse = [&](Fault fault, int64_t culprit) {
    request.fault = fault;
    request.culprit = culprit;
    return false;
  };
  if (request.sequences < 1 || request.offsets[0] || request.offsets[request.sequences] != request.tokens) {
    return refuse(kEmpty, 0);
  }
  for (Index sequence = 0; sequence < request.sequences; ++sequence) {
    const Index length = request.offsets[sequence + 1] - request.offsets[sequence];
    if (length < 1 || length > model.position_rows) return refuse(length < 1 ? kEmpty : kTooLong, length);
  }
  for (Index token = 0; token < request.tokens; ++token) {
    const int64_t id = request.ids[token], segment = request.segments[token];
    if (id < 0 || id >= model.word_rows) return refuse(kId, id);
    if (segment < 0 || segment >= model.segment_rows) return refuse(kSegment, segment);
  }
  for (Index row = 0; row < request.masked_count; ++row) {
    if (request.masked[row] < 0 || request.masked[row] >= request.tokens) return refuse(kMasked, request.masked[row]);
  }
  request.fault = kNone;
  return true;
}

// With so many rows for each thread, bf16 and VNNI go through all between two attentions on rows of their own, in
// parts that stay in a core's cache. Each thread then reads every weight, which costs less than trading activations.
constexpr Index kLeastOwnRows = 48, kMostOwnRows = 72;

// Each thread of the region has a copy. Its team meets after every step.
class Pass {
 public:
  Pass(const Model& model, const Request& request)
      : model_(model),
        request_(request),
        hidden_(model.hidden),
        inner_size_(model.layers[0].ff_in.outputs),
        words_(divide_up(max(hidden_, inner_size_), model.layers[0].qkv.precision)),
        masked_(model.decoder.outputs ? request.masked_count : 0),
        pooled_(model.pooler.outputs ? request.sequences : 0) {
    static thread_local Scratch scratch, for_cursors;  // the caller's, so that callers do not share memory
    cursors_ = for_cursors.get<Cursor>(2 * request.threads);
    std::memset(cursors_, 0, 2 * request.threads * sizeof(Cursor));
    const Index rows = round_up(max(request.tokens, masked_ + pooled_) + request.threads, 16);
    x_ = scratch.get(rows * (6 * hidden_ + inner_size_ + words_ + 2) + kPanel);
    context_ = x_ + rows * hidden_;
    summed_ = context_ + rows * hidden_;
    qkv_ = summed_ + rows * hidden_;
    inner_ = qkv_ + rows * 3 * hidden_;
    operand_.words = inner_ + rows * inner_size_;
    operand_.lows = operand_.words + rows * words_;
    operand_.steps = operand_.lows + rows;
  }

  void run() {
    team_ = Team::everyone();
    embed();
    for (Index index = 0; index < model_.layer_count; ++index) layer(index);
    if (model_.span.outputs) {
      project(model_.span, request_.tokens, x_, request_.token_logits);
    } else if (request_.token_logits) {
      each_row(request_.tokens, [&](Index row) { copy_row(x_, row, request_.token_logits, row); });
    }
    if (pooled_) classify(x_ + masked_ * hidden_);
    if (masked_) predict_words();
  }

 private:
  template <class Body>
  void each_row(Index rows, Body body) const {
    const Range share = team_.share(rows);
    for (Index row = share.begin; row < share.end; ++row) body(row);
    team_.meet();
  }

  void copy_row(const float* from, Index from_row, float* to, Index to_row) const {
    std::memcpy(to + to_row * hidden_, from + from_row * hidden_, hidden_ * sizeof(float));
  }

  // x[row] = layer_norm(input), and the same as the operand of the layer that reads it next.
  template <class Input>
  void norm_row(const Norm& norm, Index row, const Dense* next, Input input) const {
    float* const to = x_ + row * hidden_;
    normalise(to, hidden_, model_.eps, input, [=](Index at, int count, Floats value) LAMBDA_INLINE {
      store(to + at, value * load(norm.gamma + at, count) + load(norm.beta + at, count), count);
    });
    if (next) prepare_row(*next, to, row, operand_);
  }

  void prepare(const Dense& dense, Index rows, const float* x) const {
    if (dense.precision == kFloatWords) return;
    each_row(rows, [&](Index row) { prepare_row(dense, x + row * dense.inputs, row, operand_); });
  }

  // y = function(x * weights + bias), where `x` is prepared.
  template <class Function>
  void project(const Dense& dense, Index rows, const float* x, float* y, Function function) const {
    Cursor own{};
    Cursor* cursors = &own;
    if (team_.size > 1) {  // two sets take turns, so that one can be cleared while the other is in use
      cursors = cursors_ + products_ % 2 * team_.size;
      cursors_[++products_ % 2 * team_.size + team_.member].taken = 0;
    }
    apply(team_, cursors, dense, rows, x, operand_, y, function);
    team_.meet();
  }

  void project(const Dense& dense, Index rows, const float* x, float* y) const {
    project(dense, rows, x, y, [](Floats value) LAMBDA_INLINE { return value; });
  }

  void activate(const Dense& dense, Index rows, const float* x, float* y) const {
    with_activation(model_.activation, model_.leak, [&](auto function) {
      project(dense, rows, x, y, [=](Floats value) LAMBDA_INLINE { return function.value(value); });
    });
  }

  // x = layer_norm(input * weights + bias + x)
  void add_norm(const Dense& dense, const Norm& norm, Index rows, const float* input, const Dense* next) const {
    prepare(dense, rows, input);
    project(dense, rows, input, summed_);
    each_row(rows, [&](Index row) {
      const float *sum = summed_ + row * hidden_, *residual = x_ + row * hidden_;
      norm_row(norm, row, next,
               [=](Index at, int count) LAMBDA_INLINE { return load(sum + at, count) + load(residual + at, count); });
    });
  }

  void embed() const {
    Index sequence = 0;
    each_row(request_.tokens, [&](Index token) {
      while (request_.offsets[sequence + 1] <= token) ++sequence;
      const float* word = model_.words + request_.ids[token] * hidden_;
      const float* position = model_.positions + (token - request_.offsets[sequence]) * hidden_;
      const float* segment = model_.segments + request_.segments[token] * hidden_;
      norm_row(model_.embedding_norm, token, &model_.layers[0].qkv, [=](Index at, int count) LAMBDA_INLINE {
        return load(word + at, count) + load(position + at, count) + load(segment + at, count);
      });
    });
    project(model_.layers[0].qkv, request_.tokens, x_, qkv_);
  }

  void layer(Index index) {
    const Attention shape{request_.sequences, model_.heads, hidden_ / model_.heads, request_.offsets};
#pragma omp for schedule(dynamic)
    for (Index task = 0; task < shape.sequences * shape.heads; ++task) {
      attend(shape, task, Dropout{}, qkv_, context_, nullptr);
    }
    const bool last = index + 1 == model_.layer_count;
    const Index rows = last && !request_.token_logits ? keep_rows_read() : request_.tokens;
    const Layer& own = model_.layers[index];
    const Dense* next = last ? nullptr : &model_.layers[index + 1].qkv;
    const bool quick = own.qkv.hardware_dot || own.qkv.precision == kBFloat16Words;
    if (!quick || rows < kLeastOwnRows * team_.size) return after_attention(own, rows, next);

    const Index parts = round_up(divide_up(rows, kMostOwnRows), team_.size);
#pragma omp for schedule(dynamic)
    for (Index part = 0; part < parts; ++part) {
      const Range share = Team{part, parts}.share(rows);
      alone(share.begin, team_.member * divide_up(rows, parts)).after_attention(own, share.end - share.begin, next);
    }
  }

  // Up to the next layer's queries, keys and values, no row depends on another.
  void after_attention(const Layer& own, Index rows, const Dense* next) const {
    add_norm(own.attention_out, own.attention_norm, rows, context_, &own.ff_in);
    activate(own.ff_in, rows, x_, inner_);
    add_norm(own.ff_out, own.ff_norm, rows, inner_, next);
    if (next) project(*next, rows, x_, qkv_);
  }

  // This thread by itself, on the rows from `row` on, with the temporaries of those from `spare` on.
  Pass alone(Index row, Index spare) const {
    Pass part = *this;
    part.team_ = Team::alone();
    part.x_ += row * hidden_;
    part.context_ += row * hidden_;
    part.qkv_ += row * 3 * hidden_;
    part.summed_ += spare * hidden_;
    part.inner_ += spare * inner_size_;
    part.operand_ = {operand_.words + spare * words_, operand_.lows + spare, operand_.steps + spare};
    return part;
  }

  // Go on with just the masked tokens and each [CLS], copied into two buffers that the last attention has freed.
  Index keep_rows_read() {
    each_row(masked_ + pooled_, [&](Index row) {
      const Index token = row < masked_ ? request_.masked[row] : request_.offsets[row - masked_];
      copy_row(context_, token, qkv_, row);
      copy_row(x_, token, summed_, row);
    });
    float* const freed = x_;
    x_ = summed_;
    summed_ = freed;
    context_ = qkv_;
    return masked_ + pooled_;
  }

  // The heads are fp32 in every engine, so their inputs need no preparing.
  void classify(const float* first_tokens) const {
    project(model_.pooler, pooled_, first_tokens, context_,
            [](Floats value) LAMBDA_INLINE { return 1 - 2 / (1 + exp(2 * value)); });  // tanh
    project(model_.classifier, pooled_, context_, request_.sequence_logits);
  }

  void predict_words() const {
    if (model_.transform.outputs) {
      activate(model_.transform, masked_, x_, summed_);
      each_row(masked_, [&](Index row) {
        const float* from = summed_ + row * hidden_;
        norm_row(model_.transform_norm, row, nullptr,
                 [=](Index at, int count) LAMBDA_INLINE { return load(from + at, count); });
      });
    }
    project(model_.decoder, masked_, x_, request_.word_logits);
  }

  const Model& model_;
  const Request& request_;
  const Index hidden_, inner_size_, words_, masked_, pooled_;
  Team team_ = Team::alone();
  Cursor* cursors_;
  mutable Index products_ = 0;  // that the whole team has shared
  float *x_, *context_, *summed_;  // each [rows, hidden]
  float *qkv_, *inner_;  // [rows, 3 * hidden] and [rows, inner size]
  Operand operand_;
};

}  // namespace

// Checks every index first: a bad request sets `fault` and reads no weight.
KERNEL(void, engine_forward)(const Model* model, Request* request) {
  if (!is_sound(*model, *request)) return;
  Pass pass(*model, *request);
#pragma omp parallel num_threads(request->threads) firstprivate(pass)
  {
    FlushDenormals flush;
    pass.run();
  }
}

MIRRORED(Dense)
MIRRORED(Norm)
MIRRORED(Layer)
MIRRORED(Model)
MIRRORED(Request)

}  // namespace ISA
