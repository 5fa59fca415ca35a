// The vector primitives in plain C++: the portable fallback, and the definition that every other
// header in this folder must match bit for bit. All vectors have 16 lanes of 32 bits.
#pragma once

#include <math.h>

#include "half.h"
#include "products.h"

namespace forerun::scalar {

inline constexpr int kStripPanels = 1;  // each is read as its own memory stream
// The largest tiles whose accumulators fit in registers: for weights as packed, and as widened to bytes.
inline constexpr TileShape kPackedTile{1, 1}, kWideTile = kPackedTile;
inline constexpr int kRereadFromRows = 99;  // a tile of so many has no register for a line that holds several quads
inline constexpr int kFloatTileRows = 1;
inline constexpr int kFloatTileVectors = 1;  // rows times vectors
inline constexpr int kByteOffset = 0;        // added to 8-bit weights when they are packed

template <class T>
struct Vector {
  T lane[kLanes];
};
using F32 = Vector<float>;
using I32 = Vector<uint32_t>;

template <class Function>
inline auto each(Function function) {
  Vector<decltype(function(0))> out;
  for (int i = 0; i < kLanes; ++i) out.lane[i] = function(i);
  return out;
}

inline float fused(float a, float b, float c) {
#ifdef FP_FAST_FMAF
  return fmaf(a, b, c);
#else
  // The product is exact in a double. Rounding the sum to odd makes the second rounding harmless.
  const double product = double(a) * b, sum = product + c, from_c = sum - product;
  const double error = (product - (sum - from_c)) + (c - from_c);
  uint64_t bits = read_as<uint64_t>(&sum);
  if (error > 0 || error < 0) bits = (bits - ((error > 0) != (sum > 0))) | 1;
  return float(read_as<double>(&bits));
#endif
}

inline F32 splat(float x) {
  return each([&](int) { return x; });
}
inline F32 load(const float* p) { return read_as<F32>(p); }
inline void store(float* p, F32 a) { std::memcpy(p, &a, sizeof a); }
inline F32 load_f16(const uint16_t* p) {
  return each([&](int i) { return half_to_float(p[i]); });
}
inline void store_f16(uint16_t* p, F32 a) {
  for (int i = 0; i < kLanes; ++i) p[i] = float_to_half(a.lane[i]);
}
inline F32 operator+(F32 a, F32 b) {
  return each([&](int i) { return a.lane[i] + b.lane[i]; });
}
inline F32 operator-(F32 a, F32 b) {
  return each([&](int i) { return a.lane[i] - b.lane[i]; });
}
inline F32 operator*(F32 a, F32 b) {
  return each([&](int i) { return a.lane[i] * b.lane[i]; });
}
inline F32 operator/(F32 a, F32 b) {
  return each([&](int i) { return a.lane[i] / b.lane[i]; });
}
inline F32 fma(F32 a, F32 b, F32 c) {
  return each([&](int i) { return fused(a.lane[i], b.lane[i], c.lane[i]); });
}
// Both give b if either is NaN.
inline F32 max(F32 a, F32 b) {
  return each([&](int i) { return a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]; });
}
inline F32 min(F32 a, F32 b) {
  return each([&](int i) { return a.lane[i] < b.lane[i] ? a.lane[i] : b.lane[i]; });
}
// The first n lanes of a, then b.
inline F32 first_lanes(int n, F32 a, F32 b) {
  return each([&](int i) { return i < n ? a.lane[i] : b.lane[i]; });
}

inline float sum_lanes(F32 a) {
  for (int half = kLanes / 2; half; half /= 2)
    for (int i = 0; i < half; ++i) a.lane[i] += a.lane[i + half];
  return a.lane[0];
}
inline float max_lanes(F32 a) {
  for (int half = kLanes / 2; half; half /= 2)
    for (int i = 0; i < half; ++i) a.lane[i] = a.lane[i] > a.lane[i + half] ? a.lane[i] : a.lane[i + half];
  return a.lane[0];
}

