// What the kernels offer, and the memory layouts that they agree on.
//
// Every kernel gives each output one summation order, so neither the number of rows, the division into tasks
// nor the instruction set can change a bit of it.
#pragma once

#include "products.h"

namespace forerun {

inline constexpr int kPageTokens = 64;
inline constexpr int kChunkTokens = 256;   // attention is cut at fixed multiples of this position
inline constexpr int kBundleQueries = 48;  // queries that share one read of a chunk

inline constexpr int kStateStrip = 2 * kLanes;  // columns of a recurrent state that stay in L1 together
inline constexpr int kScanChunk = 16;           // a selective scan is cut at fixed multiples of this position

// One KV head of one layer of one sequence. In each page it holds keys as [tile][dimension][kLanes
// positions], then values as [position][dimension, padded to kLanes]. A latent head's values are the
// first columns of its keys, so it holds only the keys, laid out as values.
struct CachedHead {
  uint8_t* base;  // this head in page 0
  size_t page_bytes;
  const int32_t* pages;
  int key_dim;
  int value_dim;
  float* spare;  // for attending to a Q8_0 cache: room for one chunk as floats
};

using ChunkScores = float[kChunkTokens];

// A query's attention over some chunks: weighted values (padded to kLanes), the highest score, and
// the sum of exp(score - highest).
static constexpr int partial_floats(int value_dim) { return round_up(value_dim, kLanes) + kLanes; }

// Those for latent heads take their queries as [key_dim][kBundleQueries], and no value to write.
struct CacheKernels {
  void (*write)(const CachedHead&, int slot, const float* key, const float* value);
  void (*read)(const CachedHead&, int slot, float* key, float* value);
  // Query i, of queries[count][key_dim], sees the last `window` of the first visible[i] slots.
  // `visible` never falls.
  // A query that sees nothing of the chunk leaves its partial undefined.
  void (*attend)(const CachedHead&, int chunk, const float* queries, const int* visible, int window, int count,
                 float scale, float* partials);
  // The products that attend() starts from, for the slots from the `start` of a chunk to `end`.
  void (*score)(const CachedHead&, int start, int end, const float* queries, int count, ChunkScores* scores);
};

// One token at one value head of a gated delta rule: S <- decay * S + key * write'.
struct DeltaToken {
  const float* key;
  float* write;  // padded to kStateStrip; a new token brings its value here, and leaves what it wrote
  float decay;
  float strength;
  const float* query;  // null for a token that is replayed, whose write is known
  float* out;
};

// The state is [strip][key_dim][kStateStrip]. Only the first `settling` tokens change it.
struct DeltaRun {
  float* state;
  float* spare;  // room for one strip
  int key_dim;
  int value_dim;
  const DeltaToken* tokens;
  int count;
  int settling;
};

// One token at one head of a selective scan: S <- decay * S + step * key * value'.
struct ScanToken {
  const float* key;
  const float* value;
  float step;
  float decay;
  // Only a new token has these.
  const float* query;
  const float* scores;  // its query times each key of its chunk, up to its own
  float* out;
};

// The tokens begin with a chunk. The state is laid out as a DeltaRun's.
struct ScanRun {
  float* state;
  float* spare;  // room for one strip
  int key_dim;
  int value_dim;
  float skip;
  const ScanToken* tokens;
  int count;
  int logged;    // so many are from earlier passes
  int settling;  // only the whole chunks among so many change the state
};

using Activation = void (*)(const float* x, int n, float* out);
using Gating = void (*)(const float* gate, const float* x, int n, float* out);  // out = activation(gate) * x

struct Kernels {
  const char* name;
  const FormatTable* formats;
  CacheKernels caches[2][3];  // [is it latent][F32, F16, Q8_0]
  void (*fold_partial)(float* total, const float* next, int value_dim);
  void (*finish_partial)(const float* total, int value_dim, float* out);
  void (*rms_norm)(const float* x, const float* weight, int n, float epsilon, float* out);
  void (*layer_norm)(const float* x, const float* weight, const float* bias, int n, float epsilon, float* out);
  // Rotates the pairs (i, i + pairs); `angles` holds the cosines, then the sines.
  void (*rotate)(const float* x, const float* angles, int pairs, float* out);
  // out = sums + bias + residual over n columns of each row; bias and residual may be null.
  // The rows of `sums` are a strip apart, and those of `residual` and `out` are `stride` apart.
  void (*store_strip)(const float* sums, int rows, int n, const float* bias, const float* residual, float* out,
                      size_t stride);
  Activation silu, gelu, gelu_tanh;
  Gating silu_gate, gelu_tanh_gate, sigmoid_gate, clamped_gate;
  void (*cap)(const float* x, int n, float limit, float* out);
  // out = bias + the sum over i of inputs[i] * taps[i], column by column, or silu of that.
  // The taps' rows are `stride` apart, and the bias may be null.
  void (*convolve)(const float* const* inputs, const float* taps, size_t stride, int count, const float* bias,
                   bool silu, int n, float* out);
  void (*delta_rule)(const DeltaRun&);
  void (*selective_scan)(const ScanRun&);
  float (*dot_product)(const float* a, const float* b, int n);
  float (*max)(const float* x, int n);
  // out = exp((x - shift) * scale); returns the sum.
  float (*exp_sum)(const float* x, int n, float shift, float scale, float* out);
};

}  // namespace forerun
