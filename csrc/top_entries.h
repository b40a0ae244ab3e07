// An indexer's choice of the entries that score best, in time that is linear in their number.
#pragma once

#include <span>

#include "kernels.h"

namespace tightfit {

// An entry and its score.
struct Candidate {
  float score, entry;
};

// Updates `best`, which has the best of the entries before `first_entry` in ascending order, with
// the entries from there on that have these `scores`. Ties go to the lower entry, and NaN is
// lowest.
void keep_best(std::span<Candidate> best, Size first_entry, std::span<const float> scores);

}  // namespace tightfit
