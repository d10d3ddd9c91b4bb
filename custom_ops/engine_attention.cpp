// Both products are computed transposed, so that each lane follows one query, and softmax never adds up across a vector:
//
//   scores [keys, queries] = K * transposed Q, and context [head size, queries] = transposed V * weights.
//
// A block of queries is then one panel, which stays in the nearest cache while K and V stream past it.

#include "engine_attention.h"

#include "engine_relative.h"

namespace ISA {
namespace {

constexpr Index kBlock = kPanel;  // So many queries are taken at a time.
constexpr Index kStride = (kBlock / 16 | 1) * 16;  // as `spread_stride` gives it
constexpr float kLog2E = 1.44269504f;

// `centre` is the place of the first lane's own key among these keys.
void mask_outside_window(float* scores, Index keys, int32_t centre, int32_t window) {
  for (int32_t key = 0; key < keys; ++key) {
    const Ints distance = lane_numbers() + (centre - key);
    store(scores + key * kStride, max(distance, -distance) <= window ? load(scores + key * kStride) : splat(-kInfinity));
  }
}

// Replaces one vector of queries' scores with the words of their weights, and returns each query's sum of weights.
template <Operands Kind>
Floats softmax(float* scores, Index keys, float scale) {
  const auto score = [=](Index key) LAMBDA_INLINE { return load(scores + key * kStride); };
  store(scores + keys * kStride, splat(-kInfinity));  // the partner of an odd last key
  Floats even = splat(-kInfinity), odd = even;  // two chains, as each step waits for the last
  for (Index key = 0; key < keys; key += 2) even = max(even, score(key)), odd = max(odd, score(key + 1));

  if (Kind != kFloats) scale *= kLog2E;
  const Floats peaks = max(even, odd) * scale;
  const auto weight = [=](Index key) LAMBDA_INLINE {
    return Kind == kFloats ? exp(score(key) * scale - peaks) : rough_exp2(score(key) * scale - peaks);
  };
  even = odd = Floats{};
  for (Index key = 0; key < keys; key += 2) {
    Floats first = weight(key), second = weight(key + 1);
    if constexpr (Kind == kBFloat16s) {  // The weights are cut to bf16 before they are summed, so they still add up to 1.
      first = high_bf16(first), second = high_bf16(second);
      store(scores + key / 2 * kStride, (Floats)((Bits)first >> 16 | (Bits)second));
    } else {
      store(scores + key * kStride, first);
      store(scores + (key + 1) * kStride, second);
    }
    even += first, odd += second;
  }
  const Floats sums = even + odd;
  if constexpr (Kind != kInt16s) return sums;

  // The integers are as large as the product with the values allows, so that weights far below the peak survive.
  const Floats levels = min((kLargestSum / kValueLevels * 0.999f - keys) / sums, splat(kLargestShort));
  Bits total{};
  for (Index key = 0; key < keys; key += 2) {
    const Bits first = short_bits(score(key) * levels), second = short_bits(score(key + 1) * levels);
    store(scores + key / 2 * kStride, (Floats)(first | second << 16));
    total += first + second;
  }
  return to_floats((Ints)total) + 0 * sums;  // The second term passes a NaN on.
}

}  // namespace

AttentionTasks::AttentionTasks(const Attention& shape, Index threads, bool first_tokens_only)
    : shape_(shape), first_tokens_only_(first_tokens_only) {
  constexpr Index kTasksPerThread = 3;
  Index scores = 0, longest = 0;
  for (Index sequence = 0; sequence < shape.sequences; ++sequence) {
    const Index length = shape.offsets[sequence + 1] - shape.offsets[sequence];
    scores += length * length;
    longest = max(longest, length);
  }
  fair_scores_ = divide_up(scores * shape.heads, threads > 1 ? kTasksPerThread * threads : 1);
  most_pieces_ = pieces(longest);
}

Index AttentionTasks::query_blocks(Index length) const { return first_tokens_only_ ? 1 : divide_up(length, kBlock); }

Index AttentionTasks::pieces(Index length) const { return min(divide_up(length * length, fair_scores_), query_blocks(length)); }

template <Operands Kind, class T>
void AttentionTasks::attend(Index task, const T* qkv, float* context) const {
  constexpr Precision P = kPrecisionOf<Kind>;
  const Index piece = task % most_pieces_, whole = task / most_pieces_;
  const Index head = whole % shape_.heads, sequence = whole / shape_.heads;
  const Index start = shape_.offsets[sequence], length = shape_.offsets[sequence + 1] - start;
  if (piece >= pieces(length)) return;
  const Range blocks = Team{piece, pieces(length)}.share(query_blocks(length));
  const Index size = shape_.head_size, hidden = shape_.heads * size, words = divide_up(size, P);
  const Index window = shape_.window < 0 ? length : min(shape_.window, length);
  const Index reach = shape_.relative_kind == kRelativeProducts ? length : window;
  // The keys that some queries see begin at a whole word.
  const auto keys_near = [=](Index begin, Index end) {
    return Range{max<Index>(0, begin - reach) / P * P, min(length, end + reach)};
  };
  const Range all = keys_near(blocks.begin * kBlock, blocks.end * kBlock);
  const Index count = all.end - all.begin, value_stride = spread_stride(divide_up(count, P));

  static thread_local Scratch scratch;
  float* const scores =
      scratch.get((count + 1 + 2 * round_up(size, 16)) * kStride + size * value_stride + (count + kBlock) * words);
  float* const block = scores + (count + 1) * kStride;  // the queries [words, kBlock]
  float* const result = block + round_up(size, 16) * kStride;  // [size, kBlock]
  float* const value_words = result + round_up(size, 16) * kStride;  // [size, the words of the keys]
  float *const key_words = value_words + size * value_stride, *const query_words = key_words + count * words;

  const T* const first = qkv + start * 3 * hidden + head * size;
  const float levels = score_levels(size);
  const HeadPart<Kind, T> queries(first, length, size, 3 * hidden, levels);
  const HeadPart<Kind, T> keys(first + hidden, length, size, 3 * hidden, levels);
  const HeadPart<Kind, T> values(first + 2 * hidden, length, size, 3 * hidden, kValueLevels);
  keys.copy_rows(all.begin, all.end, key_words, words);
  values.copy_columns(all.begin, all.end, value_words, value_stride);
  const bool is_relative = shape_.relative_kind != kNotRelative;
  RelativeScores<Kind> relative(shape_, head, length, queries.scale, keys.scale);
  const float scale = is_relative ? 1 : queries.scale * keys.scale / shape_.divisor();
  const MicroKernel& kernel = *shape_.kernel;

  for (Index begin = blocks.begin * kBlock; begin < min(length, blocks.end * kBlock); begin += kBlock) {
    const Index rows = min(kBlock, length - begin), lanes = round_up(rows, kLanes);
    const Range near = keys_near(begin, begin + rows);
    const Index seen = near.end - near.begin, skipped = near.begin - all.begin, seen_words = divide_up(seen, P);
    float* const to = context + (start + begin) * hidden + head * size;
    for (Index row = 0; row < rows; ++row) prefetch_far(to, row * hidden, size);

    queries.copy_rows(begin, begin + rows, query_words, words);
    transpose(rows, words, query_words, words, block, kStride);
    pack_for(kernel, block, words, lanes, kStride);
    multiply(kernel, {seen, lanes, words, {key_words + skipped * words, words, 1}, block, kStride, scores, kStride});
    if (is_relative) relative.finish(scores, kStride, {begin, begin + rows}, near, query_words, key_words);

    alignas(64) float factors[kBlock];
    for (Index lane = 0; lane < lanes; lane += kLanes) {
      float* const column = scores + lane;
      for (Index key = 0; Kind == kInt16s && !is_relative && key < seen; ++key) {
        store(column + key * kStride, as_floats<Kind>(load(column + key * kStride)));
      }
      if (window < length - 1) mask_outside_window(column, seen, begin + lane - near.begin, window);
      store(factors + lane, values.scale / softmax<Kind>(column, seen, scale));
    }

    pack_for(kernel, scores, seen_words, lanes, kStride);
    multiply(kernel, {size, lanes, seen_words, {value_words + skipped / P, value_stride, 1}, scores, kStride, result, kStride});
    transpose(
        size, rows,
        [&](Index line, Index at, int)
            LAMBDA_INLINE { return as_floats<Kind>(load(result + line * kStride + at)) * load(factors + at); },
        [=](Index row, Index at, Floats vector, int width) LAMBDA_INLINE { store(to + row * hidden + at, vector, width); });
  }
}

void AttentionTasks::run(Index task, const float* qkv, float* context) const {
  shape_.kernel->operands == kInt16s ? attend<kInt16s>(task, qkv, context) : attend<kFloats>(task, qkv, context);
}

void AttentionTasks::run(Index task, const BFloat16* qkv, float* context) const { attend<kBFloat16s>(task, qkv, context); }

}  // namespace ISA
