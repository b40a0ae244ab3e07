// LoRA adapters: low-rank terms that are added to a slice's matmul, y += scale * (x A') B'.
#pragma once

#include <span>

#include "machine.h"

namespace tightfit {

struct Adapter {
  Matrix a, b;  // float types: [rank, the slice's columns] and [its rows, rank]
  float scale;

  Adapter part(Size first, Size count) const { return {a, b.part(first, count), scale}; }
};

constexpr Size kAdapterTileRows = 12;  // the most that either function takes at once
constexpr Size kMaxRank = kMaxHeadDim;

// Returns the bytes that each thread allocates while it applies an adapter.
constexpr Size adapter_bytes(Size columns) {
  return kAdapterTileRows * (prepared_bytes(columns) + 4 * kMaxRank);
}

// Adds the adapter's term to each row's output. The rows' inputs are float32, not prepared.
void apply_adapter(const Kernels& kernels, const Adapter& adapter, Phase phase,
                   std::span<const Row> rows);

// The same for x @ w, with at most kMaxHeadDim columns: y += scale * (x B) A.
void apply_adapter_transposed(const Kernels& kernels, const Adapter& adapter,
                              std::span<const Row> rows);

}  // namespace tightfit
