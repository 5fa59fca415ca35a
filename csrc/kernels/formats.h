// Every weight format. Those that are not GGUF's quantised types are defined here.
#pragma once

#include "kernels/gguf_formats.h"
#include "kernels/grid_formats.h"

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

  static F32 scale(const uint8_t* header) { return header_f16(header, 0); }
  static F32 minimum(const uint8_t* header) {
    return fma(splat(-kCentre), scale(header), splat(0) - header_f16(header, 2));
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

template <class Format>
concept FloatFormat = requires { typename Format::Element; };

template <class Format>
concept IntegerFormat = requires { Format::kBits; };

template <class... Formats>
struct FormatList {};

using AllFormats = FormatList<F32Format, F16Format, BF16Format, Fp8Format, Q8_0, Q4_0, Q5_0, Q4_1, Q5_1, MXFP4, TQ2_0,
                              Q1_0, Q2_0, IQ4_NL, IQ4_XS, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS,
                              IQ2_S, IQ3_XXS, IQ3_S, Affine<WeightType::MLX4, 4, 2>, Affine<WeightType::MLX4_G32, 4>,
                              Affine<WeightType::MLX5, 5>, Affine<WeightType::MLX6, 6>, Affine<WeightType::MLX8, 8>>;

}  // namespace forerun::FORERUN_ISA
