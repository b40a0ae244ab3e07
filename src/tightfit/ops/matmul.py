"""The matmul of a linear layer, and the scratch that it needs."""

import numpy as np
from numpy.typing import NDArray

from tightfit.ops._native import HeadMatmul, prepared_bytes
from tightfit.ops.operands import Activation, Parts, Slice, activation_bytes


def matmul_bytes(tokens: int, inputs: int, outputs: int) -> int:
    """Returns the scratch for a matmul's result, and for its input as the kernels prepare it."""
    return activation_bytes(tokens, outputs) + tokens * prepared_bytes(inputs)


def linear(x: Activation, width: int, parts: Parts, into: NDArray[np.float32] | Activation | None = None) -> Activation:
    """Returns x @ weight.T, which has `width` columns.

    A result that is too large for the stack, such as logits, can go `into` an array of the caller's. It can
    also go into an activation, such as some columns of a wider one.
    """
    backend = x.backend
    if into is None:
        into = backend.push(x.tokens, width, x.phases)
    out = into if isinstance(into, Activation) else Activation(backend, into)
    backend.matmul(x, x.phases.identity, parts, out)
    return out


def grouped_linear(x: Activation, groups: int, width: int, weight: Slice) -> Activation:
    """Multiplies each of `groups` equal runs of columns by its own rows of `weight`, which has `width` rows in all."""
    outputs = width // groups
    out = x.backend.push(x.tokens, width, x.phases)
    x.backend.matmul_by_head(x, HeadMatmul(groups, x.width // groups, outputs, 0, outputs, False), weight, out)
    return out
