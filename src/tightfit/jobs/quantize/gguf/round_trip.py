"""Reads a planned GGUF file back as `run` would, and refuses it unless it describes the same model as the source.

Every setting that the source's family looked up must come back. So one that GGUF has no key for is refused, even if it
was added to a family after this was written.
"""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.checkpoint.gguf.architectures import read_settings
from tightfit.checkpoint.gguf.model_files import GgufModel
from tightfit.checkpoint.safetensors import TensorInfo
from tightfit.jobs.quantize.gguf.architecture_metadata import ArchitectureMetadata
from tightfit.jobs.quantize.gguf.architectures import Architecture
from tightfit.jobs.quantize.gguf.header import TensorEntry
from tightfit.jobs.quantize.gguf.source_settings import SHORT_CONTEXT, SourceSettings
from tightfit.kv.state_specs import EntriesSpec, RecurrentSpec, StateSpec
from tightfit.models.decoder import DecoderModel
from tightfit.models.registry import build_decoder
from tightfit.platform.files import Extent

_ROPE = ("rope_scaling", "rope_parameters", "partial_rotary_factor", "rope_theta")
_WINDOW = ("sliding_window", "layer_types")
_MOE_LAYERS = ("mlp_only_layers", "mlp_layer_types", "layers_block_type", "layer_types", "decoder_sparse_step")
_INDEXER_LAYERS = ("indexer_types", "index_topk_pattern", "index_topk_freq", "layer_types")
_COMPRESSION = ("compress_rates", "compress_ratios", "compress_rate_csa", "compress_rate_hca", "layer_types")
_NOPE_LAYERS = ("no_rope_layers", "no_rope_layer_interval")
# For each field of a layer's heads, the settings that may have decided it. The first that the source has is named.
_HEAD_SETTINGS = {
    "queries": ("num_attention_heads",),
    "kv": ("num_key_value_heads",),
    "dim": ("head_dim",),
    "frequencies": _ROPE,
    "amplitude": _ROPE,
    "query_growth": _ROPE,
    "growth_period": _ROPE,
    "scale": ("query_pre_attn_scalar", "attention_multiplier", *_ROPE),
    "softcap": ("attn_logit_softcapping",),
}
# These have several spellings, or differ by layer. What they decide is compared layer by layer, or is in the tensors.
_COMPARED_BY_EFFECT = re.compile(
    r"\w*rope_(?:parameters|scaling|theta|local_base_freq|interleave)|partial_rotary_factor|rotary_dim|no_rope_\w+"
    r"|\w*max_position_embeddings|dual_chunk_attention_config|position_embedding_type"
    r"|\w*sliding_window\w*|max_window_layers|full_attention_interval|\w*layer_types|hybrid_override_pattern"
    r"|attn_type_list|linear_attn_config|per_layer_config|compress_rat\w+|num_hash_layers"
    r"|head_dim|global_head_dim|qk_rope_head_dim|num_(?:global_)?key_value_heads|query_pre_attn_scalar|attention_k_eq_v"
    r"|first_k_dense_replace|mlp_only_layers|decoder_sparse_step|num_(?:local_)?experts|n_group|topk_group"
    r"|indexer_types|index_topk_(?:pattern|freq)|index_skip_topk_offset|use_double_wide_mlp"
    r"|\w*_bias|tie_word_embeddings|tensor_conventions|vocab_size_per_layer_input"
    r"|eos_token_id|ple_layer_ids|split_ngram_parts|ngram_vocab_size_base|make_ngram_vocab_size_divisible_by"
)
_SYNONYMS = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh"}


class _PlannedGguf(GgufModel):
    """A GGUF model that has not been written, with all that its settings are read from."""

    def __init__(self, name: str, settings: ArchitectureMetadata, entries: Sequence[TensorEntry]) -> None:
        self.name = name
        self.metadata = Config({key: value for key, (_, value) in settings.metadata.items()}, name)
        self.tensors = [TensorInfo(*entry, extent=Extent(0, 0, entry.size)) for entry in entries]
        self._rope_tensors = settings.rope_tensors

    def read_floats(self, name: str) -> list[float]:
        return self._rope_tensors[name]


