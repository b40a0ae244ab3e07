"""The joint head's transformer layers, which are torch's, without masks.

To bound their scratch, they work on one block of rows at a time, and update their input in place.
"""

from collections.abc import Iterator

import numpy as np

from tightfit import ops
from tightfit.jobs.decide.head_runner import HeadModule
from tightfit.jobs.decide.interfaces import Floats
from tightfit.jobs.decide.joint.config import BLOCK_ROWS
from tightfit.ops.linalg import blocks


def evidence_layer(layer: HeadModule, options: Floats, memory: Floats, *, heads: int) -> None:
    """Lets each option [options, width] attend to the prompt's tokens [tokens, width]."""
    cross_attention = JointHeadAttention(layer, "attention", memory, heads=heads, norm="memory_norm")
    for x in _updating(layer, options):
        ops.add(x, cross_attention(layer.layer_norm("query_norm", x)))
        ops.add(x, layer.mlp(layer.layer_norm("feedforward_norm", x), up="feedforward.0", down="feedforward.3"))


def decoder_layer(layer: HeadModule, fields: Floats, memory: Floats, *, heads: int) -> None:
    """Lets each field [questions, width] attend to all fields and then to the prompt's tokens [tokens, width].

    This is torch's pre-norm TransformerDecoderLayer.
    """
    self_attention = JointHeadAttention(layer, "self_attn", fields, heads=heads, norm="norm1")
    cross_attention = JointHeadAttention(layer, "multihead_attn", memory, heads=heads)
    for x in _updating(layer, fields):
        ops.add(x, self_attention(layer.layer_norm("norm1", x)))
        ops.add(x, cross_attention(layer.layer_norm("norm2", x)))
        ops.add(x, layer.mlp(layer.layer_norm("norm3", x), up="linear1", down="linear2"))


class JointHeadAttention:
    """torch's MultiheadAttention over the rows of `source` [sources, width], after the layer's `norm` if there is one.

    The keys and values are computed when it is created, so later changes to `source` do not affect it.
    """

    def __init__(self, layer: HeadModule, name: str, source: Floats, *, heads: int, norm: str | None = None) -> None:
        self._module = layer.submodule(name)
        self._heads = heads
        width = source.shape[1]
        keys_and_values = np.empty((len(source), 2 * width), np.float32)
        for rows in blocks(len(source), BLOCK_ROWS):
            with layer.pushed(source[rows]) as x:
                normed = layer.layer_norm(norm, x) if norm else x
                self._module.linear("kv_proj", normed, into=keys_and_values[rows])
        self._keys = ops.Activation(layer.backend, keys_and_values[:, :width])
        self._values = ops.Activation(layer.backend, keys_and_values[:, width:])

    def __call__(self, x: ops.Activation) -> ops.Activation:
        queries = self._module.linear("q_proj", x)
        scale = (queries.width // self._heads) ** -0.5
        attended = ops.attend_all(queries, self._keys, self._values, heads=self._heads, scale=scale)
        return self._module.linear("out_proj", attended)


def _updating(module: HeadModule, values: Floats) -> Iterator[ops.Activation]:
    """Yields each block of rows as an activation, and copies what the caller leaves in it back to `values`."""
    for rows in blocks(len(values), BLOCK_ROWS):
        with module.pushed(values[rows]) as x:
            yield x
            values[rows] = ops.export(x)
