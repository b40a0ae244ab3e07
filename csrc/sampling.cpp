#include "sampling.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace tightfit {
namespace {

constexpr Size kBlockTokens = 64;

// SplitMix64's output for a counter.
std::uint64_t mix(std::uint64_t state) {
  state *= 0x9E3779B97F4A7C15;
  state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9;
  state = (state ^ state >> 27) * 0x94D049BB133111EB;
  return state ^ state >> 31;
}

// Returns what is added to a token's id before it is hashed.
std::uint64_t key_of(std::uint64_t seed, std::uint64_t position) {
  return mix(mix(seed) + position + 1);
}

double gumbel(std::uint64_t hash) { return -std::log(-std::log(((hash >> 12) + 0.5) * 0x1p-52)); }

}  // namespace

Size draw(std::span<const float> scores, float floor, std::uint64_t seed, std::uint64_t position) {
  const std::uint64_t key = key_of(seed, position);
  Size winner = 0;
  double highest = -INFINITY;
  for (Size first = 0; first < std::ssize(scores); first += kBlockTokens) {
    // Top-k, top-p and grammars leave most blocks empty, which is quick to see in vector lanes.
    const Size end = std::min<Size>(first + kBlockTokens, std::ssize(scores));
    int eligible = 0;
    for (Size id = first; id < end; ++id) eligible += scores[id] >= floor;
    if (!eligible) continue;

    for (Size id = first; id < end; ++id) {
      // -log(-log(u)) < -log(1 - u), which u's leading ones bound. So few need the logarithms.
      const std::uint64_t hash = mix(id + key);
      if (scores[id] + 0.6932 * (std::countl_one(hash) + 1) < highest) continue;
      if (!(scores[id] >= floor)) continue;
      const double noisy = scores[id] + gumbel(hash);
      if (noisy > highest) highest = noisy, winner = id;
    }
  }
  return winner;
}

std::vector<double> sampling_noise(const std::vector<Size>& ids, std::uint64_t seed,
                                   std::uint64_t position) {
  const std::uint64_t key = key_of(seed, position);
  std::vector<double> noise;
  for (const Size id : ids) noise.push_back(gumbel(mix(id + key)));
  return noise;
}

}  // namespace tightfit