def check_round_trip(
    source: SourceSettings, architecture: Architecture, settings: ArchitectureMetadata, entries: Sequence[TensorEntry]
) -> None:
    """Raises for the first setting of the source that the file would not have."""
    name = f"{source.checkpoint.source.name} as GGUF"
    config = Config(read_settings(_PlannedGguf(name, settings, entries)), name)
    written = build_decoder(config, SHORT_CONTEXT)
    pairs = [(source.decoder, written)]
    if len(settings.rope_tensors) > 1:  # longrope has other factors for a long context
        context = written.max_context
        pairs.append((build_decoder(source.checkpoint.config, context), build_decoder(config, context)))

    for original, copy in pairs:
        for keys in _layer_differences(original, copy, architecture):
            raise source.inexpressible(next((key for key in keys if source.get(key)), keys[0]))
    expected = source.config.looked_up
    found = written.config.looked_up
    for key in sorted(expected.keys() | found.keys()):
        if not _COMPARED_BY_EFFECT.fullmatch(key) and not _agree(expected.get(key), found.get(key)):
            limit = f"It would use {found[key]!r:.80}." if key in found else ""
            raise source.inexpressible(key, limit)


def _layer_differences(
    original: DecoderModel, copy: DecoderModel, architecture: Architecture
) -> Iterator[Sequence[str]]:
    """Yields, for each way in which the layers differ, the settings that may be its cause."""
    if original.embedding.tables.keys() != copy.embedding.tables.keys():
        yield _MOE_LAYERS
    for layer, other in zip(original.layers, copy.layers, strict=True):
        if layer.needs.experts != other.needs.experts:
            yield _MOE_LAYERS
        if layer.needs.states.keys() != other.needs.states.keys():
            yield _INDEXER_LAYERS
        for name, state in layer.needs.states.items():
            yield from _state_differences(state, other.needs.states[name], architecture, context=copy.max_context)


def _state_differences(
    state: StateSpec, other: StateSpec, architecture: Architecture, *, context: int
) -> Iterator[Sequence[str]]:
    if isinstance(state, RecurrentSpec) or isinstance(other, RecurrentSpec):
        if state != other:
            yield _COMPRESSION
    elif isinstance(state, EntriesSpec) and isinstance(other, EntriesSpec):
        yield from _entry_differences(state.entries, other.entries)
    else:
        yield from _head_differences(state.heads, other.heads, architecture, context=context)


def _entry_differences(entries: ops.Entries, other: ops.Entries) -> Iterator[Sequence[str]]:
    if entries.ratio != other.ratio:
        yield _COMPRESSION
    if not _agree([*entries.frequencies, entries.amplitude], [*other.frequencies, other.amplitude]):
        yield _ROPE
    if entries.adjacent != other.adjacent:
        yield ("indexer_rope_interleave",)


def _head_differences(
    heads: ops.Heads, other: ops.Heads, architecture: Architecture, *, context: int
) -> Iterator[Sequence[str]]:
    if bool(heads.frequencies) != bool(other.frequencies):
        yield _NOPE_LAYERS
    if min(heads.window or context, context) != min(other.window or context, context):
        yield _WINDOW
    if (heads.adjacent or architecture.adjacent_rope_pairs) != other.adjacent:
        yield ("rope_interleave",)
    for field, keys in _HEAD_SETTINGS.items():
        if not _agree(getattr(heads, field), getattr(other, field)):
            yield keys


def _agree(first: Any, second: Any) -> bool:
    """Returns whether two values of a setting mean the same, within the precision of float32."""
    if not first or not second:
        return not first and not second
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_agree, first, second))
    if isinstance(first, str) and isinstance(second, str):
        return _SYNONYMS.get(first, first) == _SYNONYMS.get(second, second)
    if isinstance(first, float) or isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-5)
    return bool(first == second)
