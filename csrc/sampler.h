// Sampling as a pure function of the logits, the text so far and the seed.
//
// A token is drawn as argmax(logit / temperature + gumbel(seed, output index, token id)), which is
// an exact draw from the softmax (Daliri, Musco and Suresh, arXiv:2408.07978). With no generator to
// advance or rewind, a draft is verified by equality at any temperature.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "kernels.h"
#include "thread_pool.h"

namespace forerun {

struct Sampler {
  const Kernels* kernels;
  uint64_t seed;
  float temperature;  // 0 takes the highest logit, and the lowest id among equals
  int top_k;          // 0 for all
  float top_p;
  float min_p;
  float repetition_penalty;  // over the prompt and the output
  float presence_penalty;    // these two over the output
  float frequency_penalty;
  std::vector<std::pair<int32_t, float>> logit_bias;

  // Draws the token that follows `tokens`, of which the first `prompt_length` are the prompt. Ids
  // beyond the logits are passed over: a drafter may have fewer than its target.
  int32_t sample(std::span<const float> logits, std::span<const int32_t> tokens, size_t prompt_length) const;
};

// The rows of one sequence's pass: row i follows its tokens and the first i of the draft.
struct Draw {
  const Sampler* sampler;
  std::span<const float> logits;
  std::span<const int32_t> tokens;
  size_t prompt_length;
  std::vector<int32_t> draft;
};

// For each, the tokens up to the first that differs from its draft, or until a row cannot be sampled.
std::vector<std::vector<int32_t>> sample_all(const std::vector<Draw>& draws, ThreadPool* pool);

// Uniform in (0, 1). Changing this function changes every seeded text.
double uniform_noise(uint64_t seed, uint64_t index, uint32_t token);

float log_sum_exp(const Kernels& kernels, std::span<const float> logits);

// The ids of the k highest logits, highest first, and the lowest id first among equals.
std::vector<int32_t> top_tokens(const Kernels&, std::span<const float> logits, size_t k);

// Those of them that are finite, with their probabilities in a softmax over them alone.
std::vector<std::pair<int32_t, float>> likeliest(const Kernels&, std::span<const float> logits, size_t k);

// Adds to each panel the odds of its likeliest token, against that of a typical panel.
void add_panel_odds(const Kernels&, std::span<const float> logits, std::span<float> odds);

}  // namespace forerun
