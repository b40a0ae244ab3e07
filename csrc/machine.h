// `Machine`, the kernels and threads that every operation runs on, and `View`, a view of
// activations.
#pragma once

#include <algorithm>
#include <memory>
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

  // Runs step(spans) now. A captured step's spans follow their sequences' tables and positions.
  template <class AnySpan, class Step>
  void run_and_capture(std::vector<AnySpan> spans, Step step) {
    step(spans);
    if (!capturing) return;
    std::vector<const BoundTable*> tables;
    for (const AnySpan& span : spans)
      tables.push_back(&capturing->tables.emplace_back(BoundTable{span.pages, span.position}));
    capturing->steps.emplace_back([=](Size shift) mutable {
      for (std::size_t i = 0; i < spans.size(); ++i) {
        spans[i].pages = static_cast<decltype(AnySpan::pages)>(tables[i]->pages);
        spans[i].position = tables[i]->position + shift;
      }
      step(spans);
    });
  }

  // Returns scratch in which threads leave results for each other, within one operation. It moves
  // only when it grows. `attention_bytes` counts each thread's part of it.
  float* shared_scratch(Size floats) {
    if (floats > shared_floats_) {
      shared_floats_ = 0;
      shared_.reset();  // so that the old and the new are never both held
      shared_.reset(new float[floats]);
      shared_floats_ = floats;
    }
    return shared_.get();
  }

 private:
  std::unique_ptr<float[]> shared_;
  Size shared_floats_ = 0;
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

// Returns this thread's scratch, which `attention_bytes` counts.
inline Byte* thread_scratch(Size bytes) {
  thread_local std::vector<CacheLine> scratch;
  scratch.resize(std::max<Size>(std::ssize(scratch), ceil_div(bytes, sizeof(CacheLine))));
  return scratch[0].bytes;
}

// Calls body(row) for each row, in parallel.
template <class Body>
void each_row(Machine& machine, Size rows, Size columns, const Body& body) {
  machine.pool.run(rows, rows_per_range(columns), [&](Size begin, Size end) {
    for (Size row = begin; row < end; ++row) body(row);
  });
}

// Calls body(row, first, count) for pieces of each row's columns, so that threads can share even
// one row. Each column costs as much as adding `cost` floats.
template <class Body>
void each_piece(Machine& machine, Size rows, Size columns, Size cost, const Body& body) {
  constexpr Size kPieceColumns = 1024;
  const Size pieces = ceil_div(columns, kPieceColumns);
  const Size grain = rows_per_range(std::min(columns, kPieceColumns) * cost);
  machine.pool.run(rows * pieces, grain, [&](Size begin, Size end) {
    for (Size piece = begin; piece < end; ++piece) {
      const Size first = piece % pieces * kPieceColumns;
      body(piece / pieces, first, std::min(kPieceColumns, columns - first));
    }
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
