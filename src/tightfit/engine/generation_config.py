"""The sampling settings in a checkpoint's generation_config.json, which are the defaults of every request."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tightfit.checkpoint.config import Config
from tightfit.errors import CheckpointError, TightfitError
from tightfit.runtime.sampler import Sampler

_SAME_NAME = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
# transformers' other ways to choose a token, each with the value that turns it off. Zero and empty values do too.
_UNSUPPORTED = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "typical_p": 1,
    "top_h": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "guidance_scale": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "sequence_bias": None,
    "begin_suppress_tokens": None,
    "force_words_ids": None,
    "forced_bos_token_id": None,
    "min_new_tokens": 0,
    "token_healing": False,
    "watermarking_config": None,
}
_RANDOM_SEED = -1


def build_sampler(config: Config, given: Mapping[str, Any]) -> Sampler:
    """Builds a sampler from the `given` settings. Those that are absent or None come from the checkpoint's `config`."""
    given = {name: value for name, value in given.items() if value is not None}
    if given.get("seed") == _RANDOM_SEED:
        del given["seed"]
    if "temperature" not in given:
        for key, off in _UNSUPPORTED.items():
            if config.values.get(key) and config.values[key] != off:
                raise config.unsupported(key, "Give a temperature, to sample without it.")

    defaults = {name: value for name, value in _defaults(config).items() if name not in given}
    return replace(_checked(config, defaults), **given)


def default_temperature(config: Config) -> float:
    """Returns the temperature of a request that gives none."""
    return _checked(config, {"temperature": _defaults(config).get("temperature", Sampler.temperature)}).temperature


def _checked(config: Config, defaults: Mapping[str, Any]) -> Sampler:
    try:
        return Sampler(**defaults)
    except TightfitError as error:
        raise CheckpointError(f"{config.name}: {error}") from error


def _defaults(config: Config) -> dict[str, Any]:
    defaults = {name: config.values[name] for name in _SAME_NAME if name in config}
    if "top_k" in defaults:
        defaults["top_k"] = max(0, config.integer("top_k", least=-1))  # vLLM's -1 is no limit
    if config.flag("do_sample"):
        defaults.setdefault("temperature", 1.0)  # transformers leaves its own default out of the file
    elif "do_sample" in config:
        defaults["temperature"] = 0.0

    banned = [[id] for id in config.list_of("suppress_tokens", int)]
    for word in config.list_of("bad_words_ids", list):
        banned.append(config.with_values(bad_words_ids=word).list_of("bad_words_ids", int))
    return defaults | {"banned": banned}
