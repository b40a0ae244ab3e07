"""Creating and viewing activations, and the operations that treat each token alone: norms, residuals and gates."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tightfit.ops._native import Gate, GateKind
from tightfit.ops.backend import Backend
from tightfit.ops.operands import Activation, Slice


def start(
    backend: Backend, width: int, decode: Sequence[bool], values: NDArray[np.float32] | None = None
) -> Activation:
    """Pushes a batch's hidden states, set to `values` if given. `decode` says whether each token is in decode."""
    hidden = backend.push(len(decode), width, backend.phases(decode))
    if values is not None:
        backend.replayable = False
        backend.write(hidden.array, values)
    return hidden


def empty(like: Activation, width: int) -> Activation:
    """Pushes an uninitialised activation for the tokens of `like`."""
    return like.backend.push(like.tokens, width, like.phases)


def copy(to: Activation, x: Activation) -> None:
    """Computes to = x. `x` may have one row, which serves all."""
    to.backend.copy_rows(to, x)


def duplicate(x: Activation, into: NDArray[np.float32] | None = None) -> Activation:
    """Returns a copy, on the stack or else `into` an array of the caller's."""
    out = _result_for(x, into)
    copy(out, x)
    return out


def concatenate(parts: Sequence[Activation]) -> Activation:
    """Pushes a copy of the parts, side by side."""
    out = empty(parts[0], sum(part.width for part in parts))
    first = 0
    for part in parts:
        copy(columns(out, first, part.width), part)
        first += part.width
    return out


def select(x: Activation, rows: Sequence[int], decode: Sequence[bool]) -> Activation:
    """Pushes a copy of some rows of `x`. `decode` gives the phases of all its rows."""
    phases = x.backend.phases([decode[row] for row in rows])
    out = x.backend.push(len(rows), x.width, phases)
    x.backend.gather_rows(x, rows, out)
    return out


def columns(x: Activation, first: int, count: int) -> Activation:
    """Returns a view of `count` columns, from `first` on."""
    view = x.column_views.get((first, count))
    if view is None:
        view = Activation(x.backend, x.array[:, first : first + count], x.end)
        x.column_views[first, count] = view
    view.phases = x.phases
    return view


def rows(x: Activation, tokens: slice) -> Activation:
    """Returns a view of consecutive tokens. It is only for operations that need no phases."""
    if tokens == slice(None):
        return x
    return Activation(x.backend, x.array[tokens], x.end)


def export(x: Activation) -> NDArray[np.float32]:
    """Returns a copy as a numpy array."""
    x.backend.replayable = False
    return x.backend.read(x.array)


def fill(out: Activation, token: int | slice, values: NDArray[np.float32]) -> None:
    """Sets one token's row, or those of several, from a numpy array."""
    out.backend.replayable = False
    out.backend.write(out.array[token], values)


def dequantize_rows(slice: Slice, rows: Sequence[int], out: Activation, tokens: Sequence[int]) -> None:
    """Dequantizes `rows` of a weight into the rows `tokens` of `out`, as an embedding lookup does."""
    out.backend.dequantize_rows(slice, rows, out, tokens)


def add(y: Activation, x: Activation, scale: float = 1.0) -> None:
    """Computes y += scale * x, and pops every activation that is newer than `y`. `x` may have one row."""
    y.backend.add(y, x, scale)
    y.backend.stack_top = y.end


def accumulate(y: Activation, x: Activation, scale: float = 1.0) -> None:
    """Computes y += scale * x, and pops nothing."""
    y.backend.add(y, x, scale)


def multiply(y: Activation, x: Activation) -> None:
    """Computes y *= x. `x` may have one row, and may have one column for each equal run of the columns of `y`."""
    y.backend.multiply(y, x)


def add_gated(y: Activation, x: Activation, gate: Activation) -> None:
    """Computes y += sigmoid(gate) * x for `gate` [tokens, 1], and pops every activation that is newer than `y`."""
    y.backend.add_gated(y, x, gate)
    y.backend.stack_top = y.end


def pop(until: Activation) -> None:
    """Pops every activation that is newer than `until`."""
    until.backend.stack_top = until.end


def scale(x: Activation, factor: float) -> None:
    """Computes x *= factor."""
    if factor != 1:
        x.backend.scale(x, float(factor))


def clip(x: Activation, limit: float) -> None:
    """Clamps `x` to [-limit, limit], in place."""
    x.backend.clip(x, limit)


def soft_cap(x: Activation, cap: float) -> None:
    """Computes x = cap * tanh(x / cap)."""
    x.backend.soft_cap(x, cap)


def softmax(x: Activation) -> None:
    """Applies a softmax to each row, in place. It is meant for a few columns."""
    x.backend.softmax(x)


def rms_norm(
    x: Activation,
    weight: Activation | None,
    eps: float,
    into: NDArray[np.float32] | None = None,
    *,
    group: int | None = None,
) -> Activation:
    """Returns the RMS norm of each row, on the stack or else `into` an array of the caller's.

    With `group`, each run of that many columns is normed alone. `weight` is as wide as a group, or as the row.
    """
    out = _result_for(x, into)
    size = group or (weight or x).width
    x.backend.rms_norm(x, weight, eps, size=size, stride=size, out=out)
    return out


def norm_in_place(
    x: Activation, weight: Activation | None, eps: float, stride: int | None = None, *, group: int | None = None
) -> Activation:
    """Applies an RMS norm to each head of `x` in place, and returns `x`.

    A head has `group` columns, or else as many as `weight`. Heads start at every `stride`th column, or else follow one
    another.
    """
    size = group or (weight or x).width
    x.backend.rms_norm(x, weight, eps, size=size, stride=stride or size, out=x)
    return x


def layer_norm(
    x: Activation, weight: Activation, bias: Activation | None, eps: float, into: NDArray[np.float32] | None = None
) -> Activation:
    """Returns the LayerNorm of each row, on the stack or else `into` an array of the caller's."""
    out = _result_for(x, into)
    x.backend.layer_norm(x, weight, bias, eps, out)
    return out


def layer_norm_in_place(x: Activation, weight: Activation, bias: Activation | None, eps: float) -> Activation:
    """Applies LayerNorm to each row in place, and returns `x`."""
    x.backend.layer_norm(x, weight, bias, eps, x)
    return x


def gate(x: Activation, how: Gate, interleaved: bool = False) -> Activation:
    """Returns f(gate) * up, as a view of the left half of `x`, which it overwrites.

    `x` is [tokens, 2, width] with the gate first, or [tokens, width, 2] if `interleaved`. If `how` has no gate, the
    result is f(x), in all of `x`.
    """
    x.backend.gate(x, how, interleaved)
    return columns(x, 0, x.width // how.projections)


def activate(x: Activation, kind: GateKind) -> Activation:
    """Applies an activation function in place, and returns `x`."""
    x.backend.gate(x, Gate(kind, gated=False), interleaved=False)
    return x


def _result_for(x: Activation, into: NDArray[np.float32] | None) -> Activation:
    return empty(x, x.width) if into is None else Activation(x.backend, into)
