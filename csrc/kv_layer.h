// Cache groups, and one attention layer's part of every page of its group.
#pragma once

#include <algorithm>
#include <memory>

#include "kernels.h"
#include "os.h"

namespace forerun {

inline constexpr int kNoWindow = 1 << 30;

// The layers that have one window. They share pages, which no other layer has a part in.
struct CacheGroup {
  int window = kNoWindow;
  size_t page_bytes = 0;
  int pages = 0;
  std::shared_ptr<os::Region> memory;  // the pages, and then one of zeros that stands in for kNoPage
};

struct KvLayer {
  int heads;
  int kv_heads;
  int key_dim;
  int value_dim;
  bool latent;
  float scale;
  WeightType type;
  int window = kNoWindow;  // the slots that a query sees, its own included
  size_t cache_group = 0;
  size_t offset = 0;       // in a page
  size_t first_query = 0;  // in a row of Segment::queries

  int group() const { return heads / kv_heads; }
  int row_floats() const { return key_dim + (latent ? 0 : value_dim); }
  int padded_floats() const { return latent ? round_up(key_dim, kLanes) : key_dim + round_up(value_dim, kLanes); }
  size_t spare_floats() const { return type == WeightType::Q8_0 ? size_t(kChunkTokens) * padded_floats() : 0; }

  size_t head_bytes() const {
    const int blocks = ceil_div(key_dim, kBlock) + (latent ? 0 : ceil_div(value_dim, kBlock));
    if (type == WeightType::Q8_0) return size_t(kPageTokens) * (padded_floats() + 2 * blocks);
    return size_t(kPageTokens) * padded_floats() * (type == WeightType::F16 ? 2 : 4);
  }

  const CacheKernels& kernels(const Kernels& all) const {
    return all.caches[latent][type == WeightType::Q8_0 ? 2 : type == WeightType::F16];
  }

  CachedHead head(const CacheGroup& cache, const int32_t* pages, int kv_head, float* spare) const {
    return {cache.memory->data() + offset + kv_head * head_bytes(), cache.page_bytes, pages, key_dim, value_dim, spare};
  }

  // Puts a query where the kernels look for the one of that index in a bundle.
  void place_query(const float* query, int index, float* bundle) const {
    if (latent) {
      for (int d = 0; d < key_dim; ++d) bundle[d * kBundleQueries + index] = query[d];
    } else {
      std::copy_n(query, key_dim, bundle + index * key_dim);
    }
  }
};

}  // namespace forerun
