// GGUF's quantised types: how each block is split into a header and codes, and what the header means.
//
// A new format is one struct here, and its name in AllFormats.
#pragma once

#include "kernels/panel.h"

namespace forerun::FORERUN_ISA {

inline void split_nibbles(const uint8_t* __restrict bytes, int n, uint8_t* __restrict codes) {
  constexpr uint64_t kNibbles = 0x0f0f0f0f0f0f0f0f;
  for (int i = 0; i < n; i += 8) {
    const uint64_t word = read_as<uint64_t>(bytes + i), low = word & kNibbles, high = word >> 4 & kNibbles;
    std::memcpy(codes + i, &low, 8);
    std::memcpy(codes + n + i, &high, 8);
  }
}

// One f16 scale for each block.
template <int Bits, int Offset, class Stored = Planes<Bits>>
struct Flat : Quantized<Bits, Offset, 1, 2, Stored> {
  static F32 scale(const uint8_t* header) { return header_f16(header, 0); }
};

// The same, and an f16 that is added to each weight.
template <int Bits>
struct Shifted : Quantized<Bits, 0, 1, 4> {
  static constexpr bool kHasMinimum = true;

  static F32 scale(const uint8_t* header) { return header_f16(header, 0); }
  static F32 minimum(const uint8_t* header) { return splat(0) - header_f16(header, 2); }
};

// Its f16 fields, then a word of fifth bits if it has them, then the nibbles.
template <WeightType Type, class Layout>
struct Nibbles : Layout {
  static constexpr WeightType kType = Type;
  static constexpr int kHeaderBytes = Layout::kFileBytes - Layout::Codes::kChannelBytes;

  static void split(const uint8_t* file, LaneWriter header, uint8_t* codes) {
    for (int at = 0; at < kHeaderBytes; at += 2) header.put(at, read_as<uint16_t>(file + at));
    split_nibbles(file + Layout::kFileBytes - 16, 16, codes);
    if constexpr (Layout::kBits == 5) {
      const auto fifth_bits = read_as<uint32_t>(file + kHeaderBytes);
      for (int i = 0; i < kBlock; ++i) codes[i] |= (fifth_bits >> i & 1) << 4;
    }
  }
};

// Nibbles that stand for unevenly spaced bytes.
struct TablePlanes : Planes<4> {
  static I32 read(const uint8_t* planes, int quad) {
    constexpr auto as_code = [](int weight) { return uint8_t(weight + kByteOffset); };
    static constexpr uint8_t kTable[16] = {as_code(-127), as_code(-104), as_code(-83), as_code(-65),
                                           as_code(-49),  as_code(-35),  as_code(-22), as_code(-10),
                                           as_code(1),    as_code(13),   as_code(25),  as_code(38),
                                           as_code(53),   as_code(69),   as_code(89),  as_code(113)};
    return look_up(kTable, Planes<4>::read(planes, quad));
  }
};

using Q4_0 = Nibbles<WeightType::Q4_0, Flat<4, 8>>;
using Q5_0 = Nibbles<WeightType::Q5_0, Flat<5, 16>>;
using Q4_1 = Nibbles<WeightType::Q4_1, Shifted<4>>;
using Q5_1 = Nibbles<WeightType::Q5_1, Shifted<5>>;
using IQ4_NL = Nibbles<WeightType::IQ4_NL, Flat<8, kByteOffset, TablePlanes>>;

// E2M1 floats, doubled to make them integers.
struct Fp4Planes : Planes<4> {
  static constexpr int kOffset = 12;

  static I32 read(const uint8_t* planes, int quad) {
    static constexpr uint8_t kTable[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return look_up(kTable, Planes<4>::read(planes, quad));
  }
};

// Header: the exponent of a power of two.
struct MXFP4 : Quantized<5, Fp4Planes::kOffset, 1, 1, Fp4Planes> {
  static constexpr WeightType kType = WeightType::MXFP4;

  static void split(const uint8_t* file, LaneWriter header, uint8_t* codes) {
    header.put(0, file[0]);
    split_nibbles(file + 1, 16, codes);
  }

  static F32 scale(const uint8_t* header) { return as_float(load_i8(header) << 24 >> 1) * splat(0.5f); }
};

// One bit for each code, which is 0 or 2.
struct SignPlane {
  static constexpr int kChannelBytes = kBlock / 8;

  static void write(LaneWriter out, const uint8_t* bits) {
    uint32_t line = 0;
    for (int quad = 0; quad < 8; ++quad) line |= read_as<uint32_t>(bits + 4 * quad) << quad;
    out.put(0, line);
  }

