// Matrix products. A task is a slice of channels over a run of rows; the summed axis is never split.
#include <limits>
#include <numeric>

#include "ops/ops.h"
#include "piecewise.h"

namespace forerun::ops {
namespace {

constexpr int kFewestRows = 16;  // of a run that is cut for the threads' sake, and the height of the tallest tile

struct Task {
  int slice;
  int first_row;
  int rows;

  Range row_range() const { return {first_row, first_row + rows}; }
};

// A narrow matrix has too few slices to keep many threads evenly busy, so its rows are cut shorter,
// but not so short that reading a slice takes longer than multiplying it.
int rows_per_task(int rows, int slices, int threads) {
  const int wanted = std::min(ceil_div(kTasksPerThread * threads, slices), rows / kFewestRows);
  return round_up(ceil_div(rows, std::max(ceil_div(rows, kTaskRows), wanted)), kFewestRows);
}

Activations activations_in(const Frame& frame, const Value& layout) {
  return {reinterpret_cast<uint8_t*>(frame.row(layout, 0)), frame.rows(layout)};
}

// Records x as Activations for weights of this format. They are not in rows, so only a product may read them.
// Each call takes memory of its own from the time that x is written.
Value laid_out(Program& program, Value x, const FormatKernels& format) {
  const auto body = [x, prepare = format.prepare_row](const Frame& frame, const Value& out, int row, Range columns) {
    const Activations all = activations_in(frame, out);
    const int first_span = columns.first / kSpan;
    prepare(frame.row(x, row) + columns.first, columns.size(), all, first_span * all.rows + row);
  };
  return record_piecewise(program, {x}, int(activation_bytes(1, x.width) / sizeof(float)), kSpan, body);
}

// The input of each projection. Those with one kind of weight share theirs.
std::vector<Value> inputs_for(Program& program, Value x, const std::vector<Projection>& projections) {
  const auto kind = [](const Projection& projection) { return projection.matrix->format().prepare_row; };
  std::vector<Value> inputs;
  for (const Projection& projection : projections) {
    const Matrix& matrix = *projection.matrix;
    require(matrix.columns() == x.width, "the matrix does not fit its input");
    require(projection.bias.empty() || projection.bias.size() == size_t(matrix.channels()),
            "the bias does not fit its matrix");
    const size_t first = std::ranges::find(projections, kind(projection), kind) - projections.begin();
    inputs.push_back(first < inputs.size() ? inputs[first] : laid_out(program, x, matrix.format()));
  }
  return inputs;
}

// Its inputs are x as laid out for each projection, and then any residual.
class Product : public Operation {
 public:
  explicit Product(std::vector<Projection> projections) : projections_(std::move(projections)) {
    for (const Projection& projection : projections_) bytes_ += projection.matrix->bytes();
  }

 protected:
  // The channels of a task, in a product over so many strips.
  int width_for(const Frame& frame, int strips) const {
    const int tasks = strips * std::max(1, frame.rows(inputs[0]) / kFewestRows);
    int width = 0;
    for (const Projection& projection : projections_)
      width = std::max(width, slice_width(projection.matrix->format(), tasks, frame.pool.active()));
    return width;
  }

  template <class Body>
  void for_each_task(const Frame& frame, int slices, size_t bytes, const Body& body) const {
    const int rows = frame.rows(inputs[0]);
    const int run_rows = rows_per_task(rows, slices, frame.pool.active());
    const auto run_task = [&](int index, int) {
      const int first_row = index / slices * run_rows;
      body(Task{index % slices, first_row, std::min(run_rows, rows - first_row)});
    };
    frame.pool.run(ceil_div(rows, run_rows) * slices, run_task, bytes);
  }

  // Calls body(task, multiply), where multiply(projection, first channel, sums) computes the task's rows.
  template <class Body>
  void for_each_slice(const Frame& frame, int slices, int width, const Body& body) const {
    for_each_task(frame, slices, bytes_, [&](const Task& task) {
      body(task, [&](size_t projection, int first, float* sums) {
        const Activations input = activations_in(frame, inputs[projection]);
        matrix(projection).multiply({first, width}, input, task.first_row, task.rows, sums);
      });
    });
  }

  const Matrix& matrix(size_t projection) const { return *projections_[projection].matrix; }

  const float* bias(size_t projection, int column) const {
    const auto& values = projections_[projection].bias;
    return values.empty() ? nullptr : values.data() + column;
  }

  int strip_width() const { return projections_[0].matrix->format().strip; }
  int strips_of(size_t projection) const { return projections_[projection].matrix->strips(); }

 private:
  std::vector<Projection> projections_;
  size_t bytes_ = 0;
};

struct Project : Product {
  using Product::Product;

