// A mixture of experts. The (row, expert) pairs are sorted by expert, so that each expert's weights
// are read once; each pair has its own result, and a row adds its results in its routing order.
#include <cmath>
#include <numeric>
#include <utility>

#include "ops/ops.h"

namespace forerun::ops {
namespace {

constexpr int kMaxExperts = 1024;

struct Choice {
  int expert;
  float weight;
};

// Takes the highest score that is still open, and the lowest index among equals.
int take_best(const float* scores, bool* open, int n) {
  int best = -1;
  for (int i = 0; i < n; ++i)
    if (open[i] && (best < 0 || scores[i] > scores[best])) best = i;
  open[best] = false;
  return best;
}

// Opens the experts of the groups whose two best scores add up highest.
void open_best_groups(const Routing& routing, const float* scores, int experts, bool* open) {
  const int size = experts / routing.groups;
  float group_scores[kMaxExperts] = {};
  std::fill_n(open, experts, true);
  for (int group = 0; group < routing.groups; ++group)
    for (int rank = 0; rank < std::min(2, size); ++rank)
      group_scores[group] += scores[group * size + take_best(scores + group * size, open + group * size, size)];
  bool dropped[kMaxExperts];
  std::fill_n(dropped, routing.groups, true);
  for (int kept = 0; kept < routing.kept_groups; ++kept) take_best(group_scores, dropped, routing.groups);
  for (int expert = 0; expert < experts; ++expert) open[expert] = !dropped[expert / size];
}

void route(const Kernels& kernels, const Routing& routing, const float* logits, int experts, Choice* choices) {
  float scores[kMaxExperts], biased[kMaxExperts];
  if (routing.sigmoid) {
    for (int i = 0; i < experts; ++i) scores[i] = float(1 / (1 + std::exp(-double(logits[i]))));
  } else {
    const float total = kernels.exp_sum(logits, experts, kernels.max(logits, experts), 1, scores);
    for (int i = 0; i < experts; ++i) scores[i] /= total;
  }
  for (int i = 0; i < experts; ++i) biased[i] = scores[i] + (routing.bias.empty() ? 0 : routing.bias[i]);
  bool open[kMaxExperts];
  open_best_groups(routing, biased, experts, open);
  float total = 1e-20f;
  for (int i = 0; i < routing.active; ++i) {
    const int expert = take_best(biased, open, experts);
    choices[i] = {expert, scores[expert]};
    total += scores[expert];
  }
  for (int i = 0; i < routing.active; ++i) {
    choices[i].weight = (routing.normalize ? choices[i].weight / total : choices[i].weight) * routing.scale;
    if (!routing.expert_scales.empty()) choices[i].weight *= routing.expert_scales[choices[i].expert];
  }
}

const float* bias_from(const Projection& projection, int column) {
  return projection.bias.empty() ? nullptr : projection.bias.data() + column;
}

// Consecutive sorted pairs of one expert.
struct Run {
  int expert;
  int first;
  int count;
};

class Experts : public Operation {
 public:
  Experts(std::vector<Expert> experts, Routing routing, Gating gating)
      : experts_(std::move(experts)), routing_(std::move(routing)), gating_(gating) {
    for (const Expert& expert : experts_)
      for (const Projection* projection : {&expert.gate, &expert.up, &expert.down})
        fewest_channels_ = std::max(fewest_channels_, projection->matrix->format().slice);
  }