  static I32 read(const uint8_t* plane, int quad) { return (load_bits(plane) >> quad & splat_bits(0x01010101)) << 1; }
};

// An f16 scale for several blocks, and then a stream of bits.
template <WeightType Type, int Bits, int Blocks, class Stored>
struct BitStream : Quantized<2, 1, Blocks, 2, Stored> {
  static constexpr WeightType kType = Type;

  static void split(const uint8_t* __restrict file, LaneWriter header, uint8_t* __restrict codes) {
    header.put(0, read_as<uint16_t>(file));
    for (int i = 0; i < Blocks * kBlock; ++i) codes[i] = file[2 + i * Bits / 8] >> i * Bits % 8 & ((1 << Bits) - 1);
  }

  static F32 scale(const uint8_t* header) { return header_f16(header, 0); }
};

using Q1_0 = BitStream<WeightType::Q1_0, 1, 4, SignPlane>;
using Q2_0 = BitStream<WeightType::Q2_0, 2, 2, Planes<2>>;

struct Q8_0 : Flat<8, kByteOffset> {
  static constexpr WeightType kType = WeightType::Q8_0;

  static void split(const uint8_t* file, LaneWriter header, uint8_t* codes) {
    header.put(0, read_as<uint16_t>(file));
    for (int i = 0; i < kBlock; ++i) codes[i] = uint8_t(file[2 + i] + kOffset);
  }
};

// Header: eight 6-bit factors and eight of minimums; d; dmin.
template <int Bits>
struct SixBitScales : Nested<Bits, 0, 8, 16> {
  static constexpr bool kHasMinimum = true;

  static void split_header(const uint8_t* file, LaneWriter header) {
    // The file has four factors, four of minimums, and the low nibbles of the others, whose top bits are above those.
    const auto word = [&](int index) { return read_as<uint32_t>(file + 4 + 4 * index); };
    const auto later = [&](int index) { return (word(2) >> 4 * index & 0x0f0f0f0f) | (word(index) >> 2 & 0x30303030); };
    const uint32_t factors[4] = {word(0) & SixBitWords::kMask, later(0), word(1) & SixBitWords::kMask, later(1)};
    SixBitWords::write(header, 0, factors);
    header.put(12, read_as<uint16_t>(file));
    header.put(14, read_as<uint16_t>(file + 2));
  }

  static F32 scale(const uint8_t* header) { return header_f16(header, 12); }
  static F32 minimum(const uint8_t* header) { return header_f16(header, 14); }
  static I32 factors(const uint8_t* header, int word) { return SixBitWords::read(header, word); }
  static I32 minimum_factors(const uint8_t* header, int word) { return SixBitWords::read(header, 2 + word); }
};

struct Q4_K : SixBitScales<4> {
  static constexpr WeightType kType = WeightType::Q4_K;

  static void split(const uint8_t* file, LaneWriter header, uint8_t* codes) {
    split_header(file, header);
    for (int run = 0; run < 4; ++run) split_nibbles(file + 16 + 32 * run, 32, codes + 64 * run);
  }
};

struct Q5_K : SixBitScales<5> {
  static constexpr WeightType kType = WeightType::Q5_K;

  static void split(const uint8_t* __restrict file, LaneWriter header, uint8_t* __restrict codes) {
    split_header(file, header);
    for (int run = 0; run < 4; ++run) split_nibbles(file + 48 + 32 * run, 32, codes + 64 * run);
    for (int block = 0; block < kBlocks; ++block)
      for (int i = 0; i < kBlock; ++i) codes[kBlock * block + i] |= (file[16 + i] >> block & 1) << 4;
  }
};

// Header: 16 signed factors; d.
struct Q6_K : Nested<6, 32, 16, 18> {
  static constexpr WeightType kType = WeightType::Q6_K;

  static void split(const uint8_t* __restrict file, LaneWriter header, uint8_t* __restrict codes) {
    for (int at = 0; at < 16; at += 4) header.put(at, read_as<uint32_t>(file + 192 + at));
    header.put(16, read_as<uint16_t>(file + 208));
    for (int half = 0; half < 2; ++half, codes += 128) {
      split_nibbles(file + 64 * half, 64, codes);
      for (int pair = 0; pair < 4; ++pair)
        for (int i = 0; i < 32; ++i) codes[32 * pair + i] |= (file[128 + 32 * half + i] >> 2 * pair & 3) << 4;
    }
  }

