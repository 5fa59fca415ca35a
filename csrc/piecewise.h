// Light operations that run inside the tasks which write their input, where a stage of their own
// would cost a barrier or be left to one thread.
#pragma once

#include <functional>

#include "program.h"

namespace forerun {

// A wider piece would keep the other threads waiting for the one that does it.
inline constexpr int kWidestPiece = 512;

// Each piece of a row of its result needs only the same columns of its inputs, or all of a narrower input.
class Piecewise final : public Operation {
 public:
  // The columns are whole pieces of the first input, but a row's last piece may be short.
  using Body = std::function<void(const Frame&, const Value& result, int row, Range columns)>;

  Piecewise(int piece, Body body) : piece_(piece), body_(std::move(body)) {}

  void run(const Frame& frame) const override;
  bool reports() const override { return true; }

  bool can_follow(const Value& value) const { return piece_ <= kWidestPiece && value.width == inputs[0].width; }

  // Takes the counters that it needs in each row, from this one on, and returns the next.
  int take_counters(int first);

  // Computes the pieces that this part of the value that it follows completes.
  void follow(const Frame& frame, Range rows, Range columns) const;

 private:
  void compute(const Frame& frame, Range rows, Range columns) const;
  void arrive(const Frame& frame, Range rows, Range part) const;

  int piece_;
  Body body_;
  int first_counter_ = 0;
};

Value record_piecewise(Program&, std::vector<Value> inputs, int width, int piece, Piecewise::Body);

}  // namespace forerun
