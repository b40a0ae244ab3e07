"""Request fields of OpenAI, vLLM, SGLang, llama.cpp and ollama that would change the answer, and that tightfit lacks.

Many clients send every field that they know, so each is accepted with null or with a value that turns it off.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tightfit.server.errors import ApiError


class _UnsupportedField(NamedTuple):
    """How one field is refused."""

    neutral_values: tuple[object, ...] = ()
    """The values that change nothing, and so are accepted."""
    remedy: str = ""
    """What follows "NAME is not supported" in the error's message."""


def _fields(*names: str, allow: tuple[object, ...] = (), remedy: str = "") -> dict[str, _UnsupportedField]:
    return dict.fromkeys(names, _UnsupportedField(allow, remedy))


_EMPTY: tuple[object, ...] = (False, "", [], {})  # False also equals 0
TEXT_ONLY = ": tightfit reads and writes only text"

_FIELDS = {
    # Samplers
    **_fields("typical_p", "typ_p", "tfs_z", "tfs", "guidance_scale", "num_beams", allow=(0, 1)),
    **_fields("min_keep", "encoder_repetition_penalty", "n_cmpl", allow=(0, 1)),
    **_fields("top_n_sigma", "adaptive_target", allow=(0, -1)),
    **_fields("mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability", "top_a", allow=_EMPTY),
    **_fields("dynatemp_range", "no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", allow=_EMPTY),
    **_fields("use_beam_search", "penalty_alpha", "watermarking", "samplers", allow=_EMPTY),
    **_fields("logits_processors", "custom_logit_processor", "vllm_xargs", allow=_EMPTY),
    **_fields("allowed_token_ids", allow=([],), remedy=": use logit_bias"),
    **_fields("banned_strings", "banned_tokens", "custom_token_bans", allow=_EMPTY, remedy=": use bad_words"),
    **_fields("rep_pen", allow=(1,), remedy=": use repetition_penalty"),
    **_fields("do_sample", allow=(True,), remedy=": use a temperature of 0"),
    **_fields("penalize_nl", allow=(True,)),
    # Grammars
    **_fields("structured_outputs", "guided_json", "guided_choice", allow=_EMPTY, remedy=": use response_format"),
    **_fields("guided_regex", "guided_grammar", "structural_tag", allow=_EMPTY, remedy=": use response_format"),
    **_fields("guided_whitespace_pattern", "grammar", "regex", "ebnf", allow=_EMPTY, remedy=": use response_format"),
    # Where an answer ends
    **_fields("repetition_detection", "stop_regex", "n_indent", allow=_EMPTY),
    **_fields("stop_sequences", "stop_sequence", "stopping_strings", allow=_EMPTY, remedy=": use stop"),
    **_fields("min_new_tokens", "min_length", allow=_EMPTY, remedy=": use min_tokens"),
    **_fields("ban_eos_token", allow=_EMPTY, remedy=": use ignore_eos"),
    **_fields("t_max_predict_ms", allow=(0, -1), remedy=": use max_tokens"),
    # The prompt
    **_fields("truncate_prompt_tokens", "prompt_embeds"),
    **_fields("suffix", "input_prefix", "input_suffix", "input_extra", "context", "raw", allow=_EMPTY),
    **_fields("chat_template", "template", allow=_EMPTY, remedy=": start the server with --chat-template"),
    **_fields("add_bos_token", allow=(True,), remedy=": send token ids to /v1/completions"),
    **_fields("system", allow=_EMPTY, remedy=": use a system message"),
    **_fields("lora", "lora_path", allow=_EMPTY, remedy=": start the server with --adapter"),
    **_fields("functions", "web_search_options", allow=([],), remedy=": use tools"),
    **_fields("function_call", allow=("auto", "none"), remedy=": use tool_choice"),
    **_fields("audio", "images", "image_data", allow=_EMPTY, remedy=TEXT_ONLY),
    **_fields("modalities", allow=(["text"], []), remedy=TEXT_ONLY),
    **_fields("verbosity", allow=("medium",)),
    **_fields("moderation", allow=_EMPTY),
    # What the response holds
    **_fields("prompt_logprobs", remedy=": use echo and logprobs in /v1/completions"),
    **_fields("n_probs", "post_sampling_probs", "logprob_token_ids", allow=_EMPTY, remedy=": use logprobs"),
    **_fields("return_tokens", "return_token_ids", "return_tokens_as_token_ids", allow=_EMPTY),
    **_fields("return_prompt_text", "include_stop_str_in_output", "no_stop_trim", allow=_EMPTY),
    **_fields("skip_special_tokens", "include_reasoning", "separate_reasoning", allow=(True,)),
    **_fields("reasoning_format", allow=("auto", "deepseek")),
    **_fields("parse_tool_calls", allow=(True,)),
    # Fields that one route has and the other lacks
    **_fields("messages", "tools", "documents", allow=_EMPTY, remedy=" here: use /v1/chat/completions"),
    **_fields("thinking_token_budget", "thinking_budget_tokens", allow=(-1,), remedy=" here: use /v1/chat/completions"),
    **_fields("reasoning_budget", "reasoning_budget_tokens", allow=(-1,), remedy=" here: use /v1/chat/completions"),
    **_fields("prompt", "echo", allow=_EMPTY, remedy=" here: use /v1/completions"),
    **_fields("top_logprobs", allow=_EMPTY, remedy=" here: use logprobs"),
}
# Of ollama's `options`, these only say how to load the model.
_LOADING_OPTIONS = {"num_ctx", "num_batch", "num_gpu", "num_thread", "main_gpu", "low_vram", "use_mmap", "use_mlock"}


def unsupported_error(name: str | None, remedy: str = "") -> ApiError:
    """Returns the 400 for a field that tightfit does not support."""
    return ApiError(400, f"{name} is not supported{remedy}.", param=name, code="unsupported_parameter")


def refuse_unsupported(extra_fields: Mapping[str, Any]) -> None:
    """Checks the fields of a request that its route does not declare."""
    for name, value in extra_fields.items():
        field = _FIELDS.get(name)
        if field and value is not None and value not in field.neutral_values:
            raise unsupported_error(name, field.remedy)

    ollama_options = extra_fields.get("options")
    if not isinstance(ollama_options, dict):
        return
    for name, value in ollama_options.items():
        if value is not None and name not in _LOADING_OPTIONS:
            raise unsupported_error(f"options.{name:.40}", ": put sampling settings at the top of the request")
