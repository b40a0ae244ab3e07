"""`SourceSettings`, which says what a model computes, however its config spells that and whatever it leaves out."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.checkpoint.conventions import Conventions
from tightfit.errors import CheckpointError
from tightfit.kv.state_specs import RecurrentSpec
from tightfit.memory.layer_needs import BlockNeeds
from tightfit.memory.row_reader import INTEGER_TYPES
from tightfit.models.decoder import DecoderModel
from tightfit.models.registry import build_decoder
from tightfit.runtime.model_loader import ModelSpec

Keys = dict[str, Any]
"""An architecture's metadata, by the part of each key that follows its name. A value of None is not written."""

SHORT_CONTEXT = 1
"""A context that selects longrope's short factors, without limiting the model's own context as none would."""


class SourceSettings:
    """The settings of the model that is converted, as its family has read them, and the layers that they give."""

    def __init__(self, spec: ModelSpec, *, mtp_layers: int) -> None:
        """`mtp_layers` counts the multi-token-prediction blocks that the file gets after the model's own."""
        self.checkpoint = spec.checkpoint
        self._spec = spec
        self.decoder = build_decoder(self.checkpoint.config, SHORT_CONTEXT)
        self.config = self.decoder.config
        self.conventions = Conventions.of(self.checkpoint.config)
        self.values: Mapping[str, Any] = {**self.config.values, **self.config.looked_up}
        self.layers = [layer.needs for layer in self.decoder.layers]
        self.mtp_layers = mtp_layers
        self.heads = layer_heads(self.decoder)
        """For each layer, its attention heads, or None if it has none."""
        self.experts = next((layer.experts for layer in self.layers if layer.experts), None)

    def __getitem__(self, key: str) -> Any:
        return self.values[key]

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    @property
    def attention(self) -> ops.Heads:
        """The heads of the last attention layer."""
        for heads in reversed(self.heads):
            if heads:
                return heads
        raise self.inexpressible("layer_types", "It needs a layer with attention.")

    @property
    def kv_head_counts(self) -> list[int]:
        return [heads.kv if heads else 0 for heads in self.heads]

    @property
    def windows(self) -> list[int]:
        """For each layer, its sliding window, or 0."""
        return [heads.window if heads else 0 for heads in self.heads]

    @property
    def stated_keys(self) -> Keys:
        """The source's own metadata if it is GGUF, and otherwise nothing."""
        if self.checkpoint.gguf is None:
            return {}
        metadata = self.checkpoint.gguf.metadata
        prefix = metadata.text("general.architecture") + "."
        return {key.removeprefix(prefix): value for key, value in metadata.values.items() if key.startswith(prefix)}

    def read_integers(self, table: str) -> list[int]:
        """Reads one of the embedding's short tables of whole numbers."""
        (weight,) = self._spec.weight_map.tables[table]
        file, offset, size = weight.tables["data"].extent
        data = self.checkpoint.source.read_range(self.checkpoint.tensors.files[file], offset, size)
        return list(np.frombuffer(data, INTEGER_TYPES[weight.type]).tolist())

    def require(self, **supported: object) -> None:
        """Refuses the model unless these settings have the values that llama.cpp has in its code."""
        for key, value in supported.items():
            if self.get(key, value) != value:
                raise self.inexpressible(key, f"It supports only {value}.")

    def inexpressible(self, key: str, limit: str = "") -> CheckpointError:
        """Returns the error for a setting that llama.cpp would not follow. `limit` is a sentence about llama.cpp."""
        return CheckpointError(
            f"{self.checkpoint.source.name} has {key} {self.values.get(key)!r:.80}, which llama.cpp cannot follow for "
            f"this architecture. {limit}".rstrip()
            + " Quantize it to a folder instead of a GGUF file."
        )


def layer_heads(decoder: DecoderModel) -> list[ops.Heads | None]:
    """Returns each layer's attention heads, or None for a layer that has none."""
    states = (layer.needs.states.get("kv") for layer in decoder.layers)
    return [None if state is None or isinstance(state, RecurrentSpec) else state.heads for state in states]


def is_recurrent(layer: BlockNeeds) -> bool:
    return "delta" in layer.states or "mamba" in layer.states


def text_model_type(config: Config) -> str:
    return config.text_model().text("model_type", config.text("model_type"))
