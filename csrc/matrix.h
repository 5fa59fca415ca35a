#pragma once

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <vector>

#include "kernels.h"
#include "os.h"

namespace forerun {

// Hands out weight memory from large regions, so that small matrices share huge pages.
class Arena {
 public:
  // With several NUMA nodes named, pages are spread over them, so that all of their memory channels serve a pass.
  explicit Arena(std::vector<int> nodes = {}) : nodes_(std::move(nodes)) {}

  // The pointer keeps its region alive.
  std::shared_ptr<uint8_t> allocate(size_t bytes);

 private:
  std::vector<int> nodes_;
  std::shared_ptr<os::Region> region_;
  size_t used_ = 0;
};

// As kernels/grid_formats.h takes it. All matrices of a type share one.
struct GridPoints {
  explicit GridPoints(const std::vector<uint16_t>& given) : count(given.size()) {
    if (count > kMost) throw std::invalid_argument("the grid is too large");
    std::ranges::copy(given, points);
  }

  static constexpr size_t kMost = 2048;
  size_t count;
  alignas(64) uint16_t points[kMost + 1] = {};  // a gather reads one too far
};

// A weight matrix in the kernels' layout. It is given memory by place(), and filled by pack().
class Matrix {
 public:
  Matrix(const Kernels& kernels, WeightType type, int channels, int columns,
         std::shared_ptr<const GridPoints> grid = nullptr);

  size_t bytes() const { return packed_.part_bytes * (format_.strip / kLanes); }
  // Zeros, or what an equal matrix was packed into, which may then be read-only.
  void place(std::shared_ptr<uint8_t> memory) {
    memory_ = std::move(memory);
    packed_.data = memory_.get();
  }

  // Takes whole channels as a GGUF file stores them. Threads may pack different channels at once.
  void pack(int first_channel, const uint8_t* file_rows, size_t bytes);

  // Fills the first columns of sums[rows][format().strip].
  void multiply(Slice slice, const Activations& x, int first_row, int rows, float* sums) const {
    kernel(rows)(packed_, slice, x, first_row, rows, sums);
  }

  bool can_pair_panels() const { return format_.slice <= 2 * kLanes && format_.strip >= 2 * kLanes; }

  // Where a panel lies. The panels are numbered by their channels.
  size_t offset_of(int panel) const {
    const int parts = format_.strip / kLanes;
    return panel % parts * packed_.part_bytes + panel / parts * packed_.panel_bytes;
  }

  // As multiply(), for any two panels in the place of a slice's. The second may not lie before the first.
  void multiply_pair(int first, int second, const Activations& x, int first_row, int rows, float* sums) const {
    PackedMatrix pair = packed_;
    pair.data += offset_of(first);
    pair.part_bytes = offset_of(second) - offset_of(first);
    kernel(rows)(pair, {0, 2 * kLanes}, x, first_row, rows, sums);
  }

  const FormatKernels& format() const { return format_; }
  const PackedMatrix& packed() const { return packed_; }
  int channels() const { return packed_.channels; }
  int columns() const { return packed_.columns; }
  int strips() const { return ceil_div(channels(), format_.strip); }

 private:
  Multiply kernel(int rows) const { return rows >= format_.tall.from_rows ? format_.tall.multiply : format_.multiply; }
  size_t row_bytes() const { return size_t(columns()) / format_.file_block_weights * format_.file_block_bytes; }

  const FormatKernels& format_;
  PackedMatrix packed_;
  std::shared_ptr<const GridPoints> grid_;
  std::shared_ptr<uint8_t> memory_;
};

}  // namespace forerun
