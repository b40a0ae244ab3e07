"""The joint head's layers: torch's attention and transformer layers in numpy, without masks.

To bound their memory, the layers work on one block of rows at a time and update their input in place.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from tightfit.jobs.decide.interfaces import Floats
from tightfit.jobs.decide.joint.config import BLOCK_ROWS
from tightfit.jobs.decide.joint.weights import JointHeadWeights
from tightfit.ops.linalg import blocks

_MIN_NORM_PRODUCT = 1e-24  # keeps a cosine from dividing by zero


def evidence_layer(options: Floats, memory: Floats, weights: JointHeadWeights) -> None:
    """Lets each option [options, width] attend to the prompt's tokens [tokens, width]."""
    memory_norm = partial(weights.layer_norm, "memory_norm")
    cross_attention = JointHeadAttention(weights.submodule("attention"), memory, norm=memory_norm)
    for x in _row_blocks(options):
        x += cross_attention(weights.layer_norm("query_norm", x))
        x += mlp(weights.layer_norm("feedforward_norm", x), weights, up="feedforward.0", down="feedforward.3")


def decoder_layer(fields: Floats, memory: Floats, weights: JointHeadWeights) -> None:
    """Lets each field [questions, width] attend to all fields and then to the prompt's tokens [tokens, width].

    This is torch's pre-norm TransformerDecoderLayer.
    """
    norm1 = partial(weights.layer_norm, "norm1")
    self_attention = JointHeadAttention(weights.submodule("self_attn"), fields, norm=norm1)
    cross_attention = JointHeadAttention(weights.submodule("multihead_attn"), memory)
    for x in _row_blocks(fields):
        x += self_attention(norm1(x))
        x += cross_attention(weights.layer_norm("norm2", x))
        x += mlp(weights.layer_norm("norm3", x), weights, up="linear1", down="linear2")


class JointHeadAttention:
    """torch's MultiheadAttention over the rows of `source` [sources, width].

    The keys and values are computed when it is created, so later changes to `source` do not affect it.
    """

    def __init__(
        self, weights: JointHeadWeights, source: Floats, *, norm: Callable[[Floats], Floats] = lambda x: x
    ) -> None:
        self._weights = weights
        self._keys = np.empty(source.shape[::-1], np.float32)  # transposed: [width, sources]
        self._values = np.empty_like(source)
        for rows in blocks(len(source), BLOCK_ROWS):
            x = norm(source[rows])
            self._keys[:, rows] = weights.in_projection("key", x).T
            self._values[rows] = weights.in_projection("value", x)

    def __call__(self, x: Floats) -> Floats:
        """Returns the attention's output [rows, width] for the queries' inputs [rows, width]."""
        weights = self._weights
        matmul = weights.algebra.matmul
        head_dim = weights.config.width // weights.config.heads
        x = weights.in_projection("query", x) / np.float32(math.sqrt(head_dim))
        for head in blocks(weights.config.width, head_dim):
            probabilities = softmax(matmul(x[:, head], self._keys[head]))
            x[:, head] = matmul(probabilities, self._values[:, head])
            del probabilities  # the budget has space for only one head's scores
        return weights.linear("out_proj", x)


def mlp(x: Floats, weights: JointHeadWeights, *, up: str, down: str) -> Floats:
    """Applies the linear modules called `up` and `down`, with a GELU between them."""
    return weights.linear(down, gelu(weights.linear(up, x)))


def gelu(x: Floats) -> Floats:
    """Applies the exact GELU in place. numpy has no erf, and the head has few enough rows for `math.erf`."""
    for row in x:
        erf = np.fromiter(map(math.erf, (row / math.sqrt(2)).tolist()), np.float32)
        row *= (1 + erf) / 2
    return x


def softmax(x: Floats) -> Floats:
    """Applies softmax to each row, in place."""
    x -= x.max(-1, keepdims=True)
    np.exp(x, out=x)
    x /= x.sum(-1, keepdims=True)
    return x


def cosine_similarity(a: Floats, b: Floats) -> Floats:
    """Returns the cosine between each row of `a` and the same row of `b`. It is 0 if either row is zero."""
    norm_products = np.sqrt(np.square(a).sum(-1)) * np.sqrt(np.square(b).sum(-1))
    return np.asarray((a * b).sum(-1) / np.maximum(norm_products, _MIN_NORM_PRODUCT))


def _row_blocks(x: Floats) -> Iterator[Floats]:
    """Yields views of consecutive blocks of rows."""
    return (x[rows] for rows in blocks(len(x), BLOCK_ROWS))
