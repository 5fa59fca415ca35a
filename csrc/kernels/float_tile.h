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
[[gnu::flatten, gnu::noinline]] void float_tile(const FloatProduct<Format>& product, int first, Prefetch ahead) {
  const auto* w = product.w + first * product.vector_stride;
  const auto place = [&](int row, int v) { return product.sums + row * product.sums_stride + (first + v) * kLanes; };
  F32 sums[Rows][Vectors];
  unroll<Rows>([&](auto row) {
    unroll<Vectors>([&](auto v) { sums[row][v] = product.resume ? load(place(row, v)) : splat(0); });
  });
  ahead.next += first * ahead.stream_stride;
  for (int k = 0; k < product.depth; ++k, w += product.k_stride) {
    ahead.advance<Vectors, 1>();
    F32 weights[Vectors];
    unroll<Vectors>([&](auto v) { weights[v] = Format::read(w + v * product.vector_stride); });
    unroll<Rows>([&](auto row) {
      const F32 x = splat(product.x[row * product.x_stride + k]);
      unroll<Vectors>([&](auto v) { sums[row][v] = fma(weights[v], x, sums[row][v]); });
    });
  }
  unroll<Rows>([&](auto row) { unroll<Vectors>([&](auto v) { store(place(row, v), sums[row][v]); }); });
}

// Covers up to kTileRows rows and any number of vectors with the widest tiles that fit.
template <class Format>
void multiply_floats(const FloatProduct<Format>& product, int rows, int vectors, Prefetch ahead) {
  with_constant<kTileRows>(rows, [&](auto tile_rows) {
    constexpr int widest = least(4, kFloatTileVectors / tile_rows);
    for (int first = 0; first < vectors; first += widest)
      with_constant<widest>(least(widest, vectors - first), [&](auto tile_vectors) {
        float_tile<Format, tile_rows, tile_vectors>(product, first, ahead);
      });
  });
}

}  // namespace forerun::FORERUN_ISA
