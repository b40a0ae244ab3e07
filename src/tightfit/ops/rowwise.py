"""Making activations, and the operations that treat each token alone."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tightfit.ops import _native
from tightfit.ops.cpu import Activation, Backend


def start(
    backend: Backend, width: int, decode: Sequence[bool], values: NDArray[np.float32] | None = None
) -> Activation:
    """A batch's hidden states. `decode` gives each token's phase."""
    hidden = backend.new(len(decode), width, _native.Phases(decode))
    if values is not None:
        hidden.array[:] = values
    return hidden


def select(x: Activation, rows: Sequence[int], decode: Sequence[bool]) -> Activation:
    """Some of the tokens. `decode` gives the phases of all."""
    out = x.backend.new(len(rows), x.width, _native.Phases([decode[row] for row in rows]))
    np.take(x.array, rows, axis=0, out=out.array, mode="clip")  # the default mode buffers the result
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
    return x.array.copy()


def expand(slice: _native.Slice, row: int, out: Activation, token: int) -> None:
    """Decodes one row of a weight into a token."""
    out.backend.machine.expand(slice, row, out.rows, token)


def add(y: Activation, x: Activation, scale: float = 1.0) -> None:
    """y += scale * x. Every activation newer than `y` is then gone."""
    backend = y.backend
    backend.machine.add(y.rows, x.rows, scale)
    backend.top = y.end


def add_gated(y: Activation, x: Activation, gate: Activation) -> None:
    """As `add`, where a token's scale is the sigmoid of its `gate` [tokens, 1]."""
    y.backend.machine.add_gated(y.rows, x.rows, gate.rows)
    y.backend.top = y.end


def pop(until: Activation) -> None:
    """Drops every newer activation."""
    until.backend.top = until.end


def scale(x: Activation, factor: float) -> None:
    if factor != 1:
        x.array *= np.float32(factor)


def shift(x: Activation, addend: float) -> None:
    if addend:
        x.array += np.float32(addend)


def clip(x: Activation, limit: float) -> None:
    x.backend.repeatable = False
    np.clip(x.array, -limit, limit, out=x.array)


def rms_norm(x: Activation, weight: Activation, eps: float, into: NDArray[np.float32] | None = None) -> Activation:
    backend = x.backend
    out = backend.new(x.tokens, x.width, x.phases) if into is None else Activation(backend, into)
    backend.machine.rms_norm(x.rows, weight.rows, eps, x.width, out.rows)
    return out


def norm_in_place(x: Activation, weight: Activation, eps: float, stride: int | None = None) -> Activation:
    """Norms each head: as many columns as `weight` has, at every `stride`th column or one after another."""
    x.backend.machine.rms_norm(x.rows, weight.rows, eps, stride or weight.width, x.rows)
    return x


def gate(x: Activation, how: _native.Gate, interleaved: bool = False) -> Activation:
    """From [tokens, 2, width], gate first, or else [tokens, width, 2], to f(gate) * up. It overwrites `x`."""
    x.backend.machine.gate(how, interleaved, x.rows)
    return columns(x, 0, x.width // 2)
