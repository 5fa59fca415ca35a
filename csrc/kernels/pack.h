// Moves one channel from its file layout into a packed matrix, and back out as floats.
#pragma once

#include "kernels/integer_tile.h"

namespace forerun::FORERUN_ISA {

template <class Format>
[[gnu::flatten]] void pack_channel(const PackedMatrix& matrix, int channel, const uint8_t* file_row) {
  uint8_t* panel = panel_of(matrix, channel);
  const int lane = channel % kLanes, columns = matrix.columns;
  if constexpr (FloatFormat<Format>) {
    using Element = typename Format::Element;
    for (size_t k = 0; k < size_t(columns); ++k)
      reinterpret_cast<Element*>(panel)[k * kLanes + lane] = read_as<Element>(file_row + k * sizeof(Element));
  } else if constexpr (GridFormat<Format>) {
    for (int block = 0; block < columns / kBlock; block += Format::kBlocks, file_row += Format::kFileBytes)
      Format::pack(file_row, {panel + Format::header_offset(block), lane});
  } else {
    for (int block = 0; block < columns / kBlock; block += Format::kBlocks, file_row += Format::kFileBytes) {
      alignas(kBlock) uint8_t codes[Format::kBlocks * kBlock];
      uint8_t* unit = panel + Format::header_offset(block);
      Format::split(file_row, {unit, lane}, codes);
      UNROLLED (int b = 0; b < Format::kBlocks; ++b)
        Format::Codes::write({unit + Format::planes_offset(b), lane}, codes + b * kBlock);
    }
  }
}

inline float lane_of(F32 a, int lane) {
  float lanes[kLanes];
  store(lanes, a);
  return lanes[lane];
}

inline int8_t byte_of(I32 a, int lane, int byte) {
  uint8_t bytes[kLineBytes];
  store_bits(bytes, a);
  return int8_t(bytes[4 * lane + byte]);
}

struct GroupScale {
  float scale;
  float minimum = 0;
};

// For the weights around this column of a unit.
template <class Format>
GroupScale scale_at(const uint8_t* header, int lane, [[maybe_unused]] int column) {
  GroupScale found{lane_of(Format::scale(header), lane)};
  if constexpr (Format::kHasMinimum) found.minimum = lane_of(Format::minimum(header), lane);
  if constexpr (NestedFormat<Format>) {
    const int group = column * Format::kGroups / kSpan;
    found.scale *= byte_of(Format::factors(header, group / 4), lane, group % 4);
    if constexpr (Format::kHasMinimum)
      found.minimum *= byte_of(Format::minimum_factors(header, group / 4), lane, group % 4);
  }
  return found;
}

template <class Format>
void unpack_channel(const PackedMatrix& matrix, int channel, float* out) {
  const uint8_t* panel = panel_of(matrix, channel);
  const int lane = channel % kLanes;
  if constexpr (FloatFormat<Format>) {
    const auto* elements = reinterpret_cast<const typename Format::Element*>(panel);
    for (int k = 0; k < matrix.columns; ++k) out[k] = lane_of(Format::read(elements + size_t(k) * kLanes), lane);
  } else {
    for (int block = 0; block < matrix.columns / kBlock; ++block) {
      const uint8_t* header = panel + Format::header_offset(block);
      uint8_t lines[8][kLineBytes];
      widen_block<Format>(panel, matrix.grid, block, lines[0]);
      for (int quad = 0; quad < 8; ++quad) {
        const auto [scale, minimum] = scale_at<Format>(header, lane, block % Format::kBlocks * kBlock + 4 * quad);
        for (int k = 0; k < 4; ++k) *out++ = scale * int8_t(lines[quad][4 * lane + k] - Format::kOffset) - minimum;
      }
    }
  }
}

inline void pack_fp8_channel(const PackedMatrix& matrix, int channel, const uint8_t* file_row) {
  LaneWriter out{panel_of(matrix, channel), channel % kLanes};
  for (int k = 0; k < matrix.columns; k += kBlock) {
    out.put(0, read_as<float>(file_row));
    for (int i = 4; i < Fp8Format::kFileBytes; ++i) out.put(i, file_row[i]);
    file_row += Fp8Format::kFileBytes, out.base += Fp8Format::kBlockBytes;
  }
}

inline void unpack_fp8_channel(const PackedMatrix& matrix, int channel, float* out) {
  const uint8_t* panel = panel_of(matrix, channel);
  for (int k = 0; k < matrix.columns; ++k)
    out[k] =
        lane_of(Fp8Format::read(panel + size_t(k / kBlock) * Fp8Format::kBlockBytes, k % kBlock), channel % kLanes);
}

}  // namespace forerun::FORERUN_ISA
