// The primitives of scalar.h that AVX2 and AVX-VNNI share. A vector is two registers.
#pragma once

#include <immintrin.h>

#include "half.h"
#include "products.h"

namespace forerun::FORERUN_ISA {

struct F32 {
  __m256 lo, hi;
};
struct I32 {
  __m256i lo, hi;
};

inline __m128i load_128(const void* p) { return _mm_loadu_si128((const __m128i*)p); }

inline F32 splat(float x) { return {_mm256_set1_ps(x), _mm256_set1_ps(x)}; }
inline F32 load(const float* p) { return {_mm256_loadu_ps(p), _mm256_loadu_ps(p + 8)}; }
inline void store(float* p, F32 a) {
  _mm256_storeu_ps(p, a.lo);
  _mm256_storeu_ps(p + 8, a.hi);
}
inline F32 load_f16(const uint16_t* p) { return {_mm256_cvtph_ps(load_128(p)), _mm256_cvtph_ps(load_128(p + 8))}; }
inline void store_f16(uint16_t* p, F32 a) {
  _mm_storeu_si128((__m128i*)p, _mm256_cvtps_ph(a.lo, _MM_FROUND_TO_NEAREST_INT));
  _mm_storeu_si128((__m128i*)p + 1, _mm256_cvtps_ph(a.hi, _MM_FROUND_TO_NEAREST_INT));
}
inline F32 operator+(F32 a, F32 b) { return {_mm256_add_ps(a.lo, b.lo), _mm256_add_ps(a.hi, b.hi)}; }
inline F32 operator-(F32 a, F32 b) { return {_mm256_sub_ps(a.lo, b.lo), _mm256_sub_ps(a.hi, b.hi)}; }
inline F32 operator*(F32 a, F32 b) { return {_mm256_mul_ps(a.lo, b.lo), _mm256_mul_ps(a.hi, b.hi)}; }
inline F32 operator/(F32 a, F32 b) { return {_mm256_div_ps(a.lo, b.lo), _mm256_div_ps(a.hi, b.hi)}; }
inline F32 fma(F32 a, F32 b, F32 c) { return {_mm256_fmadd_ps(a.lo, b.lo, c.lo), _mm256_fmadd_ps(a.hi, b.hi, c.hi)}; }
inline F32 max(F32 a, F32 b) { return {_mm256_max_ps(a.lo, b.lo), _mm256_max_ps(a.hi, b.hi)}; }
inline F32 min(F32 a, F32 b) { return {_mm256_min_ps(a.lo, b.lo), _mm256_min_ps(a.hi, b.hi)}; }
inline F32 first_lanes(int n, F32 a, F32 b) {
  const auto below = [](int limit) {
    return _mm256_castsi256_ps(_mm256_cmpgt_epi32(_mm256_set1_epi32(limit), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)));
  };
  return {_mm256_blendv_ps(b.lo, a.lo, below(n)), _mm256_blendv_ps(b.hi, a.hi, below(n - 8))};
}

template <class Combine>
inline float fold_lanes(F32 a, Combine combine) {
  __m256 v = combine(a.lo, a.hi);
  v = combine(v, _mm256_permute2f128_ps(v, v, 1));
  v = combine(v, _mm256_permute_ps(v, 0x0e));
  return _mm256_cvtss_f32(combine(v, _mm256_permute_ps(v, 0x01)));
}
inline float sum_lanes(F32 a) {
  return fold_lanes(a, [](__m256 x, __m256 y) { return _mm256_add_ps(x, y); });
}
inline float max_lanes(F32 a) {
  return fold_lanes(a, [](__m256 x, __m256 y) { return _mm256_max_ps(x, y); });
}

