// Rows times one strip, or a slice of one, of a packed matrix.
//
// A span of weights is read from memory once, and serves every row while it is in L1.
#pragma once

#include "kernels/activations.h"
#include "kernels/float_tile.h"
#include "kernels/integer_tile.h"

namespace forerun::FORERUN_ISA {

// How far a pass that fits one tile reads ahead in each stream.
inline size_t prefetch_bytes() { return kReadAhead.bytes / kStripPanels; }

// From this many wide tiles on, widening a span once is cheaper than decoding it in each.
inline constexpr int kWidenFromTiles = 4;

// Cuts rows into tiles of nearly equal height. They share the prefetching of what comes after
// their span, so that memory stays busy throughout.
class Tiling {
 public:
  // A tile's loop takes `turns` turns over a span, of `turn_bytes` in each panel.
  Tiling(int rows, int tallest, int turns, size_t turn_bytes, size_t panel_stride)
      : count_(ceil_div(rows, tallest)),
        height_(rows / count_),
        taller_(rows % count_),
        distance_(count_ == 1 || turns * turn_bytes < prefetch_bytes() ? prefetch_bytes() : turns * turn_bytes),
        share_(turns * turn_bytes / count_),
        step_(turn_bytes / count_),
        panel_stride_(panel_stride) {}

  int count() const { return count_; }

  // Calls body(first row, rows, prefetch) for each tile.
  template <class Body>
  void for_each(const uint8_t* span, const Body& body) const {
    for (int tile = 0, row = 0; tile < count_; ++tile) {
      const int rows = height_ + (tile < taller_);
      body(row, rows, Prefetch{span + distance_ + tile * share_, step_, panel_stride_, kReadAhead.hint});
      row += rows;
    }
  }

 private:
  int count_, height_, taller_;
  size_t distance_, share_, step_, panel_stride_;
};

template <class Format>
void multiply_float_strip(const PackedMatrix& matrix, Slice slice, const Activations& x, int first_row, int rows,
                          float* sums) {
  using Element = typename Format::Element;
  const Tiling tiles(rows, kFloatTileRows, kSpan, kLanes * sizeof(Element), matrix.part_bytes);
  for (int k = 0; k < matrix.columns; k += kSpan) {
    const uint8_t* span = panel_of(matrix, slice.first) + k * kLanes * sizeof(Element);
    tiles.for_each(span, [&](int row, int count, const Prefetch& ahead) {
      multiply_floats<Format>(
          {span_of<float, kSpan>(x, k / kSpan, first_row + row), kSpan, (const Element*)span, kLanes,
           matrix.part_bytes / sizeof(Element), least(kSpan, matrix.columns - k), sums + row * kStrip, kStrip, k > 0},
          count, slice.channels / kLanes, ahead);
    });
  }
}

// Each block is expanded once, and then multiplied as floats.
inline void multiply_fp8_strip(const PackedMatrix& matrix, Slice slice, const Activations& x, int first_row, int rows,
                               float* sums) {
  alignas(kLineBytes) float weights[kBlock][kStrip];
  const uint8_t* block = panel_of(matrix, slice.first);
  for (int k = 0; k < matrix.columns; k += kBlock, block += Fp8Format::kBlockBytes) {
    Prefetch{block + prefetch_bytes(), 0, matrix.part_bytes, kReadAhead.hint}
        .request<kStripPanels, Fp8Format::kBlockBytes>();
    for (int column = 0; column < kBlock; ++column)
      UNROLLED (int p = 0; p < kStripPanels; ++p)
        store(weights[column] + p * kLanes, Fp8Format::read(block + p * matrix.part_bytes, column));
    for (int row = 0; row < rows; row += kFloatTileRows)
      multiply_floats<F32Format>({span_of<float, kSpan>(x, k / kSpan, first_row + row) + k % kSpan, kSpan, weights[0],
                                  kStrip, kLanes, kBlock, sums + row * kStrip, kStrip, k > 0},
                                 least(kFloatTileRows, rows - row), kStripPanels, Prefetch::none(weights));
  }
}

// A row's ActivationSpan or first ActivationBlock, for the span that starts at this block.
template <class Format>
const void* quantized_row(const Activations& x, int block, int row) {
  if constexpr (NestedFormat<Format>) return span_of<ActivationSpan, 1>(x, block / kSpanBlocks, row);
  return span_of<ActivationBlock, kSpanBlocks>(x, block / kSpanBlocks, row);
}

template <class Format>
void multiply_integer_strip(const PackedMatrix& matrix, Slice slice, const Activations& x, int first_row, int rows,
                            float* sums) {
  constexpr int kBytes = Format::kBlockBytes;
  const int panels = slice.channels / kLanes;
  const bool is_tall = ceil_div(rows, kWideTile.rows) >= kWidenFromTiles;
  const bool widens = GridFormat<Format> || (is_tall && panels % kWideTile.panels == 0);
  const Tiling tiles(rows, (widens ? kWideTile : kPackedTile).rows, kSpanBlocks, kBytes, matrix.part_bytes);
  const int all_blocks = matrix.columns / kBlock;
  // With nothing to reuse and no header to decode first, a tile can run to the end without a pause.
  const int stretch = tiles.count() == 1 && !NestedFormat<Format> ? all_blocks : kSpanBlocks;
  alignas(kLineBytes) uint8_t wide[kStripPanels][kSpanBlocks * Wide<Format>::kBlockBytes];
  alignas(kLineBytes) SpanScales scales[kStripPanels];
  for (int i = 0; i < rows * kStrip; i += kLanes) store(sums + i, splat(0));
  for (int block = 0; block < all_blocks; block += stretch) {
    const uint8_t* span = panel_of(matrix, slice.first) + Format::header_offset(block);
    const int blocks = least(stretch, all_blocks - block);
    for (int p = 0; p < panels; ++p) {
      if constexpr (NestedFormat<Format>) scales[p].template decode<Format>(span + p * matrix.part_bytes);
      if (widens) widen<Format>(span + p * matrix.part_bytes, matrix.grid, blocks, wide[p]);
    }
    tiles.for_each(span, [&](int row, int count, const Prefetch& ahead) {
      const void* first = quantized_row<Format>(x, block, first_row + row);
      const auto product = [&](const uint8_t* weights, size_t stride) {
        return IntegerProduct{weights, stride, panels, blocks, first, size_t(x.rows) * kSpanBlocks, sums + row * kStrip,
                              scales};
      };
      if (widens) {
        // A grid format's tile may be the only one, so it asks for all. One size lets these formats share their tiles.
        constexpr int kAhead = GridFormat<Format> ? IQ3_S::kBlockBytes : kBytes / kWidenFromTiles;
        multiply_integers<Wide<Format>, kWideTile, kAhead>(product(wide[0], sizeof wide[0]), count, ahead);
      } else if constexpr (!GridFormat<Format>) {
        multiply_integers<Format, kPackedTile, kBytes>(product(span, matrix.part_bytes), count, ahead);
      }
    });
  }
}

}  // namespace forerun::FORERUN_ISA
