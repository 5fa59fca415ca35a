#include "suffix_index.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace forerun {
namespace {

constexpr int32_t kNone = -1;
constexpr int kMaxVisits = 64;  // of the latest occurrences
constexpr size_t kMaxMatch = 32;

// The odds that a match of this length goes on. One token does about once in eight, and sixteen nine times in ten.
float odds_of(size_t length) { return 0.14f * float(length) * std::sqrt(float(length)); }

}  // namespace

SuffixIndex::SuffixIndex(int capacity) : capacity_(capacity) {
  if (capacity < 16) throw std::invalid_argument("the index is too small");
  clear();
}

void SuffixIndex::clear() {
  text_.clear();
  for (Chains& chains : chains_) {
    chains.latest.assign(capacity_ / 4, kNone);
    chains.previous.clear();
  }
}

size_t SuffixIndex::bucket(std::span<const int32_t> key) const {
  uint64_t hash = 0;
  for (int32_t token : key) hash = (hash + uint32_t(token) + 1) * 0x9e3779b97f4a7c15;
  return (hash >> 32) % (capacity_ / 4);
}

void SuffixIndex::push(int32_t token) {
  for (size_t i = 0; i < kOrders.size(); ++i) {
    int32_t previous = kNone;
    if (token >= 0 && text_.size() >= kOrders[i])
      previous = std::exchange(chains_[i].latest[bucket(std::span(text_).last(kOrders[i]))], int32_t(text_.size()));
    chains_[i].previous.push_back(previous);
  }
  text_.push_back(token);
}

void SuffixIndex::append(std::span<const int32_t> tokens) {
  for (int32_t token : tokens) {
    if (text_.size() == capacity_) {
      const std::vector<int32_t> newer(text_.begin() + capacity_ / 2, text_.end());
      clear();
      for (int32_t kept : newer) push(kept);
    }
    push(token);
  }
}

// Occurrences of the longest key that has any vote for the tokens after them, each by its whole length.
std::pair<int32_t, float> SuffixIndex::predict(std::span<const int32_t> context) const {
  std::vector<std::pair<int32_t, float>> votes;
  float total = 1;  // the vote for a token that none of them had
  for (size_t i = 0; i < kOrders.size() && votes.empty(); ++i) {
    if (context.size() < kOrders[i]) continue;
    int32_t position = chains_[i].latest[bucket(context.last(kOrders[i]))];
    for (int visits = 0; position != kNone && visits < kMaxVisits; ++visits, position = chains_[i].previous[position]) {
      const size_t longest = std::min({kMaxMatch, context.size(), size_t(position)});
      size_t length = 0;
      while (length < longest && text_[position - 1 - length] == context[context.size() - 1 - length]) ++length;
      if (length < kOrders[i]) continue;  // a collision
      auto vote = std::ranges::find(votes, text_[position], &std::pair<int32_t, float>::first);
      if (vote == votes.end()) vote = votes.emplace(vote, text_[position], 0);
      vote->second += odds_of(length);
      total += odds_of(length);
    }
  }
  if (votes.empty()) return {kNone, 0};
  const auto [token, weight] = *std::ranges::max_element(votes, {}, &std::pair<int32_t, float>::second);
  return {token, weight / total};
}

}  // namespace forerun
