// Light operations that run inside the tasks which write their input, where a stage of their own
// would cost a barrier or be left to one thread.
#pragma once

#include "program.h"

namespace forerun {

// A wider piece would keep the other threads waiting for the one that does it.
inline constexpr int kWidestPiece = 512;

// Each piece of a row of its result needs only the same columns of its inputs, or all of a narrower input.
class Piecewise : public Operation {
 public:
  explicit Piecewise(int piece) : piece_(piece) {}

  void run(const Frame& frame) const final;
  bool reports() const final { return true; }

  bool can_follow(const Value& value) const { return piece_ <= kWidestPiece && value.width == inputs[0].width; }

  // Takes the counters that it needs in each row, from this one on, and returns the next.
  int take_counters(int first);

  // Computes the pieces that these columns of its last input complete.
  void follow(const Frame& frame, Range rows, Range columns) const;

 private:
  // The columns are whole pieces, but a row's last piece may be short.
  virtual void compute(const Frame& frame, int row, Range columns) const = 0;

  void compute_and_report(const Frame& frame, Range rows, Range columns) const;
  void arrive(const Frame& frame, Range rows, Range part) const;

  int piece_;
  int first_counter_ = 0;
};

// Records an operation whose pieces are computed by body(frame, result, row, columns).
template <class Body>
Value record_piecewise(Program& program, std::vector<Value> inputs, int width, int piece, Body body) {
  struct Rowwise : Piecewise {
    Rowwise(int columns, Body&& recorded) : Piecewise(columns), call(std::move(recorded)) {}
    void compute(const Frame& frame, int row, Range columns) const override { call(frame, results[0], row, columns); }
    Body call;
  };
  const Value out = program.new_value(width, inputs[0].row_set);
  program.append_piecewise(std::make_unique<Rowwise>(piece, std::move(body)), std::move(inputs), out);
  return out;
}

}  // namespace forerun
