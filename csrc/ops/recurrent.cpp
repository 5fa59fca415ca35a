// The two operations of a Gated DeltaNet layer that carry state from pass to pass.
//
// Both keep their latest tokens in rings indexed by position. Taking tokens back thus costs nothing:
// the next pass just starts earlier, and reads no entry at or after its first position.
#include <cmath>

#include "ops/ops.h"

namespace forerun::ops {
namespace {

constexpr int kMaxTaps = 16;
constexpr int kColumnsPerTask = 1024;
constexpr float kLengthEpsilon = 1e-6f;

// The row at which each segment starts.
std::vector<int> first_rows(const Frame& frame) {
  std::vector<int> rows{0};
  for (const Segment& segment : frame.segments) rows.push_back(rows.back() + int(segment.tokens.size()));
  return rows;
}

class Convolution : public Operation {
 public:
  Convolution(Program& program, std::vector<float> taps, int width)
      : taps_(std::move(taps)),
        count_(int(taps_.size() / width)),
        ring_(kUndoTokens + count_ - 1),
        offset_(program.reserve_in_state(sizeof(float) * ring_ * width)) {}

  void run(const Frame& frame) const override {
    const Value &x = inputs[0], &out = results[0];
    const std::vector<int> starts = first_rows(frame);
    const int pieces = ceil_div(x.width, kColumnsPerTask);
    frame.pool.run(int(frame.segments.size()) * pieces, [&](int task, int) {
      const Segment& segment = frame.segments[task / pieces];
      const int start = starts[task / pieces], rows = int(segment.tokens.size());
      const int column = task % pieces * kColumnsPerTask, n = std::min(kColumnsPerTask, x.width - column);
      const auto remembered = [&](int row) {
        return frame.state(segment, offset_) + size_t((segment.position + row) % ring_) * x.width + column;
      };
      for (int row = 0; row < rows; ++row) {
        const int count = std::min(count_, segment.position + row + 1);
        const float* window[kMaxTaps];
        for (int i = 0, source = row + 1 - count; i < count; ++i, ++source)
          window[i] = source < 0 ? remembered(source) : frame.row(x, start + source) + column;
        frame.kernels.convolve(window, taps_.data() + size_t(count_ - count) * x.width + column, x.width, count, n,
                               frame.row(out, start + row) + column);
      }
      // What a pass that starts at the settled position, or later, can look back on.
      for (int row = std::max(0, segment.state.settles - segment.position - (count_ - 1)); row < rows; ++row)
        std::copy_n(frame.row(x, start + row) + column, n, remembered(row));
    });
  }

 private:
  std::vector<float> taps_;
  int count_, ring_;
  size_t offset_;
};

// A value head's memory is its matrix, then a ring of [write, key, decay] for the unsettled tokens.
class Delta : public Operation {
 public:
  Delta(Program& program, DeltaRule rule, int value_dim)
      : rule_(std::move(rule)),
        heads_(int(rule_.key_head_of.size())),
        key_dim_(rule_.key_dim),
        value_dim_(value_dim),
        write_floats_(round_up(value_dim, kStateStrip)),
        entry_floats_(round_up(write_floats_ + key_dim_ + 1, kLanes)),
        head_floats_(matrix_floats() + kUndoTokens * entry_floats_),
        offset_(program.reserve_in_state(sizeof(float) * head_floats_ * heads_)),
        key_gain_(key_dim_, 1 / std::sqrt(float(key_dim_))),
        query_gain_(key_dim_, 1 / float(key_dim_)) {}

  void run(const Frame& frame) const override {
    const std::vector<int> starts = first_rows(frame);
    size_t longest = 0;
    for (const Segment& segment : frame.segments) longest = std::max(longest, segment.tokens.size());
    const size_t floats = key_dim_ * kStateStrip + longest * row_floats(), tokens = longest + kUndoTokens;
    float* memory = frame.scratch.get<float>(floats * frame.pool.size());
    std::vector<DeltaToken> descriptions(tokens * frame.pool.size());
    frame.pool.run(int(frame.segments.size()) * heads_, [&](int task, int thread) {
      run_head(frame, frame.segments[task / heads_], starts[task / heads_], task % heads_, memory + thread * floats,
               &descriptions[thread * tokens]);
    });
  }

 private:
  size_t matrix_floats() const { return size_t(key_dim_) * write_floats_; }
  size_t row_floats() const { return entry_floats_ + round_up(key_dim_, kLanes); }  // an entry and a query