inline I32 splat_bits(uint32_t x) {
  return each([&](int) { return x; });
}
inline I32 load_bits(const uint8_t* p) { return read_as<I32>(p); }
inline void store_bits(uint8_t* p, I32 a) { std::memcpy(p, &a, sizeof a); }
inline I32 load_i8(const uint8_t* p) {
  return each([&](int i) { return uint32_t(int8_t(p[i])); });
}
inline I32 load_u16(const uint16_t* p) {
  return each([&](int i) { return uint32_t(p[i]); });
}
inline void store_i8(int8_t* p, I32 a) {
  for (int i = 0; i < kLanes; ++i) p[i] = int8_t(a.lane[i]);
}
inline I32 operator+(I32 a, I32 b) {
  return each([&](int i) { return a.lane[i] + b.lane[i]; });
}
inline I32 operator*(I32 a, I32 b) {
  return each([&](int i) { return a.lane[i] * b.lane[i]; });
}
inline I32 operator^(I32 a, I32 b) {
  return each([&](int i) { return a.lane[i] ^ b.lane[i]; });
}
inline I32 operator&(I32 a, I32 b) {
  return each([&](int i) { return a.lane[i] & b.lane[i]; });
}
inline I32 operator|(I32 a, I32 b) {
  return each([&](int i) { return a.lane[i] | b.lane[i]; });
}
inline I32 operator<<(I32 a, int n) {
  return each([&](int i) { return a.lane[i] << n; });
}
inline I32 operator>>(I32 a, int n) {
  return each([&](int i) { return a.lane[i] >> n; });
}
inline I32 shift_right_signed(I32 a, int n) {
  return each([&](int i) { return uint32_t(int32_t(a.lane[i]) >> n); });
}
// Shifts each byte right by itself.
inline I32 shift_bytes_right(I32 a, int n) { return a >> n & splat_bits((0xffu >> n) * 0x01010101u); }
// Each lane's two signed 16-bit halves times those of `b`, added.
inline I32 dot_halves(I32 a, int32_t b) {
  return each([&](int i) { return uint32_t(int16_t(a.lane[i]) * int16_t(b) + int16_t(a.lane[i] >> 16) * (b >> 16)); });
}
// Replaces each byte, which is below 16, by that entry of the table.
inline I32 look_up(const uint8_t (&table)[16], I32 a) {
  return each([&](int i) {
    uint32_t bytes = 0;
    for (int shift = 0; shift < 32; shift += 8) bytes |= uint32_t(table[a.lane[i] >> shift & 15]) << shift;
    return bytes;
  });
}
// Replaces each 16-bit half by that entry of the table, which has one more entry to spare.
template <int Entries>
I32 look_up_halves(const uint16_t* table, I32 a) {
  return each([&](int i) { return table[a.lane[i] & 0xffff] | uint32_t(table[a.lane[i] >> 16]) << 16; });
}

inline F32 as_float(I32 a) { return read_as<F32>(&a); }
inline F32 to_float(I32 a) {
  return each([&](int i) { return float(int32_t(a.lane[i])); });
}
inline I32 round_to_int(F32 a) {
  return each([&](int i) { return uint32_t(lrintf(a.lane[i])); });
}

// A first value plus the exact sum of code * activation over the 4 or 8 Quads of a group. A quad is four
// consecutive columns: one byte each in a lane of `codes`. Codes are below 2^Bits, and are signed
// only when Bits is 8 and kByteOffset is 0.
template <int Bits, int Quads>
struct Dot {
  I32 total;

  void start(const int32_t& first) { total = splat_bits(uint32_t(first)); }

  void add(int /*quad*/, I32 codes, const int8_t* activations) {
    for (int i = 0; i < kLanes; ++i)
      for (int k = 0; k < 4; ++k) total.lane[i] += uint32_t(int8_t(codes.lane[i] >> 8 * k) * activations[k]);
  }

  I32 finish() const { return total; }
};

}  // namespace forerun::scalar

#include "isa/scaled_dot.h"
