// The operations that a program can record. Each checks its shapes here, so replay need not.
#pragma once

#include <optional>
#include <string_view>

#include "matrix.h"
#include "program.h"

namespace forerun::ops {

// Rows in one task of a product: its sums take at most 32 KiB, and its quantised rows fit in L2 at common widths.
inline constexpr int kTaskRows = 128;

// The channels of one task. Where strips are too few to keep the threads evenly busy, they are cut.
// Not otherwise, since a whole strip is read as more streams.
inline int slice_width(const FormatKernels& format, int tasks, int threads) {
  int width = format.strip;
  for (; threads > 1 && tasks < kTasksPerThread * threads && width > format.slice; width /= 2) tasks *= 2;
  return width;
}

// The kinds are those of Gating in backends/graph.py.
Gating gating_named(const Kernels&, std::string_view kind);

// As Routing in backends/graph.py.
struct Routing {
  int active;
  bool sigmoid;
  bool normalize;
  float scale;
  int groups;
  int kept_groups;
  std::vector<float> bias;           // empty for none
  std::vector<float> expert_scales;  // likewise
};

struct Projection {
  std::shared_ptr<const Matrix> matrix;
  std::vector<float> bias;  // empty for none
};

struct Expert {
  Projection gate, up, down;
};

// As DeltaRule in backends/graph.py.
struct DeltaRule {
  int key_heads;
  int key_dim;
  std::vector<int> key_head_of;  // for each value head
  std::vector<float> rate;
  std::vector<float> step_bias;
};

// As SelectiveScan in backends/graph.py.
struct SelectiveScan {
  int groups;
  int key_dim;
  std::vector<float> rate;
  std::vector<float> step_bias;
  std::vector<float> skip;
};

// The table's channel for each token of the step.
Value embed(Program&, std::shared_ptr<const Matrix> table);

// Normalises each run of weight.size() columns: a whole row, or each head.
Value rms_norm(Program&, Value x, std::vector<float> weight, float epsilon);

Value layer_norm(Program&, Value x, std::vector<float> weight, std::vector<float> bias, float epsilon);

Value add(Program&, Value x, Value other);

// The other may have one column for the whole row.
Value multiply(Program&, Value x, Value other);

Value scale(Program&, Value x, float factor);

// limit * tanh(x / limit), but minus infinity stays.
Value cap(Program&, Value x, float limit);

// The kinds are those of Activation in backends/graph.py.
Value activate(Program&, Value x, std::string_view kind);

// Several projections of one input in one parallel region. A residual needs exactly one.
std::vector<Value> project(Program&, Value x, std::vector<Projection>, std::optional<Value> residual);

// A projection that computes only what the segments' shortlists need. The rest is minus infinity.
Value logits(Program&, Value x, std::shared_ptr<const Matrix> table);

// Each head of x times a matrix of its own.
Value project_heads(Program&, Value x, std::vector<std::shared_ptr<const Matrix>> matrices);

// activation(gate(x)) * up(x)
Value glu(Program&, Value x, Projection gate, Projection up, std::string_view activation);

// residual + what experts() in backends/graph.py says.
Value experts(Program&, Value x, Value router_logits, std::vector<Expert>, Routing, std::string_view activation,
              std::optional<Value> residual);

// x * activation(gate). The gate may have one column for the whole row.
Value gate(Program&, Value x, Value gate, std::string_view activation);

// Cuts each run of sum(widths) columns into parts of these widths, and collects the like parts.
std::vector<Value> split(Program&, Value x, std::vector<int> widths);

// The reverse: the first of `runs` equal runs of each part, then the second of each, and so on.
Value concat(Program&, std::vector<Value> parts, int runs);

// The cosines, then the sines, of each row's position times each frequency, all times `scale`.
Value rope_angles(Program&, std::vector<float> frequencies, float scale);

// One column: 1 + weight * ln(1 + floor(position / interval)).
Value position_scale(Program&, int interval, float weight);

// Rotates as many of the first columns of each head as `angles` has. Adjacent pairs come out half that apart.
Value rope(Program&, Value x, Value angles, int head_dim, bool adjacent);

// Caches the keys and values in a part of each page that this call reserves, then attends causally.
// The queries may be those of the last rows only. A head's sink is one more logit in its softmax, with no value.
Value attention(Program&, Value queries, Value keys, Value values, int kv_heads, float scale, WeightType cache_type,
                int window = 0, const std::vector<float>& sinks = {});

// Attends to what an earlier call of attention() has cached.
Value borrowed_attention(Program&, Value queries, int layer, float scale);

// For a guest program: one row of each segment attends to what the host has cached before it.
Value past_attention(Program&, Value queries, int layer, float scale);

// For a guest program: writes the keys and values after those of a layer of the host, and attends to them all.
// Unless it is causal, a row sees the later rows of its segment too. The window may be shorter than the layer's.
Value block_attention(Program&, Value queries, Value keys, Value values, int layer, float scale, int window,
                      bool causal, const std::vector<float>& sinks);

// Caches keys and values for a guest to attend to.
void store_keys(Program&, Value keys, Value values, int kv_heads, WeightType cache_type, int window);

// As attention(), with one KV head, whose values are the first columns of its keys and are not stored again.
Value latent_attention(Program&, Value queries, Value keys, int value_dim, float scale, WeightType cache_type);

// Caches the keys. Gives the `count` best slots of each row by the sum over heads of weight * relu(query * key).
// They are in rising order, and -1 fills a row that sees fewer.
Value choose_keys(Program&, Value queries, Value keys, Value weights, int count, WeightType cache_type);

// As latent_attention(), over the slots that choose_keys() gave.
Value sparse_attention(Program&, Value queries, Value keys, Value chosen, int value_dim, float scale,
                       WeightType cache_type);

// Each query of a segment attends to all of its keys, which may be other rows. Nothing is cached.
Value full_attention(Program&, Value queries, Value keys, Value values, int heads);

// Caches the rows as the keys of a latent layer that nothing attends to, for Program::read_rows.
void store(Program&, Value x, WeightType cache_type);

// A causal convolution of each column with its own taps, which are [width][x.width], oldest first.
// Then the bias, unless it is empty, and silu if that is asked for.
Value convolve(Program&, Value x, std::vector<float> taps, std::vector<float> bias, bool silu);

// What block_convolve() in backends/graph.py says. The taps are [count][x.width].
Value block_convolve(Program&, Value x, Value corrections, std::vector<float> taps);

// The gated delta rule, over rows of [queries, keys, values].
Value delta_rule(Program&, Value qkv, Value step_logits, Value strength_logits, DeltaRule);

// Mamba-2's selective scan, over rows of [values, keys, queries].
Value selective_scan(Program&, Value vkq, Value step_logits, SelectiveScan);

// Drops the rows that none of these outputs wants or, with kUnselected, keeps just those.
Value select(Program&, Value x, RowSet outputs);

}  // namespace forerun::ops
