// The primitives of scalar.h on AVX-512 with VNNI.
#pragma once

#include <immintrin.h>

#include "half.h"
#include "products.h"

namespace forerun::FORERUN_ISA {

inline constexpr int kStripPanels = 4;  // Ice Lake reads a tenth more with four streams than with two
// Up to 24 of the 32 registers accumulate; the others hold weights, activations and masks.
inline constexpr TileShape kPackedTile{10, 2};  // tall, so that a draft's rows decode each weight once
inline constexpr TileShape kWideTile{6, 4};     // with nothing to decode, this needs the fewest loads
inline constexpr int kRereadFromRows = 99;
inline constexpr int kFloatTileRows = 6;
inline constexpr int kFloatTileVectors = 24;
inline constexpr int kByteOffset = 128;  // vpdpbusd takes its weights unsigned

struct F32 {
  __m512 v;
};
struct I32 {
  __m512i v;
};

inline F32 splat(float x) { return {_mm512_set1_ps(x)}; }
inline F32 load(const float* p) { return {_mm512_loadu_ps(p)}; }
inline void store(float* p, F32 a) { _mm512_storeu_ps(p, a.v); }
inline F32 load_f16(const uint16_t* p) { return {_mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)p))}; }
inline void store_f16(uint16_t* p, F32 a) {
  _mm256_storeu_si256((__m256i*)p, _mm512_cvtps_ph(a.v, _MM_FROUND_TO_NEAREST_INT));
}
inline F32 operator+(F32 a, F32 b) { return {_mm512_add_ps(a.v, b.v)}; }
inline F32 operator-(F32 a, F32 b) { return {_mm512_sub_ps(a.v, b.v)}; }
inline F32 operator*(F32 a, F32 b) { return {_mm512_mul_ps(a.v, b.v)}; }
inline F32 operator/(F32 a, F32 b) { return {_mm512_div_ps(a.v, b.v)}; }
inline F32 fma(F32 a, F32 b, F32 c) { return {_mm512_fmadd_ps(a.v, b.v, c.v)}; }
inline F32 max(F32 a, F32 b) { return {_mm512_max_ps(a.v, b.v)}; }
inline F32 min(F32 a, F32 b) { return {_mm512_min_ps(a.v, b.v)}; }
inline F32 first_lanes(int n, F32 a, F32 b) { return {_mm512_mask_blend_ps(__mmask16((1u << n) - 1), b.v, a.v)}; }

template <class Combine>
inline float fold_lanes(F32 a, Combine combine) {
  a = combine(a, F32{_mm512_shuffle_f32x4(a.v, a.v, 0x0e)});
  a = combine(a, F32{_mm512_shuffle_f32x4(a.v, a.v, 0x01)});
  a = combine(a, F32{_mm512_permute_ps(a.v, 0x0e)});
  return _mm512_cvtss_f32(combine(a, F32{_mm512_permute_ps(a.v, 0x01)}).v);
}
inline float sum_lanes(F32 a) {
  return fold_lanes(a, [](F32 x, F32 y) { return x + y; });
}
inline float max_lanes(F32 a) {
  return fold_lanes(a, [](F32 x, F32 y) { return max(x, y); });
}

inline I32 splat_bits(uint32_t x) { return {_mm512_set1_epi32(int(x))}; }
inline I32 load_bits(const uint8_t* p) { return {_mm512_loadu_si512(p)}; }
inline void store_bits(uint8_t* p, I32 a) { _mm512_storeu_si512(p, a.v); }
inline I32 load_i8(const uint8_t* p) { return {_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)p))}; }
inline I32 load_u16(const uint16_t* p) { return {_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)p))}; }
inline void store_i8(int8_t* p, I32 a) { _mm_storeu_si128((__m128i*)p, _mm512_cvtepi32_epi8(a.v)); }
inline I32 operator+(I32 a, I32 b) { return {_mm512_add_epi32(a.v, b.v)}; }
inline I32 operator*(I32 a, I32 b) { return {_mm512_mullo_epi32(a.v, b.v)}; }
inline I32 operator^(I32 a, I32 b) { return {_mm512_xor_si512(a.v, b.v)}; }
inline I32 operator&(I32 a, I32 b) { return {_mm512_and_epi32(a.v, b.v)}; }
inline I32 operator|(I32 a, I32 b) { return {_mm512_or_epi32(a.v, b.v)}; }
inline I32 operator<<(I32 a, int n) { return {_mm512_slli_epi32(a.v, n)}; }
inline I32 operator>>(I32 a, int n) { return {_mm512_srli_epi32(a.v, n)}; }
inline I32 shift_right_signed(I32 a, int n) { return {_mm512_srai_epi32(a.v, n)}; }
inline I32 shift_bytes_right(I32 a, int n) { return a >> n & splat_bits((0xffu >> n) * 0x01010101u); }
inline I32 dot_halves(I32 a, int32_t b) { return {_mm512_madd_epi16(a.v, _mm512_set1_epi32(b))}; }
inline I32 look_up(const uint8_t (&table)[16], I32 a) {
  return {_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)table)), a.v)};
}
template <int Entries>
I32 look_up_halves(const uint16_t* table, I32 a) {
  if constexpr (Entries > 1024) {  // up to there, permuting registers is several times as fast on Zen 5
    const auto words = [&](I32 at) { return I32{_mm512_i32gather_epi32(at.v, table, 2)}; };
    return (words(a & splat_bits(0xffff)) & splat_bits(0xffff)) | words(a >> 16) << 16;
  } else if constexpr (Entries > 64) {
    constexpr int kHalf = Entries / 2;
    const __mmask32 is_high = _mm512_test_epi16_mask(a.v, _mm512_set1_epi16(kHalf));
    return {
        _mm512_mask_blend_epi16(is_high, look_up_halves<kHalf>(table, a).v, look_up_halves<kHalf>(table + kHalf, a).v)};
  } else {
    return {_mm512_permutex2var_epi16(_mm512_loadu_si512(table), a.v, _mm512_loadu_si512(table + 32))};
  }
}

inline F32 as_float(I32 a) { return {_mm512_castsi512_ps(a.v)}; }
inline F32 to_float(I32 a) { return {_mm512_cvtepi32_ps(a.v)}; }
inline I32 round_to_int(F32 a) { return {_mm512_cvtps_epi32(a.v)}; }

template <int Bits, int Quads>
struct Dot {
  I32 total;

  void start(const int32_t& first) { total = splat_bits(uint32_t(first)); }

  void add(int /*quad*/, I32 codes, const int8_t* activations) {
    // With the intrinsic, GCC 12 copies the accumulator around every product.
    __m512i sum = total.v;
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes.v), "v"(splat_bits(read_as<uint32_t>(activations)).v));
    total.v = sum;
  }

  I32 finish() const { return total; }
};

}  // namespace forerun::FORERUN_ISA

#include "isa/scaled_dot.h"
