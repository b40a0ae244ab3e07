// Gumbel-max sampling, with noise that is a hash of the seed, the position and the token.
#pragma once

#include <span>

#include "kernels.h"

namespace tightfit {

// Returns the index with the largest score + noise, among the scores of at least `floor`. The
// caller shifts the scores so that the best is 0.
Size draw(std::span<const float> scores, float floor, std::uint64_t seed, std::uint64_t position);

}  // namespace tightfit
