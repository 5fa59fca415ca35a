// Operations that need no cache and no matrix product.
#include <cmath>
#include <functional>
#include <numeric>

#include "ops/ops.h"
#include "piecewise.h"

namespace forerun::ops {
namespace {

// Records an operation with one result, given as body(frame, result).
template <class Body>
Value record(Program& program, std::vector<Value> inputs, int width, RowSet row_set, Body body) {
  struct Rowwise : Operation {
    explicit Rowwise(Body&& recorded) : call(std::move(recorded)) {}
    void run(const Frame& frame) const override { call(frame, results[0]); }
    Body call;
  };
  const Value out = program.new_value(width, row_set);
  program.append(std::make_unique<Rowwise>(std::move(body)), std::move(inputs), {out});
  return out;
}

// Records kernel(floats, how many, results) for any run of a row's columns.
template <class Kernel>
Value map_columns(Program& program, Value x, Kernel kernel) {
  return record_piecewise(program, {x}, x.width, 1, [=](const Frame& frame, const Value& out, int row, Range columns) {
    kernel(frame.row(x, row) + columns.first, columns.size(), frame.row(out, row) + columns.first);
  });
}

// Records function(value) for each float.
template <class Function>
Value map_floats(Program& program, Value x, Function function) {
  return map_columns(program, x,
                     [=](const float* in, int n, float* out) { std::transform(in, in + n, out, function); });
}

// Records kernel(floats of x, those of the other, how many, results). The other may have one column for the whole row.
template <class Kernel>
Value combine(Program& program, Value x, Value other, Kernel kernel) {
  const auto body = [=](const Frame& frame, const Value& out, int row, Range columns) {
    float* results = frame.row(out, row) + columns.first;
    if (other.width < x.width) std::fill_n(results, columns.size(), float(*frame.row(other, row)));
    const float* others = other.width < x.width ? results : frame.row(other, row) + columns.first;
    kernel(frame.row(x, row) + columns.first, others, columns.size(), results);
  };
  return record_piecewise(program, {x, other}, x.width, 1, body);
}

// As map_columns(), but in a stage of its own: one row of logits is worth several tasks.
template <class Kernel>
Value map_in_tasks(Program& program, Value x, Kernel kernel) {
  return record(program, {x}, x.width, x.row_set, [=](const Frame& frame, const Value& out) {
    const size_t floats = size_t(frame.rows(out)) * x.width;
    frame.pool.run(int((floats + kFloatsPerTask - 1) / kFloatsPerTask), [&](int task, int) {
      const size_t first = size_t(task) * kFloatsPerTask;
      kernel(frame.row(x, 0) + first, int(std::min<size_t>(kFloatsPerTask, floats - first)), frame.row(out, 0) + first);
    });
  });
}

// Calls body(row, segment, index in the segment) for each row of the step.
template <class Body>
void for_each_token(const Frame& frame, const Value& out, const Body& body) {
  frame.for_each_row(out, [&](int row) {
    const Segment* segment = frame.segments.data();
    size_t index = row;
    for (; index >= segment->tokens.size(); ++segment) index -= segment->tokens.size();
    body(row, *segment, index);
  });
}

// Moves columns between a whole, which is `runs` runs of one piece of each part, and its parts.
class Regroup : public Operation {
 public:
  Regroup(int runs, bool splits) : runs_(runs), splits_(splits) {}

  void run(const Frame& frame) const override {
    const Value& whole = (splits_ ? inputs : results)[0];
    frame.for_each_row(whole, [&](int row) {
      float* joined = frame.row(whole, row);
      for (int run = 0; run < runs_; ++run)
        for (const Value& part : splits_ ? results : inputs) {
          const int n = part.width / runs_;
          float* piece = frame.row(part, row) + run * n;
          splits_ ? std::copy_n(joined, n, piece) : std::copy_n(piece, n, joined);
          joined += n;
        }
    });
  }

