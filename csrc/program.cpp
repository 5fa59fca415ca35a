#include "program.h"

#include <cxxabi.h>

#include <chrono>
#include <cstdlib>
#include <stdexcept>
#include <typeinfo>
#include <utility>

#include "piecewise.h"

namespace forerun {
namespace {

constexpr int kNoSlot = -1;
constexpr int kNoWriter = -1;
constexpr int kMaxOutputs = 8 * sizeof(RowSet) - 1;

std::string kind_of(const Operation& operation) {
  char* demangled = abi::__cxa_demangle(typeid(operation).name(), nullptr, nullptr, nullptr);
  const std::string name = demangled ? demangled : typeid(operation).name();
  std::free(demangled);
  return name.substr(name.rfind(':') + 1);
}

void check_table(const PageTable& table, const CacheGroup& group, size_t rows) {
  require(table.cached >= 0, "a segment cannot start before zero");
  require(table.cached + rows <= table.pages.size() * kPageTokens, "a segment has too few pages");
  const size_t first_visible = std::max(0, table.cached + 1 - group.window) / kPageTokens;
  for (size_t i = 0; i < table.pages.size(); ++i) {
    const int32_t page = table.pages[i];
    require((page >= 0 && page < group.pages) || (page == kNoPage && i < first_visible), "a page is out of range");
  }
}

}  // namespace

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

int Frame::rows(const Value& value) const {
  int total = 0;
  for (const Segment& segment : segments) total += rows_of(segment, value.row_set);
  return total;
}

std::unique_ptr<Program> Program::guest() const {
  require(finished_, "the program is not finished");
  auto guest = std::make_unique<Program>(kernels_, pool_);
  guest->kv_layers_ = kv_layers_;
  guest->cache_groups_ = cache_groups_;
  guest->is_guest_ = true;
  return guest;
}

Value Program::new_value(int width, RowSet row_set) {
  require(!finished_, "the program is already finished");
  require(width > 0, "a value needs a width");
  writer_of_.push_back(kNoWriter);
  followers_.emplace_back();
  return values_.emplace_back(Value{int(values_.size()), width, row_set});
}

void Program::check_inputs(const std::vector<Value>& inputs) const {
  for (const Value& input : inputs)
    require(size_t(input.id) < values_.size() && values_[input.id].width == input.width &&
                values_[input.id].row_set == input.row_set,
            "the value belongs to another program");
}

void Program::fuse_into(size_t index, std::unique_ptr<Operation> operation, std::vector<Value> results) {
  if (index == fused_.size()) fused_.emplace_back();
  for (const Value& result : results) writer_of_[result.id] = int(index);
  operation->results = std::move(results);
  fused_[index].operations.push_back(std::move(operation));
}

void Program::append(std::unique_ptr<Operation> operation, std::vector<Value> inputs, std::vector<Value> results) {
  check_inputs(inputs);
  operation->inputs = std::move(inputs);
  fuse_into(fused_.size(), std::move(operation), std::move(results));
}

void Program::append_piecewise(std::unique_ptr<Piecewise> operation, std::vector<Value> inputs, Value result) {
  check_inputs(inputs);
  const auto writer_of = [&](const Value& value) { return writer_of_[value.id]; };
  const Value last = std::ranges::max(inputs, {}, writer_of);
  const int writer = writer_of(last);
  const bool others_are_ready = std::ranges::count(inputs, writer, writer_of) == 1;
  operation->inputs = std::move(inputs);
  const bool is_reported = writer != kNoWriter && fused_[writer].leader().reports();
  if (!is_reported || !others_are_ready || !operation->can_follow(last))
    return fuse_into(fused_.size(), std::move(operation), {result});

  followers_[last.id].push_back(operation.get());
  fused_[writer].counters = operation->take_counters(fused_[writer].counters);
  most_counters_ = std::max(most_counters_, fused_[writer].counters);
  fuse_into(writer, std::move(operation), {result});
}

Value Program::input(int width) {
  require(!input_, "a program has one input");
  return *(input_ = new_value(width, kAllRows));
}

size_t Program::reserve_in_state(size_t bytes) {
  constexpr size_t kLine = 64;
  return std::exchange(state_bytes_, state_bytes_ + (bytes + kLine - 1) / kLine * kLine);
}

KvLayer Program::reserve_in_page(KvLayer layer) {
  using enum WeightType;
  require(!is_guest_, "a guest has no pages of its own");
  require(layer.type == F16 || layer.type == F32 || layer.type == Q8_0, "the cache holds F16, F32 or Q8_0");
  layer.cache_group = std::ranges::find(cache_groups_, layer.window, &CacheGroup::window) - cache_groups_.begin();
  if (layer.cache_group == cache_groups_.size()) cache_groups_.emplace_back().window = layer.window;
  CacheGroup& group = cache_groups_[layer.cache_group];
  layer.offset = std::exchange(group.page_bytes, group.page_bytes + layer.kv_heads * layer.head_bytes());
  layer.first_query = std::exchange(query_floats_, query_floats_ + layer.heads * layer.key_dim);
  return kv_layers_.emplace_back(layer);
}

void Program::add_output(const Value& value) {
  require(outputs_.size() < kMaxOutputs && value.row_set == RowSet(1) << outputs_.size(),
          "an output must have exactly the rows that are wanted for it");
  outputs_.push_back(value);
}

void Program::finish(const std::vector<int>& pages, int states) {
  require(!finished_ && states >= 0, "a program is finished once");
  require(pages.size() == (is_guest_ ? 0 : cache_groups_.size()) &&
              std::ranges::all_of(pages, [](int count) { return count >= 0; }),
          "each cache group needs a number of pages");
  finished_ = true;
  assign_slots();
  // At a stride that is a multiple of a cache's way size, a head's pages would evict each other.
  constexpr size_t kStagger = 16384;
  for (size_t i = 0; i < pages.size(); ++i) {
    CacheGroup& group = cache_groups_[i];
    if (group.page_bytes % (2 * kStagger) == 0) group.page_bytes += kStagger;
    group.pages = pages[i];
    group.memory = std::make_shared<os::Region>(group.page_bytes * (size_t(group.pages) + 1));
  }
  state_slots_ = states;
  states_ = os::Region(state_bytes_ * states);
}

std::span<uint8_t> Program::page(int cache_group, int index) {
  const CacheGroup& group = cache_groups_.at(cache_group);
  require(index >= 0 && index < group.pages, "a page is out of range");
  return {group.memory->data() + index * group.page_bytes, group.page_bytes};
}

std::span<uint8_t> Program::state(int slot) {
  require(slot >= 0 && slot < state_slots_, "a state is out of range");
  return {states_.data() + slot * state_bytes_, state_bytes_};
}

void Program::assign_slots() {
  std::vector<size_t> last_use(values_.size());
  std::vector<std::vector<Value>> written(fused_.size());
  for (size_t i = 0; i < fused_.size(); ++i)
    for (const auto& operation : fused_[i].operations) {
      for (const Value& value : operation->inputs) last_use[value.id] = i;
      for (const Value& value : operation->results) last_use[value.id] = i;
      written[i].insert(written[i].end(), operation->results.begin(), operation->results.end());
    }
  slot_of_.assign(values_.size(), kNoSlot);
  for (size_t i = 0; i < fused_.size(); ++i)
    for (const Value& value : written[i]) {
      if (std::ranges::any_of(outputs_, [&](const Value& output) { return output.id == value.id; })) continue;
      auto slot = std::ranges::find_if(slots_, [&](const Value& holder) {
        return last_use[holder.id] < i && holder.width == value.width && holder.row_set == value.row_set;
      });
      if (slot == slots_.end()) slot = slots_.emplace(slot);
      *slot = value;
      slot_of_[value.id] = int(slot - slots_.begin());
    }
}

void Program::check(const std::vector<Segment>& segments) const {
  require(finished_, "the program is not finished");
  for (const Segment& segment : segments) {
    const size_t rows = segment.tokens.size();
    require(segment.position >= 0, "a segment cannot start before zero");
    require(segment.tables.size() == cache_groups_.size(), "a segment needs a page table for each cache group");
    for (size_t i = 0; i < cache_groups_.size(); ++i) check_table(segment.tables[i], cache_groups_[i], rows);
    require(segment.queries.empty() || segment.queries.size() == rows * query_floats_,
            "the queries have the wrong size");
    require(segment.wanted.size() == outputs_.size(), "a segment must say what it wants of each output");
    for (int32_t token : segment.tokens) require(token >= 0 && token < vocabulary_, "a token id is out of range");
    for (int wanted : segment.wanted) require(wanted >= 0 && size_t(wanted) <= rows, "a segment wants rows it lacks");
    if (state_bytes_ > 0) {
      const auto [slot, settled, settles] = segment.state;
      const int end = segment.position + int(rows);
      require(slot >= 0 && slot < state_slots_, "a state is out of range");
      require(0 <= settled && settled <= segment.position && segment.position - settled <= kUndoTokens &&
                  settled <= settles && settles <= end && end - settles <= kUndoTokens,
              "a state cannot keep that many tokens unsettled");
    }
  }
}

void Program::run(std::vector<Segment> segments, std::span<const float> input,
                  const std::vector<std::span<float>>& outputs, int threads) {
  check(segments);
  // Attention reads whole chunks, and gives a weight of zero to what is behind the window. That would not hide a NaN.
  for (Segment& segment : segments)
    for (size_t i = 0; i < cache_groups_.size(); ++i)
      std::ranges::replace(segment.tables[i].pages, kNoPage, cache_groups_[i].pages);
  require(outputs.size() == outputs_.size(), "each output needs an array");
  const std::lock_guard lock(pool_->owner());
  pool_->set_active(threads);
  const os::FlushDenormals mode;
  std::vector<float*> buffers(values_.size());
  int rows = 0;
  for (const Segment& segment : segments) rows += rows_of(segment, kAllRows);
  const int counter_rows = round_up(rows, kLanes);  // so that in decoding, each piece has a cache line to count in
  Arrivals arrivals(size_t(most_counters_) * counter_rows);
  const Frame frame{kernels_,     *pool_,   segments,   buffers,  cache_groups_, states_.data(),
                    state_bytes_, scratch_, followers_, arrivals, counter_rows};

  std::vector<size_t> offsets{0};
  for (const Value& slot : slots_)
    offsets.push_back(offsets.back() + size_t(frame.rows(slot)) * round_up(slot.width, kLanes));
  float* memory = slot_memory_.get<float>(offsets.back());
  for (size_t id = 0; id < values_.size(); ++id)
    if (slot_of_[id] != kNoSlot) buffers[id] = memory + offsets[slot_of_[id]];
  for (size_t i = 0; i < outputs.size(); ++i) {
    require(outputs[i].size() == size_t(frame.rows(outputs_[i])) * outputs_[i].width, "an output has the wrong size");
    buffers[outputs_[i].id] = outputs[i].data();
  }
  require(input.size() == (input_ ? size_t(frame.rows(*input_)) * input_->width : 0), "the input has the wrong size");
  if (input_) buffers[input_->id] = const_cast<float*>(input.data());  // operations write only to their results

  using Clock = std::chrono::steady_clock;
  for (size_t i = 0; i < fused_.size(); ++i) {
    const auto started = seconds_.empty() ? Clock::time_point() : Clock::now();
    if (fused_[i].leader().is_needed(frame)) fused_[i].leader().run(frame);
    if (!seconds_.empty()) seconds_[i] += std::chrono::duration<double>(Clock::now() - started).count();
  }
}

std::map<std::string, double> Program::take_profile() {
  require(finished_, "the program is not finished");
  const std::lock_guard lock(pool_->owner());
  std::map<std::string, double> by_kind;
  for (size_t i = 0; i < seconds_.size(); ++i) by_kind[kind_of(fused_[i].leader())] += seconds_[i];
  seconds_.assign(fused_.size(), 0);
  return by_kind;
}

}  // namespace forerun
