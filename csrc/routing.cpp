#include "routing.h"

#include <algorithm>
#include <cmath>
#include <numeric>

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

}  // namespace

Routing::Routing(const Router& router, View logits, const float* bias,
                 std::span<const Phase> phases)
    : tokens_(logits.rows), top_(router.top) {
  const Size experts = logits.columns, top = router.top;
  require(0 < top && top <= experts, "top must be from 1 to the number of experts");
  require(0 < router.top_groups && (router.top_groups >= router.groups ||
                                    (experts % router.groups == 0 && experts >= 2 * router.groups)),
          "the groups do not divide the experts");
  require(std::ssize(phases) == tokens_, "each token needs a phase");
  weights_.resize(tokens_ * top);
  sorted_.resize(tokens_ * top);
  starts_.resize(2 * experts + 1);
  std::vector<Size> buckets(tokens_ * top), order(experts + 1);
  std::vector<float> selection_scores(experts);

  for (Size token = 0; token < tokens_; ++token) {
    const float* logit = logits[token];
    const auto score = [&](Size expert) {
      return router.sigmoid ? 1 / (1 + std::exp(-logit[expert]))
                            : std::exp(logit[expert] - logit[order[0]]);
    };
    for (Size expert = 0; expert < experts; ++expert)
      selection_scores[expert] =
          router.sigmoid ? score(expert) + (bias ? bias[expert] : 0) : logit[expert];
    if (router.top_groups < router.groups) drop_weak_groups(router, selection_scores, order);
    rank(selection_scores, top, order);
    float total = router.sigmoid && !router.renormalize ? 1 : 1e-20f;
    for (Size i = 0; i < (router.renormalize ? top : router.sigmoid ? 0 : experts); ++i)
      total += score(router.renormalize ? order[i] : i);
    for (Size rank = 0, choice = token * top; rank < top; ++rank, ++choice) {
      weights_[choice] = score(order[rank]) / total * router.scale;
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
  each_row(machine, tokens_, top_ * out.columns, [&](Size token) {
    std::fill_n(out[token], out.columns, 0.0f);
    for (Size choice = token * top_; choice < (token + 1) * top_; ++choice)
      machine.kernels.add_scaled(out[token], choices[choice], weights_[choice], out.columns);
  });
}

}  // namespace tightfit
