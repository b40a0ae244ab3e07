#include "routing.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "scalar_math.h"

namespace tightfit {
namespace {

// Puts the indices of the `top` highest scores first in `order`, which must hold one more. It is an
// insertion sort that keeps only the best. Ties go to the lower index.
void rank(std::span<const float> selection_scores, Size top, std::vector<Size>& order) {
  for (Size index = 0; index < std::ssize(selection_scores); ++index) {
    Size position = std::min(index, top);
    for (; position > 0 && selection_scores[index] > selection_scores[order[position - 1]];
         --position)
      order[position] = order[position - 1];
    order[position] = index;
  }
}

// Masks the experts outside the `top_groups` groups whose two best scores sum highest.
void drop_weak_groups(const Router& router, std::span<float> selection_scores,
                      std::vector<Size>& order) {
  const Size size = std::ssize(selection_scores) / router.groups;
  std::vector<float> strengths(router.groups);
  for (Size group = 0; group < router.groups; ++group) {
    const auto members = selection_scores.subspan(group * size, size);
    rank(members, 2, order);
    strengths[group] = members[order[0]] + members[order[1]];
  }
  rank(strengths, router.groups, order);
  for (Size position = router.top_groups; position < router.groups; ++position)
    std::ranges::fill(selection_scores.subspan(order[position] * size, size), -INFINITY);
}

// Returns an expert's score. A softmax's is not yet divided by the total, and `peak` is the logit
// that gets a score of 1.
float score_of(Scoring scoring, float logit, float peak) {
  if (scoring == Scoring::softmax) return std::exp(logit - peak);
  if (scoring == Scoring::sigmoid) return sigmoid(logit);
  return std::sqrt(softplus(logit));
}

// Puts one token's experts first in `order`.
void choose(const Router& router, const float* logits, const float* bias,
            std::span<float> selection_scores, std::vector<Size>& order) {
  const Size experts = std::ssize(selection_scores);
  const bool grouped = router.top_groups < router.groups;
  if (router.scoring == Scoring::softmax && !grouped) {
    std::copy_n(logits, experts, selection_scores.begin());
  } else {
    const float peak = *std::max_element(logits, logits + experts);
    for (Size expert = 0; expert < experts; ++expert)
      selection_scores[expert] =
          score_of(router.scoring, logits[expert], peak) + (bias ? bias[expert] : 0);
  }
  if (grouped) drop_weak_groups(router, selection_scores, order);
  rank(selection_scores, router.top, order);
}

}  // namespace

Routing::Routing(const Router& router, const RouterInputs& inputs, std::span<const Phase> phases)
    : tokens_(inputs.logits.rows), top_(router.top) {
  const auto& [logits, bias, expert_scales, given] = inputs;
  const bool softmax = router.scoring == Scoring::softmax;
  const Size experts = logits.columns, top = router.top;
  require(0 < top && top <= experts, "top must be from 1 to the number of experts");
  require(0 < router.top_groups && (router.top_groups >= router.groups ||
                                    (experts % router.groups == 0 && experts >= 2 * router.groups)),
          "the groups do not divide the experts");
  require(std::ssize(phases) == tokens_, "each token needs a phase");
  require(!given || (given->rows == tokens_ && given->columns == top),
          "the given experts do not fit");
  weights_.resize(tokens_ * top);
  sorted_.resize(tokens_ * top);
  starts_.resize(2 * experts + 1);
  std::vector<Size> buckets(tokens_ * top), order(experts + 1);
  std::vector<float> selection_scores(experts);

  for (Size token = 0; token < tokens_; ++token) {
    const float* logit = logits[token];
    if (!given) choose(router, logit, softmax ? nullptr : bias, selection_scores, order);
    for (Size rank = 0; given && rank < top; ++rank) {
      const float expert = (*given)[token][rank];
      require(0 <= expert && expert < experts, "a token is given an expert that is not there");
      order[rank] = Size(expert);
    }
    const auto score = [&](Size expert) {
      return score_of(router.scoring, logit[expert], logit[order[0]]);
    };
    float total = softmax || router.renormalize ? 1e-20f : 1;
    for (Size i = 0; i < (router.renormalize ? top : softmax ? experts : 0); ++i)
      total += score(router.renormalize ? order[i] : i);
    for (Size rank = 0, choice = token * top; rank < top; ++rank, ++choice) {
      weights_[choice] = score(order[rank]) / total * router.scale;
      if (expert_scales) weights_[choice] *= expert_scales[order[rank]];
      buckets[choice] = 2 * order[rank] + (phases[token] == Phase::decode);
      ++starts_[buckets[choice] + 1];
    }
  }
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  std::vector<Size> next = starts_;
  for (std::int32_t choice = 0; choice < tokens_ * top; ++choice)
    sorted_[next[buckets[choice]]++] = choice;
}

std::vector<std::pair<Size, Size>> Routing::loads() const {
  std::vector<std::pair<Size, Size>> found;
  found.reserve(std::min(sorted_.size(), starts_.size() / 2));
  for (Size expert = 0; expert < std::ssize(starts_) / 2; ++expert)
    if (const Size load = starts_[2 * expert + 2] - starts_[2 * expert])
      found.emplace_back(expert, load);
  return found;
}

std::pair<std::vector<Size>, std::vector<float>> Routing::choices(Size expert) const {
  require(0 <= expert && expert < std::ssize(starts_) / 2, "no such expert");
  std::pair<std::vector<Size>, std::vector<float>> found;
  for (Size i = starts_[2 * expert]; i < starts_[2 * expert + 2]; ++i)
    found.first.push_back(sorted_[i] / top_), found.second.push_back(weights_[sorted_[i]]);
  return found;
}

std::pair<RowMap, RowMap> Routing::wave(const std::vector<Size>& experts) const {
  RowMap gather, scatter;
  gather.groups.reserve(experts.size());
  gather.entries.reserve(experts.size());  // which is enough for one token
  scatter.entries.reserve(experts.size());
  for (Size expert : experts) {
    require(0 <= expert && expert < std::ssize(starts_) / 2, "no such expert");
    const Size *start = &starts_[2 * expert], begin = std::ssize(gather.entries);
    gather.groups.push_back({begin, begin + start[1] - start[0], begin + start[2] - start[0]});
    for (Size i = start[0]; i < start[2]; ++i) {
      const auto row = std::int32_t(gather.entries.size());
      gather.entries.push_back({std::int32_t(sorted_[i] / top_), row});
      scatter.entries.push_back({row, sorted_[i]});
    }
  }
  scatter.groups = gather.groups;
  return {std::move(gather), std::move(scatter)};
}

void Routing::combine(Machine& machine, View choices, View out) const {
  require(choices.rows == tokens_ * top_ && out.rows == tokens_ && choices.columns == out.columns,
          "the experts' output does not fit the routing");
  each_piece(machine, tokens_, out.columns, top_, [&](Size token, Size first, Size count) {
    float* sum = out[token] + first;
    std::fill_n(sum, count, 0.0f);
    for (Size choice = token * top_; choice < (token + 1) * top_; ++choice)
      machine.kernels.add_scaled(sum, choices[choice] + first, weights_[choice], count);
  });
}

}  // namespace tightfit
