#include "adapter.h"

#include <algorithm>

namespace tightfit {
void apply_adapter(const Kernels& kernels, const Adapter& adapter, Phase phase,
                   std::span<const Row> rows) {
  const auto& [a, b, scale] = adapter;
  const Size count = std::ssize(rows), stride = prepared_bytes(std::max(a.columns, a.rows)) / 64;
  std::vector<CacheLine> prepared(count * stride);
  float results[kAdapterTileRows][kMaxRank];
  Row inner[kAdapterTileRows];
  for (Size i = 0; i < count; ++i) {
    auto* to = reinterpret_cast<Byte*>(&prepared[i * stride]);
    kernels.matrix.prepare(a, phase, reinterpret_cast<const float*>(rows[i].input), to);
    inner[i] = {to, results[i]};
  }
  kernels.matrix.matmul(a, phase, 0, a.rows, inner, count);
  for (Size i = 0; i < count; ++i)
    kernels.matrix.prepare(b, phase, results[i], reinterpret_cast<Byte*>(&prepared[i * stride]));
  for (Size first = 0; first < b.rows; first += kMaxRank) {
    const Size outputs = std::min(kMaxRank, b.rows - first);
    kernels.matrix.matmul(b.part(first, outputs), phase, 0, outputs, inner, count);
    for (Size i = 0; i < count; ++i)
      kernels.add_scaled(rows[i].output + first, results[i], scale, outputs);
  }
}

void apply_adapter_transposed(const Kernels& kernels, const Adapter& adapter,
                              std::span<const Row> rows) {
  const Size count = std::ssize(rows);
  float low[kAdapterTileRows][kMaxRank], results[kAdapterTileRows][kMaxHeadDim];
  Row through_b[kAdapterTileRows], through_a[kAdapterTileRows];
  for (Size i = 0; i < count; ++i) {
    through_b[i] = {rows[i].input, low[i]};
    through_a[i] = {reinterpret_cast<const Byte*>(low[i]), results[i]};
  }
  kernels.matrix.matmul_transposed(adapter.b, through_b, count);
  kernels.matrix.matmul_transposed(adapter.a, through_a, count);
  for (Size i = 0; i < count; ++i)
    kernels.add_scaled(rows[i].output, results[i], adapter.scale, adapter.a.columns);
}

}  // namespace tightfit