  void run_head(const Frame& frame, const Segment& segment, int start, int head, float* spare,
                DeltaToken* tokens) const {
    const int settled = segment.state.settled, settles = segment.state.settles, rows = int(segment.tokens.size());
    if (rows == 0 && settles == settled) return;
    float* const state = frame.state(segment, offset_) + head * head_floats_;
    const auto logged = [&](int position) { return state + matrix_floats() + position % kUndoTokens * entry_floats_; };
    const auto fresh = [&](int row) { return spare + key_dim_ * kStateStrip + row * row_floats(); };
    if (settled == 0) std::fill_n(state, matrix_floats(), 0.f);

    int count = 0;
    for (int position = settled; position < segment.position; ++position) {
      float* entry = logged(position);
      tokens[count++] = {entry + write_floats_, entry, entry[write_floats_ + key_dim_], 0, nullptr, nullptr};
    }
    for (int row = 0; row < rows; ++row) tokens[count++] = prepare(frame, start + row, head, fresh(row));
    frame.kernels.delta_rule({state, spare, key_dim_, value_dim_, tokens, count, settles - settled});
    for (int row = std::max(0, settles - segment.position); row < rows; ++row)
      std::copy_n(fresh(row), entry_floats_, logged(segment.position + row));
  }

  DeltaToken prepare(const Frame& frame, int row, int head, float* entry) const {
    const float* x = frame.row(inputs[0], row);
    const int key_width = rule_.key_heads * key_dim_, key_column = rule_.key_head_of[head] * key_dim_;
    float *const key = entry + write_floats_, *const query = entry + entry_floats_;
    // With these gains, an RMS norm gives the key a length of 1 and the query one of key_dim^-1/2.
    frame.kernels.rms_norm(x + key_column, query_gain_.data(), key_dim_, kLengthEpsilon / key_dim_, query);
    frame.kernels.rms_norm(x + key_width + key_column, key_gain_.data(), key_dim_, kLengthEpsilon / key_dim_, key);
    std::fill(std::copy_n(x + 2 * key_width + head * value_dim_, value_dim_, entry), key, 0.f);

    const double logit = frame.row(inputs[1], row)[head] + rule_.step_bias[head];
    const double step = logit > 20 ? logit : std::log1p(std::exp(logit));
    const float decay = key[key_dim_] = float(std::exp(rule_.rate[head] * step));
    const float strength = float(1 / (1 + std::exp(-double(frame.row(inputs[2], row)[head]))));
    return {key, entry, decay, strength, query, frame.row(results[0], row) + head * value_dim_};
  }

  DeltaRule rule_;
  int heads_, key_dim_, value_dim_, write_floats_;
  size_t entry_floats_, head_floats_, offset_;
  std::vector<float> key_gain_, query_gain_;
};

}  // namespace

Value convolve(Program& program, Value x, std::vector<float> taps) {
  require(x.row_set == kAllRows, "a convolution needs every row");
  require(!taps.empty() && taps.size() % x.width == 0 && taps.size() / x.width <= kMaxTaps, "the taps do not fit");
  const Value out = program.new_value(x.width, kAllRows);
  program.append(std::make_unique<Convolution>(program, std::move(taps), x.width), {x}, {out});
  return out;
}

Value delta_rule(Program& program, Value qkv, Value step_logits, Value strength_logits, DeltaRule rule) {
  const int heads = step_logits.width;
  require((qkv.row_set | step_logits.row_set | strength_logits.row_set) == kAllRows, "a delta rule needs every row");
  require(strength_logits.width == heads && rule.key_head_of.size() == size_t(heads) &&
              rule.rate.size() == size_t(heads) && rule.step_bias.size() == size_t(heads),
          "each value head needs its gates");
  for (int key_head : rule.key_head_of) require(key_head >= 0 && key_head < rule.key_heads, "a key head is missing");
  const int64_t value_width = qkv.width - 2 * int64_t(rule.key_heads) * rule.key_dim;
  require(rule.key_dim > 0 && value_width > 0 && value_width % heads == 0, "the heads do not divide the rows");
  const Value out = program.new_value(int(value_width), kAllRows);
  program.append(std::make_unique<Delta>(program, std::move(rule), out.width / heads),
                 {qkv, step_logits, strength_logits}, {out});
  return out;
}

}  // namespace forerun::ops
