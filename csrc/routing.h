// MoE routing: choosing each token's top-k experts, and adding up their weighted outputs.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "matmul.h"

namespace tightfit {

// How a router turns logits into scores.
enum class Scoring { softmax, sigmoid, sqrt_softplus };

// How a router turns logits into experts and weights.
struct Router {
  Size top;
  bool renormalize;  // whether the chosen experts' scores are scaled to sum to 1
  Scoring scoring = Scoring::softmax;
  float scale = 1;
  Size groups = 1, top_groups = 1;  // only the groups whose two best sum highest may be chosen from
};

// What a router reads for a batch.
struct RouterInputs {
  View logits;
  // These two have a value for each expert, or are null.
  const float* bias = nullptr;  // added to the scores for the choice alone; a softmax takes none
  const float* expert_scales = nullptr;  // multiply the final weights
  std::optional<View> experts = {};      // [tokens, top]: each token's experts, if they are given
};

// The experts that a batch's tokens chose. A choice is one of a token's `top` experts, and its row
// in the experts' output is token * top + rank. So experts can run in any order, and still be added
// in order of rank.
class Routing {
 public:
  Routing(const Router& router, const RouterInputs& inputs, std::span<const Phase> phases);

  // Returns (expert, its number of tokens) for each expert that has any.
  std::vector<std::pair<Size, Size>> loads() const;

  // Returns the tokens that go to an expert, in the order of a wave's rows, and the weight of each.
  std::pair<std::vector<Size>, std::vector<float>> choices(Size expert) const;

  // Returns the maps for a wave, which is a set of experts that share one grouped matmul. The first
  // gathers tokens into the wave's rows, and the second scatters those to their choices' rows.
  std::pair<RowMap, RowMap> wave(const std::vector<Size>& experts) const;

  // Writes each token's weighted sum of its rows of `choices`.
  void combine(Machine& machine, View choices, View out) const;

 private:
  Size tokens_, top_;
  std::vector<float> weights_;        // by choice
  std::vector<std::int32_t> sorted_;  // choices, by expert and then by phase
  std::vector<Size> starts_;          // in `sorted_`, for 2 * expert + phase
};

}  // namespace tightfit
