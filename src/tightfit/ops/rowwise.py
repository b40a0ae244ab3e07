"""Making activations, and the operations that treat each token alone."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tightfit.ops import _native
from tightfit.ops.backend import Activation, Backend, Slice


def start(
    backend: Backend, width: int, decode: Sequence[bool], values: NDArray[np.float32] | None = None
) -> Activation:
    """A batch's hidden states. `decode` gives each token's phase."""
    hidden = backend.new(len(decode), width, backend.phases(decode))
    if values is not None:
        backend.write(hidden.array, values)
    return hidden


def select(x: Activation, rows: Sequence[int], decode: Sequence[bool]) -> Activation:
    """Some of the tokens. `decode` gives the phases of all."""
    out = x.backend.new(len(rows), x.width, x.backend.phases([decode[row] for row in rows]))
    x.backend.take(x, rows, out)
    return out


def columns(x: Activation, first: int, count: int) -> Activation:
    """A view, not a copy."""
    view = x.views.get((first, count))
    if view is None:
        view = x.views[first, count] = Activation(x.backend, x.array[:, first : first + count], x.end)
    view.phases = x.phases
    return view


def rows(x: Activation, tokens: slice) -> Activation:
    """A view of consecutive tokens, for operations that need no phases."""
    return x if tokens == slice(None) else Activation(x.backend, x.array[tokens], x.end)


def export(x: Activation) -> NDArray[np.float32]:
    return x.backend.read(x.array)


def fill(out: Activation, token: int, values: NDArray[np.float32]) -> None:
    out.backend.write(out.array[token], values)


def expand(slice: Slice, rows: Sequence[int], out: Activation, tokens: Sequence[int]) -> None:
    """Decodes rows of a weight into tokens."""
    out.backend.expand(slice, rows, out, tokens)


def add(y: Activation, x: Activation, scale: float = 1.0) -> None:
    """y += scale * x. Every activation newer than `y` is then gone."""
    y.backend.add(y, x, scale)
    y.backend.top = y.end


def add_gated(y: Activation, x: Activation, gate: Activation) -> None:
    """As `add`, where a token's scale is the sigmoid of its `gate` [tokens, 1]."""
    y.backend.add_gated(y, x, gate)
    y.backend.top = y.end


def pop(until: Activation) -> None:
    """Drops every newer activation."""
    until.backend.top = until.end


def scale(x: Activation, factor: float) -> None:
    if factor != 1:
        x.array *= float(factor)


def clip(x: Activation, limit: float) -> None:
    x.backend.clip(x, limit)


def rms_norm(x: Activation, weight: Activation, eps: float, into: NDArray[np.float32] | None = None) -> Activation:
    backend = x.backend
    out = backend.new(x.tokens, x.width, x.phases) if into is None else Activation(backend, into)
    backend.rms_norm(x, weight, eps, x.width, out)
    return out


def norm_in_place(x: Activation, weight: Activation, eps: float, stride: int | None = None) -> Activation:
    """Norms each head: as many columns as `weight` has, at every `stride`th column or one after another."""
    x.backend.rms_norm(x, weight, eps, stride or weight.width, x)
    return x


def gate(x: Activation, how: _native.Gate, interleaved: bool = False) -> Activation:
    """From [tokens, 2, width], gate first, or else [tokens, width, 2], to f(gate) * up. It overwrites `x`."""
    x.backend.gate(x, how, interleaved)
    return columns(x, 0, x.width // 2)
