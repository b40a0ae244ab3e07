// Encodes float32 weights in GGUF's block types. No result depends on the thread count.
#pragma once

#include <span>
#include <vector>

#include "encoder_kernels.h"
#include "machine.h"

namespace tightfit {

// How hard an encoder looks. `EncodingJob` explains the fields.
struct EncodingSearch {
  std::vector<Trial> trials;
  std::vector<BlockTrial> block_trials;
  Size neighbors;
};

// The outputs that `EncodingJob` describes.
struct EncodedRows {
  std::span<std::uint16_t> codes;
  std::span<float> multipliers, block_scales;
};

// Encodes `weights`, and overwrites them with their errors. Returns false if any is not finite.
// `factor` and `order` are as for `round_weights`. The order must keep together each block and each
// group, and with a `grid` also each entry and each run of even signs.
bool encode_blocks(Machine& machine, const BlockCode& code, const GridIndex* grid,
                   const EncodingSearch& search, View weights, const View* factor,
                   std::span<const std::int32_t> order, EncodedRows out);

}  // namespace tightfit
