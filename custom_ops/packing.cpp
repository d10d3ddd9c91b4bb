// Packs a model's fp32 tensors into one arena, in the layout and the precision that the engine reads. They lie in the
// order of their use, on huge pages, as a request reads all of them once.
//
// briskbert/ops/quantization.py is the plain twin of the int8 arithmetic, and this keeps to its order of operations.

#include "engine.h"
#include "engine_relative.h"
#include "layer_norm.h"
#include "rotation.h"
#include "thread_pool.h"

namespace ISA {
namespace {

constexpr float kGroupLimit = 124, kSmallestWeightScale = 1e-10f, kSmallestTableScale = 1e-20f;
constexpr int kBlockInputs = 4 * kGroupedWords;  // The products of so many inputs are added in two 16-bit sums.

// The weights of kLanes outputs, transposed so that each lane follows one output, and padded with zeros.
class WeightColumns {
 public:
  explicit WeightColumns(const Dense& dense)
      : dense_(dense), width_(round_up(dense.inputs, kBlockInputs)), stride_(width_ + 16) {
    static thread_local Scratch scratch;
    data_ = scratch.get((kLanes + 1) * stride_);
    smoothing_ = data_ + kLanes * stride_;
    if (dense.precision() == kInt8Words && dense.balance) smoothing_factors(dense, smoothing_);
  }

  static void smoothing_factors(const Dense& dense, float* to) {
    for (Index input = 0; input < dense.inputs; ++input) to[input] = __builtin_expf(-dense.balance[input]);
  }

  // Takes `count` rows of the weight from `first_row` on. For int8 they are smoothed and rotated first.
  void read(Index first_row, int count) {
    const Index inputs = dense_.inputs;
    const bool int8 = dense_.precision() == kInt8Words;
    const float* const factors = int8 && dense_.balance ? smoothing_ : nullptr;
    for (int line = 0; line < count; ++line) {
      const float* const from = dense_.weights + (first_row + line) * inputs;
      float* const to = data_ + line * stride_;
      const auto input = [=](Index at, int lanes) LAMBDA_INLINE {
        prefetch(from, at + 1024, 1);
        return factors ? load(from + at, lanes) / load(factors + at, lanes) : load(from + at, lanes);
      };
      if (int8 && dense_.rotates) {
        rotate_whole_groups(input, inputs, to);
      } else {
        for_lanes(inputs, [=](Index at, int lanes) LAMBDA_INLINE { store(to + at, input(at, lanes), lanes); });
      }
      std::memset(to + inputs, 0, (width_ - inputs) * sizeof(float));
    }
    std::memset(data_ + count * stride_, 0, (kLanes - count) * stride_ * sizeof(float));
    for (Index at = 0; at < width_; at += kLanes) transpose(kLanes, kLanes, data_ + at, stride_, data_ + at, stride_);
  }

  INLINE Floats operator[](uint64_t input) const { return load(data_ + input % kLanes * stride_ + input / kLanes * kLanes); }

