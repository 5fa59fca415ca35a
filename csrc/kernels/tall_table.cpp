// Products of many rows by matrix instructions. Compiled once for each extension that has them.
//
// They add to the kernels of the instruction set that they extend, and share its packed weights and activations.
#include <array>

#include "kernels/matmul.h"
#include FORERUN_TILE_HEADER

namespace forerun::FORERUN_ISA {
namespace {

template <class Format>
void multiply_tall(const PackedMatrix& matrix, Slice slice, const Activations& x, int first_row, int rows,
                   float* sums) {
  const int panels = slice.channels / kLanes, all_blocks = matrix.columns / kBlock;
  const int steps = ceil_div(rows, kTallTileRows) * panels;
  constexpr int kSpanBytes = kSpanBlocks * Format::kBlockBytes;
  alignas(kLineBytes) uint8_t wide[kStripPanels][kSpanBlocks * Wide<Format>::kBlockBytes];
  alignas(kLineBytes) SpanScales scales[kStripPanels];
  for (int i = 0; i < rows * kStrip; i += kLanes) store(sums + i, splat(0));
  [[maybe_unused]] const TallUnit unit{};
  for (int block = 0; block < all_blocks; block += kSpanBlocks) {
    const uint8_t* span = panel_of(matrix, slice.first) + Format::header_offset(block);
    const int blocks = least(kSpanBlocks, all_blocks - block);
    for (int p = 0; p < panels; ++p) {
      if constexpr (NestedFormat<Format>) scales[p].template decode<Format>(span + p * matrix.part_bytes);
      widen<Format>(span + p * matrix.part_bytes, matrix.grid, blocks, wide[p]);
    }
    const void* first = quantized_row<Format>(x, block, first_row);
    const NextSpan next{span + kSpanBytes, matrix.part_bytes, ceil_div(kSpanBytes * panels, steps * kLineBytes)};
    multiply_span<Wide<Format>>({wide[0], sizeof wide[0], panels, blocks, first, 0, sums, scales}, rows, next);
  }
}

template <class Format>
constexpr TallKernel kernel_for() {
  if constexpr (TallFormat<Format>) return {multiply_tall<Format>, kTallFromRows<Format>};
  return {};
}

template <class... Formats>
constexpr auto entries_for(FormatList<Formats...>) {
  return std::array{kernel_for<Formats>()...};
}

constexpr auto kEntries = entries_for(AllFormats{});

}  // namespace

extern constinit const TallTable kTallKernels = kEntries;

}  // namespace forerun::FORERUN_ISA
