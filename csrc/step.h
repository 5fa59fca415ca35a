// The descriptor that a program is handed for each forward pass.
#pragma once

#include <cstdint>
#include <vector>

namespace forerun {

// The new tokens of one sequence.
struct Segment {
  std::vector<int32_t> tokens;
  int position;  // RoPE position of the first token
  int cached;    // slots already filled; the tokens take the next ones
  std::vector<int32_t> pages;
  std::vector<int> wanted;  // for each output of the program: how many of the last rows it needs
};

// Which rows a value has: every row, or those wanted for any of the outputs whose bits are set.
using RowSet = uint32_t;
inline constexpr RowSet kAllRows = 0;

inline int rows_of(const Segment& segment, RowSet set) {
  if (set == kAllRows) return int(segment.tokens.size());
  int rows = 0;
  for (size_t output = 0; output < segment.wanted.size(); ++output)
    if (set >> output & 1 && segment.wanted[output] > rows) rows = segment.wanted[output];
  return rows;
}

}  // namespace forerun
