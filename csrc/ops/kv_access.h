// What the operations that attend to a cache share.
#pragma once

#include "ops/ops.h"

namespace forerun::ops {

inline CachedHead cached_head(const Frame& frame, const KvLayer& layer, const Segment& segment, int kv_head,
                              float* spare) {
  return layer.head(frame.cache_groups[layer.cache_group], segment.tables[layer.cache_group].pages.data(), kv_head,
                    spare);
}

// Caches one head of every row of the step. A latent layer ignores the values.
inline void cache_rows(const Frame& frame, const KvLayer& layer, const Value& keys, const Value& values, int kv_head) {
  int row = 0;
  for (const Segment& segment : frame.segments) {
    const CachedHead head = cached_head(frame, layer, segment, kv_head, nullptr);
    const int first = segment.tables[layer.cache_group].cached;
    for (int slot = first; slot < first + int(segment.tokens.size()); ++slot, ++row)
      layer.kernels(frame.kernels)
          .write(head, slot, frame.row(keys, row) + kv_head * layer.key_dim,
                 frame.row(values, row) + kv_head * layer.value_dim);
  }
}

// Only the rows that have queries: a segment that notes them wants an output for all of its rows.
inline void note_queries(const Frame& frame, const KvLayer& layer, const Value& queries) {
  int query_row = 0;
  for (const Segment& segment : frame.segments) {
    const int rows = int(segment.tokens.size()), asking = rows_of(segment, queries.row_set);
    for (int row = 0; row < asking && !segment.queries.empty(); ++row)
      std::copy_n(frame.row(queries, query_row + row), queries.width,
                  &segment.queries[segment.queries.size() / rows * (rows - asking + row) + layer.first_query]);
    query_row += asking;
  }
}

}  // namespace forerun::ops
