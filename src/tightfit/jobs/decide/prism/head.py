"""Prism's decision head: two transformer blocks over a question's type, its options and its answer, in float32."""

import math
from collections.abc import Mapping
from functools import cached_property, partial

import numpy as np

from tightfit import ops
from tightfit.checkpoint.safetensors import TensorInfo, read_tensors
from tightfit.errors import CheckpointError
from tightfit.jobs.decide.head_runner import HeadModule, HeadRunner, HeadShape, check_tensors, weight_and_bias
from tightfit.jobs.decide.interfaces import Floats
from tightfit.jobs.decide.questions import MAX_OPTIONS
from tightfit.runtime.model_loader import PRISM_HEAD_WEIGHTS, ModelSpec

MAX_ROWS = MAX_OPTIONS + 2
"""The head has a row for the question's type, one for each option, and one for the answer."""

_TYPES = ("choice", "noul", "score")  # in the order of their embeddings
_SEGMENTS = 4
_BLOCKS = ("blocks.0", "blocks.1")
_SEGMENT_TABLE = "segment_embedding.weight"
_TYPE_TABLE = "head.task.weight"
_SIZING_TENSOR = "head.blocks.0.q.weight"  # the first of that width to be checked


class PrismHead:
    """The head of one checkpoint. Creating it checks the header of its file, and reads no weight."""

    def __init__(self, spec: ModelSpec) -> None:
        self._source = spec.checkpoint.source
        self._file_name = f"{self._source.name}/{PRISM_HEAD_WEIGHTS}"
        tensors = {tensor.name: tensor for tensor in read_tensors(self._source, PRISM_HEAD_WEIGHTS)}
        shape = _head_shape(spec.decoder.hidden_size, width=_width_of(tensors))
        expected = shape.tensors | {_SEGMENT_TABLE: (_SEGMENTS, spec.decoder.hidden_size)}
        check_tensors(self._file_name, tensors, expected, authority="Prism's head")
        self._segment_table = tensors.pop(_SEGMENT_TABLE)
        if self._segment_table.dtype != "F32":
            raise CheckpointError(f"{self._file_name}: {_SEGMENT_TABLE} is {self._segment_table.dtype}, not F32.")
        self.runner = HeadRunner(spec, list(tensors.values()), shape)

    @cached_property
    def segment_embeddings(self) -> Floats:
        """[4, hidden_size]: what is added to the embeddings of the state, the question, the options and the answer."""
        _, offset, size = self._segment_table.extent
        data = self._source.read_range(PRISM_HEAD_WEIGHTS, offset, size)
        if len(data) < size:
            raise CheckpointError(f"{self._file_name} ends inside {_SEGMENT_TABLE}: it was cut short.")
        return np.frombuffer(data, "<f4").reshape(self._segment_table.shape).copy()

    def logits(self, question_type: str, states: Floats) -> Floats:
        """Returns the options' logits, from the final states [options + 1, hidden_size] of those and of the answer."""
        return self.runner.run(partial(_forward, type_index=_TYPES.index(question_type), states=states))


def _forward(top: HeadModule, *, type_index: int, states: Floats) -> Floats:
    head = top.submodule("head")
    type_embedding = top.values(_TYPE_TABLE).reshape(len(_TYPES), -1)[type_index]
    with head.pushed(np.vstack([type_embedding, states])) as inputs:
        x = head.layer_norm("norm_in", inputs)
        for name in _BLOCKS:
            block = head.submodule(name)
            ops.add(x, _self_attention(block, block.layer_norm("n1", x)))
            ops.add(x, block.mlp(block.layer_norm("n2", x), up="mlp.0", down="mlp.2"))
        x = head.layer_norm("norm_out", x)
        options = ops.export(head.linear("po", x))[1:-1]
        answer = ops.export(head.linear("pd", x))[-1]
    logits: Floats = (options * answer).sum(-1) / np.float32(math.sqrt(len(answer)))
    return logits


def _self_attention(block: HeadModule, x: ops.Activation) -> ops.Activation:
    """Lets every row attend to every row, with one head."""
    queries, keys, values = (block.linear(name, x) for name in ("q", "k", "v"))
    return block.linear("o", ops.attend_all(queries, keys, values, heads=1, scale=queries.width**-0.5))


def _width_of(tensors: Mapping[str, TensorInfo]) -> int:
    """Returns the head's inner width, which no config states. If its tensor is amiss, `check_tensors` will say so."""
    shape = tensors[_SIZING_TENSOR].shape if _SIZING_TENSOR in tensors else ()
    return shape[0] if shape else 0


def _head_shape(hidden_size: int, *, width: int) -> HeadShape:
    norm = (hidden_size,)
    narrowing = (width, hidden_size)
    widening = (hidden_size, width)
    attention = {"n1": norm, "q": narrowing, "k": narrowing, "v": narrowing, "o": widening}
    mlp = {"n2": norm, "mlp.0": narrowing, "mlp.2": widening}
    modules: dict[str, tuple[int, ...]] = {"norm_in": norm}
    for block in _BLOCKS:
        modules |= {f"{block}.{name}": shape for name, shape in (attention | mlp).items()}
    modules |= {"norm_out": norm, "po": narrowing, "pd": narrowing}

    tensors: dict[str, tuple[int, ...]] = {_TYPE_TABLE: (len(_TYPES), hidden_size)}
    for name, shape in modules.items():
        tensors |= weight_and_bias(f"head.{name}.", shape)

    # The inputs, the residual stream and its norm; queries, keys, values and their result; and the widest matmul.
    scratch_bytes = 3 * ops.activation_bytes(MAX_ROWS, hidden_size) + 4 * ops.activation_bytes(MAX_ROWS, width)
    scratch_bytes += ops.matmul_bytes(MAX_ROWS, max(hidden_size, width), hidden_size)
    return HeadShape(tensors, tables=(_TYPE_TABLE,), scratch_bytes=scratch_bytes, head_dim=width)
