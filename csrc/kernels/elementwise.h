// Activations and gates: kernels that treat each float alone.
#pragma once

#include "kernels.h"
#include "kernels/vector.h"

namespace forerun::FORERUN_ISA {

inline F32 times_sigmoid(F32 x, F32 gate) { return x / (splat(1) + exp(splat(0) - gate)); }

inline F32 silu(F32 x) { return times_sigmoid(x, x); }

// (1 + tanh(u)) / 2 is sigmoid(2u), and u is sqrt(2 / pi) * (x + 0.044715 x^3).
inline F32 gelu_tanh(F32 x) { return times_sigmoid(x, splat(1.59576912f) * fma(splat(0.044715f) * x * x, x, x)); }

// The normal distribution's tail is that of Abramowitz and Stegun, 26.2.17, within 7.5e-8.
inline F32 gelu(F32 x) {
  const F32 distance = max(splat(0) - x, x), t = splat(1) / fma(splat(0.2316419f), distance, splat(1));
  constexpr float kSeries[] = {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f};
  F32 series = splat(1.330274429f);
  for (float coefficient : kSeries) series = fma(series, t, splat(coefficient));
  const F32 density = splat(0.39894228f) * exp(splat(-0.5f) * x * x);
  return max(splat(0), x) - distance * (series * t * density);
}

template <F32 Activation(F32)>
void activate(const float* x, int n, float* out) {
  for (int i = 0; i < n; i += kLanes) store_up_to(n - i, out + i, Activation(load_up_to(n - i, x + i)));
}

inline void cap(const float* x, int n, float limit, float* out) {
  for (int i = 0; i < n; i += kLanes) {
    const F32 v = load_up_to(n - i, x + i);
    const F32 ceiling = v + splat(__FLT_MAX__);  // binds only at minus infinity
    store_up_to(n - i, out + i, min(ceiling, splat(limit) * tanh(v * splat(1 / limit))));
  }
}

template <F32 Activation(F32)>
F32 gated(F32 gate, F32 x) {
  return Activation(gate) * x;
}

inline F32 gated_by_sigmoid(F32 gate, F32 x) { return times_sigmoid(x, gate); }

// gpt-oss's, as Gating in backends/graph.py describes it.
inline F32 gated_and_clamped(F32 gate, F32 x) {
  const F32 limit = splat(7), limited = min(limit, gate);
  return times_sigmoid(limited * (min(limit, max(splat(0) - limit, x)) + splat(1)), splat(1.702f) * limited);
}

template <F32 Gating(F32, F32)>
void gate(const float* gates, const float* x, int n, float* out) {
  for (int i = 0; i < n; i += kLanes)
    store_up_to(n - i, out + i, Gating(load_up_to(n - i, gates + i), load_up_to(n - i, x + i)));
}

}  // namespace forerun::FORERUN_ISA
