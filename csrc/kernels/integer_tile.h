// A few rows times a run of quantised columns of one strip, with the integer sums in registers.
//
// A flat format's block, or a nested one's span, is summed exactly in integers. Its result then extends one float
// chain for each output, in the order of the columns.
#pragma once

#include "kernels/formats.h"

namespace forerun::FORERUN_ISA {

// A span as it is held in L1 for many tiles: codes as bytes, and a flat format's scales as floats.
// The numbers are the same, and so are the results.
template <int Bits, int Offset, bool HasMinimum>
struct WideFlat : Quantized<Bits, Offset, 1, 4 * (1 + HasMinimum), Planes<8>> {
  static constexpr bool kHasMinimum = HasMinimum;

  static F32 scale(const uint8_t* header) { return load((const float*)header); }
  static F32 minimum(const uint8_t* header) { return load((const float*)header + kLanes); }
};

template <int Bits, int Offset, int Groups, bool HasMinimum>
struct WideNested : Nested<Bits, Offset, Groups, 0, Planes<8>> {
  static constexpr bool kHasMinimum = HasMinimum;
};

template <class Format>
struct Widening {
  using Type = WideFlat<Format::kBits, Format::kOffset, Format::kHasMinimum>;
};
template <NestedFormat Format>
struct Widening<Format> {
  using Type = WideNested<Format::kBits, Format::kOffset, Format::kGroups, Format::kHasMinimum>;
};
template <class Format>
using Wide = typename Widening<Format>::Type;

// The codes of one block of a panel, as a line for each quad.
template <class Format>
[[gnu::flatten]] void widen_block(const uint8_t* packed, [[maybe_unused]] const uint16_t* grid, int block,
                                  uint8_t* lines) {
  if constexpr (GridFormat<Format>) {
    Format::widen_block(packed + Format::header_offset(block), grid, block % Format::kBlocks, lines);
  } else {
    const uint8_t* planes = packed + Format::planes_offset(block);
    UNROLLED (int quad = 0; quad < 8; ++quad) store_bits(lines + quad * kLineBytes, Format::Codes::read(planes, quad));
  }
}

// One panel of a span.
template <class Format>
[[gnu::flatten]] void widen(const uint8_t* packed, const uint16_t* grid, int blocks, uint8_t* wide) {
  for (int block = 0; block < blocks; ++block) {
    widen_block<Format>(packed, grid, block, wide + Wide<Format>::planes_offset(block));
    if constexpr (!NestedFormat<Format>) {
      const uint8_t* header = packed + Format::header_offset(block);
      auto* floats = (float*)(wide + Wide<Format>::header_offset(block));
      store(floats, Format::scale(header));
      if constexpr (Format::kHasMinimum) store(floats + kLanes, Format::minimum(header));
    }
  }
}

// One panel of a nested format's span.
struct SpanScales {
  I32 factors[2 * kSpanBlocks];    // of each group, as ScaledDot takes them
  I32 minimum_pairs[kSpanBlocks];  // the factors of two groups' minimums, as halves
  F32 scale;
  F32 minimum;

  template <class Format>
  void decode(const uint8_t* header) {
    scale = Format::scale(header);
    if constexpr (Format::kHasMinimum) minimum = Format::minimum(header);
    UNROLLED (int word = 0; word < Format::kGroups / 4; ++word) {
      const I32 bytes = Format::factors(header, word);
      // Only a format without minimums needs negative factors.
      UNROLLED (int byte = 0; byte < 4; ++byte) factors[4 * word + byte] = as_factor<!Format::kHasMinimum>(bytes, byte);
      if constexpr (Format::kHasMinimum) {
        const I32 four = Format::minimum_factors(header, word);
        minimum_pairs[2 * word] = four & splat_bits(0x00ff00ff);
        minimum_pairs[2 * word + 1] = four >> 8 & splat_bits(0x00ff00ff);
      }
    }
  }
};

struct IntegerProduct {
  const uint8_t* weights;
  size_t panel_stride;
  int panels;
  int blocks;
  const void* x;  // the first row's ActivationBlocks, or its ActivationSpan
  size_t span_stride;
  float* sums;               // [row][kStrip]
  const SpanScales* scales;  // of each panel, if the format is nested

