// Kernels over one row, or part of one.
#pragma once

#include "kernels/elementwise.h"

namespace forerun::FORERUN_ISA {

inline void rms_norm(const float* x, const float* weight, int n, float epsilon, float* out) {
  F32 squares = splat(0);
  for (int i = 0; i < n; i += kLanes) {
    const F32 v = load_up_to(n - i, x + i);
    squares = fma(v, v, squares);
  }
  const F32 inverse = splat(1 / __builtin_sqrtf(sum_lanes(squares) / float(n) + epsilon));
  for (int i = 0; i < n; i += kLanes)
    store_up_to(n - i, out + i, load_up_to(n - i, x + i) * inverse * load_up_to(n - i, weight + i));
}

inline void layer_norm(const float* x, const float* weight, const float* bias, int n, float epsilon, float* out) {
  F32 total = splat(0);
  for (int i = 0; i < n; i += kLanes) total = total + load_up_to(n - i, x + i);
  const F32 mean = splat(sum_lanes(total) / float(n));
  for (int i = 0; i < n; i += kLanes) store_up_to(n - i, out + i, load_up_to(n - i, x + i) - mean);
  rms_norm(out, weight, n, epsilon, out);
  for (int i = 0; i < n; i += kLanes)
    store_up_to(n - i, out + i, load_up_to(n - i, out + i) + load_up_to(n - i, bias + i));
}

inline void rotate(const float* x, const float* angles, int pairs, float* out) {
  for (int i = 0; i < pairs; i += kLanes) {
    const int n = pairs - i;
    const F32 a = load_up_to(n, x + i), b = load_up_to(n, x + pairs + i);
    const F32 cosine = load_up_to(n, angles + i), sine = load_up_to(n, angles + pairs + i);
    store_up_to(n, out + i, a * cosine - b * sine);
    store_up_to(n, out + pairs + i, b * cosine + a * sine);
  }
}

inline void store_strip(const float* sums, int rows, int n, const float* bias, const float* residual, float* out,
                        size_t stride) {
  for (size_t row = 0; row < size_t(rows); ++row)
    for (int i = 0; i < n; i += kLanes) {
      F32 v = load(sums + row * kStrip + i);
      if (bias) v = v + load_up_to(n - i, bias + i);
      if (residual) v = v + load_up_to(n - i, residual + row * stride + i);
      store_up_to(n - i, out + row * stride + i, v);
    }
}

inline void convolve(const float* const* inputs, const float* taps, size_t stride, int count, const float* bias,
                     bool silu, int n, float* out) {
  for (int i = 0; i < n; i += kLanes) {
    F32 sum = bias ? load_up_to(n - i, bias + i) : splat(0);
    for (int tap = 0; tap < count; ++tap)
      sum = fma(load_up_to(n - i, inputs[tap] + i), load_up_to(n - i, taps + tap * stride + i), sum);
    store_up_to(n - i, out + i, silu ? times_sigmoid(sum, sum) : sum);
  }
}

// NaN is passed over.
inline float max_of(const float* x, int n) {
  F32 highest = splat(-kInfinity);
  for (int i = 0; i < n; i += kLanes) highest = max(load_up_to(n - i, x + i, -kInfinity), highest);
  return max_lanes(highest);
}

inline float exp_sum(const float* x, int n, float shift, float scale, float* out) {
  F32 total = splat(0);
  for (int i = 0; i < n; i += kLanes) {
    const F32 v = exp((load_up_to(n - i, x + i, -kInfinity) - splat(shift)) * splat(scale));
    store_up_to(n - i, out + i, v);
    total = total + v;
  }
  return sum_lanes(total);
}

}  // namespace forerun::FORERUN_ISA