  static F32 scale(const uint8_t* header) { return header_f16(header, 16); }
  static I32 factors(const uint8_t* header, int word) { return load_bits(header + word * kLineBytes); }
};

// The 256 low bit pairs of Q2_K and Q3_K: each run of 32 bytes holds four blocks.
inline void split_pairs(const uint8_t* __restrict bytes, uint8_t* __restrict codes) {
  for (int block = 0; block < 8; ++block)
    for (int i = 0; i < kBlock; ++i) codes[kBlock * block + i] = bytes[block / 4 * kBlock + i] >> block % 4 * 2 & 3;
}

// Ternary. Header: d.
struct TQ2_0 : Nested<2, 1, 8, 2> {
  static constexpr WeightType kType = WeightType::TQ2_0;

  static void split(const uint8_t* file, LaneWriter header, uint8_t* codes) {
    header.put(0, read_as<uint16_t>(file + 64));
    split_pairs(file, codes);
  }

  static F32 scale(const uint8_t* header) { return header_f16(header, 0); }
  static I32 factors(const uint8_t* /*header*/, int /*word*/) { return splat_bits(0x01010101); }
};

// Takes 32 from each byte, which is below 64, without a borrow from its neighbour.
inline I32 centred_bytes(I32 bytes) { return (bytes + splat_bits(0x60606060)) ^ splat_bits(0x80808080); }

// Header, as in the file: 16 bytes, each with a factor low and that of a minimum high; d; dmin.
struct Q2_K : Nested<2, 0, 16, 20> {
  static constexpr WeightType kType = WeightType::Q2_K;
  static constexpr bool kHasMinimum = true;

  static void split(const uint8_t* file, LaneWriter header, uint8_t* codes) {
    for (int at = 0; at < 16; at += 4) header.put(at, read_as<uint32_t>(file + at));
    header.put(16, read_as<uint16_t>(file + 80));
    header.put(18, read_as<uint16_t>(file + 82));
    split_pairs(file + 16, codes);
  }

  static F32 scale(const uint8_t* header) { return header_f16(header, 16); }
  static F32 minimum(const uint8_t* header) { return header_f16(header, 18); }
  static I32 factors(const uint8_t* header, int word) { return Planes<4>::read(header, 2 * word); }
  static I32 minimum_factors(const uint8_t* header, int word) { return Planes<4>::read(header, 2 * word + 1); }
};

// Header: 16 6-bit factors; d.
struct Q3_K : Nested<3, 4, 16, 14> {
  static constexpr WeightType kType = WeightType::Q3_K;

  static void split(const uint8_t* __restrict file, LaneWriter header, uint8_t* __restrict codes) {
    const uint8_t* six = file + 96;
    uint8_t factors[16];
    for (int group = 0; group < 16; ++group)
      factors[group] = uint8_t((six[group % 8] >> group / 8 * 4 & 15) | (six[8 + group % 4] >> group / 4 * 2 & 3) << 4);
    SixBitWords::write(header, 0, factors);
    header.put(12, read_as<uint16_t>(file + 108));
    split_pairs(file + 32, codes);
    for (int block = 0; block < kBlocks; ++block)
      for (int i = 0; i < kBlock; ++i) codes[kBlock * block + i] |= (file[i] >> block & 1) << 2;
  }

  static F32 scale(const uint8_t* header) { return header_f16(header, 12); }
  static I32 factors(const uint8_t* header, int word) { return centred_bytes(SixBitWords::read(header, word)); }
};

// Header: the low nibbles of eight 6-bit factors; their top pairs; d.
struct IQ4_XS : Nested<8, kByteOffset, 8, 8, TablePlanes> {
  static constexpr WeightType kType = WeightType::IQ4_XS;

  static void split(const uint8_t* file, LaneWriter header, uint8_t* codes) {
    const uint32_t tops = read_as<uint16_t>(file + 2), lows = read_as<uint32_t>(file + 4);
    uint32_t nibbles = 0, pairs = 0;
    for (int group = 0; group < 8; ++group) {
      const int word = group / 4, byte = group % 4;
      nibbles |= (lows >> 4 * group & 15) << (8 * byte + 4 * word);
      pairs |= (tops >> 2 * group & 3) << (byte % 2 * 8 + byte / 2 * 4 + 2 * word);
    }
    header.put(0, nibbles);
    header.put(4, uint16_t(pairs));
    header.put(6, read_as<uint16_t>(file));
    for (int block = 0; block < kBlocks; ++block) split_nibbles(file + 8 + 16 * block, 16, codes + kBlock * block);
  }

  static F32 scale(const uint8_t* header) { return header_f16(header, 6); }

  static I32 factors(const uint8_t* header, int word) {
    const I32 pairs = load_u16(reinterpret_cast<const uint16_t*>(header + 4 * kLanes));
    const I32 tops = (pairs | pairs << 12) << (4 - 2 * word) & splat_bits(0x30303030);
    return centred_bytes(Planes<4>::read(header, word) | tops);
  }
};

}  // namespace forerun::FORERUN_ISA
