"""Rotary position embedding: the frequency that each pair of a head's dimensions turns at."""

import math
from typing import NamedTuple

from tightfit.checkpoint.config import Config
from tightfit.errors import CheckpointError

ASKED_CONTEXT = "the context that was asked for"
"""A key that is added to the config. A context that the budget chose may not change the arithmetic; this one may."""

_ORIGINAL = "original_max_position_embeddings"
_ALSO_OUTSIDE = ("rope_theta", "partial_rotary_factor", _ORIGINAL)
_OTHER_NAMES = {"deepseek_yarn": "yarn", "mrope": "default"}
# Multimodal rope gives text the same position in each of its sections.
_ALWAYS_ACCEPTED = {
    _ORIGINAL,
    ASKED_CONTEXT,
    "max_position_embeddings",
    "finetuned",
    "mrope_section",
    "mrope_interleaved",
}


class Rope(NamedTuple):
    frequencies: list[float]
    amplitude: float = 1.0


def read_rope(config: Config, head_dim: int, partial: bool = False) -> Rope:
    """Returns the frequencies and the amplitude. `partial` says that the family may rotate only a head's first part."""
    settings = _rope_settings(config)
    scaling = _SCALINGS.get(settings.text("rope_type"))
    if scaling is None:
        raise settings.unsupported("rope_type", f"These types are: {', '.join(_SCALINGS)}.")
    fraction, theta = settings.number("partial_rotary_factor", 1.0), settings.number("rope_theta", 10000.0)
    config.used.update(partial_rotary_factor=fraction, rope_theta=theta)
    turned = int(head_dim * fraction)
    if turned != head_dim and not partial:
        raise settings.unsupported("partial_rotary_factor", "This architecture supports only 1.0.")
    if turned % 2 or not 0 < turned <= head_dim:
        raise settings.unsupported("partial_rotary_factor", f"It must leave an even number of a head's {head_dim}.")
    if theta <= 1:
        raise settings.unsupported("rope_theta", "It must be above 1.")
    rope = scaling(settings, [theta ** (-pair / turned) for pair in range(0, turned, 2)])
    for key in settings.values:
        if key in settings and key not in settings.used and key not in _ALWAYS_ACCEPTED:
            raise settings.unsupported(key, f"The rope type {settings.text('rope_type')} has no such setting.")
    return rope


def longest_context(config: Config) -> int:
    settings, longest = _rope_settings(config), config.integer("max_position_embeddings")
    scaling, original = _SCALINGS.get(settings.text("rope_type")), settings.integer(_ORIGINAL)
    if scaling is _yarn:  # often switched on without raising the stated length
        longest = max(longest, int(settings.number("factor") * original))
    if scaling is _longrope and ASKED_CONTEXT not in config:
        longest = min(longest, original)
    chunks = config.section("dual_chunk_attention_config")
    if chunks.values:  # within one chunk, it is ordinary attention
        longest = min(longest, chunks.integer("chunk_size"), chunks.integer(_ORIGINAL, longest))
    return longest


def score_sharpening(config: Config) -> float:
    """What latent attention multiplies its scores by, under YaRN."""
    settings = _rope_settings(config)
    scaled = settings.text("rope_type") != "default" and settings.values.get("mscale_all_dim")
    return _sharpening(settings, "mscale_all_dim", 0) ** 2 if scaled else 1.0


def _rope_settings(config: Config) -> Config:
    """Merges `rope_parameters` with its old spelling: `rope_scaling`, with `type`, beside `rope_theta`."""
    old, new = config.section("rope_scaling"), config.section("rope_parameters")
    name = old.name if old.values else new.name
    if old.sections() or new.sections():
        raise CheckpointError(f"{name}: this architecture does not take rope settings by layer type.")
    if "type" in old or "rope_type" in old:  # scaling that is added to a config without any
        unscaled = {key: None for key in ("type", "rope_type") if new.values.get(key) == "default"}
        new = new.with_values(**unscaled)

    stated = [(f"rope_scaling's {key}", key, old.values[key]) for key in old.values if key in old]
    stated += [(f"rope_parameters' {key}", key, new.values[key]) for key in new.values if key in new]
    stated += [(key, key, config.values[key]) for key in _ALSO_OUTSIDE if config.states(key)]
    merged: dict[str, object] = {}
    places: dict[str, str] = {}
    for place, key, value in stated:
        if key in ("type", "rope_type"):
            key, value = "rope_type", _OTHER_NAMES.get(str(value), value)
        if merged.setdefault(key, value) != value:
            raise Config({place: value}, config.name).conflict(place, places[key], merged[key])
        places.setdefault(key, place)

    longest = config.integer("max_position_embeddings")
    defaults = {"rope_type": "default", _ORIGINAL: longest, "max_position_embeddings": longest}
    defaults |= {key: config.values[key] for key in (*_ALSO_OUTSIDE, ASKED_CONTEXT) if key in config}
    config.used.update({key: (defaults | merged).get(key) for key in _ALSO_OUTSIDE if key not in config.used})
    return Config(defaults | merged, name)


