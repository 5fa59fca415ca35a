// The primitives of scalar.h on NEON, with or without the dot product extension. A vector is four registers.
#pragma once

#include <arm_neon.h>

#include <type_traits>

#include "half.h"
#include "products.h"

namespace forerun::FORERUN_ISA {

inline constexpr int kStripPanels = 4;
// The accumulators take half of the 32 registers. Without the dot product, each is twice as large.
#ifdef __ARM_FEATURE_DOTPROD
inline constexpr TileShape kPackedTile{4, 1}, kWideTile = kPackedTile;
#else
inline constexpr TileShape kPackedTile{2, 1}, kWideTile = kPackedTile;
#endif
inline constexpr int kRereadFromRows = 99;
inline constexpr int kFloatTileRows = 4;
inline constexpr int kFloatTileVectors = 4;
inline constexpr int kByteOffset = 0;

template <class Register>
struct Vector {
  Register part[4];
};
using F32 = Vector<float32x4_t>;
using I32 = Vector<uint32x4_t>;

template <class Function>
[[gnu::always_inline]] inline auto each(Function part) {
  return Vector<decltype(part(0))>{{part(0), part(1), part(2), part(3)}};
}

inline F32 splat(float x) {
  return each([=](int) { return vdupq_n_f32(x); });
}
inline F32 load(const float* p) {
  return each([=](int i) { return vld1q_f32(p + 4 * i); });
}
inline void store(float* p, F32 a) {
  for (int i = 0; i < 4; ++i) vst1q_f32(p + 4 * i, a.part[i]);
}
inline F32 load_f16(const uint16_t* p) {
  return each([=](int i) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p + 4 * i))); });
}
inline void store_f16(uint16_t* p, F32 a) {
  for (int i = 0; i < 4; ++i) vst1_u16(p + 4 * i, vreinterpret_u16_f16(vcvt_f16_f32(a.part[i])));
}
inline F32 operator+(F32 a, F32 b) {
  return each([&](int i) { return a.part[i] + b.part[i]; });
}
inline F32 operator-(F32 a, F32 b) {
  return each([&](int i) { return a.part[i] - b.part[i]; });
}
inline F32 operator*(F32 a, F32 b) {
  return each([&](int i) { return a.part[i] * b.part[i]; });
}
inline F32 operator/(F32 a, F32 b) {
  return each([&](int i) { return a.part[i] / b.part[i]; });
}
inline F32 fma(F32 a, F32 b, F32 c) {
  return each([&](int i) { return vfmaq_f32(c.part[i], a.part[i], b.part[i]); });
}
// Not vmaxq and vminq, which treat NaN and the sign of zero differently.
inline float32x4_t higher(float32x4_t a, float32x4_t b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
inline F32 max(F32 a, F32 b) {
  return each([&](int i) { return higher(a.part[i], b.part[i]); });
}
inline F32 min(F32 a, F32 b) {
  return each([&](int i) { return vbslq_f32(vcltq_f32(a.part[i], b.part[i]), a.part[i], b.part[i]); });
}
inline F32 first_lanes(int n, F32 a, F32 b) {
  const int32x4_t lanes = {0, 1, 2, 3};
  return each([&](int i) { return vbslq_f32(vcltq_s32(lanes, vdupq_n_s32(n - 4 * i)), a.part[i], b.part[i]); });
}

template <class Combine>
inline float fold_lanes(F32 a, Combine combine) {
  float32x4_t v = combine(combine(a.part[0], a.part[2]), combine(a.part[1], a.part[3]));
  v = combine(v, vextq_f32(v, v, 2));
  return vgetq_lane_f32(combine(v, vextq_f32(v, v, 1)), 0);
}
inline float sum_lanes(F32 a) {
  return fold_lanes(a, [](float32x4_t x, float32x4_t y) { return x + y; });
}
inline float max_lanes(F32 a) { return fold_lanes(a, higher); }

inline I32 splat_bits(uint32_t x) {
  return each([=](int) { return vdupq_n_u32(x); });
}
inline I32 load_bits(const uint8_t* p) {
  return each([=](int i) { return vreinterpretq_u32_u8(vld1q_u8(p + 16 * i)); });
}
inline void store_bits(uint8_t* p, I32 a) {
  for (int i = 0; i < 4; ++i) vst1q_u8(p + 16 * i, vreinterpretq_u8_u32(a.part[i]));
}
inline I32 load_i8(const uint8_t* p) {
  return each([=](int i) {
    const int16x8_t words = vmovl_s8(vreinterpret_s8_u8(vld1_u8(p + i / 2 * 8)));
    return vreinterpretq_u32_s32(i % 2 ? vmovl_high_s16(words) : vmovl_s16(vget_low_s16(words)));
  });
}
inline I32 load_u16(const uint16_t* p) {
  return each([=](int i) { return vmovl_u16(vld1_u16(p + 4 * i)); });
}
inline void store_i8(int8_t* p, I32 a) {
  for (int i = 0; i < 4; i += 2)
    vst1_s8(p + 4 * i, vreinterpret_s8_u8(vmovn_u16(vcombine_u16(vmovn_u32(a.part[i]), vmovn_u32(a.part[i + 1])))));
}
inline I32 operator+(I32 a, I32 b) {
  return each([&](int i) { return a.part[i] + b.part[i]; });
}
inline I32 operator*(I32 a, I32 b) {
  return each([&](int i) { return a.part[i] * b.part[i]; });
}
inline I32 operator^(I32 a, I32 b) {
  return each([&](int i) { return a.part[i] ^ b.part[i]; });
}
inline I32 operator&(I32 a, I32 b) {
  return each([&](int i) { return a.part[i] & b.part[i]; });
}
inline I32 operator|(I32 a, I32 b) {
  return each([&](int i) { return a.part[i] | b.part[i]; });
}
inline I32 operator<<(I32 a, int n) {
  return each([&](int i) { return a.part[i] << n; });
}
inline I32 operator>>(I32 a, int n) {
  return each([&](int i) { return a.part[i] >> n; });
}
inline I32 shift_right_signed(I32 a, int n) {
  return each([&](int i) { return vreinterpretq_u32_s32(vreinterpretq_s32_u32(a.part[i]) >> n); });
}
inline I32 shift_bytes_right(I32 a, int n) {
  return each([&](int i) { return vreinterpretq_u32_u8(vreinterpretq_u8_u32(a.part[i]) >> n); });
}
inline I32 dot_halves(I32 a, int32_t b) {
  const int16x8_t theirs = vreinterpretq_s16_s32(vdupq_n_s32(b));
  return each([&](int i) {
    const int16x8_t ours = vreinterpretq_s16_u32(a.part[i]);
    const int32x4_t low = vmull_s16(vget_low_s16(ours), vget_low_s16(theirs));
    return vreinterpretq_u32_s32(vpaddq_s32(low, vmull_high_s16(ours, theirs)));
  });
}
inline I32 look_up(const uint8_t (&table)[16], I32 a) {
  return each(
      [&](int i) { return vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table), vreinterpretq_u8_u32(a.part[i]))); });
}
template <int Entries>
I32 look_up_halves(const uint16_t* table, I32 a) {
  return each([&](int i) {
    const uint16x8_t at = vreinterpretq_u16_u32(a.part[i]);
    return vreinterpretq_u32_u16(uint16x8_t{table[at[0]], table[at[1]], table[at[2]], table[at[3]], table[at[4]],
                                            table[at[5]], table[at[6]], table[at[7]]});
  });
}

