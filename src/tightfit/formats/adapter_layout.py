"""Fits an adapter, which was trained on transformers' tensors, to a base model whose converter rearranged them."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from tightfit.checkpoint.adapter import Adapter
from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.checkpoint.config import Config
from tightfit.checkpoint.conventions import Conventions
from tightfit.checkpoint.safetensors import TensorInfo
from tightfit.checkpoint.tensor_index import TensorIndex
from tightfit.formats.stored_module import tensors_of
from tightfit.platform.transposed_files import Transposition

_IN_LAYER = re.compile(r"model\.layers\.\d+\.(?P<module>\w+\.\w+)(?:\.(?P<kind>weight|bias))?")
_SINGLE_EXPERT = re.compile(r"(?P<experts>.*\.experts)\.\d+\.(?P<matrix>\w+)")
_EXPERT_MATRICES = ("gate_proj", "up_proj", "down_proj")
_MIXTRAL_MATRICES = ("w1", "w3", "w2")


class _Reordering(NamedTuple):
    """How a module's outputs, or its inputs, are stored: each [rows, columns] grid of runs is transposed."""

    rows: int
    columns: int
    run: int = 1
    """The number of consecutive outputs or inputs that move together."""
    skipped: int = 0
    """The number of outputs at the start that stay where they are."""
    of_inputs: bool = False


def transpositions(adapter: Adapter, config: Config) -> Iterator[Transposition]:
    """Yields what puts an adapter's tensors in the order of the base model that `config` describes."""
    reorderings = _reorderings(config)
    tensors = [(tensor.name, tensor) for tensor in adapter.replaced]
    for module, (a, b) in adapter.pairs.items():
        match = _IN_LAYER.fullmatch(module)
        if match and match["module"] in reorderings:
            tensors.append((module, a if reorderings[match["module"]].of_inputs else b))

    for name, tensor in tensors:
        match = _IN_LAYER.fullmatch(name)
        reordering = reorderings.get(match["module"]) if match else None
        if reordering and (transposition := _transposition(tensor, reordering)):
            yield transposition


def _reorderings(config: Config) -> dict[str, _Reordering]:
    """Returns the modules and parameters that are not stored in transformers' order, by their names in a layer."""
    conventions = Conventions.of(config)
    reorderings: dict[str, _Reordering] = {}
    if conventions.adjacent_rope_pairs:
        pairs = _Reordering(rows=2, columns=config.integer("head_dim") // 2)
        reorderings |= {"self_attn.q_proj": pairs, "self_attn.k_proj": pairs}
    if conventions.tiled_value_heads:
        key_heads = config.integer("linear_num_key_heads")
        heads = _Reordering(rows=key_heads, columns=config.integer("linear_num_value_heads") // key_heads)
        values = heads._replace(run=config.integer("linear_value_head_dim"))
        after_keys = values._replace(skipped=2 * key_heads * config.integer("linear_key_head_dim"))
        reorderings |= {
            "linear_attn.in_proj_qkv": after_keys,
            "linear_attn.conv1d": after_keys,
            "linear_attn.in_proj_z": values,
            "linear_attn.out_proj": values._replace(of_inputs=True),
            **{f"linear_attn.{name}": heads for name in ("in_proj_a", "in_proj_b", "A_log", "dt_bias")},
        }
    return reorderings


def _transposition(tensor: TensorInfo, reordering: _Reordering) -> Transposition | None:
    """Returns a reordering in bytes, or None for a tensor of the wrong shape, which is refused when it is looked up."""
    if not tensor.shape or not tensor.extent.size:
        return None
    _, offset, size = tensor.extent
    line_bytes = size // (math.prod(tensor.shape) if reordering.of_inputs else tensor.shape[0])
    skipped_bytes = reordering.skipped * line_bytes
    transposition = Transposition(
        extent=tensor.extent._replace(offset=offset + skipped_bytes, size=size - skipped_bytes),
        rows=reordering.rows,
        columns=reordering.columns,
        item_bytes=reordering.run * line_bytes,
    )
    fits = size > skipped_bytes and transposition.grid_bytes and (size - skipped_bytes) % transposition.grid_bytes == 0
    return transposition if fits else None


def unstack_experts(checkpoint: Checkpoint, adapter: Adapter) -> Checkpoint:
    """Returns a view with a module for each expert, in the layers where the adapter changes single experts.

    It is for GGUF, all of whose stacks are [experts, rows, ...].
    """
    matrix_names = {}
    for module in adapter.pairs:
        if match := _SINGLE_EXPERT.fullmatch(module):
            is_mixtral = match["matrix"] in _MIXTRAL_MATRICES
            matrix_names[match["experts"]] = _MIXTRAL_MATRICES if is_mixtral else _EXPERT_MATRICES

    added: list[TensorInfo] = []
    removed = []
    for experts, (gate, up, down) in matrix_names.items():
        stacks = {"gate_proj": [gate], "up_proj": [up], "gate_up_proj": [gate, up], "down_proj": [down]}
        for stack, matrices in stacks.items():
            for kind, tensor in _stacked_tensors(checkpoint.tensors, f"{experts}.{stack}").items():
                added += _unstack(tensor, [f"{experts}.{{}}.{matrix}.{kind}" for matrix in matrices])
                removed.append(tensor.name)
    return checkpoint.with_changes(added, removed) if added else checkpoint


def _stacked_tensors(index: TensorIndex, module: str) -> dict[str, TensorInfo]:
    return {kind: tensor for kind, tensor in tensors_of(index, module).items() if tensor.shape and tensor.extent.size}


def _unstack(stack: TensorInfo, names: list[str]) -> Iterator[TensorInfo]:
    """Yields each expert's part of a stack, with its rows divided evenly among `names`. `{}` is the expert's number."""
    num_experts, *shape = stack.shape
    _, offset, size = stack.extent
    expert_bytes = size // num_experts
    has_rows = bool(shape)  # a single number, such as a scale, serves every part
    part_shape = (shape[0] // len(names), *shape[1:]) if has_rows else ()
    part_bytes = expert_bytes // len(names) if has_rows else expert_bytes
    for expert in range(num_experts):
        for part, name in enumerate(names):
            start = offset + expert * expert_bytes + (part * part_bytes if has_rows else 0)
            extent = stack.extent._replace(offset=start, size=part_bytes)
            yield TensorInfo(name.format(expert), stack.dtype, part_shape, extent)
