// Weight formats: how each is read from a file, and how it lies in a panel.
//
// Packing only permutes bits, so a matrix is as large in memory as in its file. A packed *unit* is
// one file block of each of a panel's channels: a header of scales, then the code planes of each
// block of 32 columns. A quantised weight is scale * (code - kOffset) - minimum.
//
// A new format is one struct here and one line in table.cpp.
#pragma once

#include "kernels/vector.h"

namespace forerun::FORERUN_ISA {

struct F32Format {
  static constexpr WeightType kType = WeightType::F32;
  using Element = float;
  static F32 read(const Element* p) { return load(p); }
  static void write(Element* p, F32 a) { store(p, a); }
};

struct F16Format {
  static constexpr WeightType kType = WeightType::F16;
  using Element = uint16_t;
  static F32 read(const Element* p) { return load_f16(p); }
  // Saturates: one infinity in the cache would turn every later token into NaN.
  static void write(Element* p, F32 a) { store_f16(p, min(splat(65504), max(splat(-65504), a))); }
};

struct BF16Format {
  static constexpr WeightType kType = WeightType::BF16;
  using Element = uint16_t;
  static F32 read(const Element* p) { return as_float(load_u16(p) << 16); }
};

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

// The codes of one block. Below 8 bits, line i holds the nibbles of quads 2i and 2i + 1, and the
// lines after the fourth hold the bits above them.
template <int Bits>
struct Planes {
  static constexpr int kChannelBytes = Bits * kBlock / 8;
  static constexpr int kHighBits = Bits - 4;
  static constexpr uint32_t kNibbles = 0x0f0f0f0f;
  static constexpr uint32_t kHighMask = ((1u << kHighBits) - 1) * 0x10101010u;

  static void write(LaneWriter out, const uint8_t* codes) {
    uint32_t lines[Bits] = {};
    UNROLLED (int quad = 0; quad < 8; ++quad) {
      const auto word = read_as<uint32_t>(codes + 4 * quad);
      if constexpr (Bits == 8) {
        lines[quad] = word;
      } else {
        lines[quad / 2] |= (word & kNibbles) << 4 * (quad % 2);
        const int bit = quad * kHighBits;
        if constexpr (kHighBits > 0) lines[4 + bit / 8] |= (word & kHighMask) >> 4 << bit % 8;
      }
    }
    for (int line = 0; line < Bits; ++line) out.put(4 * line, lines[line]);
  }

  static I32 read(const uint8_t* planes, int quad) {
    if constexpr (Bits == 8) return load_bits(planes + quad * kLineBytes);
    const I32 low = shift_left(load_bits(planes + quad / 2 * kLineBytes), -4 * (quad % 2)) & splat_bits(kNibbles);
    if constexpr (kHighBits == 0) return low;
    const int bit = quad * kHighBits;
    return low | (shift_left(load_bits(planes + (4 + bit / 8) * kLineBytes), 4 - bit % 8) & splat_bits(kHighMask));
  }

 private:
  static I32 shift_left(I32 a, int bits) { return bits > 0 ? a << bits : bits < 0 ? a >> -bits : a; }
};

template <int Bits, int Offset, int Blocks, int HeaderBytes, int StoredBits = Bits>
struct Quantized {
  using Codes = Planes<StoredBits>;
  static constexpr int kBits = Bits;
  static constexpr int kOffset = Offset;
  static constexpr int kBlocks = Blocks;  // in a unit
  static constexpr int kGroups = 1;       // scales in a block
  static constexpr bool kHasMinimum = false;
  static constexpr int kFileBytes = HeaderBytes + Blocks * Codes::kChannelBytes;
  static constexpr int kBlockBytes = kFileBytes * kLanes / Blocks;  // of a panel, headers included

