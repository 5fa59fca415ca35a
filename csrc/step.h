// The descriptor that a program is handed for each forward pass.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace forerun {

// The most tokens that a recurrent state can take back.
inline constexpr int kUndoTokens = 16;

// A recurrent state holds the tokens before a *settled* position for good, and a log of the later
// ones. A pass replays the log up to its own first token, and forgets the rest.
struct Recurrence {
  int slot;
  int settled;  // before the pass
  int settles;  // after it
};

// For each panel of the vocabulary, whether its logits are needed. An empty list means all.
using Shortlist = std::vector<uint8_t>;

// In place of a page that is wholly behind its group's window.
inline constexpr int32_t kNoPage = -1;

// One sequence's pages in one cache group.
struct PageTable {
  int cached;  // slots already filled; the tokens take the next ones
  std::vector<int32_t> pages;
};

// The new tokens of one sequence.
struct Segment {
  std::vector<int32_t> tokens;
  int position;                   // of the first token, in its text
  std::vector<PageTable> tables;  // for each cache group
  std::vector<int> wanted;        // for each output of the program: how many of the last rows it needs
  Recurrence state{};
  Shortlist shortlist{};
  int renumbered = 0;          // RoPE positions are lower by this much
  std::span<float> queries{};  // unless empty, gets a row for each token: the queries of every attention layer
};

// Which rows a value has: every row, or those wanted for any of the outputs whose bits are set.
using RowSet = uint32_t;
inline constexpr RowSet kAllRows = 0;
inline constexpr RowSet kUnselected = 1u << 31;  // with this bit, the rows before those

inline int rows_of(const Segment& segment, RowSet set) {
  if (set == kAllRows) return int(segment.tokens.size());
  int rows = 0;
  for (size_t output = 0; output < segment.wanted.size(); ++output)
    if (set >> output & 1 && segment.wanted[output] > rows) rows = segment.wanted[output];
  return set & kUnselected ? int(segment.tokens.size()) - rows : rows;
}

}  // namespace forerun