 private:
  const Dense& dense_;
  const Index width_, stride_;
  float *data_, *smoothing_;  // [kLanes, stride], with each square block transposed in place, and [inputs]
};

using Block = Floats[kBlockInputs];

// Returns the larger of a group's positive and negative sums. A group is the same half of each word of the block.
INLINE Floats group_size(const Block& block, int half) {
  Floats sizes[2] = {}, sums[2] = {};
#pragma GCC unroll 8
  for (int at = 0; at < kBlockInputs / 2; ++at) {
    const Floats value = block[at / 2 * 4 + half * 2 + at % 2];
    sizes[at % 2] += abs(value);
    sums[at % 2] += value;
  }
  return (sizes[0] + sizes[1] + abs(sums[0] + sums[1])) / 2;
}

// Writes the columns as int8 into their part of a panel. `clip` multiplies the scales, unless it is null.
void quantize_columns(const WeightColumns& columns, Index words, const float* clip, float* to, float* scales, float* sums) {
  Block block;
  Ints largest{};
  for (Index word = 0; word < words; word += kGroupedWords) {
#pragma GCC unroll 16
    for (int at = 0; at < kBlockInputs; ++at) block[at] = columns[4 * word + at];
    largest = max_magnitude(max_magnitude(largest, group_size(block, 0)), group_size(block, 1));
  }
  Floats scale = max((Floats)largest / kGroupLimit, splat(kSmallestWeightScale)), sum{};
  if (clip) scale *= load(clip);
  for (Index word = 0; word < words; word += kGroupedWords) {
#pragma GCC unroll 16
    for (int at = 0; at < kBlockInputs; ++at) block[at] = columns[4 * word + at] / scale;
    if (clip) {  // A group that no longer fits is shrunk as a whole.
      const auto excess = [&](int half)
                              LAMBDA_INLINE { return max(group_size(block, half) / (kGroupLimit + 0.25f), splat(1)); };
      const Floats excesses[] = {excess(0), excess(1)};
#pragma GCC unroll 16
      for (int at = 0; at < kBlockInputs; ++at) block[at] /= excesses[at / 2 % 2];
    }
#pragma GCC unroll 4
    for (int part = 0; part < kGroupedWords; ++part) {
      const Floats joined = join_rows<kInt8Words>([&](int byte) LAMBDA_INLINE {
        sum += (block[4 * part + byte] + kRoundingShift) - kRoundingShift;
        return narrow<kInt8Words>(block[4 * part + byte]);
      });
      if (word + part < words) store(to + (word + part) * kPanel, joined);
    }
  }
  store(scales, scale);
  store(sums, sum);
}

template <Precision P>
void narrow_columns(const WeightColumns& columns, Index words, float* to) {
  for (Index word = 0; word < words; ++word) {
    store(to + word * kPanel, join_rows<P>([&](int part) LAMBDA_INLINE { return narrow<P>(columns[word * P + part]); }));
  }
}

// Where a dense layer goes in the arena.
struct PackedDense {
  float *smoothing, *bias, *scales, *weight_sums, *panels;
};

// A gated layer's weight has its activated outputs first, and then their partners. A panel takes half from each.
void pack_panel(const Dense& dense, Index panel, const PackedDense& packed) {
  WeightColumns columns(dense);
  const Index words = dense.words(), width = dense.panel_outputs();
  for (Index column = 0; column < kPanel; column += kLanes) {
    const Index output = min(panel * width + column % width, dense.outputs), row = column / width * dense.outputs + output;
    const Index at = panel * kPanel + column;
    const int count = min<Index>(kLanes, dense.outputs - output);
    float* const to = packed.panels + panel * kPanel * words + column;
    columns.read(row, count);
    store(packed.bias + at, dense.bias ? load(dense.bias + row, count) : Floats{});
    if (dense.precision() == kInt8Words) {
      float clip[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        clip[lane] = dense.clip && lane < count ? __builtin_expf(dense.clip[row + lane]) : 1;
      }
      quantize_columns(columns, words, dense.clip ? clip : nullptr, to, packed.scales + at, packed.weight_sums + at);
    } else {
      (dense.precision() == kFloatWords ? narrow_columns<kFloatWords> : narrow_columns<kBFloat16Words>)(columns, words, to);
    }
  }
  pack_for(*dense.kernel, packed.panels + panel * kPanel * words, words, kPanel, kPanel);
}

// Writes one word's row as bytes with an offset, and returns its scale.
float quantize_word(const float* row, Index width, uint8_t* to) {
  Ints peak{};
  for_lanes(width, [&](Index at, int count) LAMBDA_INLINE {
    prefetch(row, at + 1024, 1);
    peak = max_magnitude(peak, load(row + at, count));
  });
  const float scale = max(scale_for(peak, kLevels), kSmallestTableScale);
  for_lanes(width, [=](Index at, int count) LAMBDA_INLINE {
    store_lanes(to + at, low_bytes(with_offset(load(row + at, count) / scale, kWordOffset)), count);
  });
  return scale;
}

// Walks over a model, and gives each tensor the same place in the arena on every walk. The first walk only measures.
// In the second, each thread fills its share of the places. The third points the model at them.
class Packer {
 public:
  enum Walk { kMeasure, kFill, kRepoint };

  explicit Packer(Walk walk, uintptr_t arena = 0, Team team = Team::alone())
      : walk_(walk), arena_(arena), next_(arena), team_(team) {}

