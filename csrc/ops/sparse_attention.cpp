// DeepSeek's sparse attention: an indexer chooses slots for each row, and latent attention reads only those.
#include <cmath>
#include <numeric>

#include "ops/kv_access.h"

namespace forerun::ops {
namespace {

constexpr float kNoSlot = -1;
constexpr int kScoredRows = 32;  // at once, since each needs a score for every slot

struct Query {
  const Segment* segment;
  int visible;  // slots
};

std::vector<Query> queries_of(const Frame& frame, const KvLayer& layer, RowSet rows) {
  std::vector<Query> queries;
  for (const Segment& segment : frame.segments) {
    const int end = segment.tables[layer.cache_group].cached + int(segment.tokens.size());
    for (int later = rows_of(segment, rows) - 1; later >= 0; --later) queries.push_back({&segment, end - later});
  }
  return queries;
}

class ChooseKeys : public Operation {
 public:
  explicit ChooseKeys(const KvLayer& layer) : layer_(layer) {}

  bool is_needed(const Frame&) const override { return true; }

  void run(const Frame& frame) const override {
    cache_rows(frame, layer_, inputs[1], inputs[1], 0);
    const std::vector<Query> queries = queries_of(frame, layer_, inputs[0].row_set);
    if (queries.empty()) return;
    const int chunks = ceil_div(std::ranges::max(queries, {}, &Query::visible).visible, kChunkTokens);
    const size_t stride = size_t(chunks) * kChunkTokens;
    const size_t per_thread = kBundleQueries * (kChunkTokens + layer_.key_dim) + layer_.spare_floats();
    float* memory = frame.scratch.get<float>(frame.pool.size() * per_thread + kScoredRows * stride);
    float* scores = memory + frame.pool.size() * per_thread;
    for (int first = 0; first < int(queries.size()); first += kScoredRows) {
      const int rows = std::min(kScoredRows, int(queries.size()) - first);
      frame.pool.run(rows * chunks, [&](int task, int thread) {
        const int row = task % rows, start = task / rows * kChunkTokens;
        const Query& query = queries[first + row];
        if (query.visible > results[0].width && start < query.visible)
          score(frame, query, first + row, start, memory + thread * per_thread, scores + row * stride + start);
      });
      frame.pool.run(rows, [&](int row, int) {
        choose(scores + row * stride, queries[first + row].visible, frame.row(results[0], first + row));
      });
    }
  }

 private:
  // Of one chunk's slots: the weighted sum over the heads of relu(query * key).
  void score(const Frame& frame, const Query& query, int row, int start, float* memory, float* totals) const {
    const int heads = inputs[2].width, slots = std::min(kChunkTokens, query.visible - start);
    auto* products = reinterpret_cast<ChunkScores*>(memory);
    float* bundle = memory + kBundleQueries * kChunkTokens;
    const CachedHead head = cached_head(frame, layer_, *query.segment, 0, bundle + kBundleQueries * layer_.key_dim);
    std::fill_n(totals, slots, 0.f);
    for (int first = 0; first < heads; first += kBundleQueries) {
      const int count = std::min(kBundleQueries, heads - first);
      for (int i = 0; i < count; ++i)
        layer_.place_query(frame.row(inputs[0], row) + (first + i) * layer_.key_dim, i, bundle);
      layer_.kernels(frame.kernels).score(head, start, start + slots, bundle, count, products);
      for (int i = 0; i < count; ++i) {
        const float weight = frame.row(inputs[2], row)[first + i];
        for (int slot = 0; slot < slots; ++slot) totals[slot] += weight * std::max(products[i][slot], 0.f);
      }
    }
    std::replace_if(totals, totals + slots, [](float total) { return std::isnan(total); }, -INFINITY);
  }

  // The best, and among equals the earliest. They come out in the order of the text.
  void choose(const float* scores, int visible, float* out) const {
    const int count = std::min(visible, results[0].width);
    std::vector<int> slots(visible);
    std::iota(slots.begin(), slots.end(), 0);
    if (count < visible) {
      const auto is_better = [&](int a, int b) { return scores[a] > scores[b] || (scores[a] == scores[b] && a < b); };
      std::nth_element(slots.begin(), slots.begin() + count, slots.end(), is_better);
      std::sort(slots.begin(), slots.begin() + count);
    }
    std::fill(std::copy_n(slots.begin(), count, out), out + results[0].width, kNoSlot);
  }

  KvLayer layer_;
};

// A row's chosen keys are copied side by side, a chunk at a time, and attended to as a cache of floats.
class SparseAttention : public Operation {
 public:
  explicit SparseAttention(const KvLayer& layer) : layer_(layer), copy_(layer) { copy_.type = WeightType::F32; }

  bool is_needed(const Frame&) const override { return true; }

