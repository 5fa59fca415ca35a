// Rows times a widened span, with Arm's i8mm.
//
// Its instruction multiplies two rows by two channels over an *octet* of columns: twice a dot product's work.
// A register of sums is then [row 0: channels 0 and 1, row 1: channels 0 and 1], and all that meets it is laid out
// alike.
#pragma once

#include "kernels/integer_tile.h"

namespace forerun::FORERUN_ISA {

// A tile is two pairs of rows by four of channels. Its sums and their totals take half of the registers.
inline constexpr int kRowPairs = 2, kChannelPairs = 4;
inline constexpr int kTallTileRows = 2 * kRowPairs;
inline constexpr int kOctets = kSpan / 8;

template <class Format>
concept TallFormat = IntegerFormat<Format>;

// Laying a span out costs what one tile saves.
template <class Format>
inline constexpr int kTallFromRows = 2 * kTallTileRows;

struct TallUnit {};  // needs no set-up

template <class Register>
Register low_halves(Register a, Register b) {
  return Register(vzip1q_u64(uint64x2_t(a), uint64x2_t(b)));
}

template <class Register>
Register high_halves(Register a, Register b) {
  return Register(vzip2q_u64(uint64x2_t(a), uint64x2_t(b)));
}

// A value for each channel of a panel, as a register for each pair of them.
template <class Register>
void spread_channels(const Vector<Register>& values, Register* pairs) {
  UNROLLED (int i = 0; i < 4; ++i) {
    pairs[2 * i] = low_halves(values.part[i], values.part[i]);
    pairs[2 * i + 1] = high_halves(values.part[i], values.part[i]);
  }
}

inline int32x4_t spread_rows(int32_t first, int32_t second) {
  return vcombine_s32(vdup_n_s32(first), vdup_n_s32(second));
}
inline float32x4_t spread_rows(float first, float second) {
  return vcombine_f32(vdup_n_f32(first), vdup_n_f32(second));
}

struct PairedCodes {
  int8x16_t weights[kStripPanels][kOctets][kLanes / 2];
  int8x16_t rows[kOctets][kRowPairs];

  template <class Format>
  void set_weights(const IntegerProduct& product, int panel, int block) {
    UNROLLED (int octet = 0; octet < 4; ++octet) {
      const I32 first = product.codes<Format>(block, panel, 2 * octet);
      const I32 second = product.codes<Format>(block, panel, 2 * octet + 1);
      int8x16_t* pairs = weights[panel][4 * block + octet];
      UNROLLED (int i = 0; i < 4; ++i) {
        pairs[2 * i] = int8x16_t(vzip1q_u32(first.part[i], second.part[i]));
        pairs[2 * i + 1] = int8x16_t(vzip2q_u32(first.part[i], second.part[i]));
      }
    }
  }

  void set_rows(int pair, int block, const int8_t* first, const int8_t* second) {
    UNROLLED (int half = 0; half < 2; ++half) {
      const int8x16_t a = vld1q_s8(first + 16 * half), b = vld1q_s8(second + 16 * half);
      rows[4 * block + 2 * half][pair] = low_halves(a, b);
      rows[4 * block + 2 * half + 1][pair] = high_halves(a, b);
    }
  }

