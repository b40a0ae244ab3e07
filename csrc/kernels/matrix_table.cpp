// The kernels that work on weights, for the instruction set that the build names in TF_ISA and
// TF_LAYER. All else here has internal linkage, so that no set's code can stand in for another's.
#include "matmul_transposed.h"
#include "repack.h"
#include "rounding.h"
#include "weight_kernels.h"

namespace tightfit {

extern const MatrixKernels TF_OWN(matrix_kernels_) = {
    .prepare = prepare,
    .matmul = matmul,
    .matmul_transposed = matmul_transposed,
    .repack = repack,
    .dequantize_row = dequantize_row,
    .accumulate = accumulate,
    .round_rows = round_rows,
};

}  // namespace tightfit