  void run(const Frame& frame) const override {
    const Value &x = inputs[0], &logits = inputs[1], &out = results[0];
    const Expert& any = experts_[0];
    const int active = routing_.active, pairs = frame.rows(x) * active, inner = any.gate.matrix->channels();
    std::vector<Choice> choices(pairs);
    frame.for_each_row(x, [&](int row) {
      route(frame.kernels, routing_, frame.row(logits, row), logits.width, &choices[row * active]);
    });
    std::vector<int> places(pairs);
    const std::vector<Run> runs = sort_by_expert(choices, places);
    // Identity experts are numbered last, so their pairs come after these.
    const int computed = runs.empty() ? 0 : runs.back().first + runs.back().count;

    const size_t x_floats = activation_bytes(pairs, x.width) / sizeof(float);
    const size_t hidden_floats = activation_bytes(pairs, inner) / sizeof(float);
    float* memory = frame.scratch.get<float>(2 * x_floats + 2 * hidden_floats + size_t(pairs) * out.width);
    const auto take = [&](size_t floats) { return std::exchange(memory, memory + floats); };
    const auto layout = [&](size_t floats) { return Activations{reinterpret_cast<uint8_t*>(take(floats)), pairs}; };
    const bool alike = any.gate.matrix->format().prepare_row == any.up.matrix->format().prepare_row;
    const Activations gate_x = layout(x_floats), up_x = alike ? gate_x : layout(x_floats),
                      down_x = layout(hidden_floats);
    float *const hidden = take(hidden_floats), *const outputs = take(size_t(pairs) * out.width);

    // Calls body(index of the run, slice, its columns, the slices of a run) for each slice of each run's matrix.
    const auto for_each_slice = [&](const Matrix& shape, size_t expert_bytes, const auto& body) {
      const int tasks = int(runs.size()) * shape.strips();
      const int width = std::max(fewest_channels_, slice_width(shape.format(), tasks, frame.pool.active()));
      const int slices = ceil_div(shape.channels(), width);
      const auto run_task = [&](int task, int) {
        const int column = task % slices * width;
        body(task / slices, Slice{column, width}, std::min(width, shape.channels() - column), slices);
      };
      frame.pool.run(int(runs.size()) * slices, run_task, runs.size() * expert_bytes);
    };

    // A lone row is laid out once, for all of its experts.
    const bool is_alone = pairs == active;
    frame.for_each_row(x, [&](int row) {
      for (int i = 0; i < (is_alone ? 1 : active); ++i) {
        const int place = is_alone ? 0 : places[row * active + i];
        if (place >= computed) continue;
        any.gate.matrix->format().prepare_row(frame.row(x, row), x.width, gate_x, place);
        if (!alike) any.up.matrix->format().prepare_row(frame.row(x, row), x.width, up_x, place);
      }
    });
    Arrivals arrivals(runs.size());
    const size_t gated_bytes = any.gate.matrix->bytes() + any.up.matrix->bytes();
    for_each_slice(*any.gate.matrix, gated_bytes, [&](int index, Slice slice, int n, int slices) {
      alignas(64) float gate[kTaskRows * kMaxStrip], up[kTaskRows * kMaxStrip];
      const Run& run = runs[index];
      const int stride = any.gate.matrix->format().strip;
      const auto project = [&](const Projection& projection, const Activations& rows, float* sums) {
        projection.matrix->multiply(slice, rows, is_alone ? 0 : run.first, run.count, sums);
        if (const float* bias = bias_from(projection, slice.first))
          frame.kernels.store_strip(sums, run.count, n, bias, nullptr, sums, stride);
      };
      project(experts_[run.expert].gate, gate_x, gate);
      project(experts_[run.expert].up, up_x, up);
      for (int i = 0; i < run.count; ++i)
        gating_(gate + i * stride, up + i * stride, n, hidden + size_t(run.first + i) * inner + slice.first);
      if (!arrivals.is_last(index, slices)) return;
      for (int place = run.first; place < run.first + run.count; ++place)
        any.down.matrix->format().prepare_row(hidden + size_t(place) * inner, inner, down_x, place);
    });
    for_each_slice(*any.down.matrix, any.down.matrix->bytes(), [&](int index, Slice slice, int n, int) {
      alignas(64) float sums[kTaskRows * kMaxStrip];
      const Run& run = runs[index];
      const Projection& down = experts_[run.expert].down;
      down.matrix->multiply(slice, down_x, run.first, run.count, sums);
      frame.kernels.store_strip(sums, run.count, n, bias_from(down, slice.first), nullptr,
                                outputs + size_t(run.first) * out.width + slice.first, out.width);
    });
    frame.for_each_row(out, [&](int row) {
      float* total = frame.row(out, row);
      inputs.size() > 2 ? std::copy_n(frame.row(inputs[2], row), out.width, total) : std::fill_n(total, out.width, 0.f);
      for (int pair = row * active; pair < (row + 1) * active; ++pair) {
        const float* result = places[pair] < computed ? outputs + size_t(places[pair]) * out.width : frame.row(x, row);
        const float weight = choices[pair].weight;
        for (int i = 0, n = out.width; i < n; ++i) total[i] += weight * result[i];
      }
    });
  }

