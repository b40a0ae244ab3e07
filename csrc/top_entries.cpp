#include "top_entries.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace tightfit {
namespace {

// Returns an integer that sorts as the score does.
std::uint32_t key_of(float score) {
  const auto bits = std::bit_cast<std::uint32_t>(std::isnan(score) ? -INFINITY : score + 0.0f);
  return bits ^ (std::uint32_t(std::int32_t(bits) >> 31) | 0x80000000);
}

// The lowest key that is kept, and how many of those that have it.
struct Threshold {
  std::uint32_t key;
  Size ties;
};

// Finds the threshold of the `top` best by a radix selection, from the highest digit down.
Threshold find_threshold(std::span<const Candidate> kept, std::span<const float> scores, Size top) {
  constexpr int kDigitBits = 11, kDigits = 1 << kDigitBits;
  Threshold found{0, top};
  for (int shift = 2 * kDigitBits; shift >= 0; shift -= kDigitBits) {
    std::int32_t counts[kDigits] = {};
    const auto count = [&](float score) {
      const std::uint32_t digit = (key_of(score) ^ found.key) >> shift;
      if (digit < kDigits) ++counts[digit];  // its higher digits are the threshold's
    };
    for (const Candidate& candidate : kept) count(candidate.score);
    for (float score : scores) count(score);
    std::uint32_t digit = kDigits - 1;
    for (; counts[digit] < found.ties; --digit) found.ties -= counts[digit];
    found.key |= digit << shift;
  }
  return found;
}

}  // namespace

void keep_best(std::span<Candidate> best, Size first_entry, std::span<const float> scores) {
  const Size top = std::ssize(best);
  const std::span<const Candidate> kept = best.first(std::min(first_entry, top));
  Threshold threshold{0, 0};  // which every key is above
  if (first_entry + std::ssize(scores) > top) threshold = find_threshold(kept, scores, top);

  Size count = 0;
  const auto offer = [&](Candidate candidate) {
    const std::uint32_t key = key_of(candidate.score);
    if (key > threshold.key || (key == threshold.key && threshold.ties-- > 0))
      best[count++] = candidate;
  };
  for (const Candidate& candidate : kept) offer(candidate);
  for (Size i = 0; i < std::ssize(scores); ++i) offer({scores[i], float(first_entry + i)});
}

}  // namespace tightfit
