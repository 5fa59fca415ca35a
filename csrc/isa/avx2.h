// The primitives of scalar.h on AVX2 with FMA and F16C.
#pragma once

#include "isa/ymm.h"

namespace forerun::avx2 {

inline constexpr int kStripPanels = 4;  // Zen 3 needs about four streams to reach its bandwidth
// Four accumulators take half of the 16 registers.
inline constexpr TileShape kPackedTile{4, 1}, kWideTile = kPackedTile;
inline constexpr int kFloatTileRows = 4;
inline constexpr int kFloatTileVectors = 4;
inline constexpr int kByteOffset = 0;

template <int Bits, int Quads>
struct Dot {
  // vpmaddubsw leaves sums of two products in 16 bits: at most 2 * 127 * (2^Bits - 1) each. This
  // many of them fit before they must be widened.
  static constexpr int kChain = Bits == 8 ? 1 : 128 >> Bits < Quads ? 128 >> Bits : Quads;

  I32 pairs{}, total{};
  const int32_t* first;

  void start(const int32_t& from) { first = &from; }

  void add(int quad, I32 codes, const int8_t* activations) {
    const __m256i x = _mm256_set1_epi32(read_as<int32_t>(activations));
    add_half(quad, codes.lo, x, pairs.lo, total.lo);
    add_half(quad, codes.hi, x, pairs.hi, total.hi);
  }

  I32 finish() const { return total + splat_bits(uint32_t(*first)); }

 private:
  static void add_half(int quad, __m256i codes, __m256i x, __m256i& pairs, __m256i& total) {
    // Unsigned 8-bit weights would saturate, so their signs move onto the activations.
    const __m256i products = Bits == 8 ? _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(x, codes))
                                       : _mm256_maddubs_epi16(codes, x);
    pairs = pinned(quad % kChain == 0 ? products : _mm256_add_epi16(pairs, products));
    if ((quad + 1) % kChain == 0) {
      const __m256i widened = _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
      total = pinned(quad < kChain ? widened : _mm256_add_epi32(total, widened));
    }
  }

  // Stops GCC from regrouping a chain of additions, which would spill every product.
  static __m256i pinned(__m256i sum) {
    asm volatile("" : "+x"(sum));
    return sum;
  }
};

}  // namespace forerun::avx2
