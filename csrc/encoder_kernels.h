// The kernels that encode weights in GGUF's block types, and their arguments. They have a table and
// a translation unit of their own, kernels/encoder_table.cpp. ops/block_encoding.py describes each
// type to them, and packs the bits.
#pragma once

#include "matrix_kernels.h"

namespace tightfit {

constexpr Size kMaxBlock = 256, kMaxBlockGroup = 32;
constexpr Size kSignRun = 8;  // columns of an I-quant whose signs are stored together

// What a code stands for, before it is scaled.
enum class Codebook {
  integers,
  iq4,   // one of IQ4's sixteen values
  grid,  // with the codes beside it, an entry of an I-quant's grid, and a sign
};

// A block type, apart from how its bits are laid out. A block is one or more groups, and
//
//     weight = the code's value * the group's scale + the group's offset.
//
// A block of one group stores its scale and offset as f16. In a longer one, each group has an
// integer multiplier for each, and the block has the two f16:
//
//     scale = the block's scale * unit * (multiplier + half)
//     offset = -the block's minimum * multiplier
struct BlockCode {
  Size block, group;
  Codebook codebook;
  int lowest, highest;  // of the codes' values
  bool has_offset;
  int lowest_multiplier, highest_multiplier;
  float unit, half;
};

// Finds a grid's entries near a vector. Each magnitude falls in one of `cells` intervals of length
// `pitch`, and each combination of intervals has a list of the entries nearest to it.
struct GridIndex {
  Size width;       // of an entry: 4 or 8
  bool even_signs;  // whether each kSignRun columns must have an even number of negative weights
  int cells;
  float pitch;
  // [cells ^ width, listed]. A word has the entry's number in its upper half. In the lower, each
  // column has 16 / width bits, which index `magnitudes`.
  const std::uint32_t* lists;
  Size listed;
  Byte magnitudes[16];  // the first is 0, and no entry has it
};

// A scale and an offset to try on a group, as a move from others.
struct Trial {
  enum Origin {
    covering,  // those that just cover the group's range
    mirrored,  // the same, for a scale of the other sign
    best,      // the best so far
  };
  Origin origin;
  float share;  // multiplies the origin's scale, before any step is taken
  // A step changes the scale by `scale_step` of itself, or moves all the values by `shift_step` of
  // the scale. It is never shorter than a change of 1 in a multiplier.
  float scale_steps, scale_step, shift_steps, shift_step;
};

// What to multiply a block's scale and minimum by, from the least that cover all its groups.
struct BlockTrial {
  float scale_share, minimum_share;
};

// The arguments of `encode_rows`. All matrices are contiguous.
struct EncodingJob {
  BlockCode code;
  GridIndex grid;
  const Trial* trials;
  Size trial_count;
  const BlockTrial* block_trials;
  Size block_trial_count;
  Size neighbors;  // how many entries of a grid's list are tried: a multiple of 4

  float* weights;
  Size columns;
  const float* factor;
  const std::int32_t *order, *inverse_order;  // the columns in the factor's order, and back

  // [rows, columns], counted from the lowest. A grid's is twice the entry, plus 1 if negative.
  std::uint16_t* codes;
  float* multipliers;   // [rows, groups, 2]: of the scale and of the minimum
  float* block_scales;  // [rows, blocks, 2]: the scale, and the minimum or the offset
};

// Returns the scratch bytes that `encode_rows` needs.
constexpr Size encoding_bytes(Size columns) { return kRowPanel * (6 * columns + 20 * kMaxBlock); }

// The encoders of one vector layer.
struct EncoderKernels {
  // Encodes rows [begin, end). Returns false if a weight is not finite.
  bool (*encode_rows)(const EncodingJob& job, Size begin, Size end, Byte* scratch);
};

}  // namespace tightfit
