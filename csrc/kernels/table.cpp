// Every kernel, for the instruction set that the build names in TF_ISA and TF_LAYER.
// All else here has internal linkage, so that no set's code can stand in for another's.
#include "attention.h"
#include "delta_net.h"
#include "kv_pages.h"
#include "matmul_transposed.h"
#include "repack.h"
#include "rounding.h"
#include "rowwise.h"
#include "weight_kernels.h"

#define TF_JOIN(a, b) a##b
#define TF_TABLE(isa) TF_JOIN(kernels_, isa)
#define TF_QUOTE(text) #text
#define TF_NAME(isa) TF_QUOTE(isa)

namespace tightfit {

extern const Kernels TF_TABLE(TF_ISA) = {
    .name = TF_NAME(TF_ISA),
    .prepare = prepare,
    .matmul = matmul,
    .matmul_transposed = matmul_transposed,
    .repack = repack,
    .dequantize_row = dequantize_row,
    .accumulate = accumulate,
    .round_rows = round_rows,
    .rotate = rotate,
    .append = append,
    .attend = attend,
    .convolve = convolve,
    .delta_rule = delta_rule,
    .rms_norm = rms_norm,
    .gate = gate,
    .add_scaled = add_scaled,
};

}  // namespace tightfit
