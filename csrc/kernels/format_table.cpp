// The kernels of each weight type. Compiled once for each instruction set, like table.cpp.
#include <array>
#include <concepts>

#include "kernels/k_quantize.h"
#include "kernels/matmul.h"
#include "kernels/pack.h"
#include "kernels/quantize.h"

namespace forerun::FORERUN_ISA {
namespace {

template <class Format>
constexpr auto quantizer_for() {
  if constexpr (NestedFormat<Format>) {
    return quantize_spans<Format::kOffset, Format::kGroups, Format::kHasMinimum>;
  } else {
    return quantize_blocks<Format::kOffset>;
  }
}

// For the types that we can write.
template <class Format>
constexpr decltype(FormatKernels::quantize) writer_for() {
  using enum WeightType;
  constexpr WeightType type = Format::kType;
  if constexpr (type == Q8_0 || type == Q4_0 || type == Q5_0) return quantize<Format>;
  if constexpr (type == Q4_K || type == Q5_K) return quantize_with_minimums<Format>;
  if constexpr (type == Q5_1) return quantize_q5_1;
  if constexpr (type == Q6_K) return quantize_q6_k;
  return nullptr;
}

template <FloatFormat Format>
constexpr FormatKernels kernels_for() {
  return {.type = Format::kType,
          .file_block_weights = 1,
          .file_block_bytes = sizeof(typename Format::Element),
          .strip = kStrip,
          .slice = kLanes,
          .pack_channel = pack_channel<Format>,
          .unpack_channel = unpack_channel<Format>,
          .prepare_row = copy_row,
          .multiply = multiply_float_strip<Format>,
          .quantize = nullptr};
}

template <std::same_as<Fp8Format> Format>
constexpr FormatKernels kernels_for() {
  return {.type = Format::kType,
          .file_block_weights = kBlock,
          .file_block_bytes = Format::kFileBytes,
          .strip = kStrip,
          .slice = kStrip,
          .pack_channel = pack_fp8_channel,
          .unpack_channel = unpack_fp8_channel,
          .prepare_row = copy_row,
          .multiply = multiply_fp8_strip,
          .quantize = nullptr};
}

template <IntegerFormat Format>
constexpr FormatKernels kernels_for() {
  FormatKernels kernels{.type = Format::kType,
                        .file_block_weights = Format::kBlocks * kBlock,
                        .file_block_bytes = Format::kFileBytes,
                        .strip = kStrip,
                        .slice = kLanes * (GridFormat<Format> ? kWideTile : kPackedTile).panels,
                        .pack_channel = pack_channel<Format>,
                        .unpack_channel = unpack_channel<Format>,
                        .prepare_row = quantizer_for<Format>(),
                        .multiply = multiply_integer_strip<Format>,
                        .quantize = writer_for<Format>()};
  if constexpr (GridFormat<Format>) kernels.grid_points = Format::kPoints;
  return kernels;
}

template <class... Formats>
constexpr auto entries_for(FormatList<Formats...>) {
  return std::array{kernels_for<Formats>()...};
}

constexpr auto kEntries = entries_for(AllFormats{});

}  // namespace

extern constinit const FormatTable kFormats = kEntries;

}  // namespace forerun::FORERUN_ISA
