"""Translates a family's own spellings of settings into those that the blocks read."""

import math

from tightfit.checkpoint.config import Config

_CURRENT_LAYER_TYPES = {
    "mamba": "linear_attention",
    "attention": "full_attention",
    "deepseek_sparse_attention": "indexed_attention",
    "qwen_sparse_attention": "indexed_attention",
}
_SAVED_INFINITY = {"__float__": "Infinity"}  # how transformers writes it in strict JSON


def respell(config: Config, /, **spellings: str) -> Config:
    """Returns a config in which each key has the value of its other spelling, if that is given. The two must agree."""
    for key, other in spellings.items():
        if other in config:
            config.ignore(other)
            config = with_setting(config, key, config.values[other], source=other)
    return config


def with_setting(config: Config, key: str, value: object, *, source: str) -> Config:
    """Returns a config in which `key` has a value that follows from the setting `source`, unless it states another."""
    if config.is_explicit(key) and config.values[key] != value:
        raise config.conflict(key, source, config.values.get(source, value))
    return config.with_values(**{key: value})


def with_current_layer_types(config: Config, **renamed: str) -> Config:
    """Returns a config whose `layer_types` have their current names. `renamed` adds the family's own old names."""
    if "layer_types" not in config:
        return config
    current = _CURRENT_LAYER_TYPES | renamed
    return config.with_values(layer_types=[current.get(name, name) for name in config.list_of("layer_types", str)])


def read_step_limits(config: Config) -> tuple[float, float]:
    """Returns Mamba's least and greatest time step."""
    config.ignore("time_step_limit")
    match config.values.get("time_step_limit"):
        case None:
            return 0.0, math.inf
        case [int() | float() as least, greatest] if 0 <= least < 1e30:
            if greatest == _SAVED_INFINITY:
                return least, math.inf
            if isinstance(greatest, int | float) and least <= greatest:
                return least, greatest if greatest < 1e30 else math.inf
    raise config.unsupported("time_step_limit", "It must be two numbers in order, from 0 up.")


def with_default_rope(config: Config, rope: dict[str, object]) -> Config:
    """Returns a config that has the RoPE parameters `rope`, unless it has its own in either spelling."""
    if "rope_parameters" in config or config.section("rope_scaling").values:
        return config
    return config.with_values(rope_parameters=rope)
