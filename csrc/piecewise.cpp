#include "piecewise.h"

namespace forerun {

void Frame::report(const Value& value, Range rows, Range columns) const {
  for (const Piecewise* follower : followers[value.id]) follower->follow(*this, rows, columns);
}

void Piecewise::run(const Frame& frame) const {
  frame.for_each_row(inputs[0], [&](int row) { compute_and_report(frame, {row, row + 1}, {0, inputs[0].width}); });
}

int Piecewise::take_counters(int first) {
  first_counter_ = first;
  return piece_ == 1 ? first : first + ceil_div(inputs[0].width, piece_);
}

void Piecewise::follow(const Frame& frame, Range rows, Range columns) const {
  const int first = std::min(round_up(columns.first, piece_), columns.end);
  const int end = columns.end == inputs[0].width ? columns.end : std::max(first, columns.end / piece_ * piece_);
  if (columns.first < first) arrive(frame, rows, {columns.first, first});
  if (first < end) compute_and_report(frame, rows, {first, end});
  if (end < columns.end) arrive(frame, rows, {end, columns.end});
}

void Piecewise::compute_and_report(const Frame& frame, Range rows, Range columns) const {
  for (int row = rows.first; row < rows.end; ++row) compute(frame, row, columns);
  frame.report(results[0], rows, columns);
}

// Whoever writes the last part of a piece computes it.
void Piecewise::arrive(const Frame& frame, Range rows, Range part) const {
  const int index = part.first / piece_;
  const Range piece{index * piece_, std::min(inputs[0].width, (index + 1) * piece_)};
  const size_t first_row = size_t(first_counter_ + index) * frame.counter_rows;
  for (int row = rows.first; row < rows.end; ++row)
    if (frame.arrivals.is_last(first_row + row, piece.size(), part.size()))
      compute_and_report(frame, {row, row + 1}, piece);
}

}  // namespace forerun
