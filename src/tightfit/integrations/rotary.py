"""A transformers model's rotary frequencies, with which a cache of constant size moves its pages."""

from importlib import import_module

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from tightfit.errors import TightfitError

FAMILIES = (
    "gemma3_text", "glm4_moe", "gpt_oss", "granite", "granitemoe", "llama", "mistral", "mixtral", "olmoe", "phi3",
    "qwen2", "qwen3", "qwen3_moe",
)  # fmt: skip
"""They turn every layer, and pair the two halves of a head's turned part. No config says so, and others differ."""


def frequencies(model: PreTrainedModel | None, config: PreTrainedConfig, layer_types: list[str]) -> list[Tensor]:
    """Radians a token, for each layer."""
    if config.model_type not in FAMILIES:
        raise TightfitError(f"kv_limit does not know {config.model_type}'s positions. It knows: {', '.join(FAMILIES)}.")
    if model is None:
        source = vars(import_module(type(config).__module__.replace("configuration_", "modeling_")))
        rotary = next(value for name, value in source.items() if name.endswith("RotaryEmbedding"))(config)
    else:  # its own may have been rounded along with its weights
        rotary = model.get_decoder().rotary_emb  # type: ignore[no-untyped-call]
    by_layer_type = isinstance(rotary.rope_type, dict)
    for kind in rotary.rope_type.values() if by_layer_type else [rotary.rope_type]:
        if "dynamic" in kind or kind == "longrope":
            raise TightfitError(f"kv_limit cannot follow {kind} RoPE, whose frequencies change as the text grows.")
    names = [f"{kind}_inv_freq" if by_layer_type else "inv_freq" for kind in layer_types]
    return [getattr(rotary, name).cpu().double() for name in names]


def turned(x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    """`x` [..., dim], moved on by `positions` [...]. Those stay on the CPU, since not every device has float64."""
    angles, half = positions[..., None] * frequencies, len(frequencies)
    cos, sin = angles.cos().to(x), angles.sin().to(x)
    first, second = x[..., :half], x[..., half : 2 * half]
    first, second = first * cos - second * sin, second * cos + first * sin
    return torch.cat([first, second, x[..., 2 * half :].expand(*first.shape[:-1], -1)], -1)
