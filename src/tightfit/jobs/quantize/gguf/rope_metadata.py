"""Describes a model's rotary position embedding (RoPE) in GGUF's terms: metadata, and small tensors of factors."""

import math
from typing import NamedTuple

from tightfit.checkpoint.config import Config
from tightfit.checkpoint.gguf.architecture_rope import DEFAULT_THETA, FREQUENCY_DIVISORS, LONG_FACTORS, SHORT_FACTORS
from tightfit.jobs.quantize.gguf.source_settings import Keys, SourceSettings
from tightfit.layers.rope import rope_settings

_NOT_ROTATED = 1e30  # the divisor that stops a pair from rotating
_ORIGINAL_CONTEXT = "original_max_position_embeddings"


class RopeMetadata(NamedTuple):
    """A RoPE's keys, and the values of its tensors by name."""

    keys: Keys
    tensors: dict[str, list[float]]


def describe_rope(source: SourceSettings) -> RopeMetadata:
    """Returns the RoPE of the layers that attend to the whole context, as far as every architecture states it."""
    rotating = [heads for heads in source.heads if heads and heads.frequencies]
    if not rotating:
        return RopeMetadata({}, {})
    heads = next((heads for heads in rotating if not heads.window), rotating[0])
    rope = full_attention_rope(source)
    rope_type = rope.text("rope_type")
    theta = rope.number("rope_theta", DEFAULT_THETA)
    keys: Keys = {"rope.freq_base": theta, "rope.dimension_count": 2 * len(heads.frequencies)}
    tensors = {}

    if rope_type in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope_type, "rope.scaling.factor": rope.number("factor")}
    if rope_type in ("yarn", "longrope") or heads.query_growth:
        keys["rope.scaling.original_context_length"] = rope.integer(_ORIGINAL_CONTEXT)
    if rope_type == "yarn" and not heads.latent:
        multiplier = heads.amplitude / (1 + 0.1 * math.log(max(rope.number("factor"), 1)))
        keys["rope.scaling.attn_factor"] = None if math.isclose(multiplier, 1, rel_tol=1e-5) else multiplier
    if rope_type == "longrope":
        keys |= {"rope.scaling.type": "longrope", "rope.scaling.attn_factor": heads.amplitude}
        tensors[LONG_FACTORS] = rope.numbers("long_factor", len(heads.frequencies))
        tensors[SHORT_FACTORS] = rope.numbers("short_factor", len(heads.frequencies))

    if "frequency_divisors" in rope:
        tensors[FREQUENCY_DIVISORS] = rope.numbers("frequency_divisors", len(heads.frequencies))
    elif rope_type in ("llama3", "proportional"):
        tensors[FREQUENCY_DIVISORS] = _divisors(heads.frequencies, theta)
    return RopeMetadata(keys, tensors)


def full_attention_rope(source: SourceSettings) -> Config:
    """Returns the RoPE's settings as one section. For DeepSeek-V4, they are those of the layers that compress."""
    config = source.config
    sections = config.section("rope_parameters")
    if "compress" in sections:
        config = config.with_values(rope_parameters=sections.section("compress").values, rope_theta=None)
    return rope_settings(config)


def _divisors(frequencies: list[float], theta: float) -> list[float]:
    """Returns the factor by which each pair is slower than in an unscaled RoPE."""
    divisors = []
    for pair, frequency in enumerate(frequencies):
        divisor = theta ** (-pair / len(frequencies)) / frequency if frequency else _NOT_ROTATED
        divisors.append(1.0 if math.isclose(divisor, 1, rel_tol=1e-6) else divisor)
    return divisors
