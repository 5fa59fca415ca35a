#include "piecewise.h"

namespace forerun {

void Frame::report(const Value& value, Range rows, Range columns) const {
  if (rows.size() == 0) return;
  for (const Piecewise* follower : followers[value.id]) follower->follow(*this, rows, columns);
}

void Piecewise::run(const Frame& frame) const {
  frame.for_each_row(inputs[0], [&](int row) { compute(frame, {row, row + 1}, {0, inputs[0].width}); });
}

int Piecewise::take_counters(int first) {
  first_counter_ = first;
  return piece_ == 1 ? first : first + ceil_div(inputs[0].width, piece_);
}

void Piecewise::follow(const Frame& frame, Range rows, Range columns) const {
  // The columns are the end of one piece, some whole ones, and the start of another. Any of these may be empty.
  const int first = std::min(round_up(columns.first, piece_), columns.end);
  const bool ends_row = columns.end == inputs[0].width;
  const Range whole{first, ends_row ? columns.end : std::max(first, columns.end / piece_ * piece_)};
  if (columns.first < whole.first) arrive(frame, rows, {columns.first, whole.first});
  if (whole.size() > 0) compute(frame, rows, whole);
  if (whole.end < columns.end) arrive(frame, rows, {whole.end, columns.end});
}

void Piecewise::compute(const Frame& frame, Range rows, Range columns) const {
  for (int row = rows.first; row < rows.end; ++row) body_(frame, results[0], row, columns);
  frame.report(results[0], rows, columns);
}

// Whoever writes the last part of a piece computes it. A run of rows is counted at its first.
void Piecewise::arrive(const Frame& frame, Range rows, Range part) const {
  const int index = part.first / piece_;
  const Range piece{index * piece_, std::min(inputs[0].width, (index + 1) * piece_)};
  const size_t counter = size_t(first_counter_ + index) * frame.counter_rows + rows.first;
  if (frame.arrivals.is_last(counter, piece.size(), part.size())) compute(frame, rows, piece);
}

Value record_piecewise(Program& program, std::vector<Value> inputs, int width, int piece, Piecewise::Body body) {
  const Value out = program.new_value(width, inputs[0].row_set);
  program.append_piecewise(std::make_unique<Piecewise>(piece, std::move(body)), std::move(inputs), out);
  return out;
}

}  // namespace forerun
