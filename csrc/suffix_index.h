#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace forerun {

// A growing text of tokens, indexed to find what followed earlier occurrences of a suffix. As in LZ77,
// positions are chained by the hash of the tokens before them. When it is full, it forgets its older half.
class SuffixIndex {
 public:
  explicit SuffixIndex(int capacity);

  // A negative token separates texts: nothing matches across it, and it is never predicted.
  void append(std::span<const int32_t> tokens);

  // The likeliest token after the context and a rough probability, or -1 if its last token is new.
  std::pair<int32_t, float> predict(std::span<const int32_t> context) const;

  size_t size() const { return text_.size(); }

 private:
  static constexpr std::array<size_t, 3> kOrders = {4, 2, 1};

  struct Chains {
    std::vector<int32_t> latest;    // by hash
    std::vector<int32_t> previous;  // by position
  };

  void push(int32_t token);
  void clear();
  size_t bucket(std::span<const int32_t> key) const;

  size_t capacity_;
  std::vector<int32_t> text_;
  std::array<Chains, kOrders.size()> chains_;
};

}  // namespace forerun