  bool reports() const override { return true; }

  void run(const Frame& frame) const override {
    int strips = 0, slices = 0;
    for (size_t i = 0; i < results.size(); ++i) strips += strips_of(i);
    const int width = width_for(frame, strips);
    const auto slices_of = [&](size_t projection) { return ceil_div(results[projection].width, width); };
    for (size_t i = 0; i < results.size(); ++i) slices += slices_of(i);
    const bool has_residual = inputs.size() > results.size();
    for_each_slice(frame, slices, width, [&](const Task& task, const auto& multiply) {
      size_t projection = 0;
      int slice = task.slice;
      for (; slice >= slices_of(projection); ++projection) slice -= slices_of(projection);
      const Value& out = results[projection];
      const int column = slice * width, n = std::min(width, out.width - column);
      alignas(64) float sums[kTaskRows * kMaxStrip];
      multiply(projection, column, sums);
      const float* residual = has_residual ? frame.row(inputs.back(), task.first_row) + column : nullptr;
      frame.kernels.store_strip(sums, task.rows, n, bias(projection, column), residual,
                                frame.row(out, task.first_row) + column, out.width);
      frame.report(out, task.row_range(), {column, column + n});
    });
  }
};

// A task is a whole strip, or two of the panels that are needed without their neighbours.
class Logits : public Product {
 public:
  using Product::Product;

  void run(const Frame& frame) const override {
    const Value& out = results[0];
    const Matrix& table = matrix(0);
    const auto [strips, panels] = needed(frame);
    const int whole = int(strips.size()), pairs = ceil_div(int(panels.size()), 2);
    if (whole < table.strips())
      std::fill(frame.row(out, 0), frame.row(out, frame.rows(out)), -std::numeric_limits<float>::infinity());
    if (whole + pairs == 0) return;
    const size_t bytes = table.bytes() / table.strips() * (whole + panels.size() * kLanes / strip_width());
    const Activations input = activations_in(frame, inputs[0]);
    for_each_task(frame, whole + pairs, bytes, [&](const Task& task) {
      alignas(64) float sums[kTaskRows * kMaxStrip];
      const auto store = [&](const float* own, int column, int width) {
        frame.kernels.store_strip(own, task.rows, std::min(width, out.width - column), nullptr, nullptr,
                                  frame.row(out, task.first_row) + column, out.width);
      };
      if (task.slice < whole) {
        const int column = strips[task.slice] * strip_width();
        table.multiply({column, strip_width()}, input, task.first_row, task.rows, sums);
        store(sums, column, strip_width());
      } else {
        // Each of the two streams goes on where the last task's ended, as far as the panels allow.
        const size_t pair = task.slice - whole;
        const int first = panels[pair], second = panels[std::min(pair + pairs, panels.size() - 1)];
        table.multiply_pair(first, second, input, task.first_row, task.rows, sums);
        store(sums, first * kLanes, kLanes);
        if (pair + pairs < panels.size()) store(sums + kLanes, second * kLanes, kLanes);
      }
    });
  }

 private:
  struct Needed {
    std::vector<int> strips;
    std::vector<int> panels;  // of the other strips, in the order of their memory
  };

  Needed needed(const Frame& frame) const {
    const int parts = strip_width() / kLanes, strips = strips_of(0), panels = ceil_div(results[0].width, kLanes);
    Needed found;
    Shortlist wanted(strips * parts);
    for (const Segment& segment : frame.segments) {
      if (rows_of(segment, results[0].row_set) == 0) continue;
      if (segment.shortlist.empty()) {
        found.strips.resize(strips);
        std::iota(found.strips.begin(), found.strips.end(), 0);
        return found;
      }
      const size_t listed = std::min<size_t>(panels, segment.shortlist.size());
      for (size_t panel = 0; panel < listed; ++panel) wanted[panel] |= segment.shortlist[panel] != 0;
    }
    const int least = matrix(0).can_pair_panels() ? parts : 1;
    for (int strip = 0; strip < strips; ++strip) {
      uint8_t* own = &wanted[strip * parts];
      if (std::reduce(own, own + parts, 0) < least) continue;
      found.strips.push_back(strip);
      std::fill_n(own, parts, 0);
    }
    for (int part = 0; part < parts; ++part)
      for (int panel = part; panel < panels; panel += parts)
        if (wanted[panel]) found.panels.push_back(panel);
    return found;
  }
};

class ProjectHeads : public Operation {
 public:
  explicit ProjectHeads(std::vector<std::shared_ptr<const Matrix>> matrices) : matrices_(std::move(matrices)) {}