  // Returns the bytes that the model takes.
  Index pack(Model& model) {
    const Index width = model.embedding_width;
    model.quantizes_words ? quantize_words(model) : copy(model.words, model.word_rows, width);
    copy(model.positions, model.position_rows, width);
    copy(model.segments, model.segment_rows, width);
    pack(model.embedding_norm, width);
    if (model.projection.outputs) pack(model.projection);
    for (Index index = 0; index < model.layer_count; ++index) {
      Layer& layer = model.layers[index];
      pack(layer.qkv);
      if (layer.theta) tabulate_angles(model, layer);
      if (model.relative_kind) {
        repoint(layer.relative, allocate(model.heads * RelativeLayout(model.attention_of(layer)).head_floats));
      }
      pack(layer.attention_out);
      pack(layer.after_attention, model.hidden);
      pack(layer.ff_in);
      pack(layer.ff_out);
      pack(layer.after_feed_forward, model.hidden);
    }
    for (Index output = 0; output < model.output_count; ++output) {
      for (Index index = 0; index < model.outputs[output].layer_count; ++index) {
        HeadLayer& layer = model.outputs[output].layers[index];
        pack(layer.dense);
        pack(layer.norm, layer.dense.outputs);
      }
    }
    return next_ - arena_;
  }

 private:
  float* allocate(Index floats) {
    const uintptr_t place = next_;
    next_ += round_up(floats * sizeof(float), 64);
    return reinterpret_cast<float*>(place);
  }

  // Calls body(row) for this thread's rows of the matrix at `start`. The threads take huge pages in turn, as two that
  // touched a new page at once would both clear one.
  template <class Body>
  void fill(const void* start, Index rows, Index row_bytes, Body body) const {
    if (walk_ != kFill) return;
    const Index offset = reinterpret_cast<uintptr_t>(start) - arena_;
    for (Index row = 0; row < rows; ++row) {
      if ((offset + row * row_bytes) / kHugePage % team_.size == team_.member) body(row);
    }
  }

  void repoint(const float*& pointer, const float* place) const {
    if (walk_ == kRepoint) pointer = place;
  }

  // A tensor that the model lacks stays null.
  void copy(const float*& tensor, Index rows, Index width) {
    if (!tensor) return;
    float* const to = allocate(rows * width);
    const Index bytes = width * sizeof(float);
    fill(to, rows, bytes, [&](Index row) { std::memcpy(to + row * width, tensor + row * width, bytes); });
    repoint(tensor, to);
  }

  void pack(Norm& norm, Index width) {
    copy(norm.gamma, 1, width);
    copy(norm.beta, 1, width);
  }

  void pack(Dense& dense) {
    const bool int8 = dense.precision() == kInt8Words;
    bool smooths = false;
    for (Index input = 0; int8 && dense.balance && input < dense.inputs; ++input) smooths |= dense.balance[input] != 0;
    const Index columns = dense.panels() * kPanel;
    const PackedDense packed{smooths ? allocate(dense.inputs) : nullptr, allocate(columns), int8 ? allocate(columns) : nullptr,
                             int8 ? allocate(columns) : nullptr, allocate(columns * dense.words())};
    if (smooths) fill(packed.smoothing, 1, 0, [&](Index) { WeightColumns::smoothing_factors(dense, packed.smoothing); });
    fill(packed.panels, dense.panels(), dense.bytes() / dense.panels(), [&](Index panel) { pack_panel(dense, panel, packed); });
    repoint(dense.weights, packed.panels);
    repoint(dense.bias, packed.bias);
    repoint(dense.smoothing, packed.smoothing);
    repoint(dense.scales, packed.scales);
    repoint(dense.weight_sums, packed.weight_sums);
    repoint(dense.balance, nullptr);
    repoint(dense.clip, nullptr);
  }

  void quantize_words(Model& model) {
    const Index width = model.embedding_width;
    float *const scales = allocate(model.word_rows), *const table = allocate(divide_up(model.word_rows * width, sizeof(float)));
    fill(table, model.word_rows, width, [&](Index row) {
      scales[row] = quantize_word(model.words + row * width, width, reinterpret_cast<uint8_t*>(table) + row * width);
    });
    repoint(model.words, table);
    repoint(model.word_scales, scales);
  }

