// How quantised weights lie in a panel.
//
// Packing only permutes bits, so a matrix is as large in memory as in its file. A packed *unit* is
// one file block of each of a panel's channels: a header of scales, then the code planes of each
// block of 32 columns. A weight is scale * (code - kOffset) - minimum.
//
// A *flat* format has a float scale and minimum for each block. A *nested* one has them for each span, and
// multiplies them by small integers for each group of 16 or 32 columns.
#pragma once

#include "kernels/vector.h"

namespace forerun::FORERUN_ISA {

inline uint8_t* panel_of(const PackedMatrix& matrix, int channel) {
  return matrix.data + channel % kStrip / kLanes * matrix.part_bytes + channel / kStrip * matrix.panel_bytes;
}

// One channel's place in a header or in planes. A field at `offset` in a channel's bytes lies at
// offset * kLanes, beside the same field of the other channels.
struct LaneWriter {
  uint8_t* base;
  int lane;

  template <class T>
  void put(int offset, T value) const {
    std::memcpy(base + offset * kLanes + lane * sizeof(T), &value, sizeof(T));
  }
};

inline F32 header_f16(const uint8_t* header, int offset) {
  return load_f16(reinterpret_cast<const uint16_t*>(header + offset * kLanes));
}

// The codes of one block. Below 8 bits, the first lines hold the low four or two bits of each quad in
// turn, and the others hold the bits above them.
template <int Bits>
struct Planes {
  static constexpr int kChannelBytes = Bits * kBlock / 8;
  static constexpr int kLowBits = Bits < 4 ? 2 : 4, kHighBits = Bits - kLowBits;
  static constexpr uint32_t kLowMask = ((1u << kLowBits) - 1) * 0x01010101u;
  static constexpr uint32_t kHighMask = ((1u << kHighBits) - 1) * 0x01010101u << kLowBits;

  static void write(LaneWriter out, const uint8_t* codes) {
    if constexpr (Bits == 4) {  // the commonest, in a third of the instructions
      UNROLLED (int line = 0; line < 4; ++line) {
        const auto quads = read_as<uint64_t>(codes + 8 * line);
        out.put(4 * line, uint32_t(quads | quads >> 28));
      }
      return;
    }
    uint32_t lines[Bits] = {};
    UNROLLED (int quad = 0; quad < 8; ++quad) {
      const auto word = read_as<uint32_t>(codes + 4 * quad);
      if constexpr (Bits == 8) {
        lines[quad] = word;
      } else {
        const int low = quad * kLowBits, high = quad * kHighBits;
        lines[low / 8] |= (word & kLowMask) << low % 8;
        if constexpr (kHighBits > 0) lines[kLowBits + high / 8] |= (word & kHighMask) >> kLowBits << high % 8;
      }
    }
    for (int line = 0; line < Bits; ++line) out.put(4 * line, lines[line]);
  }

  static I32 read(const uint8_t* planes, int quad) {
    if constexpr (Bits == 8) return load_bits(planes + quad * kLineBytes);
    const int low = quad * kLowBits, high = quad * kHighBits;
    const I32 line = load_bits(planes + low / 8 * kLineBytes);
    // The top bits of a byte need no mask where bytes can be shifted, as on Arm.
    const I32 codes = low % 8 + kLowBits == 8 ? shift_bytes_right(line, low % 8)
                                              : shift_left(line, -(low % 8)) & splat_bits(kLowMask);
    if constexpr (kHighBits == 0) return codes;
    const I32 tops = shift_left(load_bits(planes + (kLowBits + high / 8) * kLineBytes), kLowBits - high % 8);
    return codes | (tops & splat_bits(kHighMask));
  }

 private:
  static I32 shift_left(I32 a, int bits) { return bits > 0 ? a << bits : bits < 0 ? a >> -bits : a; }
};

// Four words of 6-bit bytes in three lines. Each line has one word, and in its top bits a part of the fourth.
// Those parts are XORed beforehand with the bits that shifting drags along, so reading needs only one mask.
struct SixBitWords {
  static constexpr uint32_t kMask = 0x3f3f3f3f;

  static void write(LaneWriter out, int offset, const void* bytes) {
    uint32_t words[4];
    std::memcpy(words, bytes, sizeof words);
    const uint32_t tops = words[3] ^ words[0] >> 6 ^ words[1] >> 4 ^ words[2] >> 2;
    for (int line = 0; line < 3; ++line) out.put(offset + 4 * line, words[line] | (tops >> 2 * line & 0x03030303) << 6);
  }

  static I32 read(const uint8_t* lines, int word) {
    const auto line = [&](int index) { return load_bits(lines + index * kLineBytes); };
    return (word < 3 ? line(word) : line(0) >> 6 ^ line(1) >> 4 ^ line(2) >> 2) & splat_bits(kMask);
  }
};

template <>
struct Planes<6> {
  static constexpr int kChannelBytes = 24;

  static void write(LaneWriter out, const uint8_t* codes) {
    for (int half = 0; half < 2; ++half) SixBitWords::write(out, 12 * half, codes + 16 * half);
  }

  static I32 read(const uint8_t* planes, int quad) {
    return SixBitWords::read(planes + quad / 4 * 3 * kLineBytes, quad % 4);
  }
};

template <int Bits, int Offset, int Blocks, int HeaderBytes, class Stored = Planes<Bits>>
struct Quantized {
  using Codes = Stored;
  static constexpr int kBits = Bits;
  static constexpr int kOffset = Offset;
  static constexpr int kBlocks = Blocks;  // in a unit
  static constexpr bool kHasMinimum = false;
  static constexpr int kFileBytes = HeaderBytes + Blocks * Codes::kChannelBytes;
  static constexpr int kBlockBytes = kFileBytes * kLanes / Blocks;  // of a panel, headers included

  static constexpr size_t header_offset(size_t block) { return block / Blocks * kFileBytes * kLanes; }
  static constexpr size_t planes_offset(size_t block) {
    return header_offset(block) + (HeaderBytes + block % Blocks * Codes::kChannelBytes) * kLanes;
  }
};

// Its header gives scale() and factors(), and if it has minimums minimum() and minimum_factors().
// The factors come as words, each with a byte for each of four groups.
template <int Bits, int Offset, int Groups, int HeaderBytes, class Stored = Planes<Bits>>
struct Nested : Quantized<Bits, Offset, kSpanBlocks, HeaderBytes, Stored> {
  static constexpr int kGroups = Groups;  // in a span
};

template <class Format>
concept NestedFormat = requires { Format::kGroups; };

}  // namespace forerun::FORERUN_ISA
