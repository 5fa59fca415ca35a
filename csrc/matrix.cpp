#include "matrix.h"

#include <algorithm>
#include <stdexcept>

#include "dispatch.h"

namespace forerun {
namespace {

constexpr size_t kRegionBytes = size_t(256) << 20;
constexpr size_t kAlignment = 64;
constexpr int kMaxDimension = 1 << 24;

size_t aligned(size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

}  // namespace

std::shared_ptr<uint8_t> Arena::allocate(size_t bytes) {
  if (!region_ || used_ + bytes > region_->size()) {
    region_ = std::make_shared<os::Region>(std::max(aligned(bytes), kRegionBytes));
    region_->interleave(nodes_);
    used_ = 0;
  }
  std::shared_ptr<uint8_t> memory(region_, region_->data() + used_);
  used_ += aligned(bytes);
  return memory;
}

Matrix::Matrix(const Kernels& kernels, WeightType type, int channels, int columns,
               std::shared_ptr<const GridPoints> grid)
    : format_(format_of(kernels, type)), packed_{nullptr, channels, columns, 0, 0}, grid_(std::move(grid)) {
  if (format_.grid_points != (grid_ ? grid_->count : 0))
    throw std::invalid_argument("the grid does not suit the weight type");
  if (grid_) packed_.grid = grid_->points;
  if (channels < 1 || channels > kMaxDimension || columns < 1 || columns > kMaxDimension ||
      columns % format_.file_block_weights)
    throw std::invalid_argument("the matrix's shape does not suit its weight type");
  packed_.panel_bytes = row_bytes() * kLanes;
  packed_.part_bytes = aligned(packed_.panel_bytes * strips());
}

void Matrix::pack(int first_channel, const uint8_t* file_rows, size_t bytes) {
  const size_t count = bytes / row_bytes();
  if (!memory_ || first_channel < 0 || bytes % row_bytes() || first_channel + count > size_t(channels()))
    throw std::invalid_argument("the rows do not fit the matrix");
  for (size_t i = 0; i < count; ++i) format_.pack_channel(packed_, first_channel + int(i), file_rows + i * row_bytes());
}

}  // namespace forerun
