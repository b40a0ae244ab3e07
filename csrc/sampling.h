// The Gumbel-max draw, with noise that is a hash of a seed, a position and the token.
#pragma once

#include <span>

#include "kernels.h"

namespace tightfit {

// The index with the largest score + noise, among the scores of at least `floor`. The best is 0.
Size draw(std::span<const float> scores, float floor, std::uint64_t seed, std::uint64_t position);

}  // namespace tightfit
