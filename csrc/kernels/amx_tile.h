// Rows times a widened span, on AMX. A widened panel is already laid out as AMX takes its weights.
//
// AMX cannot scale its sums, so they come back to the vector units. That work is done for one step while the
// tiles multiply for the next. A tile past the last row reads on in the activations' memory, which has room.
#pragma once

#include "isa/amx.h"
#include "kernels/integer_tile.h"

namespace forerun::FORERUN_ISA {

inline constexpr int kTileRows = 16;
inline constexpr int kTallTileRows = 2 * kTileRows;

template <class Format>
inline constexpr int kTallFromRows = NestedFormat<Format> ? 16 : 16;

// Tiles 0 to 3 hold sums, 4 and 5 rows, and 6 and 7 weights. A flat format's block fills only half of a row.
template <bool Nested>
struct TallUnit {
  TallUnit() {
    static constexpr TileShapes kShapes = [] {
      constexpr int depth = Nested ? kLineBytes : kBlock;
      TileShapes shapes;
      for (int tile = 0; tile < 8; ++tile) {
        shapes.rows[tile] = tile < 6 ? kTileRows : depth / 4;
        shapes.row_bytes[tile] = tile == 4 || tile == 5 ? depth : kLineBytes;
      }
      return shapes;
    }();
    configure_tiles(kShapes);
  }
  ~TallUnit() { release_tiles(); }
};

// Some rows times one panel.
struct TallStep {
  int row = 0;
  int rows = 0;
  int panel = 0;
};

// Calls body(step, the step before) for each step, and once more with an empty one.
template <int Rows, class Body>
void for_each_step(int rows, int panels, const NextSpan& next, const Body& body) {
  TallStep before;
  for (int row = 0; row < rows; row += Rows)
    for (int panel = 0; panel < panels; ++panel) {
      if (row % kTallTileRows == 0) next.request(row / kTallTileRows, panel);
      const TallStep step{row, least(Rows, rows - row), panel};
      body(step, before);
      before = step;
    }
  body(TallStep{}, before);
}

// A nested format's weights times their groups' factors, which take 16 bits. So a whole span is one sum.
struct FoldedPanel {
  uint8_t low[kSpan / 4][kLineBytes];   // unsigned
  uint8_t high[kSpan / 4][kLineBytes];  // signed

