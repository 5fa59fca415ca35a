// The operations that a program can record. Each checks its shapes here, so replay need not.
#pragma once

#include <optional>

#include "matrix.h"
#include "program.h"

namespace forerun::ops {

// Rows in one task of a product: its sums take at most 32 KiB, and its quantised rows fit in L2 at common widths.
inline constexpr int kTaskRows = 128;

struct Expert {
  std::shared_ptr<const Matrix> gate, up, down;
};

// As Routing in backends/ops.py.
struct Routing {
  int active;
  bool sigmoid;
  bool normalize;
  float scale;
  int groups;
  int kept_groups;
  std::vector<float> bias;  // empty for none
};

struct Projection {
  std::shared_ptr<const Matrix> matrix;
  std::vector<float> bias;  // empty for none
};

// The table's channel for each token of the step.
Value embed(Program&, std::shared_ptr<const Matrix> table);

// Normalises each run of weight.size() columns: a whole row, or each head.
Value rms_norm(Program&, Value x, std::vector<float> weight, float epsilon);

// Several projections of one input in one parallel region. A residual needs exactly one.
std::vector<Value> project(Program&, Value x, std::vector<Projection>, std::optional<Value> residual);

// silu(gate(x)) * up(x)
Value swiglu(Program&, Value x, Projection gate, Projection up);

// residual + the weighted sum of down(silu(gate(x)) * up(x)) over the experts that each row is routed to.
Value experts(Program&, Value x, Value router_logits, std::vector<Expert>, Routing, Value residual);

// The cosines, then the sines, of each row's position times each frequency.
Value rope_angles(Program&, std::vector<float> frequencies);

// Rotates as many of the first columns of each head as `angles` has.
Value rope(Program&, Value x, Value angles, int head_dim);

// Caches the keys and values in a part of each page that this call reserves, then attends causally.
Value attention(Program&, Value queries, Value keys, Value values, int kv_heads, float scale, WeightType cache_type);

// Drops the rows that none of these outputs wants.
Value select(Program&, Value x, RowSet outputs);

}  // namespace forerun::ops