def _unscaled(settings: Config, frequencies: list[float]) -> Rope:
    settings.require(factor=1.0)
    return Rope(frequencies)


def _dynamic(settings: Config, frequencies: list[float]) -> Rope:
    """Changes nothing until past max_position_embeddings, and no context may be longer than that."""
    settings.ignore("factor")
    return Rope(frequencies)


def _linear(settings: Config, frequencies: list[float]) -> Rope:
    return Rope([frequency / settings.number("factor") for frequency in frequencies])


def _slow_down(frequency: float, factor: float, share: float) -> float:
    """Between the frequency itself, at a `share` of 0 or less, and its `factor`th part, at 1 or more."""
    share = min(max(share, 0), 1)
    return frequency * (1 - share + share / factor)


def _llama3(settings: Config, frequencies: list[float]) -> Rope:
    """Pairs that turned only a few times in the original context are slowed."""
    factor, low, high = (settings.number(key) for key in ("factor", "low_freq_factor", "high_freq_factor"))
    turns = settings.integer("original_max_position_embeddings") / math.tau
    return Rope([_slow_down(f, factor, (high - f * turns) / max(high - low, 1e-9)) for f in frequencies])


def _sharpening(settings: Config, key: str, default: float) -> float:
    """Returns YaRN's attention temperature, with the coefficient that `key` names."""
    if settings.values.get(key) == 0:  # which `number` refuses
        settings.ignore(key)
        return 1.0
    return 1 + 0.1 * settings.number(key, default) * math.log(max(settings.number("factor"), 1))


def _amplitude(settings: Config, computed: float) -> float:
    """Returns the factor on the cosines and sines. `attention_factor` replaces it, and `attn_factor` multiplies it."""
    multiplier = settings.number("attn_factor", 1.0)
    amplitude = settings.number("attention_factor", computed * multiplier)
    if multiplier != 1 and not math.isclose(amplitude, computed * multiplier, rel_tol=1e-4):
        raise settings.conflict("attention_factor", "attn_factor", multiplier)
    return amplitude


def _yarn(settings: Config, frequencies: list[float]) -> Rope:
    """The same with a ramp over the pairs' numbers, and with sharper attention (arXiv 2309.00071)."""
    settings.require(extrapolation_factor=1.0)
    factor, pairs = settings.number("factor"), len(frequencies)

    def pair_that_turns(times: float) -> float:
        length = settings.integer("original_max_position_embeddings")
        return pairs * math.log(length / (times * math.tau), settings.number("rope_theta", 10000.0))

    low, high = pair_that_turns(settings.number("beta_fast", 32)), pair_that_turns(settings.number("beta_slow", 1))
    if settings.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    amplitude = _sharpening(settings, "mscale", 1) / _sharpening(settings, "mscale_all_dim", 0)
    slowed = [_slow_down(f, factor, (pair - low) / (high - low or 0.001)) for pair, f in enumerate(frequencies)]
    return Rope(slowed, _amplitude(settings, amplitude))


def _longrope(settings: Config, frequencies: list[float]) -> Rope:
    """A factor for each pair, from one list within the original length and from another beyond it."""
    original = settings.integer("original_max_position_embeddings", least=2)
    length = "long" if settings.integer(ASKED_CONTEXT, original) > original else "short"
    settings.ignore("long_factor", "short_factor", "long_mscale", "short_mscale")  # those of the other length
    factors = settings.numbers(f"{length}_factor", len(frequencies))
    stretch = settings.number("factor", settings.integer("max_position_embeddings") / original)
    amplitude = _amplitude(settings, math.sqrt(1 + math.log(max(stretch, 1), original)))
    mscale = settings.number(f"{length}_mscale", amplitude)
    if mscale != amplitude and "attention_factor" in settings:
        raise settings.conflict("attention_factor", f"{length}_mscale", mscale)
    return Rope([frequency / factor for frequency, factor in zip(frequencies, factors, strict=True)], mscale)


_SCALINGS = {
    "default": _unscaled,
    "dynamic": _dynamic,
    "linear": _linear,
    "llama3": _llama3,
    "longrope": _longrope,
    "yarn": _yarn,
}