  template <class Format>
  I32 codes(size_t block, int panel, int quad) const {
    return Format::Codes::read(weights + panel * panel_stride + Format::planes_offset(block), quad);
  }
};

// Makes the compiler read memory again, where it would hold values in registers that it lacks.
inline void forget_memory() { asm volatile("" ::: "memory"); }

// One panel of a flat format's block.
template <class Format>
struct BlockScales {
  F32 scale, origin, minimum{};

  explicit BlockScales(const uint8_t* header) : scale(Format::scale(header)) {
    origin = scale * splat(-kOrigin);  // exact: a scale has at most 11 significant bits
    if constexpr (Format::kHasMinimum) minimum = Format::minimum(header);
  }

  // Extends a row's float chains by its integer sums, which include its start.
  F32 extend(F32 sum, I32 dots, const ActivationBlock& x) const {
    sum = fma(fma(as_float(dots), scale, origin), splat(x.scale), sum);
    if constexpr (Format::kHasMinimum) sum = fma(minimum, splat(x.minus_total), sum);
    return sum;
  }
};

// The float sums stay in L1, which leaves the registers to the integer ones.
template <class Format, int Rows, int Panels>
void add_flat_block(const IntegerProduct& product, size_t block, int first_panel) {
  const auto* x = (const ActivationBlock*)product.x + block / kSpanBlocks * product.span_stride + block % kSpanBlocks;
  Dot<Format::kBits, 8> dots[Rows][Panels];
  UNROLLED (int r = 0; r < Rows; ++r)
    UNROLLED (int p = 0; p < Panels; ++p) dots[r][p].start(x[r * kSpanBlocks].start);
  UNROLLED (int quad = 0; quad < 8; ++quad) {
    I32 codes[Panels];
    UNROLLED (int p = 0; p < Panels; ++p) codes[p] = product.codes<Format>(block, first_panel + p, quad);
    UNROLLED (int r = 0; r < Rows; ++r)
      UNROLLED (int p = 0; p < Panels; ++p) dots[r][p].add(quad, codes[p], x[r * kSpanBlocks].codes + 4 * quad);
    if constexpr (Rows >= kRereadFromRows) forget_memory();
  }
  UNROLLED (int p = 0; p < Panels; ++p) {
    const int panel = first_panel + p;
    const BlockScales<Format> scales(product.weights + panel * product.panel_stride + Format::header_offset(block));
    UNROLLED (int r = 0; r < Rows; ++r) {
      float* place = product.sums + r * kStrip + panel * kLanes;
      store(place, scales.extend(load(place), dots[r][p].finish(), x[r * kSpanBlocks]));
    }
  }
  forget_memory();
}

using SpanTotals = I32[kStripPanels];

// A total cannot overflow: it is at most 256 * 127 * 32 * 128, for Q6_K.
template <class Format, int Rows, int Panels>
void add_nested_block(const IntegerProduct& product, size_t block, int first_panel, SpanTotals* totals) {
  constexpr int kGroups = Format::kGroups / kSpanBlocks, kQuads = 8 / kGroups;
  const auto* x = (const ActivationSpan*)product.x;
  UNROLLED (int in_block = 0; in_block < kGroups; ++in_block) {
    const size_t group = block * kGroups + in_block;
    const auto factor = [&](int p) -> const I32& { return product.scales[first_panel + p].factors[group]; };
    ScaledDot<Format::kBits, kQuads, (Format::kOffset > 0)> dots[Rows][Panels];
    UNROLLED (int r = 0; r < Rows; ++r)
      UNROLLED (int p = 0; p < Panels; ++p) dots[r][p].start(x[r].corrections[group]);
    UNROLLED (int i = 0; i < kQuads; ++i) {
      const int quad = in_block * kQuads + i;
      I32 codes[Panels];
      UNROLLED (int p = 0; p < Panels; ++p) codes[p] = product.codes<Format>(block, first_panel + p, quad);
      UNROLLED (int r = 0; r < Rows; ++r)
        UNROLLED (int p = 0; p < Panels; ++p)
          dots[r][p].add(i, codes[p], x[r].codes + block * kBlock + 4 * quad, factor(p));
      if constexpr (Rows >= kRereadFromRows) forget_memory();
    }
    UNROLLED (int p = 0; p < Panels; ++p) {
      // GCC would copy the struct in 16-byte pieces, and each load of the copy would stall.
      const I32 own = load_bits((const uint8_t*)&factor(p));
      UNROLLED (int r = 0; r < Rows; ++r)
        totals[r][first_panel + p] = totals[r][first_panel + p] + dots[r][p].finish(own);
    }
    forget_memory();
  }
}

// Extends the float chains of one row and one panel by a span's integer totals.
template <class Format>
void add_span_total(I32 total, const SpanScales& scales, const ActivationSpan& x, float* place) {
  F32 sum = to_float(total) * scales.scale;
  if constexpr (Format::kHasMinimum) {
    I32 minimums = dot_halves(scales.minimum_pairs[0], x.corrections[0]);
    UNROLLED (int pair = 1; pair < Format::kGroups / 2; ++pair)
      minimums = minimums + dot_halves(scales.minimum_pairs[pair], x.corrections[pair]);
    sum = fma(to_float(minimums), splat(0) - scales.minimum, sum);
  }
  store(place, fma(sum, splat(x.scale), load(place)));
}

template <class Format, int Rows>
void finish_span(const IntegerProduct& product, const SpanTotals* totals) {
  const auto* x = (const ActivationSpan*)product.x;
  for (int panel = 0; panel < product.panels; ++panel)
    UNROLLED (int r = 0; r < Rows; ++r)
      add_span_total<Format>(totals[r][panel], product.scales[panel], x[r], product.sums + r * kStrip + panel * kLanes);
}

template <class Format, int Rows, int Panels, int PrefetchBytes, bool IsWholeStrip>
[[gnu::flatten, gnu::noinline]] void integer_tile(const IntegerProduct& given, const Prefetch& prefetch) {
  // Copies, which forget_memory() leaves in registers. With one more lambda around the loop, GCC keeps them in memory.
  IntegerProduct product = given;
  Prefetch ahead = prefetch;
  const auto for_each_block = [&](const auto& add) {
    for (size_t block = 0; block < size_t(product.blocks); ++block, ahead.next += ahead.step)
      // Unrolled so that each stream has loads of its own, which the hardware prefetcher can follow.
      UNROLLED (int panel = 0; panel < kStripPanels; panel += Panels) {
        if (!IsWholeStrip && panel > 0 && panel == product.panels) break;
        ahead.from_stream(panel).request<Panels, PrefetchBytes>();
        add(block, panel);
      }
  };
  if constexpr (NestedFormat<Format>) {
    SpanTotals totals[Rows];
    UNROLLED (int r = 0; r < Rows; ++r)
      UNROLLED (int panel = 0; panel < kStripPanels; ++panel) totals[r][panel] = splat_bits(0);
    asm volatile("" : : "r"(totals) : "memory");  // they stay in L1, like the float sums
    for_each_block(
        [&](size_t block, int panel) { add_nested_block<Format, Rows, Panels>(product, block, panel, totals); });
    finish_span<Format, Rows>(product, totals);
  } else {
    for_each_block([&](size_t block, int panel) { add_flat_block<Format, Rows, Panels>(product, block, panel); });
  }
}

template <class Format, TileShape Tile, int PrefetchBytes>
void multiply_integers(const IntegerProduct& product, int rows, const Prefetch& ahead) {
  // A lone row loses up to 8% to the test for a slice's end, so whole strips get a loop without it.
  if constexpr (Tile.panels < kStripPanels)
    if (rows == 1 && product.panels == kStripPanels)
      return integer_tile<Format, 1, Tile.panels, PrefetchBytes, true>(product, ahead);
  with_constant<Tile.rows>(
      rows, [&](auto height) { integer_tile<Format, height, Tile.panels, PrefetchBytes, false>(product, ahead); });
}

}  // namespace forerun::FORERUN_ISA
