// Whole requests to two small models, which between them have every kind of layer.

#include <deque>
#include <thread>

#include "../../custom_ops/engine.h"
#include "check.h"

namespace {

constexpr Index kHidden = 76, kInner = 134, kVocabulary = 50, kLongest = 70, kClasses = 5;

// The first kind has two outputs, and relative products. The second has a gate, rotary positions, a window, a relative
// bias, and pools its tokens.
class Engine {
 public:
  Engine(const Build& build, bool modern, const MicroKernel* kernel, const MicroKernel* attention) : build_(build) {
    for (Layer& layer : layers_) {
      const auto encoder = [&](Index inputs, Index outputs, bool gated) {
        Dense result = dense(inputs, outputs, kernel, gated);
        result.rotates = modern;
        return result;
      };
      layer = {encoder(kHidden, 3 * kHidden, false),
               encoder(kHidden, kHidden, false),
               encoder(kHidden, kInner, modern),
               encoder(kInner, kHidden, false),
               norm(),
               norm(),
               modern && &layer == layers_ ? 9 : -1,
               modern ? 100. : 0.,
               nullptr,
               nullptr};
    }
    for (HeadLayer& layer : heads_) layer = {dense(kHidden, kClasses, build.floats(), false), kTanh, {}};
    outputs_[0] = {kFirstTokens, 1, kClasses, modern, heads_};
    outputs_[1] = {kMaskedTokens, 1, kClasses, false, heads_ + 1};
    model_.hidden = model_.embedding_width = model_.widest = kHidden;
    model_.heads = model_.layer_count = 2;
    model_.output_count = modern ? 1 : 2;
    model_.word_rows = kVocabulary;
    model_.position_rows = model_.longest = kLongest;
    model_.segment_rows = 1;
    model_.padding_id = -1;
    model_.pre_norm = model_.pooling_count = modern;
    model_.quantizes_words = kernel->precision() == kInt8Words;
    model_.activation = modern ? kGeluErf : kGelu;
    model_.eps = 1e-5;
    model_.attention = attention;
    model_.words = tensor(kVocabulary * kHidden, 1);
    model_.positions = modern ? nullptr : tensor(kLongest * kHidden, 1);
    model_.embedding_norm = norm();
    model_.layers = layers_;
    model_.outputs = outputs_;
    model_.poolings = &pooling_;
    const int64_t buckets[] = {0, 1, 1, 2, 3, 4, 5, 5, 6};
    model_.relative_kind = modern ? kRelativeBias : kRelativeProducts;
    model_.relative_rows = 7, model_.reach = 4, model_.buckets = buckets;
    model_.relative_table = tensor(7 * kHidden, 1);
    model_.relative_norm = norm();
    int64_t bytes;
    build.call("engine_arena_bytes", &model_, &bytes);
    arena_.resize(bytes + 4096);
    build.call("engine_pack", &model_, arena_.data() + -reinterpret_cast<uintptr_t>(arena_.data()) % 4096, 2, 2);
  }

  Values answer(Index threads, Index groups, Index parts) const {
    const std::vector<int64_t> offsets{0, 1, 71, 80, 113, 115, 131}, masked{0, 5, 70, 114, 130};
    const Index sequences = offsets.size() - 1, tokens = offsets.back(),
                masked_count = model_.output_count > 1 ? masked.size() : 0;
    std::vector<int64_t> ids(tokens), segments(tokens);
    for (Index token = 0; token < tokens; ++token) ids[token] = token * token % kVocabulary;
    Values logits((sequences + masked_count) * kClasses);
    float* const results[] = {logits.data(), logits.data() + sequences * kClasses};
    Request request{sequences, tokens, masked_count, 4, threads, groups, parts, ids.data(), segments.data(), offsets.data(),
                    masked.data(), results, 0, 0};
    build_.call("engine_forward", &model_, &request);
    return logits;
  }

 private:
  const float* tensor(Index size, float scale) { return tensors_.emplace_back(noise(size, tensors_.size(), scale)).data(); }
  Norm norm() { return {tensor(kHidden, 1.5), tensor(kHidden, 0.2)}; }

  Dense dense(Index inputs, Index outputs, const MicroKernel* kernel, bool gated) {
    Dense result{};
    result.inputs = inputs, result.outputs = outputs, result.kernel = kernel, result.gated = gated;
    result.weights = tensor((1 + gated) * outputs * inputs, 0.2);
    result.bias = tensor((1 + gated) * outputs, 0.2);
    return result;
  }

  const Build build_;
  std::deque<Values> tensors_;
  std::vector<char> arena_;
  const Pooling pooling_ = kMean;
  Layer layers_[2];
  HeadLayer heads_[2];
  HeadOutput outputs_[2];
  Model model_{};
};

}  // namespace

void check_engine(const Build& build, const Build& portable) {
  for (const MicroKernel* kernel : build.table()) {
    // A kernel of 16 bits also attends, if the engine ever asks that of it.
    const bool attends = kernel->operands == kInt16s || (kernel->operands == kBFloat16s && kernel->is_supported);
    const MicroKernel *const dense = kernel->operands == kInt16s ? build.floats() : kernel, *const attention =
                                                                                                attends ? kernel
                                                                                                        : build.floats();
    if (kernel->operands == kSevenBitBytes) continue;
    for (const bool modern : {false, true}) {
      const std::string what = std::string("the engine with ") + kernel->name + (modern ? ", gated" : "");
      const Engine engine(build, modern, dense, attention);
      const Values alone = engine.answer(1, 1, 1);
      const Values right = Engine(portable, modern, definition_of(*dense), definition_of(*attention)).answer(1, 1, 1);
      // A last bit that differs can move a value to the next level of a narrow type.
      expect_close(what, alone, right, kernel->operands == kFloats ? 1e-5 : kernel->operands < kBytes ? 1e-2 : 3e-2);
      expect_close(what + ", on several threads", engine.answer(7, 2, 3), alone, 0);
    }
  }
}

// Callers with requests of different shapes compete for four cores.
void check_threads(const Build& build) {
  const Engine plain(build, false, build.floats(), build.floats()), modern(build, true, build.table().back(), build.floats());
  std::vector<std::thread> callers;
  for (Index caller = 0; caller < 4; ++caller) {
    callers.emplace_back([&, caller] {
      const Engine& engine = caller % 2 ? modern : plain;
      const Values alone = engine.answer(1, 1, 1);
      for (Index turn = caller; turn < caller + 12; ++turn) {
        const Index threads = 2 + turn % 4, groups = min(threads, 1 + turn % 3);
        expect_close("a request beside others", engine.answer(threads, groups, groups * (1 + turn / 6)), alone, 0);
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
}
