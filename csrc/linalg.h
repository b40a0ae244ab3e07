// Linear algebra on float32 matrices for GPTQ: matmul, Hessian factorization and rounding. No
// result depends on the thread count.
#pragma once

#include <span>

#include "machine.h"

namespace tightfit {

// c += scale * a b, or scale * a' b if `transposed`. With `upper`, only the entries on and above
// the diagonal are right afterwards.
void add_matmul(Machine& machine, View c, View a, View b, float scale, bool transposed, bool upper);

// Factors H = U' D U in place. The upper triangle becomes U, with D on the diagonal in place of U's
// ones. Returns false if H is not positive definite.
bool factor(Machine& machine, View h);

inline bool is_dense(View view, Size rows, Size columns) {
  return view.rows == rows && view.columns == columns && (rows < 2 || view.stride == columns);
}

// Returns each column's place in `order`, which must keep together aligned runs of these lengths.
std::vector<std::int32_t> invert_order(std::span<const std::int32_t> order,
                                       std::initializer_list<Size> runs);

// Calls body(begin, end, scratch) for whole panels of rows, in parallel. Returns whether every call
// returned true.
template <class Body>
bool all_panels(Machine& machine, Size rows, Size scratch_bytes, const Body& body) {
  std::atomic<bool> all = true;
  machine.pool.run(ceil_div(rows, kRowPanel), 1, [&](Size begin, Size end) {
    std::vector<CacheLine> scratch(scratch_bytes / sizeof(CacheLine));
    if (!body(begin * kRowPanel, std::min(rows, end * kRowPanel),
              reinterpret_cast<Byte*>(scratch.data())))
      all = false;
  });
  return all;
}

// Quantizes `weights`, and overwrites them with their errors. Returns false if any is not finite.
// `factor`, if not null, is that of the Hessian whose column p is the weights' column `order[p]`.
// `order` must keep each group's columns together.
bool round_weights(Machine& machine, const Grid& grid, std::span<const float> clips, View weights,
                   const View* factor, std::span<const std::int32_t> order, std::span<Byte> codes,
                   View scales, View offsets);

}  // namespace tightfit