  // Adds a run of octets to a tile's sums.
  template <int Octets>
  void add(int32x4_t (&dots)[kRowPairs][kChannelPairs], int panel, int first_pair, int first_octet) const {
    UNROLLED (int i = 0; i < Octets; ++i)
      UNROLLED (int r = 0; r < kRowPairs; ++r)
        UNROLLED (int c = 0; c < kChannelPairs; ++c)
          dots[r][c] =
              vmmlaq_s32(dots[r][c], rows[first_octet + i][r], weights[panel][first_octet + i][first_pair + c]);
  }
};

template <NestedFormat Format>
[[gnu::flatten, gnu::noinline]] void multiply_span(const IntegerProduct& product, int rows, const NextSpan& next) {
  constexpr int kGroups = Format::kGroups, kGroupOctets = kOctets / kGroups;
  const auto* x = (const ActivationSpan*)product.x;
  PairedCodes codes;
  uint32x4_t factors[kStripPanels][kGroups][kLanes / 2];
  for (int panel = 0; panel < product.panels; ++panel) {
    for (int block = 0; block < kSpanBlocks; ++block) codes.set_weights<Format>(product, panel, block);
    for (int group = 0; group < kGroups; ++group)
      spread_channels(product.scales[panel].factors[group], factors[panel][group]);
  }

  for (int row = 0; row < rows; row += kTallTileRows) {
    [[maybe_unused]] int32x4_t starts[kGroups][kRowPairs];
    for (int pair = 0; pair < kRowPairs; ++pair) {
      // The last row stands in for those past it.
      const ActivationSpan &a = x[least(row + 2 * pair, rows - 1)], &b = x[least(row + 2 * pair + 1, rows - 1)];
      for (int block = 0; block < kSpanBlocks; ++block)
        codes.set_rows(pair, block, a.codes + block * kBlock, b.codes + block * kBlock);
      for (int group = 0; Format::kOffset > 0 && group < kGroups; ++group)
        starts[group][pair] = spread_rows(a.corrections[group], b.corrections[group]);
    }
    for (int panel = 0; panel < product.panels; ++panel) {
      next.request(row / kTallTileRows, panel);
      I32 by_row[kTallTileRows];
      for (int first = 0; first < kLanes / 2; first += kChannelPairs) {
        uint32x4_t totals[kRowPairs][kChannelPairs] = {};
#pragma GCC unroll 1
        for (int group = 0; group < kGroups; ++group) {
          int32x4_t dots[kRowPairs][kChannelPairs];
          UNROLLED (int r = 0; r < kRowPairs; ++r)
            UNROLLED (int c = 0; c < kChannelPairs; ++c)
              dots[r][c] = Format::kOffset > 0 ? starts[group][r] : vdupq_n_s32(0);
          codes.add<kGroupOctets>(dots, panel, first, group * kGroupOctets);
          UNROLLED (int r = 0; r < kRowPairs; ++r)
            UNROLLED (int c = 0; c < kChannelPairs; ++c)
              totals[r][c] += uint32x4_t(dots[r][c]) * factors[panel][group][first + c];
        }
        UNROLLED (int r = 0; r < kRowPairs; ++r)
          UNROLLED (int c = 0; c < kChannelPairs; c += 2) {
            by_row[2 * r].part[(first + c) / 2] = low_halves(totals[r][c], totals[r][c + 1]);
            by_row[2 * r + 1].part[(first + c) / 2] = high_halves(totals[r][c], totals[r][c + 1]);
          }
      }
      for (int r = row; r < least(rows, row + kTallTileRows); ++r)
        add_span_total<Format>(by_row[r - row], product.scales[panel], x[r],
                               product.sums + r * kStrip + panel * kLanes);
    }
  }
}

// The arithmetic of BlockScales::extend, on pairs.
template <class Format>
[[gnu::flatten, gnu::noinline]] void multiply_span(const IntegerProduct& product, int rows, const NextSpan& next) {
  struct {
    float32x4_t scale[kLanes / 2], origin[kLanes / 2], minimum[kLanes / 2];
  } channels[kStripPanels][kSpanBlocks];
  struct {
    int32x4_t start;
    float32x4_t scale, minus_total;
  } pairs[kSpanBlocks][kRowPairs];
  PairedCodes codes;
  for (int panel = 0; panel < product.panels; ++panel)
    for (int block = 0; block < product.blocks; ++block) {
      codes.set_weights<Format>(product, panel, block);
      const BlockScales<Format> scales(product.weights + panel * product.panel_stride + Format::header_offset(block));
      spread_channels(scales.scale, channels[panel][block].scale);
      spread_channels(scales.origin, channels[panel][block].origin);
      if constexpr (Format::kHasMinimum) spread_channels(scales.minimum, channels[panel][block].minimum);
    }

  for (int row = 0; row < rows; row += kTallTileRows) {
    // The last row stands in for those past it.
    const auto row_at = [&](int r) { return least(row + r, rows - 1); };
    for (int block = 0; block < product.blocks; ++block)
      for (int pair = 0; pair < kRowPairs; ++pair) {
        const auto* x = (const ActivationBlock*)product.x + block;
        const ActivationBlock &a = x[row_at(2 * pair) * kSpanBlocks], &b = x[row_at(2 * pair + 1) * kSpanBlocks];
        codes.set_rows(pair, block, a.codes, b.codes);
        pairs[block][pair] = {spread_rows(a.start, b.start), spread_rows(a.scale, b.scale),
                              spread_rows(a.minus_total, b.minus_total)};
      }
    for (int panel = 0; panel < product.panels; ++panel) {
      next.request(row / kTallTileRows, panel);
      for (int first = 0; first < kLanes / 2; first += kChannelPairs) {
        const auto place = [&](int r, int c) {
          return product.sums + row_at(r) * kStrip + panel * kLanes + 2 * (first + c);
        };
        float32x4_t sums[kRowPairs][kChannelPairs];
        UNROLLED (int r = 0; r < kRowPairs; ++r)
          UNROLLED (int c = 0; c < kChannelPairs; c += 2) {
            const float32x4_t a = vld1q_f32(place(2 * r, c)), b = vld1q_f32(place(2 * r + 1, c));
            sums[r][c] = low_halves(a, b);
            sums[r][c + 1] = high_halves(a, b);
          }
#pragma GCC unroll 1
        for (int block = 0; block < product.blocks; ++block) {
          int32x4_t dots[kRowPairs][kChannelPairs];
          UNROLLED (int r = 0; r < kRowPairs; ++r)
            UNROLLED (int c = 0; c < kChannelPairs; ++c) dots[r][c] = pairs[block][r].start;
          codes.add<4>(dots, panel, first, 4 * block);
          const auto& own = channels[panel][block];
          UNROLLED (int c = 0; c < kChannelPairs; ++c)
            UNROLLED (int r = 0; r < kRowPairs; ++r) {
              const float32x4_t scaled =
                  vfmaq_f32(own.origin[first + c], float32x4_t(dots[r][c]), own.scale[first + c]);
              sums[r][c] = vfmaq_f32(sums[r][c], scaled, pairs[block][r].scale);
              if constexpr (Format::kHasMinimum)
                sums[r][c] = vfmaq_f32(sums[r][c], own.minimum[first + c], pairs[block][r].minus_total);
            }
        }
        UNROLLED (int r = 0; r < kRowPairs; ++r)
          UNROLLED (int c = 0; c < kChannelPairs; c += 2) {
            vst1q_f32(place(2 * r, c), low_halves(sums[r][c], sums[r][c + 1]));
            vst1q_f32(place(2 * r + 1, c), high_halves(sums[r][c], sums[r][c + 1]));
          }
      }
    }
  }
}

}  // namespace forerun::FORERUN_ISA
