#include "block_encoding.h"

#include "linalg.h"

namespace tightfit {

bool encode_blocks(Machine& machine, const BlockCode& code, const GridIndex* grid,
                   const EncodingSearch& search, View weights, const View* factor,
                   std::span<const std::int32_t> order, EncodedRows out) {
  const Size rows = weights.rows, columns = weights.columns;
  require((code.group == 16 || code.group == kMaxBlockGroup) &&
              (code.block == code.group || code.block == kMaxBlock) &&
              (code.codebook == Codebook::grid) == (grid != nullptr),
          "no such block type");
  require(!search.block_trials.empty() &&
              (!grid || (0 < search.neighbors && search.neighbors <= grid->listed &&
                         search.neighbors % 4 == 0)),
          "no such search");
  require(columns % code.block == 0, "a row must be a whole number of blocks");
  require(is_dense(weights, rows, columns) && std::ssize(out.codes) == rows * columns &&
              std::ssize(out.multipliers) == 2 * rows * columns / code.group &&
              std::ssize(out.block_scales) == 2 * rows * columns / code.block &&
              std::ssize(order) == columns && (!factor || is_dense(*factor, columns, columns)),
          "the codes do not fit the weights");
  const Size entry = grid ? grid->width : 1, signs = grid && grid->even_signs ? kSignRun : 1;
  const std::vector<std::int32_t> inverse_order =
      invert_order(order, {code.block, code.group, signs, entry});
  const EncodingJob job{
      .code = code,
      .grid = grid ? *grid : GridIndex{},
      .trials = search.trials.data(),
      .trial_count = std::ssize(search.trials),
      .block_trials = search.block_trials.data(),
      .block_trial_count = std::ssize(search.block_trials),
      .neighbors = search.neighbors,
      .weights = weights.data,
      .columns = columns,
      .factor = factor ? factor->data : nullptr,
      .order = order.data(),
      .inverse_order = inverse_order.data(),
      .codes = out.codes.data(),
      .multipliers = out.multipliers.data(),
      .block_scales = out.block_scales.data(),
  };
  return all_panels(machine, rows, encoding_bytes(columns),
                    [&](Size begin, Size end, Byte* scratch) {
                      return machine.kernels.encoders.encode_rows(job, begin, end, scratch);
                    });
}

}  // namespace tightfit
