"""Machines and strategies that the tests of native kernels share."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st

from tightfit.ops import _native as native

FLOATS = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
MACHINES = {isa: (native.Machine(isa, 1), native.Machine(isa, 3)) for isa in native.instruction_sets()}
each_isa = pytest.mark.parametrize("name", MACHINES)
seeds = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def matmul(machine, x, decode, calls, width):
    """Multiplies `x` by each list of slices in `calls`. The output and the scratch start as NaNs."""
    out = np.full((len(x), width), np.nan, np.float32)
    scratch = np.full(len(x) * native.prepared_bytes(x.shape[1]), 255, np.uint8)
    rows = native.Phases(decode).identity
    operation = native.Matmul(machine, rows, native.Rows(x), native.Rows(out), native.Memory(scratch), 0, len(scratch))
    for slices in calls:
        operation.run([slices])
    return out
