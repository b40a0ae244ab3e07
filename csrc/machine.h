// `Machine`, the kernels and threads that every operation runs on, and `View`, a view of
// activations.
#pragma once

#include <algorithm>
#include <span>
#include <stdexcept>

#include "decode_graph.h"
#include "kernels.h"
#include "thread_pool.h"

namespace tightfit {

// One instruction set's kernels and a thread pool, for one caller at a time.
struct Machine {
  Machine(const Kernels& kernels, int threads) : kernels(kernels), pool(threads) {}

  const Kernels& kernels;
  ThreadPool pool;
  DecodeGraph* capturing = nullptr;

  // Runs a step now, and adds it to the decode graph that is being captured, if any.
  template <class Step>
  void run_and_capture(Step step) {
    step(Size{0});
    if (capturing) capturing->steps.emplace_back(std::move(step));
  }
};

// float32 [rows, columns], owned elsewhere.
struct View {
  float* data;
  Size rows, columns, stride;

  float* operator[](Size row) const { return data + row * stride; }
};

// A std::vector of these is scratch that kernels can take as aligned.
struct alignas(64) CacheLine {
  Byte bytes[64];
};

// Returns the fewest rows of this width that are worth handing to another thread.
inline Size rows_per_range(Size columns) { return 1 + 16384 / (columns + 1); }

// Calls body(row) for each row, in parallel.
template <class Body>
void each_row(Machine& machine, Size rows, Size columns, const Body& body) {
  machine.pool.run(rows, rows_per_range(columns), [&](Size begin, Size end) {
    for (Size row = begin; row < end; ++row) body(row);
  });
}

// Calls body(span, token) for each of each span's `rows` tokens, in parallel.
template <class AnySpan, class Body>
void each_token(Machine& machine, std::span<const AnySpan> spans, Size columns, const Body& body) {
  std::vector<Size> starts{0};  // of each span, among all their rows
  for (const AnySpan& span : spans) starts.push_back(starts.back() + span.rows);
  each_row(machine, starts.back(), columns, [&](Size number) {
    const Size index = std::ranges::upper_bound(starts, number) - starts.begin() - 1;
    body(spans[index], number - starts[index]);
  });
}

// Shapes are checked before any kernel runs, so that a caller's mistake cannot corrupt memory.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace tightfit
