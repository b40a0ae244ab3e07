"""torch's attention and transformer layers, unmasked. They take a block of rows at a time, and change them in place."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from tightfit.jobs.decide.case import Floats
from tightfit.jobs.decide.joint.shape import BLOCK
from tightfit.jobs.decide.joint.weights import Weights
from tightfit.ops.linalg import blocks


def evidence_layer(options: Floats, memory: Floats, weights: Weights) -> None:
    """Each option [options, width] gathers from the tokens [tokens, width]."""
    to_memory = Attention(weights.inside("attention"), memory, partial(weights.norm, "memory_norm"))
    for x in row_blocks(options):
        x += to_memory(weights.norm("query_norm", x))
        x += mlp(weights, "feedforward.0", "feedforward.3", weights.norm("feedforward_norm", x))


def decoder_layer(fields: Floats, memory: Floats, weights: Weights) -> None:
    """A pre-norm TransformerDecoderLayer: each field [questions, width] gathers from the others, then the tokens."""
    to_fields = Attention(weights.inside("self_attn"), fields, partial(weights.norm, "norm1"))
    to_memory = Attention(weights.inside("multihead_attn"), memory)
    for x in row_blocks(fields):
        x += to_fields(weights.norm("norm1", x))
        x += to_memory(weights.norm("norm2", x))
        x += mlp(weights, "linear1", "linear2", weights.norm("norm3", x))


class Attention:
    """MultiheadAttention to the rows of `source` [sources, width], as they are now."""

    def __init__(self, weights: Weights, source: Floats, norm: Callable[[Floats], Floats] = lambda x: x) -> None:
        self._weights = weights
        self._keys, self._values = np.empty(source.shape[::-1], np.float32), np.empty_like(source)
        for rows in blocks(len(source), BLOCK):
            x = norm(source[rows])
            self._keys[:, rows], self._values[rows] = weights.in_projection(1, x).T, weights.in_projection(2, x)

    def __call__(self, x: Floats) -> Floats:
        """[rows, width] to the same."""
        weights, product = self._weights, self._weights.algebra.product
        width, head_dim = weights.shape.width, weights.shape.width // weights.shape.heads
        x = weights.in_projection(0, x) / np.float32(math.sqrt(head_dim))
        for head in blocks(width, head_dim):
            x[:, head] = product(softmax(product(x[:, head], self._keys[head])), self._values[:, head])
        return weights.linear("out_proj", x)


def mlp(weights: Weights, up: str, down: str, x: Floats) -> Floats:
    return weights.linear(down, gelu(weights.linear(up, x)))


def gelu(x: Floats) -> Floats:
    """The exact one, in place. numpy has no erf, and the head has few rows."""
    for row in x:
        row *= (1 + np.fromiter(map(math.erf, (row / math.sqrt(2)).tolist()), np.float32)) / 2
    return x


def softmax(x: Floats) -> Floats:
    """Of each row, in place."""
    x -= x.max(-1, keepdims=True)
    np.exp(x, out=x)
    x /= x.sum(-1, keepdims=True)
    return x


def cosine(a: Floats, b: Floats) -> Floats:
    """Of each row of `a` with the same row of `b`. It is 0 if either is."""
    lengths = np.sqrt(np.square(a).sum(-1)) * np.sqrt(np.square(b).sum(-1))
    return np.asarray((a * b).sum(-1) / np.maximum(lengths, 1e-24))


def row_blocks(x: Floats) -> Iterator[Floats]:
    return (x[rows] for rows in blocks(len(x), BLOCK))
