"""Activations times weights."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from tightfit.ops import _native
from tightfit.ops.cpu import Activation, activation_bytes

Parts = Iterable[Sequence[Sequence[_native.Slice]]]
"""A product's weights as they arrive. Each item has a list of slices for each group of rows."""


def product_bytes(tokens: int, inputs: int, outputs: int) -> int:
    """Scratch for a product's result and for its prepared input."""
    return activation_bytes(tokens, outputs) + tokens * _native.prepared_bytes(inputs)


def linear(x: Activation, width: int, parts: Parts, into: NDArray[np.float32] | None = None) -> Activation:
    """x @ weight.T. A result too large for the stack, such as logits, can go `into` an array of the caller's."""
    out = x.backend.new(x.tokens, width, x.phases) if into is None else Activation(x.backend, into)
    multiply(x, x.phases.identity, parts, out)
    return out


def multiply(x: Activation, rows: _native.RowMap, parts: Parts, out: Activation) -> None:
    backend = x.backend
    product = _native.Product(
        backend.machine, rows, x.rows, out.rows, backend.memory, backend.top, backend.limit - backend.top
    )
    for slices in parts:
        product.run(slices)


def multiply_by_head(x: Activation, shape: _native.HeadProduct, weight: _native.Slice, out: Activation) -> None:
    backend = x.backend
    backend.repeatable = False
    backend.machine.multiply_by_head(
        shape, weight, x.phases.identity, x.rows, out.rows, backend.memory, backend.top, backend.limit - backend.top
    )
