// Divides attention into tasks. The arithmetic is in kernels/attention.h.
#include "ops/ops.h"

namespace forerun::ops {
namespace {

// Queries that share one read of a chunk.
constexpr int kBundleQueries = 48;
// With fewer bundles than this for each thread, their chunks become tasks of their own.
constexpr int kBundlesPerThread = 4;

// Consecutive queries of one KV head of one segment, numbered by row and then by query head.
struct Bundle {
  const Segment* segment;
  int first_row;  // of the segment, in the step
  int kv_head;
  int first;
  int count;
  int chunks;
};

class Attention : public Operation {
 public:
  Attention(Program& program, int heads, int kv_heads, int key_dim, int value_dim, float scale, WeightType cache_type)
      : kv_heads_(kv_heads),
        group_(heads / kv_heads),
        key_dim_(key_dim),
        value_dim_(value_dim),
        scale_(scale),
        half_(cache_type == WeightType::F16),
        head_bytes_(size_t(kPageTokens) * (key_dim + round_up(value_dim, kLanes)) * (half_ ? 2 : 4)),
        offset_(program.reserve_in_page(head_bytes_ * kv_heads)) {}

  void run(const Frame& frame) const override {
    const std::vector<Bundle> bundles = make_bundles(frame);
    const int threads = frame.pool.size();
    const bool one_chunk = std::ranges::all_of(bundles, [](const Bundle& bundle) { return bundle.chunks == 1; });
    const bool split = threads > 1 && !one_chunk && int(bundles.size()) < kBundlesPerThread * threads;
    // A bundle that is alone on its head can write its own rows, which saves a barrier.
    const bool alone = !split && bundles.size() == frame.segments.size() * kv_heads_ &&
                       std::ranges::all_of(bundles, [](const Bundle& bundle) { return bundle.first == 0; });
    if (!alone) frame.pool.run(int(bundles.size()), [&](int task, int) { write(frame, bundles[task]); });
    if (split) {
      attend_by_chunk(frame, bundles);
    } else {
      attend_by_bundle(frame, bundles, alone);
    }
  }

 private:
  // A bundle's queries side by side, and how many slots each may see.
  struct Queries {
    float* values;
    int visible[kBundleQueries];
  };

  const CacheKernels& cache_kernels(const Frame& frame) const {
    return half_ ? frame.kernels.f16_cache : frame.kernels.f32_cache;
  }
  size_t query_floats() const { return kBundleQueries * key_dim_; }
  size_t partials_floats(int queries) const { return size_t(queries) * partial_floats(value_dim_); }
  int visible(const Bundle& bundle, int query) const {
    return bundle.segment->cached + (bundle.first + query) / group_ + 1;
  }
  float* place(const Frame& frame, const Value& value, const Bundle& bundle, int query, int dim) const {
    const int index = bundle.first + query;
    return frame.row(value, bundle.first_row + index / group_) + (bundle.kv_head * group_ + index % group_) * dim;
  }
  CachedHead head_of(const Frame& frame, const Bundle& bundle) const {
    return {frame.cache + offset_ + bundle.kv_head * head_bytes_, frame.page_bytes, bundle.segment->pages.data(),
            key_dim_, value_dim_};
  }

  std::vector<Bundle> make_bundles(const Frame& frame) const {
    std::vector<Bundle> bundles;
    int first_row = 0;
    for (const Segment& segment : frame.segments) {
      const int rows = int(segment.tokens.size()), queries = rows * group_;
      for (int kv_head = 0; kv_head < kv_heads_; ++kv_head)
        for (int first = 0; first < queries; first += kBundleQueries) {
          Bundle bundle{&segment, first_row, kv_head, first, std::min(kBundleQueries, queries - first), 0};
          bundle.chunks = ceil_div(visible(bundle, bundle.count - 1), kChunkTokens);
          bundles.push_back(bundle);
        }
      first_row += rows;
    }
    return bundles;
  }

  // Caches the rows whose first query is in the bundle.
  void write(const Frame& frame, const Bundle& bundle) const {
    const CachedHead head = head_of(frame, bundle);
    for (int row = ceil_div(bundle.first, group_); row * group_ < bundle.first + bundle.count; ++row)
      cache_kernels(frame).write(head, bundle.segment->cached + row,
                                 frame.row(inputs[1], bundle.first_row + row) + bundle.kv_head * key_dim_,
                                 frame.row(inputs[2], bundle.first_row + row) + bundle.kv_head * value_dim_);
  }

