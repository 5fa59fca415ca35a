// Operations that treat each row alone.
#include <cmath>

#include "ops/ops.h"

namespace forerun::ops {
namespace {

// Records an operation with one result, given as body(frame, result).
template <class Body>
Value record(Program& program, std::vector<Value> inputs, int width, RowSet row_set, Body body) {
  struct Recorded : Operation {
    explicit Recorded(Body&& recorded) : call(std::move(recorded)) {}
    void run(const Frame& frame) const override { call(frame, results[0]); }
    Body call;
  };
  const Value out = program.new_value(width, row_set);
  program.append(std::make_unique<Recorded>(std::move(body)), std::move(inputs), {out});
  return out;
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
  return record(program, {x}, x.width, x.row_set, [=](const Frame& frame, const Value& out) {
    frame.for_each_row(out, [&](int row) {
      for (int i = 0; i < x.width; i += n)
        frame.kernels.rms_norm(frame.row(x, row) + i, weight.data(), n, epsilon, frame.row(out, row) + i);
    });
  });
}

Value rope_angles(Program& program, std::vector<float> frequencies) {
  const int pairs = int(frequencies.size());
  return record(program, {}, 2 * pairs, kAllRows, [=](const Frame& frame, const Value& out) {
    for_each_token(frame, out, [&](int row, const Segment& segment, size_t index) {
      float* angles = frame.row(out, row);
      for (int i = 0; i < pairs; ++i) {
        // The angle is rounded to float, as it was in training.
        const double angle = float(segment.position + index) * frequencies[i];
        angles[i] = float(std::cos(angle));
        angles[pairs + i] = float(std::sin(angle));
      }
    });
  });
}

Value rope(Program& program, Value x, Value angles, int head_dim) {
  require(angles.width <= head_dim && x.width % head_dim == 0 && angles.width % 2 == 0 && x.row_set == angles.row_set,
          "the angles do not fit the heads");
  return record(program, {x, angles}, x.width, x.row_set, [=](const Frame& frame, const Value& out) {
    frame.for_each_row(out, [&](int row) {
      if (angles.width < head_dim) std::copy_n(frame.row(x, row), x.width, frame.row(out, row));
      for (int i = 0; i < x.width; i += head_dim)
        frame.kernels.rotate(frame.row(x, row) + i, frame.row(angles, row), angles.width / 2, frame.row(out, row) + i);
    });
  });
}

Value select(Program& program, Value x, RowSet outputs) {
  require(outputs != kAllRows && (x.row_set == kAllRows || (outputs & ~x.row_set) == 0),
          "rows that were dropped cannot be selected");
  return record(program, {x}, x.width, outputs, [=](const Frame& frame, const Value& out) {
    int source_end = 0, row = 0;
    for (const Segment& segment : frame.segments) {
      const int count = rows_of(segment, outputs);
      source_end += rows_of(segment, x.row_set);
      std::copy(frame.row(x, source_end - count), frame.row(x, source_end), frame.row(out, row));
      row += count;
    }
  });
}

}  // namespace forerun::ops
