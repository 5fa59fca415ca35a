#include "sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <numeric>
#include <stdexcept>
#include <unordered_map>

#include "os.h"

namespace forerun {
namespace {

constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;
constexpr float kMostLogOdds = 20;  // so that sums of odds stay finite

// SplitMix64's finaliser.
uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

uint64_t noise_key(uint64_t seed, uint64_t index) { return mix(mix(seed + kGolden) + (index + 1) * kGolden); }
uint64_t noise_bits(uint64_t key, uint32_t token) { return mix(key + (uint64_t(token) + 1) * kGolden); }
double to_uniform(uint64_t bits) { return (double(bits >> 12) + 0.5) * 0x1p-52; }

// The winner of the Gumbel race among the tokens entered so far.
class Race {
 public:
  Race(uint64_t key, float temperature, float highest) : key_(key), scale_(1.0 / temperature), highest_(highest) {}

  void enter(int32_t token, float logit) {
    const double score = (double(logit) - highest_) * scale_;
    const uint64_t bits = noise_bits(key_, uint32_t(token));
    // With n leading ones, 1 - u >= 2^-(n+1), so the noise is at most (n+1) ln 2: few tokens need a logarithm.
    if (!(score + (std::countl_one(bits) + 1) * std::numbers::ln2 >= best_)) return;
    const double noisy = score - std::log(-std::log(to_uniform(bits)));
    if (noisy > best_ || (noisy == best_ && token < winner_)) {
      best_ = noisy;
      winner_ = token;
    }
  }

  int32_t winner() const { return winner_; }