  void run(const Frame& frame) const override {
    note_queries(frame, layer_, inputs[0]);
    cache_rows(frame, layer_, inputs[1], inputs[1], 0);
    const std::vector<Query> queries = queries_of(frame, layer_, inputs[0].row_set);
    if (queries.empty()) return;
    const int rows = int(queries.size());
    const int fewest_bundles = std::max(ceil_div(layer_.heads, kBundleQueries), ceil_div(frame.pool.active(), rows));
    const int heads = ceil_div(layer_.heads, fewest_bundles), bundles = ceil_div(layer_.heads, heads);
    const size_t per_thread = chunk_floats() + kBundleQueries * (layer_.key_dim + 2 * partial_floats(layer_.value_dim));
    float* memory = frame.scratch.get<float>(frame.pool.size() * per_thread);
    frame.pool.run(rows * bundles, [&](int task, int thread) {
      const int row = task / bundles, first = task % bundles * heads;
      attend(frame, queries[row], row, first, std::min(heads, layer_.heads - first), memory + thread * per_thread);
    });
  }

 private:
  size_t chunk_floats() const { return size_t(kChunkTokens) * copy_.padded_floats(); }

  void attend(const Frame& frame, const Query& query, int row, int first_head, int count, float* keys) const {
    static_assert(kChunkTokens == 4 * kPageTokens);
    static constexpr int32_t kPages[kChunkTokens / kPageTokens + 1] = {0, 1, 2, 3};  // the last is only prefetched
    const int key_dim = layer_.key_dim, value_dim = layer_.value_dim, partial = partial_floats(value_dim);
    const CachedHead cache = cached_head(frame, layer_, *query.segment, 0, nullptr);
    const CachedHead copy{reinterpret_cast<uint8_t*>(keys), copy_.head_bytes(), kPages, key_dim, value_dim, nullptr};
    float* bundle = keys + chunk_floats();
    float* totals = bundle + kBundleQueries * key_dim;
    float* partials = totals + kBundleQueries * partial;
    for (int i = 0; i < count; ++i)
      copy_.place_query(frame.row(inputs[0], row) + (first_head + i) * key_dim, i, bundle);

    const float* slots = frame.row(inputs[2], row);
    const int chosen = std::min(query.visible, inputs[2].width);
    for (int start = 0; start < chosen; start += kChunkTokens) {
      int visible[kBundleQueries];
      std::fill_n(visible, count, std::min(kChunkTokens, chosen - start));
      for (int i = 0; i < visible[0]; ++i) {
        const int slot = std::clamp(int(slots[start + i]), 0, query.visible - 1);
        layer_.kernels(frame.kernels).read(cache, slot, keys + i * copy_.padded_floats(), nullptr);
      }
      copy_.kernels(frame.kernels)
          .attend(copy, 0, bundle, visible, kNoWindow, count, layer_.scale, start ? partials : totals);
      for (int i = 0; i < count && start > 0; ++i)
        frame.kernels.fold_partial(totals + i * partial, partials + i * partial, value_dim);
    }
    float* out = frame.row(results[0], row) + first_head * value_dim;
    for (int i = 0; i < count; ++i) frame.kernels.finish_partial(totals + i * partial, value_dim, out + i * value_dim);
  }

  KvLayer layer_, copy_;
};

void check_rows(const Value& queries, const Value& keys, const Value& beside_queries) {
  require(!(queries.row_set & kUnselected), "the queries must be those of the last rows");
  require(keys.row_set == kAllRows, "attention needs the keys of every row");
  require(beside_queries.row_set == queries.row_set, "the inputs differ in their rows");
}

}  // namespace

Value choose_keys(Program& program, Value queries, Value keys, Value weights, int count, WeightType cache_type) {
  check_rows(queries, keys, weights);
  require(queries.width == weights.width * keys.width, "the heads do not fit the keys");
  const Value out = program.new_value(count, queries.row_set);
  const KvLayer layer = program.reserve_in_page({0, 1, keys.width, keys.width, true, 1, cache_type});
  program.append(std::make_unique<ChooseKeys>(layer), {queries, keys, weights}, {out});
  return out;
}

Value sparse_attention(Program& program, Value queries, Value keys, Value chosen, int value_dim, float scale,
                       WeightType cache_type) {
  check_rows(queries, keys, chosen);
  require(queries.width % keys.width == 0 && value_dim > 0 && value_dim <= keys.width, "the heads do not fit the keys");
  require(scale > 0, "the attention scale must be positive");
  const int heads = queries.width / keys.width;
  const Value out = program.new_value(heads * value_dim, queries.row_set);
  const KvLayer layer = program.reserve_in_page({heads, 1, keys.width, value_dim, true, scale, cache_type});
  program.append(std::make_unique<SparseAttention>(layer), {queries, keys, chosen}, {out});
  return out;
}

}  // namespace forerun::ops