  static constexpr size_t header_offset(size_t block) { return block / Blocks * kFileBytes * kLanes; }
  static constexpr size_t planes_offset(size_t block) {
    return header_offset(block) + (HeaderBytes + block % Blocks * Codes::kChannelBytes) * kLanes;
  }
};

inline void split_nibbles(const uint8_t* __restrict bytes, int n, uint8_t* __restrict codes) {
  constexpr uint64_t kNibbles = 0x0f0f0f0f0f0f0f0f;
  for (int i = 0; i < n; i += 8) {
    const uint64_t word = read_as<uint64_t>(bytes + i), low = word & kNibbles, high = word >> 4 & kNibbles;
    std::memcpy(codes + i, &low, 8);
    std::memcpy(codes + n + i, &high, 8);
  }
}

// One f16 scale for each block.
template <int Bits, int Offset>
struct Flat : Quantized<Bits, Offset, 1, 2> {
  static F32 scale(const uint8_t* header, int /*group*/) { return header_f16(header, 0); }
};

struct Q4_0 : Flat<4, 8> {
  static constexpr WeightType kType = WeightType::Q4_0;

  static void split(const uint8_t* file, LaneWriter header, uint8_t* codes) {
    header.put(0, read_as<uint16_t>(file));
    split_nibbles(file + 2, 16, codes);
  }
};

struct Q5_0 : Flat<5, 16> {
  static constexpr WeightType kType = WeightType::Q5_0;

  static void split(const uint8_t* file, LaneWriter header, uint8_t* codes) {
    header.put(0, read_as<uint16_t>(file));
    split_nibbles(file + 6, 16, codes);
    const auto fifth_bits = read_as<uint32_t>(file + 2);
    for (int i = 0; i < kBlock; ++i) codes[i] |= (fifth_bits >> i & 1) << 4;
  }
};

struct Q8_0 : Flat<8, kByteOffset> {
  static constexpr WeightType kType = WeightType::Q8_0;

  static void split(const uint8_t* file, LaneWriter header, uint8_t* codes) {
    header.put(0, read_as<uint16_t>(file));
    for (int i = 0; i < kBlock; ++i) codes[i] = uint8_t(file[2 + i] + kOffset);
  }
};

// Header: d; dmin; a word with the top four bits of each 6-bit minimum; then for each block a byte
// with its 6-bit scale and the minimum's low two bits.
template <int Bits>
struct SixBitScales : Quantized<Bits, 0, 8, 16> {
  static constexpr bool kHasMinimum = true;

  static void split_header(const uint8_t* file, LaneWriter header) {
    header.put(0, read_as<uint16_t>(file));
    header.put(2, read_as<uint16_t>(file + 2));
    const uint8_t* six = file + 4;
    uint32_t tops = 0;
    for (int b = 0; b < 8; ++b) {
      const uint32_t scale = b < 4 ? six[b] & 63 : (six[b + 4] & 15) | six[b - 4] >> 6 << 4;
      const uint32_t minimum = b < 4 ? six[b + 4] & 63 : six[b + 4] >> 4 | six[b] >> 6 << 4;
      header.put(8 + b, uint8_t(scale | minimum << 6));
      tops |= minimum >> 2 << 4 * b;
    }
    header.put(4, tops);
  }

  static F32 scale(const uint8_t* header, int block) {
    return header_f16(header, 0) * to_float(load_i8(header + (8 + block) * kLanes) & splat_bits(63));
  }

  static F32 minimum(const uint8_t* header, int block) {
    const I32 low = load_i8(header + (8 + block) * kLanes) >> 6 & splat_bits(3);
    const I32 top = load_bits(header + 4 * kLanes) >> 4 * block << 2 & splat_bits(60);
    return header_f16(header, 2) * to_float(low | top);
  }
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

// Header: d, then a signed byte for each group of 16 columns.
struct Q6_K : Quantized<6, 32, 8, 18> {
  static constexpr WeightType kType = WeightType::Q6_K;
  static constexpr int kGroups = 2;

  static void split(const uint8_t* __restrict file, LaneWriter header, uint8_t* __restrict codes) {
    header.put(0, read_as<uint16_t>(file + 208));
    for (int group = 0; group < 16; ++group) header.put(2 + group, file[192 + group]);
    for (int half = 0; half < 2; ++half, codes += 128) {
      split_nibbles(file + 64 * half, 64, codes);
      for (int pair = 0; pair < 4; ++pair)
        for (int i = 0; i < 32; ++i) codes[32 * pair + i] |= (file[128 + 32 * half + i] >> 2 * pair & 3) << 4;
    }
  }