 private:
  // A counting sort. Fills in each pair's place in the sorted order.
  std::vector<Run> sort_by_expert(const std::vector<Choice>& choices, std::vector<int>& places) const {
    std::vector<int> starts(inputs[1].width + 1);
    for (const Choice& choice : choices) ++starts[choice.expert + 1];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    std::vector<Run> runs;
    for (int expert = 0; expert < int(experts_.size()); ++expert)
      for (int first = starts[expert]; first < starts[expert + 1]; first += kTaskRows)
        runs.push_back({expert, first, std::min(kTaskRows, starts[expert + 1] - first)});
    for (size_t pair = 0; pair < choices.size(); ++pair) places[pair] = starts[choices[pair].expert]++;
    return runs;
  }

  std::vector<Expert> experts_;
  Routing routing_;
  Gating gating_;
  int fewest_channels_ = 0;  // that every one of the formats can multiply
};

}  // namespace

Value experts(Program& program, Value x, Value router_logits, std::vector<Expert> experts, Routing routing,
              std::string_view activation, std::optional<Value> residual) {
  const int count = router_logits.width;
  require(count <= kMaxExperts && !experts.empty() && experts.size() <= size_t(count) &&
              (routing.bias.empty() || routing.bias.size() == size_t(count)) &&
              (routing.expert_scales.empty() || routing.expert_scales.size() == size_t(count)),
          "the router does not fit its experts");
  require(routing.groups > 0 && count % routing.groups == 0 && routing.kept_groups > 0 &&
              routing.kept_groups <= routing.groups && routing.active > 0 &&
              routing.active <= count / routing.groups * routing.kept_groups,
          "the routing cannot choose that many experts");
  require(router_logits.row_set == x.row_set, "the inputs differ in their rows");
  const int inner = experts[0].gate.matrix->channels(), width = experts[0].down.matrix->channels();
  require(experts.size() == size_t(count) || width == x.width, "an identity expert cannot change the width");
  std::vector<Value> inputs{x, router_logits};
  if (residual) {
    require(residual->width == width && residual->row_set == x.row_set, "the residual does not fit the result");
    inputs.push_back(*residual);
  }
  const auto fits = [](const Projection& own, const Projection& first, int channels, int columns) {
    return own.matrix->channels() == channels && own.matrix->columns() == columns &&
           own.matrix->format().prepare_row == first.matrix->format().prepare_row &&
           (own.bias.empty() || own.bias.size() == size_t(channels));
  };
  for (const Expert& expert : experts)
    require(fits(expert.gate, experts[0].gate, inner, x.width) && fits(expert.up, experts[0].up, inner, x.width) &&
                fits(expert.down, experts[0].down, width, inner),
            "the experts differ in shape or kind");
  const Value out = program.new_value(width, x.row_set);
  const Gating gating = gating_named(program.kernels(), activation);
  program.append(std::make_unique<Experts>(std::move(experts), std::move(routing), gating), std::move(inputs), {out});
  return out;
}

}  // namespace forerun::ops
