// Divides attention into tasks. The arithmetic is in kernels/attention.h.
#include "ops/kv_access.h"

namespace forerun::ops {
namespace {

// Rows of one KV head that one task writes to the cache.
constexpr int kRowsPerWrite = 32;
// Of a bundle that is cut for the threads' sake. With fewer, reading the cache takes most of a task's time.
constexpr int kFewestQueries = 2;

// Consecutive queries of one KV head of one segment, numbered by row and then by query head.
struct Bundle {
  const Segment* segment;
  int first_key_row;  // of the segment, in the step
  int first_query_row;
  int first_slot;  // of that query row: the segment's earlier rows only leave keys and values
  int kv_head;
  int first;
  int count;
  int window;
  int first_chunk = 0;
  int chunks = 0;
};

// The slots that a query sees, within its window.
enum class Sight {
  Causal,  // up to its own
  Block,   // up to the last of its segment
  Past,    // those before its own, which nobody has written yet
};

class Attention : public Operation {
 public:
  explicit Attention(const KvLayer& layer, const std::vector<float>& sinks = {}, Sight sight = Sight::Causal)
      : layer_(layer),
        sight_(sight),
        kv_heads_(layer.kv_heads),
        group_(layer.group()),
        key_dim_(layer.key_dim),
        value_dim_(layer.value_dim),
        sinks_(partials_floats(int(sinks.size()))) {
    for (size_t head = 0; head < sinks.size(); ++head) {
      float* statistics = &sinks_[partials_floats(int(head)) + round_up(value_dim_, kLanes)];
      statistics[0] = sinks[head];
      statistics[1] = 1;
    }
  }

  bool is_needed(const Frame& frame) const override { return owns_cache() || Operation::is_needed(frame); }
  bool reports() const override { return true; }

