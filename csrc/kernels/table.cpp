// The table of kernels, for the instruction set that the build names in TF_ISA and TF_LAYER.
// All else here has internal linkage, so that no set's code can stand in for another's.
#include "attention.h"
#include "entries.h"
#include "kv_pages.h"
#include "recurrence.h"
#include "rowwise.h"

#define TF_QUOTE(text) #text
#define TF_NAME(isa) TF_QUOTE(isa)

namespace tightfit {

extern const MatrixKernels TF_OWN(matrix_kernels_);
extern const EncoderKernels TF_ENCODERS;

extern const Kernels TF_OWN(kernels_) = {
    .name = TF_NAME(TF_ISA),
    .matrix = TF_OWN(matrix_kernels_),
    .encoders = TF_ENCODERS,
    .rotate = rotate,
    .append = append,
    .attend = attend,
    .attend_splits = attend_splits,
    .attend_rows = attend_rows,
    .store_entry = store_entry,
    .index_entries = index_entries,
    .attend_entries = attend_entries,
    .convolve = convolve,
    .scan = scan,
    .pool = pool,
    .rms_norm = rms_norm,
    .layer_norm = layer_norm,
    .gate = gate,
    .add_scaled = add_scaled,
    .soft_cap = soft_cap,
    .dot = dot,
};

}  // namespace tightfit
