#include "sampling.h"

#include <bit>
#include <cmath>

namespace tightfit {
namespace {

// SplitMix64's output for a counter.
std::uint64_t mix(std::uint64_t state) {
  state *= 0x9E3779B97F4A7C15;
  state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9;
  state = (state ^ state >> 27) * 0x94D049BB133111EB;
  return state ^ state >> 31;
}

}  // namespace

Size draw(std::span<const float> scores, float floor, std::uint64_t seed, std::uint64_t position) {
  const std::uint64_t key = mix(mix(seed) + position + 1);
  Size winner = 0;
  double highest = -INFINITY;
  for (Size id = 0; id < std::ssize(scores); ++id) {
    // -log(-log(u)) < -log(1 - u), which u's leading ones bound. So few need the logarithms.
    const std::uint64_t bits = mix(id + key);
    if (scores[id] + 0.6932 * (std::countl_one(bits) + 1) < highest) continue;
    if (!(scores[id] >= floor)) continue;
    const double noisy = scores[id] - std::log(-std::log(((bits >> 12) + 0.5) * 0x1p-52));
    if (noisy > highest) highest = noisy, winner = id;
  }
  return winner;
}

}  // namespace tightfit
