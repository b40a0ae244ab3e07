"""Reads a config's rotary position embedding (RoPE): its frequencies, its scaling, and the context that it allows.

The rotation itself is part of the attention operation.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tightfit.checkpoint.config import Config
from tightfit.errors import CheckpointError

REQUESTED_CONTEXT = "the context that was asked for"
"""The key under which the user's `context` is added to the config.

That context may change the arithmetic, as it does with longrope. One that the budget chose must not, and is left out.
"""

_DEFAULT_THETA = 10000.0
_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_TYPE_KEYS = ("type", "rope_type")
_TOP_LEVEL_KEYS = ("rope_theta", "partial_rotary_factor", _ORIGINAL_CONTEXT)
"""RoPE settings that a config may also have outside `rope_parameters` and `rope_scaling`."""
# Multimodal RoPE gives text the same position in each of its sections, so for text it is ordinary RoPE.
_TYPE_ALIASES = {"deepseek_yarn": "yarn", "mrope": "default"}
_ACCEPTED_WITH_ANY_TYPE = {
    _ORIGINAL_CONTEXT,
    REQUESTED_CONTEXT,
    "max_position_embeddings",
    "finetuned",
    "mrope_section",
    "mrope_interleaved",
}


class Rope(NamedTuple):
    """The parameters of a rotary embedding, after scaling."""

    frequencies: list[float]
    """Radians for each position, for each rotated pair of a head's dimensions. transformers calls them `inv_freq`."""
    amplitude: float = 1.0
    """The factor on the cosines and sines."""
    query_growth: float = 0.0
    """Queries are multiplied by 1 + query_growth * ln(1 + position // growth_period)."""
    growth_period: int = 0


