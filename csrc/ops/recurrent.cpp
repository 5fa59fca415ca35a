// The operations that carry state from pass to pass: a causal convolution, the delta rule and the selective scan.
//
// All keep their latest tokens in rings indexed by position. Taking tokens back thus costs nothing:
// the next pass just starts earlier, and reads no entry at or after its first position.
#include <cmath>

#include "ops/ops.h"

namespace forerun::ops {
namespace {

constexpr int kMaxTaps = 16;
constexpr int kColumnsPerTask = 1024;
constexpr int kRowsPerTask = 32;
static_assert(kRowsPerTask >= kMaxTaps, "only a segment's first task may read a convolution's ring");
constexpr float kLengthEpsilon = 1e-6f;

// The row at which each segment starts.
std::vector<int> first_rows(const Frame& frame) {
  std::vector<int> rows{0};
  for (const Segment& segment : frame.segments) rows.push_back(rows.back() + int(segment.tokens.size()));
  return rows;
}

size_t longest_segment(const Frame& frame) {
  size_t longest = 0;
  for (const Segment& segment : frame.segments) longest = std::max(longest, segment.tokens.size());
  return longest;
}

// Some of one segment's rows.
struct RowBlock {
  const Segment& segment;
  int start;       // the segment's first row in the step
  int first, end;  // in the segment
};

std::vector<RowBlock> row_blocks(const Frame& frame) {
  std::vector<RowBlock> blocks;
  int start = 0;
  for (const Segment& segment : frame.segments) {
    const int rows = int(segment.tokens.size());
    for (int first = 0; first < rows; first += kRowsPerTask)
      blocks.push_back({segment, start, first, std::min(rows, first + kRowsPerTask)});
    start += rows;
  }
  return blocks;
}

class Convolution : public Operation {
 public:
  Convolution(Program& program, std::vector<float> taps, std::vector<float> bias, bool silu, int width)
      : taps_(std::move(taps)),
        bias_(std::move(bias)),
        silu_(silu),
        count_(int(taps_.size() / width)),
        ring_(kUndoTokens + count_ - 1),
        offset_(program.reserve_in_state(sizeof(float) * ring_ * width)) {}

  void run(const Frame& frame) const override {
    const std::vector<RowBlock> blocks = row_blocks(frame);
    const int pieces = ceil_div(inputs[0].width, kColumnsPerTask);
    frame.pool.run(int(blocks.size()) * pieces,
                   [&](int task, int) { run_piece(frame, blocks[task / pieces], task % pieces * kColumnsPerTask); });
  }

 private:
  void run_piece(const Frame& frame, const RowBlock& block, int column) const {
    const Value &x = inputs[0], &out = results[0];
    const Segment& segment = block.segment;
    const int n = std::min(kColumnsPerTask, x.width - column);
    const float* bias = bias_.empty() ? nullptr : bias_.data() + column;
    const auto remembered = [&](int row) {
      return frame.state(segment, offset_) + size_t((segment.position + row) % ring_) * x.width + column;
    };
    for (int row = block.first; row < block.end; ++row) {
      const int count = std::min(count_, segment.position + row + 1);
      const float* window[kMaxTaps];
      for (int i = 0, source = row + 1 - count; i < count; ++i, ++source)
        window[i] = source < 0 ? remembered(source) : frame.row(x, block.start + source) + column;
      frame.kernels.convolve(window, taps_.data() + size_t(count_ - count) * x.width + column, x.width, count, bias,
                             silu_, n, frame.row(out, block.start + row) + column);
    }
    if (block.first > 0) return;
    // What a pass that starts at the settled position, or later, can look back on.
    const int rows = int(segment.tokens.size());
    for (int row = std::max(0, segment.state.settles - segment.position - (count_ - 1)); row < rows; ++row)
      std::copy_n(frame.row(x, block.start + row) + column, n, remembered(row));
  }

  std::vector<float> taps_, bias_;
  bool silu_;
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

  bool reports() const override { return true; }

  void run(const Frame& frame) const override {
    const std::vector<int> starts = first_rows(frame);
    const size_t longest = longest_segment(frame);
    const size_t floats = key_dim_ * kStateStrip + longest * row_floats(), tokens = longest + kUndoTokens;
    float* memory = frame.scratch.get<float>(floats * frame.pool.size());
    const auto descriptions = std::make_unique_for_overwrite<DeltaToken[]>(tokens * frame.pool.size());
    // A head's columns are cut only to occupy idle threads, since each piece prepares the keys again.
    const int heads = int(frame.segments.size()) * heads_, strips = write_floats_ / kStateStrip;
    const int width = kStateStrip * ceil_div(strips, ceil_div(frame.pool.active(), heads));
    const int pieces = ceil_div(value_dim_, width);
    Arrivals arrivals(heads);
    const auto run_task = [&](int task, int thread) {
      const int head = task / pieces, column = task % pieces * width;
      const Piece piece{frame.segments[head / heads_], starts[head / heads_], head % heads_, column,
                        std::min(width, value_dim_ - column)};
      run_piece(frame, piece, memory + thread * floats, &descriptions[thread * tokens],
                [&] { return arrivals.is_last(head, pieces); });
      const int first = piece.head * value_dim_ + column, rows = int(piece.segment.tokens.size());
      frame.report(results[0], {piece.start, piece.start + rows}, {first, first + piece.columns});
    };
    frame.pool.run(heads * pieces, run_task, sizeof(float) * heads * matrix_floats());
  }

