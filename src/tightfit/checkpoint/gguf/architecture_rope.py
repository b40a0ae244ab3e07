"""Translates a GGUF model's rotary position embedding (RoPE) into transformers' `rope_parameters`."""

import math
from typing import Any

from tightfit.checkpoint.config import Config
from tightfit.checkpoint.gguf.model_files import GgufModel

FREQUENCY_DIVISORS = "rope_freqs.weight"
LONG_FACTORS = "rope_factors_long.weight"
SHORT_FACTORS = "rope_factors_short.weight"
ROPE_TENSORS = (FREQUENCY_DIVISORS, LONG_FACTORS, SHORT_FACTORS)
"""The tensors that become settings."""

DEFAULT_THETA = 10000.0
LOG_MULTIPLIER_UNIT = 0.1  # the converter stores mscale_all_dim times this
_TYPES = ("none", "linear", "yarn", "longrope")


def read_rope(gguf: GgufModel, keys: Config) -> dict[str, Any]:
    """Returns the RoPE's base and scaling. The part of a head that it rotates is left to the caller."""
    scaling = keys.text("rope.scaling.type", "linear")
    if scaling not in _TYPES:
        raise keys.unsupported("rope.scaling.type", f"The supported types are: {', '.join(_TYPES)}.")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 1.0))
    original_context = keys.integer("rope.scaling.original_context_length", keys.integer("context_length"))
    tensor_names = {tensor.name for tensor in gguf.tensors}

    rope: dict[str, Any] = {
        "rope_type": "default",
        "rope_theta": keys.number("rope.freq_base", DEFAULT_THETA),
        "original_max_position_embeddings": original_context,
    }
    if tensor_names & {LONG_FACTORS, SHORT_FACTORS}:  # Phi-3's files do not state the type
        keys.require(**{"rope.scaling.factor": 1, "rope.scale_linear": 1})
        rope["rope_type"] = "longrope"
        rope["long_factor"] = gguf.read_floats(LONG_FACTORS)
        rope["short_factor"] = gguf.read_floats(SHORT_FACTORS)
        rope["attention_factor"] = keys.number("rope.scaling.attn_factor", 1.0)
    elif scaling == "yarn":
        rope |= _read_yarn(keys, factor)
    else:
        keys.require(**{"rope.scaling.attn_factor": 1})
        if scaling != "none" and factor != 1:
            rope |= {"rope_type": "linear", "factor": factor}
    if FREQUENCY_DIVISORS in tensor_names:  # Llama 3's scaling, which the converter has worked out
        rope["frequency_divisors"] = gguf.read_floats(FREQUENCY_DIVISORS)
    return rope


def read_latent_mscale(keys: Config) -> dict[str, float]:
    """Returns YaRN's coefficients for MLA. GGUF has only one, so llama.cpp takes the other to be equal."""
    if "rope.scaling.yarn_log_multiplier" not in keys:
        return {}
    mscale = keys.number("rope.scaling.yarn_log_multiplier") / LOG_MULTIPLIER_UNIT
    return {"mscale": mscale, "mscale_all_dim": mscale}


def rotary_fraction(keys: Config, head_dim: int) -> float:
    """Returns the `partial_rotary_factor` that selects `rope.dimension_count` of a head's dimensions."""
    return fraction_of(keys.integer("rope.dimension_count", head_dim, most=head_dim), head_dim)


def fraction_of(part: int, whole: int) -> float:
    """Returns a fraction whose product with `whole` rounds down to `part`."""
    fraction = part / whole
    if int(whole * fraction) < part:  # the division rounded down
        return math.nextafter(fraction, 1)
    return fraction


def _read_yarn(keys: Config, factor: float) -> dict[str, Any]:
    keys.require(**{"rope.scaling.yarn_ext_factor": 1})
    return {
        "rope_type": "yarn",
        "factor": factor,
        "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 1),
        "truncate": keys.flag("rope.scaling.yarn_truncate", default=True),
        "attn_factor": keys.number("rope.scaling.attn_factor", 1.0) * _yarn_amplitude_multiplier(keys, factor),
    }


def _yarn_amplitude_multiplier(keys: Config, factor: float) -> float:
    """Returns what `yarn_attn_factor` multiplies YaRN's usual amplitude by.

    The converter writes two settings under that key: one replaces the amplitude, and one multiplies it. Only the
    values that restate the usual amplitude, or that cancel it, show which was meant.
    """
    key = "rope.scaling.yarn_attn_factor"
    stated = keys.number(key, 1.0)
    usual = 1 + 0.1 * math.log(max(factor, 1))
    if stated == 1 or math.isclose(stated, usual, rel_tol=1e-4):
        return 1.0
    if math.isclose(stated * usual, 1, rel_tol=1e-4):
        return stated
    raise keys.unsupported(key, "The file does not say whether it replaces YaRN's amplitude or multiplies it.")
