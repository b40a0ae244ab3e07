"""The sampling settings in a checkpoint's generation_config.json, which are the defaults of every request."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tightfit.checkpoint.config import Config
from tightfit.config import SamplingParams
from tightfit.errors import CheckpointError, TightfitError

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
_IGNORE_THE_FILE = "--generation-config none leaves out that file's sampling settings."


class GenerationConfig:
    """A model's own defaults. They are checked when a request relies on them."""

    def __init__(self, config: Config) -> None:
        self._config = config

    def apply(self, params: SamplingParams) -> SamplingParams:
        """Returns `params`, with the model's default for each option that is None."""
        self._refuse(_LOGITS_PROCESSORS, remedy=_IGNORE_THE_FILE)
        if params.temperature is None:
            self._refuse(_SEARCH_STRATEGIES, remedy="Give a temperature, to sample without it.")
        defaults = {name: value for name, value in self._defaults().items() if getattr(params, name) is None}
        return self._replace(params, defaults)

    @property
    def temperature(self) -> float | None:
        """The temperature of a request that gives none, if the file sets one."""
        return self._replace(SamplingParams(), {"temperature": self._defaults().get("temperature")}).temperature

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
