"""Activations times weights."""

import numpy as np
from numpy.typing import NDArray

from tightfit.ops import _native
from tightfit.ops.backend import Activation, Parts, activation_bytes


def matmul_bytes(tokens: int, inputs: int, outputs: int) -> int:
    """Scratch for a product's result and for its prepared input."""
    return activation_bytes(tokens, outputs) + tokens * _native.prepared_bytes(inputs)


def linear(x: Activation, width: int, parts: Parts, into: NDArray[np.float32] | None = None) -> Activation:
    """x @ weight.T. A result too large for the stack, such as logits, can go `into` an array of the caller's."""
    out = x.backend.new(x.tokens, width, x.phases) if into is None else Activation(x.backend, into)
    x.backend.matmul(x, x.phases.identity, parts, out)
    return out