 private:
  int runs_;
  bool splits_;
};

}  // namespace

Value embed(Program& program, std::shared_ptr<const Matrix> table) {
  program.limit_tokens(table->channels());
  return record(program, {}, table->columns(), kAllRows, [=](const Frame& frame, const Value& out) {
    for_each_token(frame, out, [&](int row, const Segment& segment, size_t index) {
      table->format().unpack_channel(table->packed(), segment.tokens[index], frame.row(out, row));
    });
  });
}

Value rms_norm(Program& program, Value x, std::vector<float> weight, float epsilon) {
  const int n = int(weight.size());
  require(n > 0 && x.width % n == 0, "the norm's weight does not divide the row");
  return record_piecewise(program, {x}, x.width, n, [=](const Frame& frame, const Value& out, int row, Range columns) {
    for (int i = columns.first; i < columns.end; i += n)
      frame.kernels.rms_norm(frame.row(x, row) + i, weight.data(), n, epsilon, frame.row(out, row) + i);
  });
}

Value layer_norm(Program& program, Value x, std::vector<float> weight, std::vector<float> bias, float epsilon) {
  require(weight.size() == size_t(x.width) && bias.size() == weight.size(), "the norm does not fit the row");
  return record(program, {x}, x.width, x.row_set, [=](const Frame& frame, const Value& out) {
    frame.for_each_row(out, [&](int row) {
      frame.kernels.layer_norm(frame.row(x, row), weight.data(), bias.data(), x.width, epsilon, frame.row(out, row));
    });
  });
}

Value add(Program& program, Value x, Value other) {
  require(other.width == x.width && other.row_set == x.row_set, "the terms do not fit together");
  return combine(program, x, other, [](const float* a, const float* b, int n, float* out) {
    std::transform(a, a + n, b, out, std::plus());
  });
}

Value multiply(Program& program, Value x, Value other) {
  require((other.width == x.width || other.width == 1) && other.row_set == x.row_set,
          "the factors do not fit together");
  return combine(program, x, other, [](const float* a, const float* b, int n, float* out) {
    std::transform(a, a + n, b, out, std::multiplies());
  });
}

Value scale(Program& program, Value x, float factor) {
  return map_floats(program, x, [=](float value) { return value * factor; });
}

Value cap(Program& program, Value x, float limit) {
  require(limit > 0, "a cap must be positive");
  const auto kernel = program.kernels().cap;
  return map_in_tasks(program, x, [=](const float* values, int n, float* out) { kernel(values, n, limit, out); });
}

Value activate(Program& program, Value x, std::string_view kind) {
  if (kind == "silu") return map_columns(program, x, program.kernels().silu);
  if (kind == "gelu") return map_columns(program, x, program.kernels().gelu);
  if (kind == "gelu_tanh") return map_columns(program, x, program.kernels().gelu_tanh);
  if (kind == "sigmoid") return map_floats(program, x, [](float value) { return 1 / (1 + std::exp(-value)); });
  if (kind == "relu") return map_floats(program, x, [](float value) { return std::max(value, 0.f); });
  require(kind == "relu2", "there is no such activation");
  return map_floats(program, x, [](float value) { return value * std::max(value, 0.f); });
}

Gating gating_named(const Kernels& kernels, std::string_view kind) {
  if (kind == "silu") return kernels.silu_gate;
  if (kind == "gelu_tanh") return kernels.gelu_tanh_gate;
  if (kind == "sigmoid") return kernels.sigmoid_gate;
  require(kind == "clamped", "there is no such gate");
  return kernels.clamped_gate;
}

Value gate(Program& program, Value x, Value gate, std::string_view activation) {
  require(gate.row_set == x.row_set && (gate.width == x.width || gate.width == 1), "the gate does not fit");
  const Gating gating = gating_named(program.kernels(), activation);
  return combine(program, x, gate,
                 [=](const float* a, const float* gates, int n, float* out) { gating(gates, a, n, out); });
}

std::vector<Value> split(Program& program, Value x, std::vector<int> widths) {
  const int run = std::reduce(widths.begin(), widths.end());
  require(run > 0 && x.width % run == 0, "the parts do not divide the row");
  std::vector<Value> parts;
  for (int width : widths) parts.push_back(program.new_value(x.width / run * width, x.row_set));
  program.append(std::make_unique<Regroup>(x.width / run, true), {x}, parts);
  return parts;
}

Value concat(Program& program, std::vector<Value> parts, int runs) {
  require(runs > 0 && !parts.empty(), "there is nothing to join");
  int width = 0;
  for (const Value& part : parts) {
    require(part.width % runs == 0 && part.row_set == parts[0].row_set, "the parts do not fit together");
    width += part.width;
  }
  const Value out = program.new_value(width, parts[0].row_set);
  program.append(std::make_unique<Regroup>(runs, false), std::move(parts), {out});
  return out;
}

Value rope_angles(Program& program, std::vector<float> frequencies, float scale) {
  const int pairs = int(frequencies.size());
  return record(program, {}, 2 * pairs, kAllRows, [=](const Frame& frame, const Value& out) {
    for_each_token(frame, out, [&](int row, const Segment& segment, size_t index) {
      float* angles = frame.row(out, row);
      for (int i = 0; i < pairs; ++i) {
        // The angle is rounded to float, as it was in training.
        const double angle = float(segment.position - segment.renumbered + index) * frequencies[i];
        angles[i] = float(std::cos(angle)) * scale;
        angles[pairs + i] = float(std::sin(angle)) * scale;
      }
    });
  });
}

Value position_scale(Program& program, int interval, float weight) {
  require(interval > 0, "the interval must be positive");
  return record(program, {}, 1, kAllRows, [=](const Frame& frame, const Value& out) {
    for_each_token(frame, out, [&](int row, const Segment& segment, size_t index) {
      const size_t intervals = (segment.position - segment.renumbered + index) / interval;
      *frame.row(out, row) = 1 + weight * float(std::log1p(double(intervals)));
    });
  });
}

Value rope(Program& program, Value x, Value angles, int head_dim, bool adjacent) {
  require(angles.width <= head_dim && x.width % head_dim == 0 && angles.width % 2 == 0 && x.row_set == angles.row_set,
          "the angles do not fit the heads");
  const int pairs = angles.width / 2;
  const auto rotate = [=](const Frame& frame, const Value& out, int row, Range columns) {
    for (int i = columns.first; i < columns.end; i += head_dim) {
      float *head = frame.row(x, row) + i, *result = frame.row(out, row) + i;
      std::copy(head + 2 * pairs, head + head_dim, result + 2 * pairs);
      for (int pair = 0; adjacent && pair < pairs; ++pair)
        result[pair] = head[2 * pair], result[pairs + pair] = head[2 * pair + 1];
      frame.kernels.rotate(adjacent ? result : head, frame.row(angles, row), pairs, result);
    }
  };
  return record_piecewise(program, {x, angles}, x.width, head_dim, rotate);
}

Value block_convolve(Program& program, Value x, Value corrections, std::vector<float> taps) {
  const int count = int(taps.size()) / x.width;
  require(count > 0 && taps.size() % x.width == 0 && corrections.width % count == 0 &&
              x.width % (corrections.width / count) == 0 && (x.row_set | corrections.row_set) == kAllRows,
          "the taps do not fit the rows");
  const int groups = corrections.width / count, group_size = x.width / groups;
  return record(program, {x, corrections}, x.width, kAllRows, [=](const Frame& frame, const Value& out) {
    for_each_token(frame, out, [&](int row, const Segment&, size_t index) {
      float* sums = frame.row(out, row);
      std::fill_n(sums, x.width, 0.f);
      for (int tap = 0; tap < count && size_t(tap) <= index; ++tap) {
        const float *earlier = frame.row(x, row - tap), *weights = &taps[tap * x.width];
        for (int group = 0; group < groups; ++group) {
          const float correction = frame.row(corrections, row)[tap * groups + group];
          for (int i = group * group_size; i < (group + 1) * group_size; ++i)
            sums[i] += (weights[i] + correction) * earlier[i];
        }
      }
    });
  });
}

Value select(Program& program, Value x, RowSet outputs) {
  const bool nested = (outputs & ~x.row_set) == 0 && !((outputs | x.row_set) & kUnselected);
  require(outputs != kAllRows && (x.row_set == kAllRows || nested), "rows that were dropped cannot be selected");
  return record(program, {x}, x.width, outputs, [=](const Frame& frame, const Value& out) {
    int source = 0, row = 0;
    for (const Segment& segment : frame.segments) {
      const int count = rows_of(segment, outputs), all = rows_of(segment, x.row_set);
      const int first = source + (outputs & kUnselected ? 0 : all - count);
      std::copy(frame.row(x, first), frame.row(x, first + count), frame.row(out, row));
      source += all, row += count;
    }
  });
}

}  // namespace forerun::ops
