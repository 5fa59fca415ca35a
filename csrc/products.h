// The weight types, and the memory layouts of a matrix product.
//
// A row is one token's activations; a channel is one output of a weight matrix.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace forerun {

// The values are GGUF's type ids, and from 1000 those of OwnType in checkpoint/types.py.
enum class WeightType {
  F32 = 0,
  F16 = 1,
  Q4_0 = 2,
  Q4_1 = 3,
  Q5_0 = 6,
  Q5_1 = 7,
  Q8_0 = 8,
  Q2_K = 10,
  Q3_K = 11,
  Q4_K = 12,
  Q5_K = 13,
  Q6_K = 14,
  IQ2_XXS = 16,
  IQ2_XS = 17,
  IQ3_XXS = 18,
  IQ1_S = 19,
  IQ4_NL = 20,
  IQ3_S = 21,
  IQ2_S = 22,
  IQ4_XS = 23,
  IQ1_M = 29,
  BF16 = 30,
  TQ2_0 = 35,
  MXFP4 = 39,
  Q1_0 = 41,
  Q2_0 = 42,
  FP8 = 1000,
  MLX4 = 1001,
  MLX4_G32 = 1002,
  MLX5 = 1003,
  MLX6 = 1004,
  MLX8 = 1005,
};

inline constexpr int kLanes = 16;             // channels in a panel: one per 32-bit lane of a cache line
inline constexpr int kMaxStrip = 4 * kLanes;  // a strip is the panels of one task; its width suits the instruction set
inline constexpr int kBlock = 32;             // columns that share a flat format's scale
inline constexpr int kSpanBlocks = 8;         // blocks multiplied while their weights stay in L1
inline constexpr int kSpan = kSpanBlocks * kBlock;

static constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
static constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// What a product holds in registers at once.
struct TileShape {
  int rows;
  int panels;
};

// Panel p of every strip lies in part p of `data`, so a thread that walks consecutive strips reads
// that many long, distant streams. One stream cannot keep a core's memory queue full.
struct PackedMatrix {
  uint8_t* data;
  int channels;
  int columns;
  size_t panel_bytes;
  size_t part_bytes;
  const uint16_t* grid = nullptr;  // for the formats of kernels/grid_formats.h
};

// For flat formats: one block of one row, quantised to +-127.
struct ActivationBlock {
  int8_t codes[kBlock];
  float scale;
  float minus_total;  // -scale * sum(codes), which multiplies a format's minimum
  int32_t start;      // of the integer sum: kOriginBits, less what the offset of the weights' codes will add
};

// For nested formats: a span of one row, with one scale. A group is the columns that share a weight's factor.
struct alignas(64) ActivationSpan {  // so that no row of an AMX tile crosses a line
  int8_t codes[kSpan];
  float scale;
  // For a format with minimums, the groups' sums in pairs. Otherwise, what each group's integer sum starts from.
  int32_t corrections[2 * kSpanBlocks];
};

// An integer below 2^22 that is added to the bits of this float adds as much to its value. So a sum
// that starts from them needs no instruction to become a float. A block's is at most 32 * 128 * 127.
inline constexpr float kOrigin = 0x1.8p23f;
inline constexpr int32_t kOriginBits = 0x4b400000;

// Rows laid out for a product, as [span][row][kSpan floats, kSpanBlocks ActivationBlocks or an ActivationSpan].
struct Activations {
  uint8_t* data;
  int rows;
};
static constexpr size_t activation_bytes(int rows, int columns) {
  return size_t(rows) * round_up(columns, kSpan) * sizeof(float);
}

// Neighbouring channels of one strip: the whole of it, or an equal part that is a multiple of its format's `slice`.
struct Slice {
  int first;
  int channels;
};

// Fills the first columns of sums[rows][strip].
using Multiply = void (*)(const PackedMatrix&, Slice, const Activations&, int first_row, int rows, float* sums);

// A product by matrix instructions, which repay their set-up only over several rows. It gives the same bits.
struct TallKernel {
  Multiply multiply = nullptr;
  int from_rows = 1 << 30;
};

struct FormatKernels {
  WeightType type;
  int file_block_weights;
  int file_block_bytes;
  int strip;  // channels
  int slice;  // the fewest channels of a product
  void (*pack_channel)(const PackedMatrix&, int channel, const uint8_t* file_row);
  void (*unpack_channel)(const PackedMatrix&, int channel, float* out);
  // Formats that have the same function here can share their Activations.
  // To start at a later span, add `out.rows` to the row for each span before it.
  void (*prepare_row)(const float* x, int columns, const Activations& out, int row);
  Multiply multiply;
  // Writes file blocks, or returns false at a weight that is not finite. Null for most formats.
  bool (*quantize)(const float* weights, size_t blocks, uint8_t* out);
  size_t grid_points = 0;
  TallKernel tall{};
};

using FormatTable = std::span<const FormatKernels>;
using TallTable = std::span<const TallKernel>;  // in the same order

// Where a prefetch asks for a line to be put. One for a single use does not flush the caches.
enum class Hint { L1, L2, SingleUse };

// How this CPU is best asked for weights and KV pages. It changes speed alone.
struct ReadAhead {
  Hint hint;
  size_t bytes;  // by a pass that fits one tile, over all of its streams
};
extern const ReadAhead kReadAhead;

}  // namespace forerun
