// The kernels that work on weights, and their arguments. They take most of the time to compile, so
// they have a table and a translation unit of their own, kernels/matrix_table.cpp.
#pragma once

#include <cstddef>
#include <cstdint>

#include "weight_types.h"

namespace tightfit {

// Prefill and decode sum in different orders, so a token keeps its phase whatever shares its call.
enum class Phase : Byte { prefill, decode };

constexpr Size kGroup = 32;  // activations that share one int8 scale
constexpr Size kMaxTransposedColumns = 512;

constexpr Size ceil_div(Size a, Size b) { return (a + b - 1) / b; }
constexpr Size round_up(Size a, Size b) { return ceil_div(a, b) * b; }

// How a quantization group's offset is applied.
enum class Offset {
  none,
  bias,   // value = code * scale + offset
  steps,  // value = (code - zero_of(type) + offset) * scale
};

// Rows of a weight, row-major and with no alignment: for most formats, the checkpoint's own bytes.
struct Matrix {
  Type type;
  Size rows, columns;
  const Byte* data;
  Type scale_type = Type::f32;
  Size group = 1;  // columns that share a scale: a multiple of kGroup, the whole row, or NVFP4's 16
  const Byte* scales = nullptr;
  Size span = 1;     // rows that share a line of scales
  Size skipped = 0;  // rows that share the first line, but come before this matrix
  Offset offset = Offset::none;
  const Byte* offsets = nullptr;        // typed and laid out as the scales are
  const std::int32_t* order = nullptr;  // act-order: the input column for each stored column
  const Byte* grid = nullptr;           // an I-quant's grid, as int8. IQ1's counts in eighths
  const Byte* global_scale = nullptr;   // NVFP4: a float32 that multiplies every scale
  bool global_divides = false;          // or divides it

  constexpr Size row_bytes() const {
    return columns / traits_of(type).block_columns * traits_of(type).block_bytes;
  }
  constexpr Size groups() const { return ceil_div(columns, group); }
  constexpr Size line_bytes() const { return groups() * bits_of(scale_type) / 8; }
  constexpr Size line_of(Size row) const { return span == 1 ? row : (skipped + row) / span; }
  constexpr Size scale_bytes() const { return (line_of(rows - 1) + 1) * line_bytes(); }

  constexpr Matrix part(Size first, Size count) const {
    Matrix part = *this;
    part.rows = count, part.data += first * row_bytes(), part.skipped = (skipped + first) % span;
    if (scales) part.scales += line_of(first) * line_bytes();
    if (offsets) part.offsets += line_of(first) * line_bytes();
    return part;
  }
};

// The passes that repack other layouts into row-major codes. Each reads `lines` x `width` words.
enum class RepackPass {
  copy,
  transpose,
  join_halves,   // two rows of 16-bit values become a line of words, one for each column
  join_nibbles,  // the same for eight rows of nibbles, whose columns are in AWQ's order
  reorder,       // where lines run along the input, takes the codes in `order`
  unsplit,       // byte j of each 64 holds codes j and j + 64
};

// The source and the destination of a repacking pass, as matrices of 32-bit words.
struct RepackBuffers {
  const Byte* from;
  Byte* to;
  Size lines, width;
  Size bits;  // of a code
  const std::int32_t* order;
};

// One row of a matmul: an input as `prepare` wrote it, and where the matrix's outputs go.
struct Row {
  const Byte* input;
  float* output;
};

// Returns the bytes for one prepared input row. The extra cache line keeps rows from sharing cache
// sets.
constexpr Size prepared_bytes(Size columns) { return 4 * round_up(columns, 512) + 64; }

// Entry (row, column) of a float matrix is data[row * down + column * across].
struct Strided {
  const float* data;
  Size down, across;

  constexpr Strided from(Size row, Size column) const {
    return {data + row * down + column * across, down, across};
  }
};

constexpr Size kBlockRows = 192;

// c [rows, columns] += scale * a [rows, depth] b [depth, columns], for at most kBlockRows rows.
struct MatmulBlock {
  float* c;
  Size stride;
  Strided a, b;  // b's rows are contiguous
  Size rows, columns, depth;
  float scale;
  Size below;  // entries more than this far under the diagonal may be left out
};

// A quantization grid: the values that a group's codes can stand for.
struct Grid {
  int bits;
  Size group;
  Offset offset;
  Type scale_type;
};

constexpr Size kRowPanel = 64;  // rows that are rounded together, at most

// The arguments of `round_rows`. All matrices are contiguous: weights and codes [rows, columns],
// scales and offsets [rows, groups].
struct RoundingJob {
  Grid grid;
  const float* clips;  // the shares of a group's range to try
  Size clip_count;
  float* weights;
  Size columns;
  const float* factor;
  const std::int32_t *order, *inverse_order;  // the columns in the factor's order, and back
  Byte* codes;                                // int8: each code minus half the codes' range
  float *scales, *offsets;                    // value = code * scale + offset, for codes from 0
};

// Returns the scratch bytes that `round_rows` needs.
constexpr Size rounding_bytes(Size columns, Size group) {
  return kRowPanel * (5 * columns + 10 * group);
}

// The matrix kernels of one instruction set.
struct MatrixKernels {
  // Writes `x` in the form that `matmul` reads for this weight in this phase.
  void (*prepare)(const Matrix& w, Phase phase, const float* x, Byte* out);
  // Computes outputs [begin, end) of every row. No output depends on the range or on the other
  // rows.
  void (*matmul)(const Matrix& w, Phase phase, Size begin, Size end, const Row* rows, Size count);
  // Computes x @ w, for float32 inputs and at most kMaxTransposedColumns columns.
  void (*matmul_transposed)(const Matrix& w, const Row* rows, Size count);
  // Runs a pass on lines [begin, end).
  void (*repack)(RepackPass pass, const RepackBuffers& words, Size begin, Size end);
  void (*dequantize_row)(const Matrix& w, Size row, float* out);

  void (*accumulate)(const MatmulBlock& block);
  // Quantizes rows [begin, end). Returns false if a weight is not finite.
  bool (*round_rows)(const RoundingJob& job, Size begin, Size end, Byte* scratch);
};

}  // namespace tightfit