  // The angles are fp32 throughout, as in briskbert/ops/plain.py. Layers with the same theta share one table.
  void tabulate_angles(const Model& model, Layer& layer) {
    for (const Layer* earlier = model.layers; earlier < &layer; ++earlier) {
      if (earlier->theta == layer.theta) return repoint(layer.angles, earlier->angles);
    }
    const Index size = model.hidden / model.heads, half = size / 2;
    float* const table = allocate(model.longest * size);
    Scratch scratch;
    float* const frequencies = scratch.get(half);
    for (Index pair = 0; pair < half; ++pair) frequencies[pair] = 1 / __builtin_powf(layer.theta, 2.f * pair / size);
    fill(table, model.longest, size * sizeof(float), [&](Index position) {
      for (Index pair = 0; pair < half; ++pair) {
        const float angle = position * frequencies[pair], cosine = __builtin_cosf(angle), sine = __builtin_sinf(angle);
        table[position * size + pair] = cosine;
        table[position * size + half + pair] = sine;
      }
    });
    repoint(layer.angles, table);
  }

  const Walk walk_;
  const uintptr_t arena_;
  uintptr_t next_;
  const Team team_;
};

// Fills the place that a packed layer has for its relative tables. For products, the table's rows go through its norm and
// the layer's own projection, as tokens do.
void tabulate_relative(const Model& model, const Layer& layer) {
  const Index rows = model.relative_rows, hidden = model.hidden, words = layer.qkv.words();
  const float* table = model.relative_table;
  Scratch scratch;
  if (model.relative_kind == kRelativeProducts) {
    float *const normed = scratch.get(rows * (4 * hidden + words + 2) + kPanel), *const projected = normed + rows * hidden;
    float* const rounded = projected + rows * 3 * hidden;
    const Operand operand{rounded, rounded + rows * words, rounded + rows * (words + 1)};
    const Norm& norm = model.relative_norm;
    for (Index row = 0; row < rows; ++row) {
      float* const to = normed + row * hidden;
      normalise(
          to, hidden, model.eps, [=](Index at, int count) LAMBDA_INLINE { return load(table + row * hidden + at, count); },
          [=](Index at, int count, Floats value)
              LAMBDA_INLINE { store(to + at, plus(value * load(norm.gamma + at, count), norm.beta, at, count), count); });
      prepare_row(layer.qkv, to, row, operand);
    }
    Cursor cursor{};
    apply(Team::alone(), &cursor, layer.qkv, layer.qkv, rows, normed, operand, projected,
          [](Floats value) LAMBDA_INLINE { return value; });
    table = projected;
  }
  const Operands kind = model.attention->operands;
  const auto pack = kind == kFloats   ? pack_relative<kFloats>
                    : kind == kInt16s ? pack_relative<kInt16s>
                                      : pack_relative<kBFloat16s>;
  pack(model.attention_of(layer), model.buckets, table, rows, const_cast<float*>(layer.relative));
}

// A smaller model stays on small pages, of which it touches only those that it fills.
bool needs_huge_pages(Index bytes) { return bytes >= kHugePage / 2; }

}  // namespace

// Sets the size of the arena that `engine_pack` needs, which leaves room to start and end on a huge page.
KERNEL(void, engine_arena_bytes)(Model* model, int64_t* bytes) {
  const Index packed = Packer(Packer::kMeasure).pack(*model);
  *bytes = needs_huge_pages(packed) ? round_up(packed, kHugePage) + kHugePage : packed;
}

// `arena` starts on a page, and must outlive the model. The fp32 tensors are only read, and are not needed afterwards.
KERNEL(void, engine_pack)(Model* model, void* arena, Index threads, Index cores) {
  const Index bytes = Packer(Packer::kMeasure).pack(*model);
  uintptr_t start = reinterpret_cast<uintptr_t>(arena);
  if (needs_huge_pages(bytes)) {
    start = round_up(start, kHugePage);
    use_huge_pages(reinterpret_cast<void*>(start), round_up(bytes, kHugePage));
  }
  thread_pool::run(min(threads, divide_up(bytes, kHugePage)), cores, [=](const thread_pool::Member& member) {
    Packer(Packer::kFill, start, {member.index, member.size}).pack(*model);
  });
  Packer(Packer::kRepoint, start).pack(*model);
  if (!model->relative_kind) return;
  thread_pool::run(min(threads, model->layer_count), cores, [=](const thread_pool::Member& member) {
    const Range share = Team{member.index, member.size}.share(model->layer_count);
    for (Index layer = share.begin; layer < share.end; ++layer) tabulate_relative(*model, model->layers[layer]);
  });
}

}  // namespace ISA
