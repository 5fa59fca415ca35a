#pragma once

#include "kernels.h"

namespace forerun {

// Writes `blocks` blocks of 32 weights as Q8_0, Q5_0 or Q4_0, in the bytes that llama-quantize gives.
void quantize(WeightType type, const float* weights, size_t blocks, uint8_t* out);

size_t quantized_block_bytes(WeightType type);

}  // namespace forerun