inline I32 splat_bits(uint32_t x) { return {_mm256_set1_epi32(int(x)), _mm256_set1_epi32(int(x))}; }
inline I32 load_bits(const uint8_t* p) {
  return {_mm256_loadu_si256((const __m256i*)p), _mm256_loadu_si256((const __m256i*)p + 1)};
}
inline void store_bits(uint8_t* p, I32 a) {
  _mm256_storeu_si256((__m256i*)p, a.lo);
  _mm256_storeu_si256((__m256i*)p + 1, a.hi);
}
inline I32 load_i8(const uint8_t* p) {
  return {_mm256_cvtepi8_epi32(_mm_loadu_si64(p)), _mm256_cvtepi8_epi32(_mm_loadu_si64(p + 8))};
}
inline I32 load_u16(const uint16_t* p) {
  return {_mm256_cvtepu16_epi32(load_128(p)), _mm256_cvtepu16_epi32(load_128(p + 8))};
}
inline void store_i8(int8_t* p, I32 a) {
  const __m256i words = _mm256_permute4x64_epi64(_mm256_packs_epi32(a.lo, a.hi), 0xd8);
  _mm_storeu_si128((__m128i*)p, _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
}
inline I32 operator+(I32 a, I32 b) { return {_mm256_add_epi32(a.lo, b.lo), _mm256_add_epi32(a.hi, b.hi)}; }
inline I32 operator*(I32 a, I32 b) { return {_mm256_mullo_epi32(a.lo, b.lo), _mm256_mullo_epi32(a.hi, b.hi)}; }
inline I32 operator^(I32 a, I32 b) { return {_mm256_xor_si256(a.lo, b.lo), _mm256_xor_si256(a.hi, b.hi)}; }
inline I32 operator&(I32 a, I32 b) { return {_mm256_and_si256(a.lo, b.lo), _mm256_and_si256(a.hi, b.hi)}; }
inline I32 operator|(I32 a, I32 b) { return {_mm256_or_si256(a.lo, b.lo), _mm256_or_si256(a.hi, b.hi)}; }
inline I32 operator<<(I32 a, int n) { return {_mm256_slli_epi32(a.lo, n), _mm256_slli_epi32(a.hi, n)}; }
inline I32 operator>>(I32 a, int n) { return {_mm256_srli_epi32(a.lo, n), _mm256_srli_epi32(a.hi, n)}; }
inline I32 shift_right_signed(I32 a, int n) { return {_mm256_srai_epi32(a.lo, n), _mm256_srai_epi32(a.hi, n)}; }
inline I32 shift_bytes_right(I32 a, int n) { return a >> n & splat_bits((0xffu >> n) * 0x01010101u); }
inline I32 dot_halves(I32 a, int32_t b) {
  return {_mm256_madd_epi16(a.lo, _mm256_set1_epi32(b)), _mm256_madd_epi16(a.hi, _mm256_set1_epi32(b))};
}
inline I32 look_up(const uint8_t (&table)[16], I32 a) {
  const __m256i twice = _mm256_broadcastsi128_si256(load_128(table));
  return {_mm256_shuffle_epi8(twice, a.lo), _mm256_shuffle_epi8(twice, a.hi)};
}
template <int Entries>
I32 look_up_halves(const uint16_t* table, I32 a) {
  const auto words = [&](I32 at) {
    return I32{_mm256_i32gather_epi32((const int*)table, at.lo, 2),
               _mm256_i32gather_epi32((const int*)table, at.hi, 2)};
  };
  return (words(a & splat_bits(0xffff)) & splat_bits(0xffff)) | words(a >> 16) << 16;
}

inline F32 as_float(I32 a) { return {_mm256_castsi256_ps(a.lo), _mm256_castsi256_ps(a.hi)}; }
inline F32 to_float(I32 a) { return {_mm256_cvtepi32_ps(a.lo), _mm256_cvtepi32_ps(a.hi)}; }
inline I32 round_to_int(F32 a) { return {_mm256_cvtps_epi32(a.lo), _mm256_cvtps_epi32(a.hi)}; }

}  // namespace forerun::FORERUN_ISA
