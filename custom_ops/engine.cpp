// Answers a request as one job of the thread pool. A large one is cut into parts, which groups of threads take in turn.
// The groups share the weights, and never wait for each other.

#include "engine_pass.h"

namespace ISA {
namespace {

bool is_valid(const Model& model, Request& request) {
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
    if (length < 1 || length > model.longest) return refuse(length < 1 ? kEmpty : kTooLong, length);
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

// Cuts a request between sequences into parts of about equal size, and returns how many there are. `indices` has room
// for the parts' offsets and masked positions.
Index cut(const Request& request, Part* parts, int64_t* indices) {
  const int64_t *const offsets = request.offsets, *const masked = request.masked;
  Index wanted = request.parts, count = 0;
  for (Index row = 1; row < request.masked_count; ++row) {
    if (masked[row] < masked[row - 1]) wanted = 1;  // A part's results must lie side by side.
  }
  const auto part_of = [&](Index sequence) {
    return (offsets[sequence] + offsets[sequence + 1]) * wanted / (2 * request.tokens);
  };
  for (Index sequence = 0, row = 0; sequence < request.sequences;) {
    const Index first = sequence, first_row = row, start = offsets[first];
    while (sequence < request.sequences && part_of(sequence) == part_of(first)) ++sequence;
    while (row < request.masked_count && masked[row] < offsets[sequence]) ++row;
    const int64_t *const own_offsets = indices, *const own_masked = indices + (sequence - first + 1);
    for (Index at = first; at <= sequence; ++at) *indices++ = offsets[at] - start;
    for (Index at = first_row; at < row; ++at) *indices++ = masked[at] - start;
    parts[count++] = {sequence - first,
                      offsets[sequence] - start,
                      row - first_row,
                      request.ids + start,
                      request.segments + start,
                      own_offsets,
                      own_masked,
                      first,
                      start,
                      first_row};
  }
  return count;
}

template <class Wide>
void forward(const Model& model, const Request& request) {
  // This memory is the caller's, so that callers share none.
  static thread_local Scratch for_parts, for_indices, for_cursors, for_activations;
  Part* const parts = for_parts.get<Part>(request.parts);
  const Index count = cut(request, parts, for_indices.get<int64_t>(request.sequences + request.parts + request.masked_count));
  Index rows = 0;
  for (Index index = 0; index < count; ++index) rows = max(rows, Pass<Wide>::rows_for(model, parts[index], request.threads));
  const Index most_groups = min(request.groups, count), floats = Pass<Wide>::floats_for(model, rows);
  float* const memory = for_activations.get(most_groups * floats);
  // Each thread has two cursors for its passes. Then each group has one that holds the index of its next part.
  Cursor* const cursors = for_cursors.get<Cursor>(2 * request.threads + most_groups);
  std::memset(cursors, 0, 2 * request.threads * sizeof(Cursor));
  Cursor later_parts{};

  thread_pool::run(request.threads, request.cores, [&](const thread_pool::Member& everyone) {
    FlushDenormals flush;
    const Index groups = min(most_groups, everyone.size), group = ((everyone.index + 1) * groups - 1) / everyone.size;
    const Range threads = Team{group, groups}.share(everyone.size);
    const thread_pool::Member member = thread_pool::subgroup(everyone, threads.begin, threads.end - threads.begin);
    Cursor *const own = cursors + 2 * threads.begin, &next = cursors[2 * request.threads + group];
    for (Index index = group; index < count; index = next.taken) {
      Pass<Wide>(model, parts[index], member, own, memory + group * floats, rows).run(request.results);
      if (count == groups) break;
      own[member.index].taken = own[member.size + member.index].taken = 0;
      if (member.index == 0) next.taken = groups + __atomic_fetch_add(&later_parts.taken, 1, __ATOMIC_RELAXED);
      thread_pool::barrier(member);
    }
  });
}

}  // namespace

// Checks every index first: a bad request sets `fault` and reads no weight.
KERNEL(void, engine_forward)(const Model* model, Request* request) {
  if (!is_valid(*model, *request)) return;
  (model->attention->operands == kBFloat16s ? forward<HardwareBFloat16> : forward<float>)(*model, *request);
}

MIRRORED(Dense)
MIRRORED(Norm)
MIRRORED(Layer)
MIRRORED(HeadLayer)
MIRRORED(HeadOutput)
MIRRORED(Model)
MIRRORED(Request)

}  // namespace ISA
