#include "linalg.h"

#include <algorithm>
#include <cmath>

namespace tightfit {
namespace {

View window(View whole, Size row, Size column, Size rows, Size columns) {
  return {whole[row] + column, rows, columns, whole.stride};
}

}  // namespace

void add_matmul(Machine& machine, View c, View a, View b, float scale, bool transposed,
                bool upper) {
  require(c.rows == (transposed ? a.columns : a.rows) && c.columns == b.columns &&
              b.rows == (transposed ? a.rows : a.columns),
          "the matrices do not fit the matmul");
  constexpr Size kBlockColumns = 256;
  const Strided left{a.data, transposed ? 1 : a.stride, transposed ? a.stride : 1};
  const Strided right{b.data, b.stride, 1};
  const Size across = ceil_div(c.columns, kBlockColumns), down = ceil_div(c.rows, kBlockRows);
  machine.pool.run(down * across, 1, [&](Size begin, Size end) {
    for (Size unit = begin; unit < end; ++unit) {
      // Consecutive units go down a column, so that each range has a like share of a triangle.
      const Size row = unit % down * kBlockRows, column = unit / down * kBlockColumns;
      const Size rows = std::min(kBlockRows, c.rows - row);
      const Size columns = std::min(kBlockColumns, c.columns - column);
      if (upper && column + columns <= row) continue;
      machine.kernels.matrix.accumulate({c[row] + column, c.stride, left.from(row, 0),
                                         right.from(0, column), rows, columns, b.rows, scale,
                                         upper ? column - row : rows});
    }
  });
}

// Computes Cholesky's R' R a few rows at a time, then divides each row of R by its diagonal entry.
bool factor(Machine& machine, View h) {
  require(h.rows == h.columns, "only a square has a factor");
  constexpr Size kRows = 48;
  const Size size = h.rows;
  for (Size first = 0; first < size; first += kRows) {
    const Size rows = std::min(kRows, size - first), rest = size - first;
    add_matmul(machine, window(h, first, first, rows, rest), window(h, 0, first, first, rows),
               window(h, 0, first, first, rest), -1, true, true);
    for (Size k = first; k < first + rows; ++k) {
      float* row = h[k];
      for (Size j = first; j < k; ++j)
        machine.kernels.add_scaled(row + k, h[j] + k, -h[j][k], size - k);
      if (!(row[k] > 0) || std::isinf(row[k])) return false;
      const float inverse = 1 / std::sqrt(row[k]);
      for (Size n = k; n < size; ++n) row[n] *= inverse;
    }
  }
  each_row(machine, size, size, [&](Size k) {
    float *row = h[k], inverse = 1 / row[k];
    row[k] *= row[k];
    for (Size n = k + 1; n < size; ++n) row[n] *= inverse;
  });
  return true;
}

std::vector<std::int32_t> invert_order(std::span<const std::int32_t> order,
                                       std::initializer_list<Size> runs) {
  const Size columns = std::ssize(order);
  std::vector<std::int32_t> inverse(columns, -1);
  for (std::int32_t at = 0; at < columns; ++at) {
    const Size column = order[at];
    const auto together = [&](Size run) { return column / run == order[at - at % run] / run; };
    require(0 <= column && column < columns && inverse[column] < 0 &&
                std::ranges::all_of(runs, together),
            "the order must have each column once, and keep groups together");
    inverse[column] = at;
  }
  return inverse;
}

bool round_weights(Machine& machine, const Grid& grid, std::span<const float> clips, View weights,
                   const View* factor, std::span<const std::int32_t> order, std::span<Byte> codes,
                   View scales, View offsets) {
  const Size rows = weights.rows, columns = weights.columns;
  require((grid.bits == 4 || grid.bits == 8) && is_float(grid.scale_type) && grid.group > 0 &&
              grid.group % kGroup == 0 && columns % grid.group == 0 && !clips.empty(),
          "no such grid");
  const Size groups = columns / grid.group;
  require(is_dense(weights, rows, columns) && is_dense(scales, rows, groups) &&
              is_dense(offsets, rows, groups) && std::ssize(codes) == rows * columns &&
              std::ssize(order) == columns && (!factor || is_dense(*factor, columns, columns)),
          "the codes do not fit the weights");
  const std::vector<std::int32_t> inverse_order = invert_order(order, {grid.group});
  const RoundingJob job{grid,
                        clips.data(),
                        std::ssize(clips),
                        weights.data,
                        columns,
                        factor ? factor->data : nullptr,
                        order.data(),
                        inverse_order.data(),
                        codes.data(),
                        scales.data,
                        offsets.data};
  const Size scratch_bytes = rounding_bytes(columns, grid.group);
  return all_panels(machine, rows, scratch_bytes, [&](Size begin, Size end, Byte* scratch) {
    return machine.kernels.matrix.round_rows(job, begin, end, scratch);
  });
}

}  // namespace tightfit
