#include "quantize.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "half.h"

namespace forerun {
namespace {

// The weight of the largest magnitude; among equals, the first. Comparing bits as integers is
// something that compilers vectorise and that NaN cannot confuse.
float extreme_of(const float* x) {
  constexpr int32_t kMagnitude = 0x7fffffff, kInfinity = 0x7f800000;
  int32_t largest = 0, signs = 0;
#pragma GCC unroll 1
  for (int i = 0; i < kBlock; ++i) largest = std::max(largest, read_as<int32_t>(x + i) & kMagnitude);
  if (largest >= kInfinity) throw std::domain_error("a weight is NaN or infinite");
#pragma GCC unroll 1
  for (int i = 0; i < kBlock; ++i) {
    const auto bits = read_as<int32_t>(x + i);
    signs |= (bits == largest) | (bits == (largest | ~kMagnitude)) << 1;
  }
  const float magnitude = read_as<float>(&largest);
  if (signs == 3) return *std::find_if(x, x + kBlock, [&](float weight) { return std::abs(weight) == magnitude; });
  return largest == 0 || signs == 1 ? magnitude : -magnitude;
}

// Stores the scale and returns its inverse.
float write_scale(float scale, uint8_t* out) {
  const uint16_t half = float_to_half(scale);
  std::memcpy(out, &half, sizeof half);
  return std::isnormal(scale) ? 1 / scale : 0;
}

void quantize_bytes(const float* __restrict x, uint8_t* __restrict out) {
  const float inverse = write_scale(std::abs(extreme_of(x)) / 127, out);
  for (int i = 0; i < kBlock; ++i) {
    // Halves round away from zero. The constant is the float below 0.5, which makes that exact.
    const float scaled = x[i] * inverse;
    out[2 + i] = uint8_t(int(scaled + std::copysign(0.49999997f, scaled)));
  }
}

// The extreme weight gets code 0, the end of the range with an extra step.
template <int Bits>
void quantize_nibbles(const float* __restrict x, uint8_t* __restrict out) {
  constexpr int kOffset = 1 << (Bits - 1);
  const float inverse = write_scale(extreme_of(x) / -kOffset, out);
  uint8_t codes[kBlock];
  for (int i = 0; i < kBlock; ++i)
    codes[i] = uint8_t(std::min(2 * kOffset - 1, int(x[i] * inverse + (kOffset + 0.5f))));
  out += 2;
  if constexpr (Bits == 5) {
    uint32_t fifth_bits = 0;
    for (int i = 0; i < kBlock; ++i) fifth_bits |= uint32_t(codes[i] >> 4) << i;
    std::memcpy(out, &fifth_bits, sizeof fifth_bits);
    out += sizeof fifth_bits;
  }
  for (int i = 0; i < 16; ++i) out[i] = uint8_t((codes[i] & 15) | codes[16 + i] << 4);
}

}  // namespace

size_t quantized_block_bytes(WeightType type) {
  switch (type) {
    case WeightType::Q8_0:
      return 34;
    case WeightType::Q5_0:
      return 22;
    case WeightType::Q4_0:
      return 18;
    default:
      throw std::invalid_argument("weights cannot be quantised to this type");
  }
}

void quantize(WeightType type, const float* weights, size_t blocks, uint8_t* out) {
  const size_t bytes = quantized_block_bytes(type);
  const auto quantize_block = type == WeightType::Q8_0   ? quantize_bytes
                              : type == WeightType::Q5_0 ? quantize_nibbles<5>
                                                         : quantize_nibbles<4>;
  for (size_t block = 0; block < blocks; ++block) quantize_block(weights + block * kBlock, out + block * bytes);
}

}  // namespace forerun
