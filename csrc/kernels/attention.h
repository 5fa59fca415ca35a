// Attention over a paged cache, one algorithm for decoding, verifying and prefill.
//
// The context is cut into chunks at fixed positions. Each gives a query a partial result, and the
// partials are folded from left to right, whether one thread made them or many. New tokens are read
// back from the cache, rounded, like old ones.
#pragma once

#include "kernels/float_tile.h"
#include "kernels/rowwise.h"

namespace forerun::FORERUN_ISA {

template <class Stored, bool Latent = false>
struct HeadView {
  using Format = Stored;
  using Element = typename Format::Element;
  const CachedHead& head;

  int value_stride() const { return round_up(Latent ? head.key_dim : head.value_dim, kLanes); }
  Element* keys(int slot) const {
    return reinterpret_cast<Element*>(head.base + head.pages[slot / kPageTokens] * head.page_bytes);
  }
  Element* column(int slot) const {
    return keys(slot) + slot % kPageTokens / kLanes * head.key_dim * kLanes + slot % kLanes;
  }
  Element* values(int slot) const {
    return keys(slot) + (Latent ? 0 : kPageTokens * head.key_dim) + slot % kPageTokens * value_stride();
  }
  // Reads a page's keys or values at the pace of a product of this depth, as a stream for each of its vectors.
  static Prefetch prefetch(const Element* page, int depth) {
    constexpr size_t vector_bytes = kLanes * sizeof(Element);
    const Hint hint = kReadAhead.hint == Hint::SingleUse ? Hint::L1 : kReadAhead.hint;  // other queries read it too
    return {reinterpret_cast<const uint8_t*>(page), vector_bytes, depth * vector_bytes, hint};
  }
};

template <class Format>
void write_slot(const CachedHead& head, int slot, const float* key, const float* value) {
  const HeadView<Format> view{head};
  auto* column = view.column(slot);
  for (int d = 0; d < head.key_dim; d += kLanes) {
    typename Format::Element rounded[kLanes];
    Format::write(rounded, load_up_to(head.key_dim - d, key + d));
    for (int i = 0; i < least(kLanes, head.key_dim - d); ++i) column[(d + i) * kLanes] = rounded[i];
  }
  for (int d = 0; d < head.value_dim; d += kLanes)
    Format::write(view.values(slot) + d, load_up_to(head.value_dim - d, value + d));
}

template <class Format>
void read_slot(const CachedHead& head, int slot, float* key, float* value) {
  const HeadView<Format> view{head};
  const auto* column = view.column(slot);
  for (int d = 0; d < head.key_dim; d += kLanes) {
    typename Format::Element stored[kLanes] = {};
    for (int i = 0; i < least(kLanes, head.key_dim - d); ++i) stored[i] = column[(d + i) * kLanes];
    store_up_to(head.key_dim - d, key + d, Format::read(stored));
  }
  for (int d = 0; d < head.value_dim; d += kLanes)
    store_up_to(head.value_dim - d, value + d, Format::read(view.values(slot) + d));
}

// Turns scores into exp(scale * (score - highest)) and notes the two statistics of a partial.
inline void exponentiate(float* scores, int n, float scale, float* statistics) {
  // Slots past n are stale or belong to later rows: they must count for exactly nothing.
  const int whole = round_up(n, kLanes);
  float* last = scores + whole - kLanes;
  store(last, first_lanes(n - (whole - kLanes), load(last), splat(-kInfinity)));
  const float highest = max_of(scores, whole);
  statistics[0] = highest * scale;
  statistics[1] = exp_sum(scores, whole, highest, scale, scores);
}

// Turns a tile of queries' scores over one chunk into their partials.
template <class View>
void weigh_values(const View& view, int start, ChunkScores* scores, const int* visible, int window, int rows,
                  float scale, float* partials) {
  const size_t value_stride = view.value_stride(), partial_stride = partial_floats(view.head.value_dim);
  const int vectors = ceil_div(view.head.value_dim, kLanes);
  const auto end_of = [&](int row) { return least(visible[row], start + kChunkTokens); };
  const int end = end_of(rows - 1);
  for (int row = 0; row < rows; ++row) {
    // Slots behind the window hold the same text's earlier tokens, so here a zero weight does hide them.
    for (int slot = start; slot < least(visible[row] - window, end_of(row)); ++slot)
      scores[row][slot - start] = -kInfinity;
    exponentiate(scores[row], end_of(row) - start, scale, partials + row * partial_stride + vectors * kLanes);
  }

  const auto add_slots = [&](int row, int count, int from, int to) {
    for (int slot = from; slot < to;) {
      const int page_end = round_up(slot + 1, kPageTokens), stop = least(to, page_end);
      const auto* next = page_end < end                 ? view.values(page_end)
                         : page_end < visible[rows - 1] ? view.keys(page_end)
                                                        : view.values(slot);
      multiply_floats<typename View::Format>(
          {scores[row] + (slot - start), kChunkTokens, view.values(slot), value_stride, kLanes, stop - slot,
           partials + row * partial_stride, partial_stride, slot > start},
          count, vectors, view.prefetch(next, kPageTokens));
      slot = stop;
    }
  };
  // Rows share the slots that all of them see. A zero weight would not hide the others: 0 * NaN is NaN.
  add_slots(0, rows, start, end_of(0));
  for (int row = 1; row < rows; ++row) add_slots(row, rows - row, end_of(row - 1), end_of(row));
}

template <class Format>
void score_tile(const CachedHead& head, int start, int end, const float* queries, int rows, ChunkScores* scores) {
  const HeadView<Format> view{head};
  const size_t key_dim = head.key_dim;
  for (int slot = start; slot < end; slot += kPageTokens) {
    const auto* next = slot + kPageTokens < end ? view.keys(slot + kPageTokens) : view.values(start);
    multiply_floats<Format>({queries, key_dim, view.keys(slot), kLanes, key_dim * kLanes, head.key_dim,
                             scores[0] + (slot - start), kChunkTokens, false},
                            rows, ceil_div(least(kPageTokens, end - slot), kLanes), view.prefetch(next, head.key_dim));
  }
}

template <class Format>
void score(const CachedHead& head, int start, int end, const float* queries, int count, ChunkScores* scores) {
  for (int first = 0; first < count; first += kFloatTileRows)
    score_tile<Format>(head, start, end, queries + first * head.key_dim, least(kFloatTileRows, count - first),
                       scores + first);
}

template <class Format>
void attend_tile(const CachedHead& head, int start, const float* queries, const int* visible, int window, int rows,
                 float scale, float* partials) {
  alignas(kLineBytes) ChunkScores scores[kFloatTileRows];
  score_tile<Format>(head, start, least(visible[rows - 1], start + kChunkTokens), queries, rows, scores);
  weigh_values(HeadView<Format>{head}, start, scores, visible, window, rows, scale, partials);
}

template <class Format>
void attend(const CachedHead& head, int chunk, const float* queries, const int* visible, int window, int count,
            float scale, float* partials) {
  const int start = chunk * kChunkTokens;
  int first = 0;
  while (first < count && visible[first] <= start) ++first;
  for (; first < count; first += kFloatTileRows)
    attend_tile<Format>(head, start, queries + first * head.key_dim, visible + first, window,
                        least(kFloatTileRows, count - first), scale, partials + first * partial_floats(head.value_dim));
}

inline void fold_partial(float* total, const float* next, int value_dim) {
  const int n = round_up(value_dim, kLanes);
  const F32 highest = max(splat(total[n]), splat(next[n]));
  const F32 keep = exp(splat(total[n]) - highest), add = exp(splat(next[n]) - highest);
  for (int i = 0; i < n; i += kLanes) store(total + i, fma(load(next + i), add, load(total + i) * keep));
  const F32 sum = fma(splat(next[n + 1]), add, splat(total[n + 1]) * keep);
  store(total + n, first_lanes(1, highest, sum));
}

inline void finish_partial(const float* total, int value_dim, float* out) {
  const F32 inverse = splat(1 / total[round_up(value_dim, kLanes) + 1]);
  for (int i = 0; i < value_dim; i += kLanes) store_up_to(value_dim - i, out + i, load(total + i) * inverse);
}

}  // namespace forerun::FORERUN_ISA
