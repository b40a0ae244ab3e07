"""The orders in which llama.cpp wants the rows of a source's tensors, and how it divides and joins them.

Blocks lie within rows, so rows can be moved after they are quantized. Columns cannot.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.jobs.quantize.gguf.architectures import Architecture
from tightfit.jobs.quantize.gguf.source_settings import SourceSettings
from tightfit.jobs.quantize.gguf.tensor_naming import split_layer

Rows = range | NDArray[np.intp]
"""Row numbers. A range has a step of 1."""


class Piece(NamedTuple):
    """The part of a matrix that goes into one tensor. Its `source_rows[i]` becomes that tensor's `rows[i]`."""

    module: str
    """The tensor's canonical module."""
    source_rows: Rows
    rows: Rows


class RowOrders:
    """The rearrangements from one source's conventions to those of an architecture."""

    def __init__(self, source: SourceSettings, architecture: Architecture) -> None:
        self._source = source
        self._pairs_rope = architecture.adjacent_rope_pairs and not source.conventions.adjacent_rope_pairs
        self._tiles_heads = architecture.tiled_value_heads and not source.conventions.tiled_value_heads
        self._joins_beta_alpha = architecture.name == "qwen3next"

    def pieces(self, module: str, rows: int) -> list[Piece]:
        """Returns where the rows of a module's matrix go, and so also the values of its bias."""
        _, local = split_layer(module)
        parent, _, last = module.rpartition(".")
        if local == "shared_mlp.input_linear":
            return _divide(parent, {"gate_proj": range(rows // 2), "up_proj": range(rows // 2, rows)})
        if local == "shared_mlp.output_linear":
            return _divide(parent, {"down_proj": range(rows)})
        if local == "self_attn.indexer.index_qk_proj":
            query_rows = rows - self._source["indexer_head_dim"]
            return _divide(parent, {"q_proj": range(query_rows), "k_proj": range(query_rows, rows)})
        if local == "linear_attn.in_proj_qkvz":
            return _divide(parent, self._separate_qkv_and_gate(rows))
        if local in ("linear_attn.in_proj_b", "linear_attn.in_proj_a") and self._joins_beta_alpha:
            by_key_head = np.arange(2 * rows).reshape(self._source["linear_num_key_heads"], 2, -1)
            return [Piece(f"{parent}.in_proj_ba", range(rows), by_key_head[:, int(last == "in_proj_a")].ravel())]
        return [Piece(module, self.row_order(module, rows), range(rows))]

    def row_order(self, name: str, rows: int) -> Rows:
        """Returns the source's row for each of GGUF's, in a matrix or in a vector that has `rows` of them."""
        _, local = split_layer(name)
        if self._pairs_rope and local in ("self_attn.q_proj", "self_attn.k_proj"):
            halves = np.arange(rows).reshape(-1, 2, self._source.attention.dim // 2)
            return halves.swapaxes(1, 2).ravel()
        if self._tiles_heads and local.startswith("linear_attn."):
            part = local.removeprefix("linear_attn.")
            if part in ("in_proj_z", "in_proj_b", "in_proj_a", "A_log", "dt_bias"):
                return self._tiled(rows)
            if part in ("in_proj_qkv", "conv1d.weight"):
                first_value = 2 * self._source["linear_num_key_heads"] * self._source["linear_key_head_dim"]
                return np.concatenate([np.arange(first_value), first_value + self._tiled(rows - first_value)])
        return range(rows)

    def column_order(self, module: str, columns: int) -> NDArray[np.intp] | None:
        """Returns the source's column for each of GGUF's, or None if they are the same."""
        if not (self._tiles_heads and module.endswith(".linear_attn.out_proj")):
            return None
        order = self._tiled(columns)
        return None if np.array_equal(order, np.arange(columns)) else order

    def _tiled(self, length: int) -> NDArray[np.intp]:
        """Returns the order in which value heads cycle through the key heads, instead of being grouped by them."""
        head_length = length // self._source["linear_num_value_heads"]
        grouped = np.arange(length).reshape(self._source["linear_num_key_heads"], -1, head_length)
        return grouped.swapaxes(0, 1).ravel()

    def _separate_qkv_and_gate(self, rows: int) -> dict[str, Rows]:
        """Divides Qwen3-Next's projection, in which each key head has its query, key, values and gates together."""
        by_key_head = np.arange(rows).reshape(self._source["linear_num_key_heads"], -1)
        key_dim = self._source["linear_key_head_dim"]
        queries, keys, values_and_gates = np.split(by_key_head, [key_dim, 2 * key_dim], axis=1)
        values, gates = np.split(values_and_gates, 2, axis=1)
        return {"in_proj_qkv": np.concatenate([queries, keys, values], axis=None), "in_proj_z": gates.ravel()}


def _divide(parent: str, parts: dict[str, Rows]) -> list[Piece]:
    return [Piece(f"{parent}.{name}", rows, range(len(rows))) for name, rows in parts.items()]