 private:
  // Some columns of one head of one segment.
  struct Piece {
    const Segment& segment;
    int start;  // the segment's first row in the step
    int head;
    int column;
    int columns;
  };

  size_t matrix_floats() const { return size_t(key_dim_) * write_floats_; }
  size_t row_floats() const { return entry_floats_ + round_up(key_dim_, kLanes); }  // an entry and a query

  template <class IsLast>
  void run_piece(const Frame& frame, const Piece& piece, float* spare, DeltaToken* tokens,
                 const IsLast& is_last) const {
    const Segment& segment = piece.segment;
    const int settled = segment.state.settled, settles = segment.state.settles, rows = int(segment.tokens.size());
    if (rows == 0 && settles == settled) return;
    float* const state = frame.state(segment, offset_) + piece.head * head_floats_;
    float* const strips = state + piece.column * key_dim_;
    const int padded = round_up(piece.columns, kStateStrip);
    const auto logged = [&](int position) { return state + matrix_floats() + position % kUndoTokens * entry_floats_; };
    const auto fresh = [&](int row) { return spare + key_dim_ * kStateStrip + row * row_floats(); };
    if (settled == 0) std::fill_n(strips, padded * key_dim_, 0.f);

    int count = 0;
    for (int position = settled; position < segment.position; ++position) {
      float* entry = logged(position);
      tokens[count++] = {
          entry + write_floats_, entry + piece.column, entry[write_floats_ + key_dim_], 0, nullptr, nullptr};
    }
    for (int row = 0; row < rows; ++row) {
      DeltaToken& token = tokens[count++] = prepare(frame, piece.start + row, piece.head, fresh(row));
      token.write += piece.column;
      token.out += piece.column;
    }
    frame.kernels.delta_rule({strips, spare, key_dim_, piece.columns, tokens, count, settles - settled});

    const auto log = [&](int first, int floats) {
      for (int row = std::max(0, settles - segment.position); row < rows; ++row)
        std::copy_n(fresh(row) + first, floats, logged(segment.position + row) + first);
    };
    log(piece.column, padded);
    if (is_last()) log(write_floats_, key_dim_ + 1);  // until then, other pieces may be reading the old keys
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

// The state is each head's matrix as it was at the start of the settled position's chunk. For the tokens since,
// each head has a ring of [value, step, decay], and all share a ring of keys.
class Scan : public Operation {
 public:
  Scan(Program& program, SelectiveScan scan, int value_dim)
      : scan_(std::move(scan)),
        heads_(int(scan_.rate.size())),
        key_width_(scan_.groups * scan_.key_dim),
        value_dim_(value_dim),
        matrix_floats_(size_t(scan_.key_dim) * round_up(value_dim, kStateStrip)),
        entry_floats_(value_dim + 2),
        matrices_(program.reserve_in_state(sizeof(float) * heads_ * matrix_floats_)),
        entries_(program.reserve_in_state(sizeof(float) * heads_ * kRing * entry_floats_)),
        keys_(program.reserve_in_state(sizeof(float) * kRing * key_width_)) {}

  void run(const Frame& frame) const override {
    const std::vector<int> starts = first_rows(frame);
    const std::vector<RowBlock> blocks = row_blocks(frame);
    const size_t strip_floats = size_t(scan_.key_dim) * kStateStrip, tokens = longest_segment(frame) + kRing;
    float* const spares = frame.scratch.get<float>(strip_floats * frame.pool.size() + score_offset(starts.back(), 0));
    float* const scores = spares + strip_floats * frame.pool.size();
    const auto descriptions = std::make_unique_for_overwrite<ScanToken[]>(tokens * frame.pool.size());

    frame.pool.run(int(blocks.size()), [&](int task, int) { score(frame, blocks[task], scores); });
    frame.pool.run(int(frame.segments.size()) * heads_, [&](int task, int thread) {
      run_head(frame, frame.segments[task / heads_], starts[task / heads_], task % heads_, scores,
               spares + thread * strip_floats, &descriptions[thread * tokens]);
    });
    for (size_t i = 0; i < frame.segments.size(); ++i) {
      const Segment& segment = frame.segments[i];
      for (int position = first_to_log(segment); position < end_of(segment); ++position)
        std::copy_n(keys_at(frame, segment, starts[i], position), key_width_, logged_keys(frame, segment, position));
    }
  }

 private:
  static constexpr int kRing = kScanChunk + kUndoTokens;

  static int chunk_start(int position) { return position / kScanChunk * kScanChunk; }
  static int end_of(const Segment& segment) { return segment.position + int(segment.tokens.size()); }
  static int first_to_log(const Segment& segment) {
    return std::max(segment.position, chunk_start(segment.state.settles));
  }

  size_t score_offset(size_t row, int group) const { return (row * scan_.groups + group) * kScanChunk; }

  float* logged_keys(const Frame& frame, const Segment& segment, int position) const {
    return frame.state(segment, keys_) + position % kRing * key_width_;
  }

  // Those of all groups. In a new token's row, its queries follow.
  const float* keys_at(const Frame& frame, const Segment& segment, int start, int position) const {
    if (position < segment.position) return logged_keys(frame, segment, position);
    return frame.row(inputs[0], start + position - segment.position) + results[0].width;
  }

  // Each query times the keys of its chunk so far, which all the heads of a group share.
  void score(const Frame& frame, const RowBlock& block, float* scores) const {
    for (int row = block.first; row < block.end; ++row) {
      const int position = block.segment.position + row;
      const float* queries = keys_at(frame, block.segment, block.start, position) + key_width_;
      for (int seen = chunk_start(position); seen <= position; ++seen) {
        const float* keys = keys_at(frame, block.segment, block.start, seen);
        for (int group = 0, column = 0; group < scan_.groups; ++group, column += scan_.key_dim)
          scores[score_offset(block.start + row, group) + seen % kScanChunk] =
              frame.kernels.dot_product(queries + column, keys + column, scan_.key_dim);
      }
    }
  }

  void run_head(const Frame& frame, const Segment& segment, int start, int head, const float* scores, float* spare,
                ScanToken* tokens) const {
    const int first = chunk_start(segment.state.settled), end = end_of(segment);
    const int group = head / (heads_ / scan_.groups), column = head * value_dim_;
    float* const state = frame.state(segment, matrices_) + head * matrix_floats_;
    const auto logged = [&](int position) {
      return frame.state(segment, entries_) + (head * kRing + position % kRing) * entry_floats_;
    };
    if (segment.state.settled == 0) std::fill_n(state, matrix_floats_, 0.f);

    for (int position = first; position < end; ++position) {
      const float* key = keys_at(frame, segment, start, position) + group * scan_.key_dim;
      if (position < segment.position) {
        const float* entry = logged(position);
        tokens[position - first] = {key, entry, entry[value_dim_], entry[value_dim_ + 1], nullptr, nullptr, nullptr};
        continue;
      }
      const int row = start + position - segment.position;
      const float logit = frame.row(inputs[1], row)[head] + scan_.step_bias[head];
      const float step = logit > 20 ? logit : std::log1p(std::exp(logit));
      tokens[position - first] = {.key = key,
                                  .value = frame.row(inputs[0], row) + column,
                                  .step = step,
                                  .decay = std::exp(scan_.rate[head] * step),
                                  .query = key + key_width_,
                                  .scores = scores + score_offset(row, group),
                                  .out = frame.row(results[0], row) + column};
    }
    frame.kernels.selective_scan({state, spare, scan_.key_dim, value_dim_, scan_.skip[head], tokens, end - first,
                                  segment.position - first, segment.state.settles - first});
    for (int position = first_to_log(segment); position < end; ++position) {
      const ScanToken& token = tokens[position - first];
      float* const gates = std::copy_n(token.value, value_dim_, logged(position));
      gates[0] = token.step;
      gates[1] = token.decay;
    }
  }

  SelectiveScan scan_;
  int heads_, key_width_, value_dim_;
  size_t matrix_floats_, entry_floats_;
  size_t matrices_, entries_, keys_;  // offsets in a sequence's state
};

}  // namespace

Value convolve(Program& program, Value x, std::vector<float> taps, std::vector<float> bias, bool silu) {
  require(x.row_set == kAllRows, "a convolution needs every row");
  require(!taps.empty() && taps.size() % x.width == 0 && taps.size() / x.width <= kMaxTaps, "the taps do not fit");
  require(bias.empty() || bias.size() == size_t(x.width), "the bias does not fit");
  const Value out = program.new_value(x.width, kAllRows);
  program.append(std::make_unique<Convolution>(program, std::move(taps), std::move(bias), silu, x.width), {x}, {out});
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

Value selective_scan(Program& program, Value vkq, Value step_logits, SelectiveScan scan) {
  const size_t heads = step_logits.width;
  require((vkq.row_set | step_logits.row_set) == kAllRows, "a scan needs every row");
  require(scan.rate.size() == heads && scan.step_bias.size() == heads && scan.skip.size() == heads,
          "each head needs its gates");
  require(scan.groups > 0 && heads % scan.groups == 0, "the groups do not divide the heads");
  const int64_t value_width = vkq.width - 2 * int64_t(scan.groups) * scan.key_dim;
  require(scan.key_dim > 0 && value_width > 0 && value_width % heads == 0, "the heads do not divide the rows");
  const Value out = program.new_value(int(value_width), kAllRows);
  program.append(std::make_unique<Scan>(program, std::move(scan), out.width / step_logits.width), {vkq, step_logits},
                 {out});
  return out;
}

}  // namespace forerun::ops