  void run(const Frame& frame) const override {
    const Value &x = inputs[0], &out = results[0];
    const int rows = frame.rows(x), heads = int(matrices_.size());
    const int columns = x.width / heads, channels = out.width / heads;
    const size_t layout_bytes = activation_bytes(kTaskRows, columns);
    uint8_t* memory = frame.scratch.get<uint8_t>(layout_bytes * frame.pool.size());
    frame.pool.run(heads * ceil_div(rows, kTaskRows), [&](int task, int thread) {
      const int head = task % heads, first_row = task / heads * kTaskRows;
      const Matrix& matrix = *matrices_[head];
      const Activations layout{memory + thread * layout_bytes, std::min(kTaskRows, rows - first_row)};
      for (int row = 0; row < layout.rows; ++row)
        matrix.format().prepare_row(frame.row(x, first_row + row) + head * columns, columns, layout, row);
      for (int strip = 0, width = matrix.format().strip; strip < matrix.strips(); ++strip) {
        alignas(64) float sums[kTaskRows * kMaxStrip];
        matrix.multiply({strip * width, width}, layout, 0, layout.rows, sums);
        frame.kernels.store_strip(sums, layout.rows, std::min(width, channels - strip * width), nullptr, nullptr,
                                  frame.row(out, first_row) + head * channels + strip * width, out.width);
      }
    });
  }

 private:
  std::vector<std::shared_ptr<const Matrix>> matrices_;
};

struct Glu : Product {
  Glu(std::vector<Projection> projections, Gating kind) : Product(std::move(projections)), gating(kind) {}

  bool reports() const override { return true; }

  void run(const Frame& frame) const override {
    const Value& out = results[0];
    const int width = width_for(frame, strips_of(0));
    for_each_slice(frame, ceil_div(out.width, width), width, [&](const Task& task, const auto& multiply) {
      const int column = task.slice * width, n = std::min(width, out.width - column);
      alignas(64) float sums[2][kTaskRows * kMaxStrip];
      for (size_t i = 0; i < 2; ++i) {
        multiply(i, column, sums[i]);
        if (const float* offsets = bias(i, column))
          frame.kernels.store_strip(sums[i], task.rows, n, offsets, nullptr, sums[i], strip_width());
      }
      for (int row = 0; row < task.rows; ++row)
        gating(sums[0] + row * strip_width(), sums[1] + row * strip_width(), n,
               frame.row(out, task.first_row + row) + column);
      frame.report(out, task.row_range(), {column, column + n});
    });
  }

  Gating gating;
};

}  // namespace

std::vector<Value> project(Program& program, Value x, std::vector<Projection> projections,
                           std::optional<Value> residual) {
  require(!projections.empty(), "there is nothing to project with");
  std::vector<Value> inputs = inputs_for(program, x, projections), results;
  for (const Projection& projection : projections)
    results.push_back(program.new_value(projection.matrix->channels(), x.row_set));
  if (residual) {
    require(results.size() == 1 && residual->width == results[0].width && residual->row_set == x.row_set,
            "the residual does not fit the result");
    inputs.push_back(*residual);
  }
  program.append(std::make_unique<Project>(std::move(projections)), inputs, results);
  return results;
}

Value logits(Program& program, Value x, std::shared_ptr<const Matrix> table) {
  const Value out = program.new_value(table->channels(), x.row_set);
  const std::vector projections{Projection{std::move(table), {}}};
  program.append(std::make_unique<Logits>(projections), inputs_for(program, x, projections), {out});
  return out;
}

Value project_heads(Program& program, Value x, std::vector<std::shared_ptr<const Matrix>> matrices) {
  require(!matrices.empty(), "there is nothing to project with");
  const int heads = int(matrices.size()), channels = matrices[0]->channels();
  for (const auto& matrix : matrices)
    require(matrix->columns() * heads == x.width && matrix->channels() == channels, "a matrix does not fit its head");
  const Value out = program.new_value(heads * channels, x.row_set);
  program.append(std::make_unique<ProjectHeads>(std::move(matrices)), {x}, {out});
  return out;
}

Value glu(Program& program, Value x, Projection gate, Projection up, std::string_view activation) {
  require(gate.matrix->channels() == up.matrix->channels(), "gate and up differ in width");
  const Value out = program.new_value(gate.matrix->channels(), x.row_set);
  const Gating gating = gating_named(program.kernels(), activation);
  const std::vector projections{std::move(gate), std::move(up)};
  const std::vector<Value> inputs = inputs_for(program, x, projections);
  program.append(std::make_unique<Glu>(projections, gating), inputs, {out});
  return out;
}

}  // namespace forerun::ops