 private:
  uint64_t key_;
  double scale_, highest_, best_ = -INFINITY;
  int32_t winner_ = -1;
};

auto by_rank(std::span<const float> logits) {
  return [=](int32_t a, int32_t b) { return logits[a] > logits[b] || (logits[a] == logits[b] && a < b); };
}

constexpr int kRun = 128;  // most runs of so many tokens hold nothing of interest, which their maximum shows at once

int32_t first_token_with(const Kernels& kernels, std::span<const float> logits, float highest) {
  size_t start = 0;
  while (start + kRun < logits.size() && kernels.max(&logits[start], kRun) < highest) start += kRun;
  return int32_t(std::find(logits.begin() + start, logits.end(), highest) - logits.begin());
}

bool penalises(const Sampler& s) {
  return s.repetition_penalty != 1 || s.presence_penalty != 0 || s.frequency_penalty != 0;
}

void adjust(const Sampler& s, std::span<float> logits, std::span<const int32_t> tokens, size_t prompt_length) {
  for (const auto& [token, bias] : s.logit_bias)
    if (size_t(token) < logits.size()) logits[token] += bias;
  if (!penalises(s)) return;
  std::unordered_map<int32_t, int> times_output;
  for (size_t i = 0; i < tokens.size(); ++i) times_output[tokens[i]] += i >= prompt_length;
  for (const auto& [token, times] : times_output) {
    if (size_t(token) >= logits.size()) continue;
    float& logit = logits[token];
    logit = logit > 0 ? logit / s.repetition_penalty : logit * s.repetition_penalty;
    if (times) logit -= s.presence_penalty + s.frequency_penalty * float(times);
  }
}

// The tokens that survive top-k and then top-p.
std::vector<int32_t> truncate(const Sampler& s, std::span<const float> logits, float highest, bool by_count) {
  std::vector<int32_t> kept;
  if (by_count) kept = top_tokens(*s.kernels, logits, size_t(s.top_k));
  if (s.top_p >= 1) return kept;

  const auto weight = [&](int32_t token) { return std::exp((double(logits[token]) - highest) / s.temperature); };
  double total = 0;
  if (by_count) {
    for (int32_t token : kept) total += weight(token);
  } else {
    std::vector<float> weights(logits.size());
    total = s.kernels->exp_sum(logits.data(), int(logits.size()), highest, 1 / s.temperature, weights.data());
    // Tokens below this floor weigh less than 1 - top_p together, so they need no sorting.
    const double floor = std::min(1.0, total * (1 - double(s.top_p)) / double(logits.size()));
    for (size_t token = 0; token < logits.size(); ++token)
      if (weights[token] >= floor) kept.push_back(int32_t(token));
    std::ranges::sort(kept, by_rank(logits));
  }
  size_t count = 0;
  for (double sum = 0; count < kept.size() && (count == 0 || sum < s.top_p * total); ++count)
    sum += weight(kept[count]);
  kept.resize(count);
  return kept;
}

}  // namespace

double uniform_noise(uint64_t seed, uint64_t index, uint32_t token) {
  return to_uniform(noise_bits(noise_key(seed, index), token));
}

int32_t Sampler::sample(std::span<const float> logits, std::span<const int32_t> tokens, size_t prompt_length) const {
  const os::FlushDenormals mode;
  std::vector<float> adjusted;
  if (!logit_bias.empty() || penalises(*this)) {
    adjusted.assign(logits.begin(), logits.end());
    adjust(*this, adjusted, tokens, prompt_length);
    logits = adjusted;
  }
  const float highest = kernels->max(logits.data(), int(logits.size()));
  if (!std::isfinite(highest)) throw std::domain_error("no token has a finite logit");
  const int32_t likeliest = first_token_with(*kernels, logits, highest);
  if (temperature == 0) return likeliest;

  Race race(noise_key(seed, tokens.size() - prompt_length), temperature, highest);
  race.enter(likeliest, highest);  // first, so that the bound rules out most of the others
  const double floor = highest + temperature * std::log(double(min_p));
  const auto enter = [&](int32_t token) {
    if (logits[token] >= floor) race.enter(token, logits[token]);
  };
  const bool by_count = top_k > 0 && size_t(top_k) < logits.size();
  if (by_count || top_p < 1) {
    for (int32_t token : truncate(*this, logits, highest, by_count)) enter(token);
  } else {
    for (size_t token = 0; token < logits.size(); ++token) enter(int32_t(token));
  }
  return race.winner();
}

std::vector<std::vector<int32_t>> sample_all(const std::vector<Draw>& draws, ThreadPool* pool) {
  std::vector<std::vector<int32_t>> drawn(draws.size());
  const auto sample_rows = [&](int index, int) {
    const auto& [sampler, logits, tokens, prompt_length, draft] = draws[index];
    const size_t width = logits.size() / (draft.size() + 1);
    std::vector<int32_t> text;  // a copy, made only once a draft is accepted
    try {
      for (size_t row = 0;; ++row) {
        const int32_t token = sampler->sample(logits.subspan(row * width, width), row ? text : tokens, prompt_length);
        drawn[index].push_back(token);
        if (row == draft.size() || token != draft[row]) break;
        if (row == 0) text.assign(tokens.begin(), tokens.end());
        text.push_back(token);
      }
    } catch (const std::exception&) {
      // A task must not throw. The caller meets the same error when it samples that row alone.
    }
  };
  // Another model may hold the pool for a whole pass, which takes longer than sampling alone.
  const auto lock = pool ? std::unique_lock(pool->owner(), std::try_to_lock) : std::unique_lock<std::mutex>();
  if (lock) {
    pool->run(int(draws.size()), sample_rows);
  } else {
    for (size_t i = 0; i < draws.size(); ++i) sample_rows(int(i), 0);
  }
  return drawn;
}

float log_sum_exp(const Kernels& kernels, std::span<const float> logits) {
  const os::FlushDenormals mode;
  std::vector<float> weights(logits.size());
  const float highest = kernels.max(logits.data(), int(logits.size()));
  return highest + std::log(kernels.exp_sum(logits.data(), int(logits.size()), highest, 1, weights.data()));
}

std::vector<int32_t> top_tokens(const Kernels& kernels, std::span<const float> logits, size_t k) {
  const auto ranks_before = by_rank(logits);
  std::vector<int32_t> heap;  // its front is the worst token kept
  for (int32_t token = 0; k > 0 && size_t(token) < logits.size(); ++token) {
    if (heap.size() == k) {
      const bool starts_run = token % kRun == 0 && size_t(token) + kRun <= logits.size();
      if (starts_run && !(kernels.max(&logits[token], kRun) > logits[heap.front()])) {
        token += kRun - 1;
        continue;
      }
      if (!(logits[token] > logits[heap.front()])) continue;
      std::ranges::pop_heap(heap, ranks_before);
      heap.pop_back();
    } else if (std::isnan(logits[token])) {
      continue;
    }
    heap.push_back(token);
    std::ranges::push_heap(heap, ranks_before);
  }
  std::ranges::sort_heap(heap, ranks_before);
  return heap;
}

std::vector<std::pair<int32_t, float>> likeliest(const Kernels& kernels, std::span<const float> logits, size_t k) {
  std::vector<std::pair<int32_t, float>> top;
  float total = 0;
  for (int32_t token : top_tokens(kernels, logits, k)) {
    if (!std::isfinite(logits[token])) break;
    total += top.emplace_back(token, top.empty() ? 1 : std::exp(logits[token] - logits[top[0].first])).second;
  }
  for (auto& [token, weight] : top) weight /= total;
  return top;
}

void add_panel_odds(const Kernels& kernels, std::span<const float> logits, std::span<float> odds) {
  std::vector<float> best(odds.size());
  for (size_t first = 0; first < logits.size(); first += kLanes)
    best[first / kLanes] = kernels.max(&logits[first], int(std::min<size_t>(kLanes, logits.size() - first)));
  const float typical = std::reduce(best.begin(), best.end()) / float(best.size());
  if (!std::isfinite(typical)) return;
  for (float& logit : best) logit = std::min(logit - typical, kMostLogOdds);
  kernels.exp_sum(best.data(), int(best.size()), kMostLogOdds, 1, best.data());
  const float scale = std::exp(kMostLogOdds);
  for (size_t panel = 0; panel < odds.size(); ++panel) odds[panel] += scale * best[panel];
}

}  // namespace forerun
