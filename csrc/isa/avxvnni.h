// The primitives of scalar.h on AVX2 with the 256-bit VNNI of Intel's laptops and desktops.
#pragma once

#include "isa/ymm.h"

namespace forerun::FORERUN_ISA {

inline constexpr int kStripPanels = 4;
// Ten of the 16 registers accumulate, which hides the product's five cycles on two ports.
inline constexpr TileShape kPackedTile{5, 1}, kWideTile = kPackedTile;
inline constexpr int kRereadFromRows = 5;
inline constexpr int kFloatTileRows = 4;
inline constexpr int kFloatTileVectors = 4;
inline constexpr int kByteOffset = 128;  // vpdpbusd takes its weights unsigned

template <int Bits, int Quads>
struct Dot {
  I32 total;

  void start(const int32_t& first) { total = splat_bits(uint32_t(first)); }

  void add(int /*quad*/, I32 codes, const int8_t* activations) {
    const __m256i x = _mm256_set1_epi32(read_as<int32_t>(activations));
    total = {added(total.lo, codes.lo, x), added(total.hi, codes.hi, x)};
  }

  I32 finish() const { return total; }

 private:
#ifdef FORERUN_EMULATE
  // The same sum from AVX2, so that these kernels can be tested anywhere. qemu lacks the instruction.
  static __m256i added(__m256i sum, __m256i codes, __m256i x) {
    const __m256i even_codes = _mm256_and_si256(codes, _mm256_set1_epi16(0xff));
    const __m256i even = _mm256_madd_epi16(even_codes, _mm256_srai_epi16(_mm256_slli_epi16(x, 8), 8));
    const __m256i odd = _mm256_madd_epi16(_mm256_srli_epi16(codes, 8), _mm256_srai_epi16(x, 8));
    return _mm256_add_epi32(sum, _mm256_add_epi32(even, odd));
  }
#else
  // With the intrinsic, GCC 12 copies the accumulator around every product.
  static __m256i added(__m256i sum, __m256i codes, __m256i x) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(x));
    return sum;
  }
#endif
};

}  // namespace forerun::FORERUN_ISA

#include "isa/scaled_dot.h"
