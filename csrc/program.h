// A forward pass as a list of operations, recorded once and replayed for any batch.
#pragma once

#include <algorithm>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernels.h"
#include "kv_layer.h"
#include "os.h"
#include "step.h"
#include "thread_pool.h"

namespace forerun {

// A float matrix of [rows][width] that exists while the program runs.
struct Value {
  int id;
  int width;
  RowSet row_set;
};

struct Range {
  int first;
  int end;

  int size() const { return end - first; }
};

// Memory that keeps its size between steps. Growing it loses the contents.
class Scratch {
 public:
  template <class T>
  T* get(size_t count) {
    if (count * sizeof(T) > region_.size()) region_ = os::Region(count * sizeof(T) * 2);
    return reinterpret_cast<T*>(region_.data());
  }

 private:
  os::Region region_;
};

inline constexpr int kFloatsPerTask = 16384;  // the least light work that repays a barrier
inline constexpr int kTasksPerThread = 4;     // with fewer, the last task of a stage keeps the others waiting

class Piecewise;

// What an operation sees of the step that is running.
struct Frame {
  const Kernels& kernels;
  ThreadPool& pool;
  const std::vector<Segment>& segments;
  const std::vector<float*>& buffers;
  const std::deque<CacheGroup>& cache_groups;
  uint8_t* states;
  size_t state_bytes;
  Scratch& scratch;                                             // the running operation's own
  const std::vector<std::vector<const Piecewise*>>& followers;  // of each value
  Arrivals& arrivals;                                           // of the followers' pieces, as [piece][counter_rows]
  int counter_rows;

  int rows(const Value& value) const;
  float* row(const Value& value, int index) const { return buffers[value.id] + size_t(index) * value.width; }

  float* state(const Segment& segment, size_t offset) const {
    return reinterpret_cast<float*>(states + segment.state.slot * state_bytes + offset);
  }

  // Says that a task has written this part of a value, and lets the operations that follow it go on.
  // Tasks that share a row must report the same rows, since they are counted together.
  void report(const Value& value, Range rows, Range columns) const;

  // Calls body(row) for each row, on several threads only if that repays a barrier.
  template <class Body>
  void for_each_row(const Value& value, const Body& body) const {
    const int count = rows(value), per_task = std::max(1, kFloatsPerTask / value.width);
    pool.run(ceil_div(count, per_task), [&](int task, int) {
      for (int row = task * per_task; row < std::min(count, (task + 1) * per_task); ++row) body(row);
    });
  }
};

struct Operation {
  virtual ~Operation() = default;
  virtual void run(const Frame& frame) const = 0;
  virtual bool is_needed(const Frame& frame) const { return frame.rows(results[0]) > 0; }
  virtual bool reports() const { return false; }  // whether it calls Frame::report for all that it writes

  std::vector<Value> inputs;
  std::vector<Value> results;
};

class Program {
 public:
  Program(const Kernels& kernels, std::shared_ptr<ThreadPool> pool) : kernels_(kernels), pool_(std::move(pool)) {}

  // An empty program that has no pages of its own, and can attend to the KV layers of this one.
  std::unique_ptr<Program> guest() const;

  const Kernels& kernels() const { return kernels_; }

  // Recording. The functions in ops/ops.h build on these.
  Value new_value(int width, RowSet row_set);
  void append(std::unique_ptr<Operation> operation, std::vector<Value> inputs, std::vector<Value> results);
  // It joins the operation that writes the last of its inputs, if that one reports what it writes.
  void append_piecewise(std::unique_ptr<Piecewise> operation, std::vector<Value> inputs, Value result);
  Value input(int width);                  // what the caller supplies for each row; a program has at most one
  KvLayer reserve_in_page(KvLayer layer);  // returns it with its group and offsets
  size_t reserve_in_state(size_t bytes);   // returns the offset in each sequence's recurrent state
  const KvLayer& kv_layer(int index) const { return kv_layers_.at(index); }
  void limit_tokens(int vocabulary) { vocabulary_ = std::min(vocabulary_, vocabulary); }
  void add_output(const Value& value);  // outputs are numbered in the order of these calls
  // `pages` has a count for each cache group. Groups are numbered in the order of their first layers.
  void finish(const std::vector<int>& pages, int states);

  // Runs one step on at most so many threads. outputs[i] receives the rows wanted for output i, segment after segment.
  void run(std::vector<Segment> segments, std::span<const float> input, const std::vector<std::span<float>>& outputs,
           int threads);
  // The seconds that each kind of operation has taken since the last call, with those of the operations that ran
  // in its tasks. The first call starts the clocks.
  std::map<std::string, double> take_profile();
  std::span<uint8_t> page(int cache_group, int index);
  std::span<uint8_t> state(int slot);

  // For an attention layer, slots are [kv_heads][n], and each row is a key and then its value.
  void read_rows(int layer, std::span<const int32_t> pages, std::span<const int32_t> slots, std::span<float> rows);
  void write_rows(int layer, std::span<const int32_t> pages, std::span<const int32_t> slots,
                  std::span<const float> rows);
  // Fills mass[kv_heads][cached] with the attention of the last cached tokens, whose Segment::queries these are.
  // It is summed over the tokens, and averaged over the query heads that share a KV head.
  void attention_mass(int layer, std::span<const int32_t> pages, int cached, std::span<const float> queries,
                      std::span<float> mass);

 private:
  // The first operation is run, and its tasks run the others.
  struct Fused {
    std::vector<std::unique_ptr<Operation>> operations;
    int counters = 0;

    const Operation& leader() const { return *operations[0]; }
  };

  void check_inputs(const std::vector<Value>& inputs) const;
  void fuse_into(size_t index, std::unique_ptr<Operation> operation, std::vector<Value> results);
  void assign_slots();
  void check(const std::vector<Segment>& segments) const;
  const KvLayer& checked_layer(int index, std::span<const int32_t> pages, size_t slots) const;
  template <class Body>
  void for_each_slot(int layer, std::span<const int32_t> pages, std::span<const int32_t> slots, size_t floats,
                     const Body& body);

  const Kernels& kernels_;
  std::shared_ptr<ThreadPool> pool_;
  std::vector<Fused> fused_;
  std::vector<double> seconds_;  // of each of those; empty until a profile is asked for
  int most_counters_ = 0;
  std::vector<Value> values_;
  std::vector<int> writer_of_;  // each value's index in fused_; the input has none
  std::vector<std::vector<const Piecewise*>> followers_;
  std::vector<Value> outputs_;
  std::optional<Value> input_;
  int vocabulary_ = INT32_MAX;
  bool finished_ = false;

  // Values whose lives do not overlap share a slot; an output has none and lives in the caller's array.
  std::vector<Value> slots_;
  std::vector<int> slot_of_;
  Scratch slot_memory_;
  Scratch scratch_;

  std::vector<KvLayer> kv_layers_;
  size_t query_floats_ = 0;
  std::deque<CacheGroup> cache_groups_;
  bool is_guest_ = false;

  size_t state_bytes_ = 0;
  int state_slots_ = 0;
  os::Region states_;
};

void require(bool condition, const char* message);  // throws std::invalid_argument

}  // namespace forerun
