// Rows times one strip of a packed matrix.
//
// Each block is summed exactly in integers; its result then extends one float chain per output, in
// block order. A span of weights is read from memory once and serves every row while it is in L1.
#pragma once

#include "kernels/float_tile.h"

namespace forerun::FORERUN_ISA {

// How far a pass that fits one tile reads ahead in each stream.
inline constexpr size_t kPrefetchBytes = 1536;
// From this many tiles on, widening a span once is cheaper than decoding it in each.
inline constexpr int kWidenFromTiles = 4;

template <class Element, int PerSpan>
Element* span_of(const Activations& x, int span, int row) {
  return reinterpret_cast<Element*>(x.data) + (size_t(span) * x.rows + row) * PerSpan;
}

inline void copy_row(const float* x, int columns, const Activations& out, int row) {
  for (int k = 0; k < columns; k += kSpan)
    std::memcpy(span_of<float, kSpan>(out, k / kSpan, row), x + k, least(kSpan, columns - k) * sizeof(float));
}

inline void quantize_row(const float* x, int columns, const Activations& out, int row) {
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
      block.minus_half_sums[half] = int32_t(minus_sums[half]);
    }
    block.scale = scale;
    block.minus_sum = block.minus_half_sums[0] + block.minus_half_sums[1];
    block.minus_total = scale * (minus_sums[0] + minus_sums[1]);
  }
}

struct SpanProduct {
  const uint8_t* weights;
  size_t panel_stride;
  int blocks;
  const ActivationBlock* x;  // [row][kSpanBlocks]
  float* sums;               // [row][kStrip]
  bool resume;
};

template <class Format, int Rows, int Panels, int PrefetchBytes>
[[gnu::flatten, gnu::noinline]] void integer_tile(const SpanProduct& product, int first, Prefetch ahead) {
  constexpr int kQuads = 8 / Format::kGroups;
  static_assert(Format::kGroups == 1 || Format::kBits > 4, "AVX2 adds 4-bit products in chains of 8 quads");
  float* const out = product.sums + first * kLanes;
  const size_t stride = product.panel_stride;
  const uint8_t* const weights = product.weights + first * stride;
  ahead.next += first * ahead.stream_stride;

  F32 sums[Rows][Panels];
  UNROLLED (int r = 0; r < Rows; ++r)
    UNROLLED (int p = 0; p < Panels; ++p) sums[r][p] = product.resume ? load(out + r * kStrip + p * kLanes) : splat(0);

  for (size_t block = 0; block < size_t(product.blocks); ++block) {
    ahead.advance<Panels, PrefetchBytes>();
    const uint8_t* header = weights + Format::header_offset(block);
    const uint8_t* planes = weights + Format::planes_offset(block);
    const int in_unit = block % Format::kBlocks;
    const ActivationBlock* x = product.x + block;  // row r is x[r * kSpanBlocks]

    UNROLLED (int group = 0; group < Format::kGroups; ++group) {
      Dot<Format::kBits, Format::kOffset> dots[Rows][Panels];
      UNROLLED (int r = 0; r < Rows; ++r) {
        const ActivationBlock& row = x[r * kSpanBlocks];
        UNROLLED (int p = 0; p < Panels; ++p)
          dots[r][p].start(Format::kGroups == 1 ? row.minus_sum : row.minus_half_sums[group]);
      }
      UNROLLED (int i = 0; i < kQuads; ++i) {
        const int quad = group * kQuads + i;
        I32 codes[Panels];
        UNROLLED (int p = 0; p < Panels; ++p) codes[p] = Format::Codes::read(planes + p * stride, quad);
        UNROLLED (int r = 0; r < Rows; ++r)
          UNROLLED (int p = 0; p < Panels; ++p) dots[r][p].add(i, codes[p], x[r * kSpanBlocks].codes + 4 * quad);
      }
      UNROLLED (int p = 0; p < Panels; ++p) {
        const F32 scale = Format::scale(header + p * stride, in_unit * Format::kGroups + group);
        UNROLLED (int r = 0; r < Rows; ++r)
          sums[r][p] = fma(to_float(dots[r][p].finish()) * scale, splat(x[r * kSpanBlocks].scale), sums[r][p]);
      }
    }
    if constexpr (Format::kHasMinimum) {
      UNROLLED (int p = 0; p < Panels; ++p) {
        const F32 minimum = Format::minimum(header + p * stride, in_unit);
        UNROLLED (int r = 0; r < Rows; ++r)
          sums[r][p] = fma(minimum, splat(x[r * kSpanBlocks].minus_total), sums[r][p]);
      }
    }
  }

  UNROLLED (int r = 0; r < Rows; ++r)
    UNROLLED (int p = 0; p < Panels; ++p) store(out + r * kStrip + p * kLanes, sums[r][p]);
}

