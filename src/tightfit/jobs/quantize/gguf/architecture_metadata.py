"""Collects the metadata that a GGUF file keeps under its architecture's name, and gives each value its type."""

from typing import Any, NamedTuple

import numpy as np

from tightfit.jobs.quantize.gguf import transformer_keys
from tightfit.jobs.quantize.gguf.architectures import Architecture
from tightfit.jobs.quantize.gguf.header import Metadata, MetadataValue, ValueType
from tightfit.jobs.quantize.gguf.rope_metadata import describe_rope
from tightfit.jobs.quantize.gguf.source_settings import SourceSettings

_SCALAR_TYPES: dict[type, ValueType] = {bool: "bool", int: "uint32", float: "float32", str: "string"}
_ITEM_TYPES: dict[type, ValueType] = {**_SCALAR_TYPES, int: "int32"}


class ArchitectureMetadata(NamedTuple):
    """A model's settings, as GGUF holds them."""

    metadata: Metadata
    rope_tensors: dict[str, list[float]]
    notes: list[str]


def describe_architecture(source: SourceSettings, architecture: Architecture) -> ArchitectureMetadata:
    """Returns the model's settings, and refuses one that llama.cpp is known to have no place for."""
    rope = describe_rope(source)
    if not rope.tensors.keys() <= set(architecture.rope_tensors):
        raise source.inexpressible("rope_scaling" if source.get("rope_scaling") else "rope_parameters")
    keys = transformer_keys.decoder(source) | rope.keys | architecture.own_keys(source)
    keys["pooling_type"] = source.stated_keys.get("pooling_type")

    notes = []
    window = max(source.windows)
    if not architecture.has_window and 0 < window < keys["context_length"]:
        notes.append(
            f"llama.cpp has no sliding window for {architecture.name}, so the file's context is {window:,} tokens, the "
            f"model's sliding_window, instead of {keys['context_length']:,}. Up to there, the window changes nothing."
        )
        keys["context_length"] = window
    if keys.get("rope.scaling.yarn_truncate") is False:
        notes.append(
            "The file states YaRN's `truncate: false`, as llama.cpp's own files of gpt-oss do. tightfit follows it, "
            "but llama.cpp does not, and so rotates some pairs slightly differently."
        )

    metadata = {"general.architecture": MetadataValue("string", architecture.name)}
    metadata |= {f"{architecture.name}.{key}": _typed(value) for key, value in keys.items() if value is not None}
    return ArchitectureMetadata(metadata, rope.tensors, notes)


def _typed(value: Any) -> MetadataValue:
    if isinstance(value, np.ndarray):
        return MetadataValue("uint64", value.tolist())
    if isinstance(value, list):
        return MetadataValue(_ITEM_TYPES[type(value[0])], value)
    return MetadataValue(_SCALAR_TYPES[type(value)], value)
