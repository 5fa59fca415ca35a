// Helpers over the primitives of whichever instruction set this file is being compiled for.
#pragma once

#include <type_traits>

#include FORERUN_ISA_HEADER

// A loop with constant bounds that must vanish, so that the arrays it indexes become registers.
#define UNROLLED _Pragma("GCC unroll 16") for

namespace forerun::FORERUN_ISA {

inline constexpr int kStrip = kStripPanels * kLanes;
static_assert(kStrip <= kMaxStrip);
inline constexpr int kLineBytes = 64;
inline constexpr float kInfinity = __builtin_inff();

inline constexpr int least(int a, int b) { return a < b ? a : b; }

// Calls body(n) with n, which is in 1..Max, as a compile-time constant.
template <int Max, class Body>
void with_constant(int n, const Body& body) {
  if constexpr (Max > 1) {
    if (n < Max) return with_constant<Max - 1>(n, body);
  }
  body(std::integral_constant<int, Max>{});
}

// The first n floats, then `fill`; n may be anything. Tails take the same arithmetic as the rest.
inline F32 load_up_to(int n, const float* p, float fill = 0) {
  if (n >= kLanes) return load(p);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < n ? p[i] : fill;
  return load(lanes);
}

inline void store_up_to(int n, float* p, F32 a) {
  if (n >= kLanes) return store(p, a);
  float lanes[kLanes];
  store(lanes, a);
  for (int i = 0; i < n; ++i) p[i] = lanes[i];
}

// exp(x) = (1 + series * remainder) * power_of_two
struct ExpParts {
  F32 series, remainder, power_of_two;
};

inline ExpParts exp_parts(F32 x) {
  x = min(splat(88), max(splat(-88), x));
  const I32 exponent = round_to_int(x * splat(1.44269504f));
  const F32 n = to_float(exponent);
  // ln 2 in two parts, so that the remainder keeps its low bits.
  const F32 r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
  constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1};
  F32 series = splat(1.f / 5040);
  for (float coefficient : kTaylor) series = fma(series, r, splat(coefficient));
  return {series, r, as_float((exponent + splat_bits(127)) << 23)};
}

// Within 2 ulp. Exactly 1 at 0, and exactly 0 below -87.7, which masking relies on.
inline F32 exp(F32 x) {
  const ExpParts parts = exp_parts(x);
  return fma(parts.series, parts.remainder, splat(1)) * parts.power_of_two;
}

// From exp(2x) - 1, which keeps its low bits near zero.
inline F32 tanh(F32 x) {
  const ExpParts parts = exp_parts(x + x);
  const F32 grown = fma(parts.series * parts.remainder, parts.power_of_two, parts.power_of_two - splat(1));
  return grown / (grown + splat(2));
}

// Memory that a tile requests while it computes: arithmetic hides loads only if they start early.
struct Prefetch {
  const uint8_t* next;
  size_t step;  // bytes to advance for each turn of the tile's loop
  size_t stream_stride;
  Hint hint;

  static Prefetch none(const void* cached) { return {static_cast<const uint8_t*>(cached), 0, 0, Hint::L1}; }

  Prefetch from_stream(int first) const { return {next + first * stream_stride, step, stream_stride, hint}; }

  template <int Streams, int Bytes>
  [[gnu::always_inline]] void request() const {
    if (hint == Hint::SingleUse) return request_with<Streams, Bytes, 0>();
    if (hint == Hint::L2) return request_with<Streams, Bytes, 2>();
    request_with<Streams, Bytes, 3>();
  }

  template <int Streams, int Bytes, int Locality>
  [[gnu::always_inline]] void request_with() const {
    UNROLLED (int stream = 0; stream < Streams; ++stream)
      UNROLLED (int offset = 0; offset < Bytes; offset += kLineBytes)
        __builtin_prefetch(next + stream * stream_stride + offset, 0, Locality);
  }
};

// The same for a product by matrix instructions: each tile of rows requests its part of a panel's next span.
struct NextSpan {
  const uint8_t* first_panel;
  size_t panel_stride;
  int lines;  // for each tile

  void request(int tile, int panel) const {
    const uint8_t* part = first_panel + panel * panel_stride + tile * lines * kLineBytes;
    for (int line = 0; line < lines; ++line) __builtin_prefetch(part + line * kLineBytes, 0, 2);
  }
};

}  // namespace forerun::FORERUN_ISA
