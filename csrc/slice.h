// `Slice`, some rows of a weight in memory, and the repacking of GPTQ, AWQ and other layouts into a
// `Matrix`.
#pragma once

#include <optional>
#include <span>

#include "adapter.h"

namespace tightfit {

// How a checkpoint lays out a weight. There are N outputs, K inputs and G groups; a word holds C
// codes.
enum class Packing {
  rows,     // codes [N, K]; scales [N, G]; zero points in words [N / C, G]
  split,    // the same, but byte j of each 64 holds codes j and j + 64
  columns,  // floats [K, N]
  gptq,     // words [K / C, N]; scales [G, N]; zero points in words [G, N / C]
  gptq_v1,  // the same, with 1 taken from each zero point of a word, borrows and all
  awq,      // words [K, N / C], their columns in the order 0 2 4 6 1 3 5 7; the rest as gptq
};

// What `unpack` needs to know about a slice that is still in the checkpoint's layout.
struct Packed {
  Packing packing;
  const Byte* zero_points = nullptr;
  Size skipped = 0;                // rows of the first words of zero points that are not here
  const Byte* group_of = nullptr;  // int32 [K]
  Byte* spare = nullptr;           // aligned space for the column order and then the offsets
};

// Consecutive rows of a weight, with their bias and adapters.
struct Slice {
  Matrix matrix;
  Size column = 0;  // the column of the matmul's output that the first row fills
  Type bias_type = Type::f32;
  const Byte* bias = nullptr;
  // Until the slice is unpacked, `matrix` only says where the bytes are.
  std::optional<Packed> packed = {};
  std::vector<Adapter> adapters = {};
};

// Throws unless the kernels of a matrix's type can take its shape, its scales and its offsets.
void require_valid(const Matrix& w);

// Repacks a slice in place, unless that is done. `repack_buffer` must hold all its codes if they
// are stored by input, and else one row. Groups of the wrong size throw std::domain_error, before
// anything has changed.
void unpack(Machine& machine, Slice& slice, std::span<Byte> repack_buffer);

}  // namespace tightfit
