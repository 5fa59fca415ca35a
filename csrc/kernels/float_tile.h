// The float product behind unquantised matrices and both halves of attention.
#pragma once

#include "kernels/formats.h"

namespace forerun::FORERUN_ISA {

// sums[row][lane] += x[row][k] * w[k][lane], as one chain over k. Strides count elements.
template <class Format>
struct FloatProduct {
  const float* x;
  size_t x_stride;
  const typename Format::Element* w;
  size_t k_stride;
  size_t vector_stride;
  int depth;
  float* sums;
  size_t sums_stride;
  bool resume;  // false starts the chains from zero
};

template <class Format, int Rows, int Vectors>
[[gnu::flatten, gnu::noinline]] void float_tile(const FloatProduct<Format>& product, int first,
                                                const Prefetch& prefetch) {
  const auto* w = product.w + first * product.vector_stride;
  float* const out = product.sums + first * kLanes;
  const size_t out_stride = product.sums_stride;
  F32 sums[Rows][Vectors];
  UNROLLED (int r = 0; r < Rows; ++r)
    UNROLLED (int v = 0; v < Vectors; ++v)
      sums[r][v] = product.resume ? load(out + r * out_stride + v * kLanes) : splat(0);
  const auto add_column = [&](int k) {
    F32 weights[Vectors];
    UNROLLED (int v = 0; v < Vectors; ++v) weights[v] = Format::read(w + v * product.vector_stride);
    UNROLLED (int r = 0; r < Rows; ++r) {
      const F32 x = splat(product.x[r * product.x_stride + k]);
      UNROLLED (int v = 0; v < Vectors; ++v) sums[r][v] = fma(weights[v], x, sums[r][v]);
    }
    w += product.k_stride;
  };
  // One column at a time, addresses and prefetches would take as many instructions as a small tile's products.
  constexpr int kColumns = 4;
  int k = 0;
  for (Prefetch ahead = prefetch.from_stream(first); k + kColumns <= product.depth; k += kColumns) {
    ahead.request<Vectors, kColumns * kLanes * sizeof *w>();
    ahead.next += kColumns * ahead.step;
    UNROLLED (int i = 0; i < kColumns; ++i) add_column(k + i);
  }
  for (; k < product.depth; ++k) add_column(k);
  UNROLLED (int r = 0; r < Rows; ++r)
    UNROLLED (int v = 0; v < Vectors; ++v) store(out + r * out_stride + v * kLanes, sums[r][v]);
}

// Covers up to kFloatTileRows rows and any number of vectors with the widest tiles that fit.
template <class Format>
void multiply_floats(const FloatProduct<Format>& product, int rows, int vectors, const Prefetch& ahead) {
  with_constant<kFloatTileRows>(rows, [&](auto tile_rows) {
    constexpr int widest = least(4, kFloatTileVectors / tile_rows);
    for (int first = 0; first < vectors; first += widest)
      with_constant<widest>(least(widest, vectors - first), [&](auto tile_vectors) {
        float_tile<Format, tile_rows, tile_vectors>(product, first, ahead);
      });
  });
}

}  // namespace forerun::FORERUN_ISA
