"""The sampling settings in generation_config.json, a GGUF file or a Modelfile: the defaults of every request."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.checkpoint.config import Config
from tightfit.checkpoint.gguf.model_files import GgufModel
from tightfit.config import SamplingParams
from tightfit.errors import CheckpointError, TightfitError
from tightfit.text.tokenizer_files import find_config, find_file

_SAME_NAME = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
# transformers' other settings, each with the value that turns it off. Zero and empty values do too.
_SEARCH_STRATEGIES = {"num_beams": 1, "penalty_alpha": 0, "dola_layers": None}
_LOGITS_PROCESSORS = {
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
    "forced_eos_token_id": None,
    "min_length": 1,  # it counts the prompt, which is never empty
    "token_healing": False,
    "watermarking_config": None,
}
# GGUF's settings: those that transformers has too, by its names, and then llama.cpp's own samplers.
_GGUF_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}
_GGUF_SAMPLERS = {
    "general.sampling.sequence": None,
    "general.sampling.mirostat": 0,
    "general.sampling.xtc_probability": 0,
}
_GGUF_PENALTY_WINDOW = "general.sampling.penalty_last_n"
_GGUF_SUPPRESSED_TOKENS = "tokenizer.ggml.suppress_tokens"
# The parameters of ollama's Modelfile that are used, and the key that each becomes.
_OLLAMA_SEED = "Modelfile seed"
_OLLAMA_MAX_TOKENS = "Modelfile num_predict"
_OLLAMA_KEYS = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty")},
    "repeat_penalty": "repetition_penalty",
    "repeat_last_n": _GGUF_PENALTY_WINDOW,
    "stop": "stop_strings",
    "seed": _OLLAMA_SEED,
    "num_predict": _OLLAMA_MAX_TOKENS,
}
_OLLAMA_PENALTY_WINDOW = 64  # ollama's default for `repeat_last_n`
# These say how ollama uses the machine, or they tune a sampler that another parameter must turn on.
_OLLAMA_NO_EFFECT = re.compile(
    r"num_(ctx|batch|gpu|thread|keep)|use_(mmap|mlock)|main_gpu|low_vram|numa|draft_num_predict|mirostat_(tau|eta)"
)
_OLLAMA_OFF = {"mirostat": 0, "typical_p": 1, "tfs_z": 1, "penalize_newline": True}
_OLLAMA_REFUSED = "PARAMETER "  # the prefix of any other parameter's key
_IGNORE_THE_FILE = "--generation-config none leaves out that file's sampling settings."


class GenerationConfig:
    """A model's own defaults. They are checked when a request relies on them."""

    def __init__(self, config: Config) -> None:
        self._config = config

    def apply(self, params: SamplingParams) -> SamplingParams:
        """Returns `params`, with the model's default for each option that is None."""
        self._refuse(_LOGITS_PROCESSORS | _GGUF_SAMPLERS, remedy=_IGNORE_THE_FILE)
        for key in self._config.values:
            if key.startswith(_OLLAMA_REFUSED):
                raise self._config.unsupported(key, _IGNORE_THE_FILE)
        if params.temperature is None:
            self._refuse(_SEARCH_STRATEGIES, remedy="Give a temperature, to sample without it.")
        defaults = {name: value for name, value in self._defaults().items() if getattr(params, name) is None}
        return self._replace(params, defaults)

    @property
    def temperature(self) -> float | None:
        """The temperature of a request that gives none, if the file sets one."""
        return self._replace(SamplingParams(), {"temperature": self._defaults().get("temperature")}).temperature

    @property
    def max_tokens(self) -> int | None:
        """The longest answer to a request that sets no limit. Only a Modelfile has one."""
        limit = self._config.integer(_OLLAMA_MAX_TOKENS, 0, least=-2)  # to ollama, -1 and -2 are no limit
        return limit if limit > 0 else None

    @property
    def stop_strings(self) -> list[str]:
        return [text for text in self._config.list_of("stop_strings", str) if text]

    @property
    def banned_sequences(self) -> list[Sequence[int]]:
        """The runs of tokens that no answer may hold."""
        banned: list[Sequence[int]] = [[token_id] for token_id in self._config.list_of("suppress_tokens", int)]
        for word in self._config.list_of("bad_words_ids", list):
            banned.append(self._config.with_values(bad_words_ids=word).list_of("bad_words_ids", int))
        return banned

    def _defaults(self) -> dict[str, Any]:
        config = self._config
        defaults = {name: config.values[name] for name in _SAME_NAME if name in config}
        if "top_k" in defaults:
            defaults["top_k"] = max(0, config.integer("top_k", least=-1))  # vLLM's -1 is no limit
        if "min_new_tokens" in config:
            defaults["min_tokens"] = config.integer("min_new_tokens", least=0)
        if (window := config.integer(_GGUF_PENALTY_WINDOW, -1, least=-1)) != -1:  # which stands for all tokens
            defaults["repeat_last_n"] = window
        if _OLLAMA_SEED in config:
            defaults["seed"] = config.values[_OLLAMA_SEED]
        if config.flag("do_sample"):
            defaults.setdefault("temperature", 1.0)  # transformers leaves its own default out of the file
        elif "do_sample" in config:
            defaults["temperature"] = 0.0
        return defaults

    def _replace(self, params: SamplingParams, defaults: dict[str, Any]) -> SamplingParams:
        try:
            return replace(params, **defaults)
        except TightfitError as error:
            raise CheckpointError(f"{self._config.name}: {error}") from error

    def _refuse(self, settings: dict[str, Any], *, remedy: str) -> None:
        for key, off in settings.items():
            if self._config.values.get(key) and self._config.values[key] != off:
                raise self._config.unsupported(key, remedy)


def find_generation_settings(checkpoint: Checkpoint) -> Config:
    """Returns the adapter's generation_config.json, or else the model's, or else what its GGUF file has instead.

    A Modelfile's parameters override the GGUF file's.
    """
    if checkpoint.gguf and find_file(checkpoint, "generation_config.json") is None:
        settings = _gguf_settings(checkpoint.gguf)
        if checkpoint.modelfile:
            return settings.with_values(**_modelfile_settings(checkpoint.modelfile.parameters))
        return settings
    return find_config(checkpoint, "generation_config.json")


def _gguf_settings(gguf: GgufModel) -> Config:
    metadata = gguf.metadata.values
    settings = {name: metadata.get(key) for name, key in _GGUF_KEYS.items()}
    settings |= {key: metadata.get(key) for key in (*_GGUF_SAMPLERS, _GGUF_PENALTY_WINDOW)}
    if gguf.array_length(_GGUF_SUPPRESSED_TOKENS):
        ids = gguf.read_array(_GGUF_SUPPRESSED_TOKENS)
        settings["suppress_tokens"] = ids.tolist() if isinstance(ids, np.ndarray) else list(ids)
    return Config(settings, gguf.name)


def _modelfile_settings(parameters: Mapping[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if "repeat_penalty" in parameters:
        settings[_GGUF_PENALTY_WINDOW] = _OLLAMA_PENALTY_WINDOW
    for name, value in parameters.items():
        if value is None or value == _OLLAMA_OFF.get(name) or _OLLAMA_NO_EFFECT.fullmatch(name):
            continue
        settings[_OLLAMA_KEYS.get(name, f"{_OLLAMA_REFUSED}{name:.40}")] = value
    return settings
