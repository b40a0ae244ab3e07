"""The operations on residual streams: hidden states that are several vectors side by side, [tokens, streams, width]."""

from tightfit.ops.operands import Activation
from tightfit.ops.rowwise import columns, empty, pop


def sum_streams(x: Activation, streams: int, weights: Activation | None = None, scale: float = 1.0) -> Activation:
    """Returns `scale` times the sum of the streams, each times its column of `weights` [tokens, streams] if given."""
    out = empty(x, x.width // streams)
    x.backend.sum_streams(x, weights, scale, out)
    return out


def dot_streams(a: Activation, b: Activation, streams: int, scale: float = 1.0) -> Activation:
    """Returns `scale` times the dot product of each stream of `a` with the same stream of `b`, as [tokens, streams]."""
    out = empty(a, streams)
    a.backend.dot_streams(a, b, scale, out)
    return out


def add_to_streams(y: Activation, x: Activation, weights: Activation, mixing: Activation | None = None) -> None:
    """Adds weights[s] * x to each stream s, and pops every activation that is newer than `y`.

    With `mixing` [tokens, streams, streams], stream s first becomes the sum over r of mixing[r, s] * y[r].
    """
    y.backend.add_to_streams(y, x, weights, mixing)
    pop(y)


def hyper_weights(
    logits: Activation, base: Activation, scale: Activation, *, streams: int, iterations: int, eps: float
) -> tuple[Activation, Activation, Activation]:
    """Turns a hyper-connection's logits [tokens, (2 + streams) * streams] into its weights, in place.

    Returns views of the weights for `sum_streams`, and of the weights and the mixing for `add_to_streams`. The mixing
    is made doubly stochastic by `iterations` of Sinkhorn's method.
    """
    logits.backend.hyper_weights(logits, base, scale, streams, iterations, eps)
    return columns(logits, 0, streams), columns(logits, streams, streams), columns(logits, 2 * streams, streams**2)


def hyper_head_weights(logits: Activation, base: Activation, scale: Activation, *, eps: float) -> Activation:
    """Turns the last hyper-connection's logits [tokens, streams] into weights for `sum_streams`, in place."""
    logits.backend.hyper_weights(logits, base, scale, streams=logits.width, iterations=0, eps=eps)
    return logits
