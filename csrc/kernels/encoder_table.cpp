// The encoders of GGUF's block types, for the vector layer that the build names in TF_LAYER. All
// else here has internal linkage, so that no layer's code can stand in for another's.
#include "encode_blocks.h"

namespace tightfit {

extern const EncoderKernels TF_ENCODERS = {.encode_rows = encode_rows};

}  // namespace tightfit
