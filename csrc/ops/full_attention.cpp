// Attention with no mask and no cache. Each head is laid out as pages in scratch memory, for the usual kernels.
#include <cmath>
#include <numeric>

#include "ops/ops.h"

namespace forerun::ops {
namespace {

class FullAttention : public Operation {
 public:
  explicit FullAttention(const KvLayer& layer) : layer_(layer) {}

  void run(const Frame& frame) const override {
    std::vector<Text> texts;
    int first_query = 0, first_key = 0, most_keys = 0;
    for (const Segment& segment : frame.segments) {
      const int queries = rows_of(segment, inputs[0].row_set), keys = rows_of(segment, inputs[1].row_set);
      require(keys > 0 || queries == 0, "the queries have nothing to attend to");
      texts.push_back({first_query, queries, first_key, keys});
      first_query += queries, first_key += keys;
      most_keys = std::max(most_keys, keys);
    }
    std::vector<int32_t> pages(ceil_div(most_keys, kPageTokens));
    std::iota(pages.begin(), pages.end(), 0);
    const int dim = layer_.key_dim;
    const size_t page_floats = pages.size() * layer_.head_bytes() / sizeof(float);
    const size_t per_thread = page_floats + kBundleQueries * (2 * partial_floats(dim) + dim);
    float* memory = frame.scratch.get<float>(per_thread * frame.pool.size());
    frame.pool.run(int(texts.size()) * layer_.heads, [&](int task, int thread) {
      float* own = memory + thread * per_thread;
      const CachedHead head{reinterpret_cast<uint8_t*>(own), layer_.head_bytes(), pages.data(), dim, dim, nullptr};
      attend(frame, texts[task / layer_.heads], task % layer_.heads, head, own + page_floats);
    });
  }

 private:
  // One segment's rows.
  struct Text {
    int first_query, queries, first_key, keys;
  };

  void attend(const Frame& frame, const Text& text, int index, const CachedHead& head, float* totals) const {
    const CacheKernels& kernels = layer_.kernels(frame.kernels);
    const int dim = layer_.key_dim, stride = partial_floats(dim), end = text.first_query + text.queries;
    float *partials = totals + kBundleQueries * stride, *bundle = partials + kBundleQueries * stride;
    const auto place = [&](const Value& value, int row) { return frame.row(value, row) + index * dim; };
    int visible[kBundleQueries];
    std::ranges::fill(visible, text.keys);
    for (int slot = 0; slot < text.keys; ++slot)
      kernels.write(head, slot, place(inputs[1], text.first_key + slot), place(inputs[2], text.first_key + slot));
    for (int first = text.first_query; first < end; first += kBundleQueries) {
      const int count = std::min(kBundleQueries, end - first);
      for (int i = 0; i < count; ++i) layer_.place_query(place(inputs[0], first + i), i, bundle);
      kernels.attend(head, 0, bundle, visible, kNoWindow, count, layer_.scale, totals);
      for (int chunk = 1; chunk < ceil_div(text.keys, kChunkTokens); ++chunk) {
        kernels.attend(head, chunk, bundle, visible, kNoWindow, count, layer_.scale, partials);
        for (int i = 0; i < count; ++i) frame.kernels.fold_partial(totals + i * stride, partials + i * stride, dim);
      }
      for (int i = 0; i < count; ++i)
        frame.kernels.finish_partial(totals + i * stride, dim, place(results[0], first + i));
    }
  }

  KvLayer layer_;
};

}  // namespace

Value full_attention(Program& program, Value queries, Value keys, Value values, int heads) {
  require(heads > 0 && queries.width % heads == 0 && keys.width == queries.width && values.width == keys.width &&
              values.row_set == keys.row_set,
          "the heads do not divide the rows");
  const int dim = queries.width / heads;
  const KvLayer layer{heads, heads, dim, dim, false, 1 / std::sqrt(float(dim)), WeightType::F32};
  const Value out = program.new_value(queries.width, queries.row_set);
  program.append(std::make_unique<FullAttention>(layer), {queries, keys, values}, {out});
  return out;
}

}  // namespace forerun::ops
