// What the native checks share: random inputs, and a count of what failed.
#pragma once

#include <cstdio>
#include <random>

#include "machine.h"

namespace tightfit {

inline std::mt19937 generator(7);
inline int checks = 0, failures = 0;

inline Size between(Size low, Size high) { return low + generator() % (high - low + 1); }

inline void expect(bool holds, const char* what) {
  ++checks;
  if (!holds && ++failures < 20) std::printf("FAILED: %s\n", what);
}

// A matrix of normal random numbers.
struct Floats {
  std::vector<float> values;
  View view;

  Floats(Size rows, Size columns)
      : values(rows * columns), view{values.data(), rows, columns, columns} {
    std::normal_distribution<float> normal;
    for (float& value : values) value = normal(generator);
  }
};

// Draws its inputs from `seed`, and leaves `generator` as it was.
void compare_with_portable(Machine& machine, unsigned seed);

}  // namespace tightfit
