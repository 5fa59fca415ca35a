// Rows times a widened span, on AMX. A widened panel is already laid out as AMX takes its weights.
//
// AMX cannot scale its sums, so they come back to the vector units. That work is done for one step while the
// tiles multiply for the next. A tile past the last row reads on in the activations' memory, which has room.
#pragma once

#include "isa/amx.h"
#include "kernels/integer_tile.h"

namespace forerun::FORERUN_ISA {

inline constexpr int kTallTileRows = 2 * kTileRows;

// A flat format would send each block's sums back, and was measured no faster than with VNNI.
template <class Format>
concept TallFormat = NestedFormat<Format>;

// Minimums add work for the vector units, so more rows must share the folding.
template <class Format>
inline constexpr int kTallFromRows = Format::kHasMinimum ? 48 : 32;

// Tiles 0 to 3 hold sums, 4 and 5 rows, and 6 and 7 weights.
struct TallUnit {
  TallUnit() { configure_tiles(); }
  ~TallUnit() { release_tiles(); }
};

// Some rows times one panel.
struct TallStep {
  int row = 0;
  int rows = 0;
  int panel = 0;
};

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
  alignas(kLineBytes) FoldedPanel folded;
  alignas(kLineBytes) uint8_t lows[kTallTileRows][kLineBytes], highs[kTallTileRows][kLineBytes];
  const auto multiply = [&](const TallStep& step, int part) {
    load_tile<4>(x[step.row].codes + part * kLineBytes, sizeof *x);
    load_tile<6>(folded.low[part * kTileRows], kLineBytes);
    add_tile_product<0, 4, 6, false>();
    load_tile<7>(folded.high[part * kTileRows], kLineBytes);
    add_tile_product<1, 4, 7, true>();
    if (step.rows <= kTileRows) return;
    load_tile<5>(x[step.row + kTileRows].codes + part * kLineBytes, sizeof *x);
    add_tile_product<2, 5, 6, false>();
    add_tile_product<3, 5, 7, true>();
  };
  const auto finish = [&](const TallStep& step, int part) {
    // A copy, which stays in registers.
    const SpanScales& stored = product.scales[step.panel];
    SpanScales scales;
    scales.scale = load((const float*)&stored.scale);
    if constexpr (Format::kHasMinimum) {
      scales.minimum = load((const float*)&stored.minimum);
      UNROLLED (int pair = 0; pair < Format::kGroups / 2; ++pair)
        scales.minimum_pairs[pair] = load_bits((const uint8_t*)&stored.minimum_pairs[pair]);
    }
    for (int r = part * kRowsPerPart; r < least(step.rows, (part + 1) * kRowsPerPart); ++r) {
      const int row = step.row + r;
      const I32 total = load_bits(lows[r]) + (load_bits(highs[r]) << 8);
      add_span_total<Format>(total, scales, x[row], product.sums + row * kStrip + step.panel * kLanes);
    }
  };

  TallStep before;
  for (int panel = 0; panel < product.panels; ++panel) {
    folded.fold<Format>(product.weights + panel * product.panel_stride, product.scales[panel]);
    for (int row = 0; row < rows; row += kTallTileRows) {
      const TallStep step{row, least(kTallTileRows, rows - row), panel};
      next.request(row / kTallTileRows, panel);
      zero_tile<0>(), zero_tile<1>(), zero_tile<2>(), zero_tile<3>();
      for (int part = 0; part < kParts; ++part) {
        multiply(step, part);
        finish(before, part);
      }
      store_tile<0>(lows, kLineBytes), store_tile<1>(highs, kLineBytes);
      store_tile<2>(lows[kTileRows], kLineBytes), store_tile<3>(highs[kTileRows], kLineBytes);
      before = step;
    }
  }
  for (int part = 0; part < kParts; ++part) finish(before, part);
}

}  // namespace forerun::FORERUN_ISA
