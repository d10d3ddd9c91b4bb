// Both products are computed transposed, so that each lane follows one query, and softmax never adds up across a vector:
//
//   scores [keys, queries] = K * transposed Q, and context [head size, queries] = transposed V * weights.
//
// A block of queries is then one panel, which stays in the nearest cache while K and V stream past it.

#include "engine_attention.h"

#include "multiply.h"
#include "rotation.h"
#include "words.h"

namespace ISA {
namespace {

constexpr Index kBlock = kPanel;  // So many queries are taken at a time.
constexpr Index kStride = (kBlock / 16 | 1) * 16;  // as `spread_stride` gives it
constexpr float kLog2E = 1.44269504f;

// In int16, a head's queries, keys and values each have one scale, which is chosen so that no sum can overflow.
constexpr float kLargestSum = 2147483520.f, kLargestShort = 32767, kValueLevels = 2047;

template <Operands Kind>
constexpr Precision kPrecisionOf = Kind == kFloats ? kFloatWords : kBFloat16Words;

INLINE Bits short_bits(Floats value) { return (Bits)(value + kRoundingShift) & 0xFFFF; }

// The queries, the keys or the values of one head: `length` rows of `size`, which lie `stride` apart.
template <Operands Kind, class T>
class HeadPart {
 public:
  // In int16 the greatest magnitude becomes `levels`.
  HeadPart(const T* data, Index length, Index size, Index stride, float levels) : data_(data), size_(size), stride_(stride) {
    if (Kind != kInt16s) return;
    Ints peak{};
    for (Index row = 0; row < length; ++row) {
      prefetch(data, (row + kRowsAhead) * stride, size);
      for_lanes(size, [&](Index at, int count)
                          LAMBDA_INLINE { peak = max_magnitude(peak, load(data + row * stride + at, count)); });
    }
    scale = max(scale_for(peak, levels), 1e-15f);
    inverse_ = 1 / scale;
  }

  // Writes some rows as words, for a product over the head's size.
  void copy_rows(Index begin, Index end, float* to, Index words) const {
    const HeadPart part = *this;  // a copy that no store can alias, so its fields stay in registers
    for (Index row = begin; row < end; ++row, to += words) {
      for_lanes(part.size_, [&](Index at, int count)
                                LAMBDA_INLINE { store_narrow<P>(to, at, part.bits(row, at, count), round_up(count, P)); });
    }
  }

  // Writes the transpose of some rows as words [size, rows], for a product over the rows.
  void copy_columns(Index begin, Index end, float* to, Index words) const {
    const HeadPart part = *this;
    const auto joined = [&](Index word, Index at, int count) LAMBDA_INLINE {
      const Index row = begin + word * P;
      return join_rows<P>([&](int next) LAMBDA_INLINE { return row + next < end ? part.bits(row + next, at, count) : Bits{}; });
    };
    transpose(divide_up(end - begin, P), size_, joined,
              [=](Index line, Index at, Floats vector, int) LAMBDA_INLINE { store(to + line * words + at, vector); });
  }

  float scale = 1;  // A value is its integer times this.

 private:
  static constexpr Precision P = kPrecisionOf<Kind>;
  static constexpr Index kRowsAhead = 16;  // Rows lie too far apart for the hardware to see them coming.

  INLINE Bits bits(Index row, Index at, int count) const {
    const T* const from = data_ + row * stride_ + at;
    if constexpr (Kind == kInt16s) return short_bits(load(from, count) * inverse_);
    prefetch(from, kRowsAhead * stride_, 1);
    return load_narrow<P>(from, count);
  }

  const T* data_;
  Index size_, stride_;
  float inverse_ = 1;
};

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

AttentionTasks::AttentionTasks(const Attention& shape, Index threads) : shape_(shape) {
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

Index AttentionTasks::pieces(Index length) const {
  return min(divide_up(length * length, fair_scores_), divide_up(length, kBlock));
}

template <Operands Kind, class T>
void AttentionTasks::attend(Index task, const T* qkv, float* context) const {
  constexpr Precision P = kPrecisionOf<Kind>;
  const Index piece = task % most_pieces_, whole = task / most_pieces_;
  const Index head = whole % shape_.heads, sequence = whole / shape_.heads;
  const Index start = shape_.offsets[sequence], length = shape_.offsets[sequence + 1] - start;
  if (piece >= pieces(length)) return;
  const Range blocks = Team{piece, pieces(length)}.share(divide_up(length, kBlock));
  const Index size = shape_.head_size, hidden = shape_.heads * size, words = divide_up(size, P);
  const Index window = shape_.window < 0 ? length : min(shape_.window, length);
  // The keys that some queries see begin at a whole word.
  const auto keys_near = [=](Index begin, Index end) {
    return Range{max<Index>(0, begin - window) / P * P, min(length, end + window)};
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
  const float levels = min(kLargestShort, __builtin_floorf(__builtin_sqrtf(kLargestSum / size)) - 1);
  const HeadPart<Kind, T> queries(first, length, size, 3 * hidden, levels);
  const HeadPart<Kind, T> keys(first + hidden, length, size, 3 * hidden, levels);
  const HeadPart<Kind, T> values(first + 2 * hidden, length, size, 3 * hidden, kValueLevels);
  keys.copy_rows(all.begin, all.end, key_words, words);
  values.copy_columns(all.begin, all.end, value_words, value_stride);
  const float scale = queries.scale * keys.scale / __builtin_sqrtf(size);
  const MicroKernel& kernel = *shape_.kernel;
  const auto as_floats = [](Floats sums) LAMBDA_INLINE { return Kind == kInt16s ? to_floats((Ints)sums) : sums; };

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

    alignas(64) float factors[kBlock];
    for (Index lane = 0; lane < lanes; lane += kLanes) {
      float* const column = scores + lane;
      for (Index key = 0; Kind == kInt16s && key < seen; ++key) {
        store(column + key * kStride, as_floats(load(column + key * kStride)));
      }
      if (window < length - 1) mask_outside_window(column, seen, begin + lane - near.begin, window);
      store(factors + lane, values.scale / softmax<Kind>(column, seen, scale));
    }

    pack_for(kernel, scores, seen_words, lanes, kStride);
    multiply(kernel, {size, lanes, seen_words, {value_words + skipped / P, value_stride, 1}, scores, kStride, result, kStride});
    transpose(
        size, rows,
        [&](Index line, Index at, int)
            LAMBDA_INLINE { return as_floats(load(result + line * kStride + at)) * load(factors + at); },
        [=](Index row, Index at, Floats vector, int width) LAMBDA_INLINE { store(to + row * hidden + at, vector, width); });
  }
}

void AttentionTasks::run(Index task, const float* qkv, float* context) const {
  shape_.kernel->operands == kInt16s ? attend<kInt16s>(task, qkv, context) : attend<kFloats>(task, qkv, context);
}

void AttentionTasks::run(Index task, const BFloat16* qkv, float* context) const { attend<kBFloat16s>(task, qkv, context); }

}  // namespace ISA
