"""The matmul of a linear layer, and the scratch that it needs."""

import numpy as np
from numpy.typing import NDArray

from tightfit.ops._native import prepared_bytes
from tightfit.ops.backend import Activation, Parts, activation_bytes


def matmul_bytes(tokens: int, inputs: int, outputs: int) -> int:
    """Returns the scratch for a matmul's result, and for its input as the kernels prepare it."""
    return activation_bytes(tokens, outputs) + tokens * prepared_bytes(inputs)


def linear(x: Activation, width: int, parts: Parts, into: NDArray[np.float32] | None = None) -> Activation:
    """Returns x @ weight.T, which has `width` columns.

    A result that is too large for the stack, such as logits, can go `into` an array of the caller's.
    """
    backend = x.backend
    out = backend.push(x.tokens, width, x.phases) if into is None else Activation(backend, into)
    backend.matmul(x, x.phases.identity, parts, out)
    return out