template <class Format, int PrefetchBytes>
void multiply_integers(const SpanProduct& product, int rows, Prefetch ahead) {
  with_constant<kTileRows>(rows, [&](auto tile_rows) {
    constexpr int fit = kIntegerTileVectors / tile_rows;
    constexpr int panels = least(kStripPanels, fit >= 4 ? 4 : fit >= 2 ? 2 : 1);
    for (int first = 0; first < kStripPanels; first += panels)
      integer_tile<Format, tile_rows, panels, PrefetchBytes>(product, first, ahead);
  });
}

// Cuts the rows into tiles of nearly equal height, which share the prefetching of the next span
// so that memory stays busy throughout. A tile's loop takes `turns` turns over a whole span.
template <class Body>
void for_each_tile(int rows, const uint8_t* span, size_t span_bytes, int turns, size_t panel_stride, Body body) {
  const int tiles = ceil_div(rows, kTileRows);
  const size_t share = span_bytes / tiles;
  Prefetch ahead{span + (tiles == 1 ? kPrefetchBytes : span_bytes), share / turns, panel_stride};
  const int height = rows / tiles, taller = rows % tiles;
  for (int tile = 0, row = 0; tile < tiles; ++tile, ahead.next += share) {
    const int count = height + (tile < taller);
    body(row, count, ahead);
    row += count;
  }
}

template <class Format>
void multiply(const PackedMatrix& matrix, int strip, const Activations& x, int first_row, int rows, float* sums) {
  const uint8_t* weights = matrix.data + strip * matrix.panel_bytes;
  const size_t stride = matrix.part_bytes;
  for (int span = 0; span * kSpan < matrix.columns; ++span) {
    const int columns = least(kSpan, matrix.columns - span * kSpan);
    if constexpr (FloatFormat<Format>) {
      using Element = typename Format::Element;
      const size_t bytes = columns * kLanes * sizeof(Element);
      for_each_tile(rows, weights, bytes, columns, stride, [&](int row, int count, Prefetch ahead) {
        multiply_floats<Format>({span_of<float, kSpan>(x, span, first_row + row), kSpan, (const Element*)weights,
                                 kLanes, stride / sizeof(Element), columns, sums + row * kStrip, kStrip, span > 0},
                                count, kStripPanels, ahead);
      });
      weights += bytes;
    } else {
      const int blocks = columns / kBlock;
      const size_t bytes = blocks * Format::kBlockBytes;
      const auto run = [&]<class Source, int PrefetchBytes>(const uint8_t* source, size_t source_stride) {
        for_each_tile(rows, weights, bytes, blocks, stride, [&](int row, int count, Prefetch ahead) {
          const auto* blocks_of_x = span_of<ActivationBlock, kSpanBlocks>(x, span, first_row + row);
          multiply_integers<Source, PrefetchBytes>(
              {source, source_stride, blocks, blocks_of_x, sums + row * kStrip, span > 0}, count, ahead);
        });
      };
      if (ceil_div(rows, kTileRows) < kWidenFromTiles) {
        run.template operator()<Format, Format::kBlockBytes>(weights, stride);
      } else {
        using Wide = Widened<Format>;
        alignas(kLineBytes) uint8_t wide[kStripPanels][kSpanBlocks * Wide::kBlockBytes];
        for (int p = 0; p < kStripPanels; ++p) Wide::widen(weights + p * stride, blocks, wide[p]);
        run.template operator()<Wide, Format::kBlockBytes / kWidenFromTiles>(wide[0], sizeof wide[0]);
      }
      weights += bytes;
    }
  }
}

}  // namespace forerun::FORERUN_ISA
