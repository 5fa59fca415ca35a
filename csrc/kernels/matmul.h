// Rows times one strip of a packed matrix.
//
// Each block is summed exactly in integers; its result then extends one float chain per output, in
// block order. A span of weights is read from memory once and serves every row while it is in L1.
#pragma once

#include "kernels/float_tile.h"

namespace forerun::FORERUN_ISA {

// How far a pass that fits one tile reads ahead in each stream.
inline size_t prefetch_bytes() { return kReadAhead.bytes / kStripPanels; }
// From this many wide tiles on, widening a span once is cheaper than decoding it in each.
inline constexpr int kWidenFromTiles = 4;

template <class Element, int PerSpan>
Element* span_of(const Activations& x, int span, int row) {
  return reinterpret_cast<Element*>(x.data) + (size_t(span) * x.rows + row) * PerSpan;
}

inline void copy_row(const float* x, int columns, const Activations& out, int row) {
  for (int k = 0; k < columns; k += kSpan)
    std::memcpy(span_of<float, kSpan>(out, k / kSpan, row), x + k, least(kSpan, columns - k) * sizeof(float));
}

template <int Offset, int Groups>
void quantize_row(const float* x, int columns, const Activations& out, int row) {
  for (int b = 0; b < columns / kBlock; ++b, x += kBlock) {
    ActivationBlock& block = span_of<ActivationBlock, kSpanBlocks>(out, b / kSpanBlocks, row)[b % kSpanBlocks];
    const F32 halves[2] = {load(x), load(x + kLanes)};
    const float scale = max_lanes(max(max(halves[0], halves[1]), splat(0) - min(halves[0], halves[1]))) / 127;
    const F32 inverse = splat(scale > 0 ? 1 / scale : 0);
    float minus_sums[2];
    for (int half = 0; half < 2; ++half) {
      // The clamp only catches NaN and infinity, whose conversion differs between CPUs.
      const I32 codes = round_to_int(max(halves[half] * inverse, splat(-127)));
      store_i8(block.codes + half * kLanes, codes);
      minus_sums[half] = -sum_lanes(to_float(codes));
    }
    block.scale = scale;
    if constexpr (Groups == 1) minus_sums[0] += minus_sums[1];
    for (int group = 0; group < Groups; ++group) {
      block.minus_totals[group] = scale * minus_sums[group];
      block.starts[group] = kOriginBits + Offset * int32_t(minus_sums[group]);
    }
  }
}

struct IntegerProduct {
  const uint8_t* weights;
  size_t panel_stride;
  int blocks;
  const ActivationBlock* x;  // [span][row][kSpanBlocks]
  size_t span_stride;
  float* sums;  // [row][kStrip]
};

// One block of a tile. The float sums stay in L1, which leaves the registers to the integer ones.
template <class Format, int Rows, int Panels>
void add_block(const uint8_t* weights, size_t stride, size_t block, const ActivationBlock* x, float* __restrict sums) {
  constexpr int kQuads = 8 / Format::kGroups;
  const uint8_t* header = weights + Format::header_offset(block);
  const uint8_t* planes = weights + Format::planes_offset(block);
  const int in_unit = block % Format::kBlocks;

  UNROLLED (int group = 0; group < Format::kGroups; ++group) {
    Dot<Format::kBits, kQuads> dots[Rows][Panels];
    UNROLLED (int r = 0; r < Rows; ++r)
      UNROLLED (int p = 0; p < Panels; ++p) dots[r][p].start(x[r * kSpanBlocks].starts[group]);
    UNROLLED (int i = 0; i < kQuads; ++i) {
      const int quad = group * kQuads + i;
      I32 codes[Panels];
      UNROLLED (int p = 0; p < Panels; ++p) codes[p] = Format::Codes::read(planes + p * stride, quad);
      UNROLLED (int r = 0; r < Rows; ++r)
        UNROLLED (int p = 0; p < Panels; ++p) dots[r][p].add(i, codes[p], x[r * kSpanBlocks].codes + 4 * quad);
    }
    UNROLLED (int p = 0; p < Panels; ++p) {
      const int index = in_unit * Format::kGroups + group;
      const F32 scale = Format::scale(header + p * stride, index);
      const F32 origin = scale * splat(-kOrigin);  // exact: a scale has at most 19 significant bits
      [[maybe_unused]] F32 minimum{};
      if constexpr (Format::kHasMinimum) minimum = Format::minimum(header + p * stride, index);
      UNROLLED (int r = 0; r < Rows; ++r) {
        const ActivationBlock& row = x[r * kSpanBlocks];
        float* place = sums + r * kStrip + p * kLanes;
        F32 sum = fma(fma(as_float(dots[r][p].finish()), scale, origin), splat(row.scale), load(place));
        if constexpr (Format::kHasMinimum) sum = fma(minimum, splat(row.minus_totals[group]), sum);
        store(place, sum);
      }
    }
    asm volatile("" ::: "memory");  // or the compiler would carry the sums in registers, and spill
  }
}

template <class Format, int Rows, int Panels, int PrefetchBytes>
[[gnu::flatten, gnu::noinline]] void integer_tile(const IntegerProduct& product, const Prefetch& prefetch) {
  const auto [weights, stride, blocks, x, span_stride, sums] = product;
  Prefetch ahead = prefetch.from_stream(0);
  for (size_t block = 0; block < size_t(blocks); ++block, ahead.next += ahead.step) {
    const ActivationBlock* block_of_x = x + block / kSpanBlocks * span_stride + block % kSpanBlocks;
    // Unrolled so that each stream has loads of its own, which the hardware prefetcher can follow.
    UNROLLED (int p = 0; p < kStripPanels; p += Panels) {
      ahead.from_stream(p).request<Panels, PrefetchBytes>();
      add_block<Format, Rows, Panels>(weights + p * stride, stride, block, block_of_x, sums + p * kLanes);
    }
  }
}

template <class Format, TileShape Tile, int PrefetchBytes>
void multiply_integers(const IntegerProduct& product, int rows, const Prefetch& ahead) {
  with_constant<Tile.rows>(
      rows, [&](auto tile_rows) { integer_tile<Format, tile_rows, Tile.panels, PrefetchBytes>(product, ahead); });
}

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
void multiply_float_strip(const PackedMatrix& matrix, int strip, const Activations& x, int first_row, int rows,
                          float* sums) {
  using Element = typename Format::Element;
  const Tiling tiles(rows, kFloatTileRows, kSpan, kLanes * sizeof(Element), matrix.part_bytes);
  for (int k = 0; k < matrix.columns; k += kSpan) {
    const uint8_t* span = matrix.data + strip * matrix.panel_bytes + k * kLanes * sizeof(Element);
    tiles.for_each(span, [&](int row, int count, const Prefetch& ahead) {
      multiply_floats<Format>(
          {span_of<float, kSpan>(x, k / kSpan, first_row + row), kSpan, (const Element*)span, kLanes,
           matrix.part_bytes / sizeof(Element), least(kSpan, matrix.columns - k), sums + row * kStrip, kStrip, k > 0},
          count, kStripPanels, ahead);
    });
  }
}

// Each block is expanded once, and then multiplied as floats.
inline void multiply_fp8_strip(const PackedMatrix& matrix, int strip, const Activations& x, int first_row, int rows,
                               float* sums) {
  alignas(kLineBytes) float weights[kBlock][kStrip];
  const uint8_t* block = matrix.data + strip * matrix.panel_bytes;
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

template <class Format>
void multiply_integer_strip(const PackedMatrix& matrix, int strip, const Activations& x, int first_row, int rows,
                            float* sums) {
  using Widened = Wide<Format::kBits, Format::kOffset, Format::kGroups, Format::kHasMinimum>;
  const bool widen = ceil_div(rows, kWideTile.rows) >= kWidenFromTiles;
  const Tiling tiles(rows, (widen ? kWideTile : kPackedTile).rows, kSpanBlocks, Format::kBlockBytes, matrix.part_bytes);
  const int all_blocks = matrix.columns / kBlock;
  // If one tile holds the whole task, nothing is reused and it can run to the end without a pause.
  const int stretch = tiles.count() == 1 ? all_blocks : kSpanBlocks;
  for (int i = 0; i < rows * kStrip; i += kLanes) store(sums + i, splat(0));
  for (int block = 0; block < all_blocks; block += stretch) {
    const uint8_t* span = matrix.data + strip * matrix.panel_bytes + Format::header_offset(block);
    const int blocks = least(stretch, all_blocks - block);
    const auto product = [&](const uint8_t* weights, size_t stride, int row) {
      const auto* first = span_of<ActivationBlock, kSpanBlocks>(x, block / kSpanBlocks, first_row + row);
      return IntegerProduct{weights, stride, blocks, first, size_t(x.rows) * kSpanBlocks, sums + row * kStrip};
    };
    if (!widen) {
      tiles.for_each(span, [&](int row, int count, const Prefetch& ahead) {
        multiply_integers<Format, kPackedTile, Format::kBlockBytes>(product(span, matrix.part_bytes, row), count,
                                                                    ahead);
      });
    } else {
      alignas(kLineBytes) uint8_t wide[kStripPanels][kSpanBlocks * Widened::kBlockBytes];
      for (int p = 0; p < kStripPanels; ++p)
        Widened::template widen<Format>(span + p * matrix.part_bytes, blocks, wide[p]);
      tiles.for_each(span, [&](int row, int count, const Prefetch& ahead) {
        multiply_integers<Widened, kWideTile, Format::kBlockBytes / kWidenFromTiles>(
            product(wide[0], sizeof wide[0], row), count, ahead);
      });
    }
  }
}

}  // namespace forerun::FORERUN_ISA