  void run(const Frame& frame) const override {
    const int threads = frame.pool.active();
    const std::vector<Bundle> bundles = bundles_for(frame, threads);
    // With few bundles, their chunks become tasks of their own.
    const bool split =
        threads > 1 && chunks_of(bundles) > int(bundles.size()) && int(bundles.size()) < kTasksPerThread * threads;
    // A bundle that is alone on its head can write its own rows, which saves a barrier.
    const bool alone = owns_cache() && bundles.size() == frame.segments.size() * kv_heads_ &&
                       std::ranges::all_of(bundles, [](const Bundle& bundle) { return bundle.first == 0; }) &&
                       frame.rows(inputs[0]) == frame.rows(inputs[1]);
    if (owns_cache()) note_queries(frame, layer_, inputs[0]);
    if (owns_cache() && !alone) write_all(frame);
    if (split) {
      attend_by_chunk(frame, bundles, alone);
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

  bool owns_cache() const { return inputs.size() > 1; }
  const CacheKernels& cache_kernels(const Frame& frame) const { return layer_.kernels(frame.kernels); }
  size_t query_floats() const { return kBundleQueries * key_dim_ + layer_.spare_floats(); }  // the spare follows them
  size_t partials_floats(int queries) const { return size_t(queries) * partial_floats(value_dim_); }
  int slot_of(const Bundle& bundle, int query) const { return bundle.first_slot + (bundle.first + query) / group_; }
  int visible(const Bundle& bundle, int query) const {
    if (sight_ == Sight::Block) return cached(*bundle.segment) + int(bundle.segment->tokens.size());
    return slot_of(bundle, query) + (sight_ == Sight::Causal);
  }
  int first_chunk(const Bundle& bundle, int query) const {
    return std::max(0, visible(bundle, query) - bundle.window) / kChunkTokens;
  }
  float* place(const Frame& frame, const Value& value, const Bundle& bundle, int query, int dim) const {
    const int index = bundle.first + query;
    return frame.row(value, bundle.first_query_row + index / group_) + (bundle.kv_head * group_ + index % group_) * dim;
  }
  CachedHead head_of(const Frame& frame, const Segment& segment, int kv_head, float* spare = nullptr) const {
    return cached_head(frame, layer_, segment, kv_head, spare);
  }
  int cached(const Segment& segment) const { return segment.tables[layer_.cache_group].cached; }

  static int chunks_of(const std::vector<Bundle>& bundles) {
    int chunks = 0;
    for (const Bundle& bundle : bundles) chunks += bundle.chunks;
    return chunks;
  }

  // Of the cache, if every bundle that starts a head reads all of its chunks.
  size_t bytes_of(const std::vector<Bundle>& bundles) const {
    size_t slots = 0;
    for (const Bundle& bundle : bundles)
      if (bundle.first == 0) slots += visible(bundle, bundle.count - 1) - bundle.first_chunk * kChunkTokens;
    return slots * layer_.head_bytes() / kPageTokens;
  }

  // Bundles are as large as they can be, unless that leaves half of the threads idle.
  std::vector<Bundle> bundles_for(const Frame& frame, int threads) const {
    std::vector<Bundle> bundles = make_bundles(frame, kBundleQueries);
    if (bundles.empty()) return bundles;
    const int parts = threads / chunks_of(bundles), largest = std::ranges::max(bundles, {}, &Bundle::count).count;
    return parts < 2 ? bundles : make_bundles(frame, std::max(kFewestQueries, ceil_div(largest, parts)));
  }

  std::vector<Bundle> make_bundles(const Frame& frame, int size) const {
    std::vector<Bundle> bundles;
    const bool by_row = sight_ == Sight::Block && layer_.window != kNoWindow;
    int key_row = 0, query_row = 0;
    for (const Segment& segment : frame.segments) {
      require(sight_ != Sight::Past || (segment.tokens.size() == 1 && cached(segment) > 0),
              "one row must follow what is cached");
      const int rows = int(segment.tokens.size()), asking = rows_of(segment, inputs[0].row_set);
      for (int kv_head = 0; kv_head < kv_heads_; ++kv_head)
        for (int first = 0, count; first < asking * group_; first += count) {
          count = std::min(size, by_row ? group_ - first % group_ : asking * group_ - first);
          Bundle bundle{&segment, key_row, query_row, cached(segment) + rows - asking, kv_head, first, count, 0};
          // The kernels count a window back from the last visible slot, and not from the query's own.
          bundle.window = std::max(1, layer_.window + visible(bundle, 0) - slot_of(bundle, 0) - 1);
          bundle.first_chunk = first_chunk(bundle, 0);
          bundle.chunks = ceil_div(visible(bundle, count - 1), kChunkTokens) - bundle.first_chunk;
          bundles.push_back(bundle);
        }
      key_row += rows, query_row += asking;
    }
    return bundles;
  }

  // Caches the rows from `first` of a segment that starts at `key_row` of the step.
  void write(const Frame& frame, const Segment& segment, int key_row, int kv_head, int first, int most) const {
    const CachedHead head = head_of(frame, segment, kv_head);
    for (int row = first; row < std::min(first + most, int(segment.tokens.size())); ++row)
      cache_kernels(frame).write(head, cached(segment) + row, frame.row(inputs[1], key_row + row) + kv_head * key_dim_,
                                 frame.row(inputs.back(), key_row + row) + kv_head * value_dim_);
  }

  void write_all(const Frame& frame) const {
    struct Run {
      const Segment* segment;
      int key_row, first;
    };
    std::vector<Run> runs;
    int key_row = 0;
    for (const Segment& segment : frame.segments) {
      for (size_t first = 0; first < segment.tokens.size(); first += kRowsPerWrite)
        runs.push_back({&segment, key_row, int(first)});
      key_row += int(segment.tokens.size());
    }
    frame.pool.run(int(runs.size()) * kv_heads_, [&](int task, int) {
      const Run& run = runs[task % runs.size()];
      write(frame, *run.segment, run.key_row, task / int(runs.size()), run.first, kRowsPerWrite);
    });
  }

  Queries gather(const Frame& frame, const Bundle& bundle, float* memory) const {
    Queries queries{memory, {}};
    for (int i = 0; i < bundle.count; ++i) {
      layer_.place_query(place(frame, inputs[0], bundle, i, key_dim_), i, memory);
      queries.visible[i] = visible(bundle, i);
    }
    return queries;
  }

  // Here and below, chunks are counted from the bundle's first.
  void attend(const Frame& frame, const Bundle& bundle, const Queries& queries, int chunk, float* partials) const {
    const CachedHead head = head_of(frame, *bundle.segment, bundle.kv_head, queries.values + kBundleQueries * key_dim_);
    cache_kernels(frame).attend(head, bundle.first_chunk + chunk, queries.values, queries.visible, bundle.window,
                                bundle.count, layer_.scale, partials);
  }

  void fold(const Frame& frame, const Bundle& bundle, int chunk, float* totals, const float* partials) const {
    const int place = bundle.first_chunk + chunk;
    for (int i = 0; i < bundle.count; ++i) {
      if (place == first_chunk(bundle, i)) {
        std::copy_n(partials + partials_floats(i), partials_floats(1), totals + partials_floats(i));
      } else if (visible(bundle, i) > place * kChunkTokens) {
        frame.kernels.fold_partial(totals + partials_floats(i), partials + partials_floats(i), value_dim_);
      }
    }
  }

  void finish(const Frame& frame, const Bundle& bundle, float* totals) const {
    for (int i = 0; i < bundle.count; ++i) {
      float* total = totals + partials_floats(i);
      const int head = bundle.kv_head * group_ + (bundle.first + i) % group_;
      if (!sinks_.empty()) frame.kernels.fold_partial(total, &sinks_[partials_floats(head)], value_dim_);
      frame.kernels.finish_partial(total, value_dim_, place(frame, results[0], bundle, i, value_dim_));
      const int row = bundle.first_query_row + (bundle.first + i) / group_;
      frame.report(results[0], {row, row + 1}, {head * value_dim_, (head + 1) * value_dim_});
    }
  }

  void attend_by_bundle(const Frame& frame, const std::vector<Bundle>& bundles, bool write_first) const {
    const size_t per_thread = query_floats() + 2 * partials_floats(kBundleQueries);
    float* memory = frame.scratch.get<float>(per_thread * frame.pool.size());
    const auto run_task = [&](int task, int thread) {
      const Bundle& bundle = bundles[task];
      if (write_first) write(frame, *bundle.segment, bundle.first_key_row, bundle.kv_head, 0, kBundleQueries);
      const Queries queries = gather(frame, bundle, memory + thread * per_thread);
      float* totals = queries.values + query_floats();
      float* partials = totals + partials_floats(kBundleQueries);
      attend(frame, bundle, queries, 0, totals);
      for (int chunk = 1; chunk < bundle.chunks; ++chunk) {
        attend(frame, bundle, queries, chunk, partials);
        fold(frame, bundle, chunk, totals, partials);
      }
      finish(frame, bundle, totals);
    };
    frame.pool.run(int(bundles.size()), run_task, bytes_of(bundles));
  }

  void attend_by_chunk(const Frame& frame, const std::vector<Bundle>& bundles, bool write_first) const {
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
    Arrivals arrivals(bundles.size());
    const auto run_task = [&](int task, int thread) {
      const size_t index = std::ranges::upper_bound(first_task, task) - first_task.begin() - 1;
      const Bundle& bundle = bundles[index];
      const int chunk = task - first_task[index];
      if (write_first) {
        const int start = (bundle.first_chunk + chunk) * kChunkTokens - bundle.first_slot;  // as a row
        const int first = std::max(0, start);
        write(frame, *bundle.segment, bundle.first_key_row, bundle.kv_head, first, start + kChunkTokens - first);
      }
      const Queries queries = gather(frame, bundle, memory + thread * query_floats());
      attend(frame, bundle, queries, chunk, partials(index, chunk));
      if (!arrivals.is_last(index, bundle.chunks)) return;
      for (int later = 1; later < bundle.chunks; ++later)
        fold(frame, bundle, later, partials(index, 0), partials(index, later));
      finish(frame, bundle, partials(index, 0));
    };
    frame.pool.run(first_task.back(), run_task, bytes_of(bundles));
  }

  KvLayer layer_;
  Sight sight_;
  int kv_heads_, group_, key_dim_, value_dim_;
  std::vector<float> sinks_;  // for each head, the partial of a slot whose value is zero
};

class Store : public Operation {
 public:
  explicit Store(const KvLayer& layer) : layer_(layer) {}

  bool is_needed(const Frame&) const override { return true; }

  void run(const Frame& frame) const override {
    frame.pool.run(layer_.kv_heads,
                   [&](int kv_head, int) { cache_rows(frame, layer_, inputs[0], inputs.back(), kv_head); });
  }

 private:
  KvLayer layer_;
};

// `inputs` are the queries, and then whatever is to be cached.
Value record(Program& program, std::vector<Value> inputs, const KvLayer& layer, const std::vector<float>& sinks = {},
             Sight sight = Sight::Causal) {
  require(sinks.empty() || sinks.size() == size_t(layer.heads), "each head needs one sink");
  require(!(inputs[0].row_set & kUnselected), "the queries must be those of the last rows");
  for (size_t i = 1; i < inputs.size(); ++i)
    require(inputs[i].row_set == kAllRows, "attention needs the keys of every row");
  require(layer.scale > 0, "the attention scale must be positive");
  const Value out = program.new_value(layer.heads * layer.value_dim, inputs[0].row_set);
  program.append(std::make_unique<Attention>(layer, sinks, sight), std::move(inputs), {out});
  return out;
}

KvLayer new_layer(Value keys, Value values, int kv_heads, WeightType cache_type, int window) {
  require(window >= 0 && window <= kNoWindow, "the window is out of range");
  require(kv_heads > 0 && keys.width % kv_heads == 0 && values.width % kv_heads == 0,
          "the heads do not divide the rows");
  return {0, kv_heads,   keys.width / kv_heads,      values.width / kv_heads, false,
          1, cache_type, window ? window : kNoWindow};
}

KvLayer for_queries(KvLayer layer, Value queries, float scale) {
  require(!layer.latent && queries.width % (layer.kv_heads * layer.key_dim) == 0, "the heads do not fit the keys");
  layer.heads = queries.width / layer.key_dim;
  layer.scale = scale;
  return layer;
}

}  // namespace

Value attention(Program& program, Value queries, Value keys, Value values, int kv_heads, float scale,
                WeightType cache_type, int window, const std::vector<float>& sinks) {
  const KvLayer layer = for_queries(new_layer(keys, values, kv_heads, cache_type, window), queries, scale);
  return record(program, {queries, keys, values}, program.reserve_in_page(layer), sinks);
}

Value borrowed_attention(Program& program, Value queries, int index, float scale) {
  return record(program, {queries}, for_queries(program.kv_layer(index), queries, scale));
}

Value past_attention(Program& program, Value queries, int index, float scale) {
  return record(program, {queries}, for_queries(program.kv_layer(index), queries, scale), {}, Sight::Past);
}

Value block_attention(Program& program, Value queries, Value keys, Value values, int index, float scale, int window,
                      bool causal, const std::vector<float>& sinks) {
  KvLayer layer = for_queries(program.kv_layer(index), queries, scale);
  require(keys.width == layer.kv_heads * layer.key_dim && values.width == layer.kv_heads * layer.value_dim,
          "the keys do not fit the layer");
  if (window > 0) layer.window = std::min(layer.window, window);
  return record(program, {queries, keys, values}, layer, sinks, causal ? Sight::Causal : Sight::Block);
}

Value latent_attention(Program& program, Value queries, Value keys, int value_dim, float scale, WeightType cache_type) {
  require(queries.width % keys.width == 0 && value_dim > 0 && value_dim <= keys.width, "the heads do not fit the keys");
  const KvLayer layer{queries.width / keys.width, 1, keys.width, value_dim, true, scale, cache_type};
  return record(program, {queries, keys}, program.reserve_in_page(layer));
}

void store_keys(Program& program, Value keys, Value values, int kv_heads, WeightType cache_type, int window) {
  require((keys.row_set | values.row_set) == kAllRows, "every row must be stored");
  const KvLayer layer = program.reserve_in_page(new_layer(keys, values, kv_heads, cache_type, window));
  program.append(std::make_unique<Store>(layer), {keys, values}, {});
}

void store(Program& program, Value x, WeightType cache_type) {
  require(x.row_set == kAllRows, "every row must be stored");
  program.append(std::make_unique<Store>(program.reserve_in_page({0, 1, x.width, x.width, true, 1, cache_type})), {x},
                 {});
}

}  // namespace forerun::ops