  static F32 scale(const uint8_t* header, int group) {
    return header_f16(header, 0) * to_float(load_i8(header + (2 + group) * kLanes));
  }
};

// MLX's affine weights, code * scale + bias. A block is the f16 scale and bias, then the codes as
// one little-endian bit stream.
template <WeightType Type, int Bits, int Blocks = 1>
struct Affine : Quantized<Bits, Bits == 8 ? kByteOffset : 0, Blocks, 4> {
  static constexpr WeightType kType = Type;
  static constexpr bool kHasMinimum = true;
  static constexpr int kCentre = Bits == 8 ? 128 : 0;  // products take whole bytes as signed

  static void split(const uint8_t* __restrict file, LaneWriter header, uint8_t* __restrict codes) {
    header.put(0, read_as<uint16_t>(file));
    header.put(2, read_as<uint16_t>(file + 2));
    for (int eight = 0; eight < Blocks * kBlock / 8; ++eight) {
      uint64_t word = 0;
      std::memcpy(&word, file + 4 + eight * Bits, Bits);
      UNROLLED (int i = 0; i < 8; ++i)
        codes[8 * eight + i] = uint8_t((word >> i * Bits & ((1 << Bits) - 1)) - kCentre + Affine::kOffset);
    }
  }

  static F32 scale(const uint8_t* header, int /*group*/) { return header_f16(header, 0); }
  static F32 minimum(const uint8_t* header, int /*block*/) {
    return fma(splat(-kCentre), scale(header, 0), splat(0) - header_f16(header, 2));
  }
};

// A block is an f32 scale, then E4M3 bytes. These are floats, so activations are not quantised.
struct Fp8Format {
  static constexpr WeightType kType = WeightType::FP8;
  static constexpr int kFileBytes = 4 + kBlock;
  static constexpr int kBlockBytes = kFileBytes * kLanes;

  static F32 read(const uint8_t* block, int column) {
    const I32 bits = load_i8(block + (4 + column) * kLanes);
    // Read as if normal, a subnormal byte gives 2^-7 plus half its value.
    const F32 normal = as_float(((bits & splat_bits(0x7f)) << 20) + splat_bits(120 << 23));
    const F32 magnitude = min(normal, fma(normal, splat(2), splat(-0x1p-6f)));
    return magnitude * as_float(load_bits(block) + (bits & splat_bits(0x80000000)));
  }
};

// Codes as bytes and scales as floats: what tall batches turn a span into, rather than decode it
// once for each tile. The numbers are the same, and so are the results.
template <int Bits, int Offset, int Groups, bool HasMinimum>
struct Wide : Quantized<Bits, Offset, 1, 4 * (Groups + HasMinimum), 8> {
  static constexpr int kGroups = Groups;
  static constexpr bool kHasMinimum = HasMinimum;

  static F32 scale(const uint8_t* header, int group) { return load((const float*)header + group * kLanes); }
  static F32 minimum(const uint8_t* header, int /*block*/) { return scale(header, kGroups); }

  template <class Packed>
  static void widen(const uint8_t* packed, int blocks, uint8_t* out) {
    for (int block = 0; block < blocks; ++block) {
      const uint8_t* header = packed + Packed::header_offset(block);
      const int in_unit = block % Packed::kBlocks;
      auto* scales = (float*)(out + Wide::header_offset(block));
      for (int g = 0; g < kGroups; ++g) store(scales + g * kLanes, Packed::scale(header, in_unit * kGroups + g));
      if constexpr (kHasMinimum) store(scales + kGroups * kLanes, Packed::minimum(header, in_unit));
      UNROLLED (int quad = 0; quad < 8; ++quad)
        store_bits(out + Wide::planes_offset(block) + quad * kLineBytes,
                   Packed::Codes::read(packed + Packed::planes_offset(block), quad));
    }
  }
};

template <class Format>
concept FloatFormat = requires { typename Format::Element; };

}  // namespace forerun::FORERUN_ISA
