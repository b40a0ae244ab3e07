// The matrix kernels of avx512bf16. They are those of avx512vnni, but that prefill multiplies
// bfloat16 weights by bfloat16 activations, two columns at a step.
#include "matmul_prefill.h"

namespace tightfit {

extern const MatrixKernels matrix_kernels_avx512vnni;

namespace {

bool in_pairs(const Matrix& w, Phase phase) {
  return phase == Phase::prefill && w.type == Type::bf16 && w.columns % 2 == 0;
}

void prepare(const Matrix& w, Phase phase, const float* x, Byte* out) {
  if (!in_pairs(w, phase)) return matrix_kernels_avx512vnni.prepare(w, phase, x, out);
  for (Size k = 0; k < w.columns; k += kLanes)
    store_bf16(out + 2 * k, load_first(x + k, w.columns - k));
}

void matmul(const Matrix& w, Phase phase, Size begin, Size end, const Row* rows, Size count) {
  if (in_pairs(w, phase)) return prefill<FloatPanel<true>>(w, begin, end, rows, count);
  matrix_kernels_avx512vnni.matmul(w, phase, begin, end, rows, count);
}

// Calls avx512vnni's kernel. Copying its table would run this file's code at start-up, on any CPU.
template <auto Kernel, class Result, class... Arguments>
Result borrowed(Arguments... arguments) {
  return (matrix_kernels_avx512vnni.*Kernel)(arguments...);
}

}  // namespace

extern constinit const MatrixKernels matrix_kernels_avx512bf16 = {
    .prepare = prepare,
    .matmul = matmul,
    .matmul_transposed = borrowed<&MatrixKernels::matmul_transposed>,
    .repack = borrowed<&MatrixKernels::repack>,
    .dequantize_row = borrowed<&MatrixKernels::dequantize_row>,
    .accumulate = borrowed<&MatrixKernels::accumulate>,
    .round_rows = borrowed<&MatrixKernels::round_rows>,
};

}  // namespace tightfit
