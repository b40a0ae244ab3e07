"""Reads a transformers model's RoPE frequencies, and rotates queries and keys with them.

A cache with a `kv_limit` needs both, since positions count within the cache and so change when pages are evicted.
"""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from tightfit.errors import TightfitError

FAMILIES = (
    "gemma3_text", "glm4_moe", "gpt_oss", "granite", "granitemoe", "llama", "mistral", "mixtral", "olmoe", "phi3",
    "qwen2", "qwen3", "qwen3_moe",
)  # fmt: skip
"""The model types that apply RoPE in every layer, and pair the two halves of a head's rotated part (`rotate_half`).

No config says so, and other types differ, so they have to be listed.
"""


def frequencies(model: PreTrainedModel | None, config: PreTrainedConfig, layer_types: list[str]) -> list[Tensor]:
    """Returns each layer's `inv_freq`, in radians for each position, as float64 on the CPU."""
    if config.model_type not in FAMILIES:
        raise TightfitError(
            f"kv_limit cannot shift {config.model_type}'s positions. It supports: {', '.join(FAMILIES)}."
        )
    embedding = _rotary_embedding(model, config)
    by_layer_type = isinstance(embedding.rope_type, dict)
    rope_types = embedding.rope_type.values() if by_layer_type else [embedding.rope_type]
    for rope_type in rope_types:
        if "dynamic" in rope_type or rope_type == "longrope":
            raise TightfitError(
                f"kv_limit cannot follow {rope_type} RoPE, whose frequencies change as the text grows. "
                "Use the cache without a limit."
            )
    buffer_names = [f"{layer_type}_inv_freq" if by_layer_type else "inv_freq" for layer_type in layer_types]
    return [getattr(embedding, name).cpu().double() for name in buffer_names]


def rotate(x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    """Returns `x` [..., dim] rotated forward by `positions` [...].

    `positions` and `frequencies` stay on the CPU, since not every device has float64.
    """
    angles = positions[..., None] * frequencies
    cos = angles.cos().to(x)
    sin = angles.sin().to(x)

    half = len(frequencies)
    first = x[..., :half]
    second = x[..., half : 2 * half]
    new_first = first * cos - second * sin
    new_second = second * cos + first * sin
    unrotated = x[..., 2 * half :].expand(*new_first.shape[:-1], -1)
    return torch.cat([new_first, new_second, unrotated], dim=-1)


def _rotary_embedding(model: PreTrainedModel | None, config: PreTrainedConfig) -> Any:
    """Returns the model's rotary embedding module or, without a model, builds one from the config."""
    if model is not None:  # its frequencies may have been rounded along with its weights
        return model.get_decoder().rotary_emb  # type: ignore[no-untyped-call]
    modeling = import_module(type(config).__module__.replace("configuration_", "modeling_"))
    embedding_class = next(value for name, value in vars(modeling).items() if name.endswith("RotaryEmbedding"))
    return embedding_class(config)