inline F32 as_float(I32 a) {
  return each([&](int i) { return vreinterpretq_f32_u32(a.part[i]); });
}
inline F32 to_float(I32 a) {
  return each([&](int i) { return vcvtq_f32_s32(vreinterpretq_s32_u32(a.part[i])); });
}
inline I32 round_to_int(F32 a) {
  return each([&](int i) { return vreinterpretq_u32_s32(vcvtnq_s32_f32(a.part[i])); });
}

#ifdef __ARM_FEATURE_DOTPROD

template <int Bits, int Quads>
struct Dot {
  I32 total;

  void start(const int32_t& first) { total = splat_bits(uint32_t(first)); }

  void add(int quad, I32 codes, const int8_t* activations) {
    // One load serves four quads, each of which is a lane of it.
    const int8x16_t x = vld1q_s8(activations - 4 * (quad % 4));
    total = each([&](int i) {
      const int32x4_t sum = vreinterpretq_s32_u32(total.part[i]);
      const int8x16_t w = vreinterpretq_s8_u32(codes.part[i]);
      return vreinterpretq_u32_s32(quad % 4 == 0   ? vdotq_laneq_s32(sum, w, x, 0)
                                   : quad % 4 == 1 ? vdotq_laneq_s32(sum, w, x, 1)
                                   : quad % 4 == 2 ? vdotq_laneq_s32(sum, w, x, 2)
                                                   : vdotq_laneq_s32(sum, w, x, 3));
    });
  }

  I32 finish() const { return total; }
};

#else

// A register holds two channels: their four products in 16 bits each if a whole group's fit there, and
// otherwise two sums of 32 bits for each.
template <int Bits, int Quads>
struct Dot {
  static constexpr bool kIsNarrow = ((1 << Bits) - 1) * 127 * Quads <= INT16_MAX;
  std::conditional_t<kIsNarrow, int16x8_t, int32x4_t> sums[8];
  int32_t first;

  void start(const int32_t& given) { first = given; }

  void add(int quad, I32 codes, const int8_t* activations) {
    const int8x16_t x = vreinterpretq_s8_s32(vdupq_n_s32(read_as<int32_t>(activations)));
    const bool is_first = quad == 0;
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const int8x16_t w = vreinterpretq_s8_u32(codes.part[i]);
      const int16x8_t low = vmull_s8(vget_low_s8(w), vget_low_s8(x)), high = vmull_high_s8(w, x);
      auto &a = sums[2 * i], &b = sums[2 * i + 1];
      if constexpr (kIsNarrow) {
        a = is_first ? low : vmlal_s8(a, vget_low_s8(w), vget_low_s8(x));
        b = is_first ? high : vmlal_high_s8(b, w, x);
      } else {
        a = is_first ? vpaddlq_s16(low) : vpadalq_s16(a, low);
        b = is_first ? vpaddlq_s16(high) : vpadalq_s16(b, high);
      }
    }
  }

  I32 finish() const {
    const auto widened = [&](int i) {
      if constexpr (kIsNarrow) {
        return vpaddlq_s16(sums[i]);
      } else {
        return sums[i];
      }
    };
    const I32 total =
        each([&](int i) { return vreinterpretq_u32_s32(vpaddq_s32(widened(2 * i), widened(2 * i + 1))); });
    return total + splat_bits(uint32_t(first));
  }
};

#endif

}  // namespace forerun::FORERUN_ISA

#include "isa/scaled_dot.h"