  template <class Format>
  void fold(const uint8_t* wide, const SpanScales& scales) {
    using Halves [[gnu::vector_size(kLineBytes)]] = uint16_t;
    constexpr int kQuads = kSpan / 4 / Format::kGroups;
    constexpr uint16_t kOffset = Format::kOffset;
    for (int group = 0; group < Format::kGroups; ++group) {
      const I32 twice = (scales.factors[group] & splat_bits(0xffff)) | scales.factors[group] << 16;
      Halves factor, codes;
      std::memcpy(&factor, &twice, kLineBytes);
      UNROLLED (int i = 0; i < kQuads; ++i) {
        const int quad = group * kQuads + i;
        std::memcpy(&codes, wide + quad * kLineBytes, kLineBytes);
        const Halves even = ((codes & 0xff) - kOffset) * factor, odd = ((codes >> 8) - kOffset) * factor;
        const Halves lows = (even & 0xff) | odd << 8, highs = even >> 8 | (odd & 0xff00);
        std::memcpy(low[quad], &lows, kLineBytes);
        std::memcpy(high[quad], &highs, kLineBytes);
      }
    }
  }
};

template <NestedFormat Format>
[[gnu::flatten, gnu::noinline]] void multiply_span(const IntegerProduct& given, int rows, const NextSpan& next) {
  constexpr int kParts = kSpan / kLineBytes, kRowsPerPart = kTallTileRows / kParts;
  const IntegerProduct product = given;
  const auto* x = (const ActivationSpan*)product.x;
  alignas(kLineBytes) FoldedPanel folded[kStripPanels];
  alignas(kLineBytes) uint8_t lows[kTallTileRows][kLineBytes], highs[kTallTileRows][kLineBytes];
  for (int p = 0; p < product.panels; ++p)
    folded[p].fold<Format>(product.weights + p * product.panel_stride, product.scales[p]);

  const auto multiply = [&](const TallStep& step, int part) {
    load_tile<4>(x[step.row].codes + part * kLineBytes, sizeof *x);
    load_tile<6>(folded[step.panel].low[part * kTileRows], kLineBytes);
    add_tile_product<0, 4, 6, false>();
    load_tile<7>(folded[step.panel].high[part * kTileRows], kLineBytes);
    add_tile_product<1, 4, 7, true>();
    if (step.rows <= kTileRows) return;
    load_tile<5>(x[step.row + kTileRows].codes + part * kLineBytes, sizeof *x);
    add_tile_product<2, 5, 6, false>();
    add_tile_product<3, 5, 7, true>();
  };
  const auto finish = [&](const TallStep& step, int part) {
    const SpanScales& scales = product.scales[step.panel];
    for (int r = part * kRowsPerPart; r < least(step.rows, (part + 1) * kRowsPerPart); ++r) {
      const int row = step.row + r;
      const I32 total = load_bits(lows[r]) + (load_bits(highs[r]) << 8);
      add_span_total<Format>(total, scales, x[row], product.sums + row * kStrip + step.panel * kLanes);
    }
  };
  for_each_step<kTallTileRows>(rows, product.panels, next, [&](const TallStep& step, const TallStep& before) {
    zero_tile<0>(), zero_tile<1>(), zero_tile<2>(), zero_tile<3>();
    for (int part = 0; part < kParts; ++part) {
      if (step.rows) multiply(step, part);
      finish(before, part);
    }
    if (step.rows) store_tile<0>(lows, kLineBytes), store_tile<1>(highs, kLineBytes);
    if (step.rows > kTileRows) store_tile<2>(lows[kTileRows], kLineBytes), store_tile<3>(highs[kTileRows], kLineBytes);
  });
}

// A flat format has a float scale for each block, so each block is a product of its own.
template <class Format>
[[gnu::flatten, gnu::noinline]] void multiply_span(const IntegerProduct& given, int rows, const NextSpan& next) {
  const IntegerProduct product = given;
  const auto* x = (const ActivationBlock*)product.x;
  alignas(kLineBytes) uint8_t dots[kSpanBlocks][kTileRows][kLineBytes];
  for_each_step<kTileRows>(rows, product.panels, next, [&](const TallStep& step, const TallStep& before) {
    const uint8_t* weights = product.weights + step.panel * product.panel_stride;
    const auto multiply = [&](int block, auto parity) {
      zero_tile<parity>();
      load_tile<4 + parity>(x[step.row * kSpanBlocks + block].codes, kSpanBlocks * sizeof *x);
      load_tile<6 + parity>(weights + Format::planes_offset(block), kLineBytes);
      add_tile_product<parity, 4 + parity, 6 + parity, false>();
    };
    // Rows past the last are computed too. The sums have room for them, and nobody reads them.
    float* const place = product.sums + before.row * kStrip + before.panel * kLanes;
    F32 sums[kTileRows];
    UNROLLED (int r = 0; r < kTileRows; ++r) sums[r] = load(place + r * kStrip);
    const auto finish = [&](int block) {
      const BlockScales<Format> scales(product.weights + before.panel * product.panel_stride +
                                       Format::header_offset(block));
      UNROLLED (int r = 0; r < kTileRows; ++r) {
        const ActivationBlock& row = x[(before.row + r) * kSpanBlocks + block];
        sums[r] = scales.extend(sums[r], load_bits(dots[block][r]) + splat_bits(row.start), row);
      }
    };
    for (int block = 0; block < product.blocks; block += 2) {
      const bool has_second = block + 1 < product.blocks;
      if (step.rows) multiply(block, std::integral_constant<int, 0>{});
      if (step.rows && has_second) multiply(block + 1, std::integral_constant<int, 1>{});
      if (before.rows) finish(block);
      if (before.rows && has_second) finish(block + 1);
      if (step.rows) store_tile<0>(dots[block], kLineBytes), store_tile<1>(dots[block + 1], kLineBytes);
    }
    UNROLLED (int r = 0; r < kTileRows; ++r) store(place + r * kStrip, sums[r]);
  });
}

}  // namespace forerun::FORERUN_ISA