def read_rope(config: Config, head_dim: int, *, partial: bool = False, query_growth: bool = False) -> Rope:
    """Returns the config's RoPE for heads of `head_dim`, and refuses any setting that its type does not use.

    `partial` says that the family may rotate only the first part of a head, and `query_growth` that it takes
    `llama_4_scaling_beta`.
    """
    settings = rope_settings(config)
    rope_type = settings.text("rope_type")
    scaling = _SCALINGS.get(rope_type)
    if scaling is None:
        raise settings.unsupported("rope_type", f"The supported types are: {', '.join(_SCALINGS)}.")
    rotary_fraction = settings.number("partial_rotary_factor", 1.0)
    theta = settings.number("rope_theta", _DEFAULT_THETA)
    config.used.update(partial_rotary_factor=rotary_fraction, rope_theta=theta)

    rotary_dim = int(head_dim * rotary_fraction)
    is_proportional = rope_type == "proportional"
    if rotary_dim != head_dim and not (partial or is_proportional):
        raise settings.unsupported("partial_rotary_factor", "This architecture supports only 1.0.")
    if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise settings.unsupported(
            "partial_rotary_factor", f"It must select an even number of a head's {head_dim} dimensions."
        )
    if theta <= 1:
        raise settings.unsupported("rope_theta", "It must be above 1.")

    paired_dim = head_dim if is_proportional else rotary_dim
    frequencies = [theta ** (-dimension / paired_dim) for dimension in range(0, rotary_dim, 2)]
    frequencies += [0.0] * ((paired_dim - rotary_dim) // 2)
    rope = scaling(settings, frequencies)
    if query_growth:
        rope = _with_query_growth(rope, settings)
    if "frequency_divisors" in settings:  # a scaling that a converter has worked out for each pair
        rope = rope._replace(frequencies=_divide(rope.frequencies, settings, "frequency_divisors"))
    for key in settings.values:
        unread = key in settings and key not in settings.used
        if unread and key not in _ACCEPTED_WITH_ANY_TYPE:
            raise settings.unsupported(key, f"The rope type {rope_type} has no such setting.")
    return rope


def read_max_context(config: Config) -> int:
    """Returns the longest context, in tokens, that the model's position embedding supports."""
    settings = rope_settings(config)
    max_context = config.integer("max_position_embeddings")
    rope_type = settings.text("rope_type")
    original_context = settings.integer(_ORIGINAL_CONTEXT)
    if rope_type == "yarn":  # which is often switched on without raising max_position_embeddings
        max_context = max(max_context, int(settings.number("factor") * original_context))
    if rope_type == "longrope" and REQUESTED_CONTEXT not in config:  # its long factors apply only on request
        max_context = min(max_context, original_context)

    dual_chunk = config.section("dual_chunk_attention_config")
    if dual_chunk.values:  # within one chunk, it is ordinary attention
        chunk_size = dual_chunk.integer("chunk_size")
        max_context = min(max_context, chunk_size, dual_chunk.integer(_ORIGINAL_CONTEXT, max_context))
    return max_context


def ignore_rope(config: Config) -> None:
    """Accepts the RoPE settings of a model that has none, which its config inherits from another family's."""
    config.ignore("rope_parameters", "rope_scaling", *_TOP_LEVEL_KEYS)


def mla_score_multiplier(config: Config) -> float:
    """Returns the extra factor on MLA's attention scores under YaRN, or 1 without it."""
    settings = rope_settings(config)
    if settings.text("rope_type") == "default" or not settings.values.get("mscale_all_dim"):
        return 1.0
    return _yarn_mscale(settings, "mscale_all_dim", default=0) ** 2


def rope_settings(config: Config) -> Config:
    """Returns all of the config's RoPE settings as one section. Refuses a setting that is given two values.

    It merges `rope_parameters` with the older spelling: `rope_scaling`, with a `type`, and a top-level `rope_theta`.
    """
    old = config.section("rope_scaling")
    new = config.section("rope_parameters")
    name = old.name if old.values else new.name
    if old.sections() or new.sections():
        raise CheckpointError(f"{name}: this architecture does not take rope settings by layer type.")
    if any(key in old for key in _TYPE_KEYS):
        # Users add `rope_scaling` to a config whose `rope_parameters` say "default". That is not a conflict.
        cleared = {key: None for key in _TYPE_KEYS if new.values.get(key) == "default"}
        new = new.with_values(**cleared)

    stated: dict[str, object] = {}
    first_label: dict[str, str] = {}
    for label, key, value in _stated_settings(config, old, new):
        if key in _TYPE_KEYS:
            key = "rope_type"
            value = _TYPE_ALIASES.get(str(value), value)
        stated.setdefault(key, value)
        if stated[key] != value:
            raise Config({label: value}, config.name).conflict(label, first_label[key], stated[key])
        first_label.setdefault(key, label)

    max_positions = config.integer("max_position_embeddings")
    defaults = {"rope_type": "default", _ORIGINAL_CONTEXT: max_positions, "max_position_embeddings": max_positions}
    defaults |= {key: config.values[key] for key in (*_TOP_LEVEL_KEYS, REQUESTED_CONTEXT) if key in config}
    merged = defaults | stated
    for key in _TOP_LEVEL_KEYS:
        config.used.setdefault(key, merged.get(key))
    return Config(merged, name)


def _stated_settings(config: Config, old: Config, new: Config) -> Iterator[tuple[str, str, object]]:
    """Yields each RoPE setting that the config states: the label that a message gives it, its key and its value."""
    for owner, section in (("rope_scaling's", old), ("rope_parameters'", new)):
        for key, value in section.values.items():
            if value is not None:
                yield f"{owner} {key}", key, value
    for key in _TOP_LEVEL_KEYS:
        if config.is_explicit(key):
            yield key, key, config.values[key]


def _unscaled(settings: Config, frequencies: list[float]) -> Rope:
    settings.require(factor=1.0)
    return Rope(frequencies)


def _dynamic(settings: Config, frequencies: list[float]) -> Rope:
    """Scales nothing. Dynamic NTK scaling begins past max_position_embeddings, and no context is longer than that."""
    settings.ignore("factor")
    return Rope(frequencies)


def _linear(settings: Config, frequencies: list[float]) -> Rope:
    factor = settings.number("factor")
    return Rope([frequency / factor for frequency in frequencies])


def _proportional(settings: Config, frequencies: list[float]) -> Rope:
    """Scales as `_linear` does, if at all. This type pairs a whole head's dimensions, and stops the slowest pairs."""
    return _linear(settings.with_defaults(factor=1.0), frequencies)


def _llama3(settings: Config, frequencies: list[float]) -> Rope:
    """Slows the pairs that made only a few full rotations within the original context."""
    factor = settings.number("factor")
    low = settings.number("low_freq_factor")
    high = settings.number("high_freq_factor")
    rotations_per_frequency = settings.integer(_ORIGINAL_CONTEXT) / math.tau
    ramp_length = max(high - low, 1e-9)  # never 0

    scaled = []
    for frequency in frequencies:
        rotations = frequency * rotations_per_frequency
        scaled.append(_interpolate(frequency, factor, ramp=(high - rotations) / ramp_length))
    return Rope(scaled)


def _yarn(settings: Config, frequencies: list[float]) -> Rope:
    """Slows pairs as `_llama3` does, with a ramp over their indices, and sharpens attention (arXiv 2309.00071)."""
    settings.require(extrapolation_factor=1.0)
    factor = settings.number("factor")
    num_pairs = len(frequencies)

    def pair_index(rotations: float) -> float:
        """Returns the fractional index of the pair that makes this many rotations within the original context."""
        original_context = settings.integer(_ORIGINAL_CONTEXT)
        theta = settings.number("rope_theta", _DEFAULT_THETA)
        return num_pairs * math.log(original_context / (rotations * math.tau), theta)

    low = pair_index(settings.number("beta_fast", 32))
    high = pair_index(settings.number("beta_slow", 1))
    if settings.flag("truncate", default=True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, 2 * num_pairs - 1)
    ramp_length = (high - low) or 0.001  # never 0, as in transformers

    scaled = [
        _interpolate(frequency, factor, ramp=(index - low) / ramp_length) for index, frequency in enumerate(frequencies)
    ]
    amplitude = _yarn_mscale(settings, "mscale", default=1) / _yarn_mscale(settings, "mscale_all_dim", default=0)
    return Rope(scaled, _override_amplitude(settings, amplitude))


def _longrope(settings: Config, frequencies: list[float]) -> Rope:
    """Divides each frequency by a factor of its own.

    The factors are the long ones if the user asked for more than the original context, and otherwise the short ones.
    """
    original_context = settings.integer(_ORIGINAL_CONTEXT, least=2)
    requested_context = settings.integer(REQUESTED_CONTEXT, original_context)
    variant = "long" if requested_context > original_context else "short"
    settings.ignore("long_factor", "short_factor", "long_mscale", "short_mscale")  # the other variant's are not read
    scaled = _divide(frequencies, settings, f"{variant}_factor")

    extension = settings.number("factor", settings.integer("max_position_embeddings") / original_context)
    amplitude = _override_amplitude(settings, math.sqrt(1 + math.log(max(extension, 1), original_context)))
    mscale = settings.number(f"{variant}_mscale", amplitude)
    if mscale != amplitude and "attention_factor" in settings:
        raise settings.conflict("attention_factor", f"{variant}_mscale", mscale)
    return Rope(scaled, mscale)


def _with_query_growth(rope: Rope, settings: Config) -> Rope:
    if not settings.values.get("llama_4_scaling_beta"):
        settings.ignore("llama_4_scaling_beta")
        return rope
    period = settings.integer(_ORIGINAL_CONTEXT)
    return rope._replace(query_growth=settings.number("llama_4_scaling_beta"), growth_period=period)


def _divide(frequencies: list[float], settings: Config, key: str) -> list[float]:
    """Divides each frequency by its own factor, from the list that `key` names."""
    factors = settings.numbers(key, len(frequencies))
    return [frequency / factor for frequency, factor in zip(frequencies, factors, strict=True)]


def _interpolate(frequency: float, factor: float, *, ramp: float) -> float:
    """Blends from `frequency`, at a `ramp` of 0 or less, to `frequency / factor`, at a `ramp` of 1 or more."""
    ramp = min(max(ramp, 0), 1)
    return frequency * (1 - ramp + ramp / factor)


def _yarn_mscale(settings: Config, key: str, *, default: float) -> float:
    """Returns YaRN's attention temperature, with the coefficient that `key` names."""
    if settings.values.get(key) == 0:  # a valid coefficient, which `number` would refuse
        settings.ignore(key)
        return 1.0
    return 1 + 0.1 * settings.number(key, default) * math.log(max(settings.number("factor"), 1))


def _override_amplitude(settings: Config, computed: float) -> float:
    """Returns the final amplitude. `attention_factor` replaces the `computed` one, and `attn_factor` multiplies it."""
    multiplier = settings.number("attn_factor", 1.0)
    amplitude = settings.number("attention_factor", computed * multiplier)
    if multiplier != 1 and not math.isclose(amplitude, computed * multiplier, rel_tol=1e-4):
        raise settings.conflict("attention_factor", "attn_factor", multiplier)
    return amplitude


_SCALINGS: dict[str, Callable[[Config, list[float]], Rope]] = {
    "default": _unscaled,
    "dynamic": _dynamic,
    "linear": _linear,
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
    "yarn": _yarn,
}
"""For each `rope_type`, the function that scales the base frequencies."""
