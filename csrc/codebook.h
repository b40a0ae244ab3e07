// Builds an I-quant's `Codebook` from its grid, which the caller supplies.
#pragma once

#include <algorithm>
#include <set>
#include <span>

#include "machine.h"

namespace tightfit {

// `grid` has the weights of each entry in turn.
inline Codebook make_codebook(Type type, std::span<const std::int8_t> grid) {
  const Size width = traits_of(type).grid_width;
  require(width && std::ssize(grid) == traits_of(type).grid_entries * width,
          "the grid does not fit the type");
  const std::set<int> values(grid.begin(), grid.end());
  require(values.size() <= 8, "a grid has at most eight values");

  Codebook codebook{};
  int number = 0;
  for (int value : values) {
    codebook.codes[number] = Byte(Codebook::kZero + value);
    codebook.codes[number + 8] = Byte(Codebook::kZero - value);
    ++number;
  }
  for (Size index = 0; index < std::ssize(grid); ++index) {
    const auto nibble = std::uint32_t(std::distance(values.begin(), values.find(grid[index])));
    const Size weight = index % width;
    codebook.entries[index / width] |= nibble << (weight % 4 * 8 + weight / 4 * 4);
  }
  return codebook;
}

}  // namespace tightfit
