// What every threaded operation takes: the kernels and threads to use, and views of activations.
#pragma once

#include <stdexcept>

#include "kernels.h"
#include "pool.h"
#include "tape.h"

namespace tightfit {

struct Machine {
  Machine(const Kernels& kernels, int threads) : kernels(kernels), pool(threads) {}

  const Kernels& kernels;
  Pool pool;
  Tape* recording = nullptr;

  // Runs a step now, and adds it to the tape if there is one.
  template <class Step>
  void perform(Step step) {
    step(Size{0});
    if (recording) recording->steps.emplace_back(std::move(step));
  }
};

// float32 [rows, columns], owned elsewhere.
struct View {
  float* data;
  Size rows, columns, stride;

  float* operator[](Size row) const { return data + row * stride; }
};

// A vector of these is scratch that kernels can take as aligned.
struct alignas(64) Line {
  Byte bytes[64];
};

// The fewest rows of this width that are worth handing to another thread.
inline Size rows_per_range(Size columns) { return 1 + 16384 / (columns + 1); }

template <class Body>
void each_row(Machine& machine, Size rows, Size columns, const Body& body) {
  machine.pool.run(rows, rows_per_range(columns), [&](Size begin, Size end) {
    for (Size row = begin; row < end; ++row) body(row);
  });
}

// Shapes are checked before any kernel runs, so that a caller's mistake cannot corrupt memory.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace tightfit
