// Gumbel-max sampling, with noise that is a hash of the seed, the position and the token.
#pragma once

#include <span>
#include <vector>

#include "kernels.h"

namespace tightfit {

// Returns the index with the largest score + noise, among the scores of at least `floor`. The
// caller shifts the scores so that the best is 0.
Size draw(std::span<const float> scores, float floor, std::uint64_t seed, std::uint64_t position);

// Returns the noise that `draw` adds to the scores of these tokens.
std::vector<double> sampling_noise(const std::vector<Size>& ids, std::uint64_t seed,
                                   std::uint64_t position);

}  // namespace tightfit