  Queries gather(const Frame& frame, const Bundle& bundle, float* memory) const {
    Queries queries{memory, {}};
    for (int i = 0; i < bundle.count; ++i) {
      std::copy_n(place(frame, inputs[0], bundle, i, key_dim_), key_dim_, memory + i * key_dim_);
      queries.visible[i] = visible(bundle, i);
    }
    return queries;
  }

  void attend(const Frame& frame, const Bundle& bundle, const Queries& queries, int chunk, float* partials) const {
    cache_kernels(frame).attend(head_of(frame, bundle), chunk, queries.values, queries.visible, bundle.count, scale_,
                                partials);
  }

  void fold(const Frame& frame, const Bundle& bundle, int chunk, float* totals, const float* partials) const {
    for (int i = 0; i < bundle.count; ++i)
      if (visible(bundle, i) > chunk * kChunkTokens)
        frame.kernels.fold_partial(totals + partials_floats(i), partials + partials_floats(i), value_dim_);
  }

  void finish(const Frame& frame, const Bundle& bundle, const float* totals) const {
    for (int i = 0; i < bundle.count; ++i)
      frame.kernels.finish_partial(totals + partials_floats(i), value_dim_,
                                   place(frame, results[0], bundle, i, value_dim_));
  }

  void attend_by_bundle(const Frame& frame, const std::vector<Bundle>& bundles, bool write_first) const {
    const size_t per_thread = query_floats() + 2 * partials_floats(kBundleQueries);
    float* memory = frame.scratch.get<float>(per_thread * frame.pool.size());
    frame.pool.run(int(bundles.size()), [&](int task, int thread) {
      const Bundle& bundle = bundles[task];
      if (write_first) write(frame, bundle);
      const Queries queries = gather(frame, bundle, memory + thread * per_thread);
      float* totals = queries.values + query_floats();
      float* partials = totals + partials_floats(kBundleQueries);
      attend(frame, bundle, queries, 0, totals);
      for (int chunk = 1; chunk < bundle.chunks; ++chunk) {
        attend(frame, bundle, queries, chunk, partials);
        fold(frame, bundle, chunk, totals, partials);
      }
      finish(frame, bundle, totals);
    });
  }

  void attend_by_chunk(const Frame& frame, const std::vector<Bundle>& bundles) const {
    std::vector<int> first_task{0};
    std::vector<size_t> offsets{query_floats() * frame.pool.size()};
    for (const Bundle& bundle : bundles) {
      first_task.push_back(first_task.back() + bundle.chunks);
      offsets.push_back(offsets.back() + bundle.chunks * partials_floats(bundle.count));
    }
    float* memory = frame.scratch.get<float>(offsets.back());
    const auto partials = [&](size_t index, int chunk) {
      return memory + offsets[index] + chunk * partials_floats(bundles[index].count);
    };
    frame.pool.run(first_task.back(), [&](int task, int thread) {
      const size_t index = std::ranges::upper_bound(first_task, task) - first_task.begin() - 1;
      const int chunk = task - first_task[index];
      const Queries queries = gather(frame, bundles[index], memory + thread * query_floats());
      attend(frame, bundles[index], queries, chunk, partials(index, chunk));
    });
    frame.pool.run(int(bundles.size()), [&](int index, int) {
      for (int chunk = 1; chunk < bundles[index].chunks; ++chunk)
        fold(frame, bundles[index], chunk, partials(index, 0), partials(index, chunk));
      finish(frame, bundles[index], partials(index, 0));
    });
  }

  int kv_heads_, group_, key_dim_, value_dim_;
  float scale_;
  bool half_;
  size_t head_bytes_, offset_;
};

}  // namespace

Value attention(Program& program, Value queries, Value keys, Value values, int kv_heads, float scale,
                WeightType cache_type) {
  require(kv_heads > 0 && keys.width % kv_heads == 0 && values.width % kv_heads == 0 && queries.width % keys.width == 0,
          "the heads do not divide the rows");
  require((queries.row_set | keys.row_set | values.row_set) == kAllRows, "attention needs every row");
  require(scale > 0, "the attention scale must be positive");
  require(cache_type == WeightType::F16 || cache_type == WeightType::F32, "the cache holds F16 or F32");
  const int key_dim = keys.width / kv_heads, value_dim = values.width / kv_heads, heads = queries.width / key_dim;
  const Value out = program.new_value(heads * value_dim, kAllRows);
  program.append(std::make_unique<Attention>(program, heads, kv_heads, key_dim, value_dim, scale, cache_type),
                 {queries, keys, values}, {out});
  return out;
}

}  // namespace forerun::ops
