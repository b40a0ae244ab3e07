"""Request fields of OpenAI, vLLM, SGLang, llama.cpp and ollama that would change the answer, and that tightfit lacks.

Many clients send every field that they know, so each is accepted with null or with a value that turns it off.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tightfit.server.errors import ApiError


class _Field(NamedTuple):
    off: tuple[object, ...] = ()
    """The values that change nothing."""
    remedy: str = ""


_EMPTY: tuple[object, ...] = (False, "", [], {})  # False also equals 0
TEXT_ONLY = ": tightfit reads and writes only text"

_FIELDS = {
    # Samplers
    **dict.fromkeys(("typical_p", "typ_p", "tfs_z", "tfs", "guidance_scale", "num_beams"), _Field((0, 1))),
    **dict.fromkeys(("min_keep", "encoder_repetition_penalty", "n_cmpl"), _Field((0, 1))),
    **dict.fromkeys(("top_n_sigma", "adaptive_target"), _Field((0, -1))),
    **dict.fromkeys(("mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability", "top_a"), _Field(_EMPTY)),
    **dict.fromkeys(("dynatemp_range", "no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff"), _Field(_EMPTY)),
    **dict.fromkeys(("use_beam_search", "penalty_alpha", "watermarking", "samplers"), _Field(_EMPTY)),
    **dict.fromkeys(("logits_processors", "custom_logit_processor", "vllm_xargs"), _Field(_EMPTY)),
    "allowed_token_ids": _Field(([],), ": use logit_bias"),
    **dict.fromkeys(("banned_strings", "banned_tokens", "custom_token_bans"), _Field(_EMPTY, ": use bad_words")),
    "rep_pen": _Field((1,), ": use repetition_penalty"),
    "do_sample": _Field((True,), ": use a temperature of 0"),
    "penalize_nl": _Field((True,)),
    # Grammars
    **dict.fromkeys(
        (
            *("structured_outputs", "guided_json", "guided_choice", "guided_regex", "guided_grammar"),
            *("guided_whitespace_pattern", "structural_tag", "grammar", "regex", "ebnf"),
        ),
        _Field(_EMPTY, ": use response_format"),
    ),
    # Where an answer ends
    **dict.fromkeys(("repetition_detection", "stop_regex", "n_indent"), _Field(_EMPTY)),
    **dict.fromkeys(("stop_sequences", "stop_sequence", "stopping_strings"), _Field(_EMPTY, ": use stop")),
    **dict.fromkeys(("min_new_tokens", "min_length"), _Field(_EMPTY, ": use min_tokens")),
    "ban_eos_token": _Field(_EMPTY, ": use ignore_eos"),
    "t_max_predict_ms": _Field((0, -1), ": use max_tokens"),
    **dict.fromkeys(("thinking_token_budget", "thinking_budget_tokens"), _Field((-1,), ": use reasoning_effort")),
    **dict.fromkeys(("reasoning_budget", "reasoning_budget_tokens"), _Field((-1,), ": use reasoning_effort")),
    # The prompt
    **dict.fromkeys(("truncate_prompt_tokens", "prompt_embeds"), _Field()),
    **dict.fromkeys(("suffix", "input_prefix", "input_suffix", "input_extra", "context", "raw"), _Field(_EMPTY)),
    **dict.fromkeys(("chat_template", "template"), _Field(_EMPTY, ": send a prompt to /v1/completions")),
    "add_bos_token": _Field((True,), ": send token ids to /v1/completions"),
    "system": _Field(_EMPTY, ": use a system message"),
    **dict.fromkeys(("lora", "lora_path"), _Field(_EMPTY, ": start the server with --adapter")),
    **dict.fromkeys(("functions", "web_search_options"), _Field(([],), ": use tools")),
    "function_call": _Field(("auto", "none"), ": use tool_choice"),
    **dict.fromkeys(("audio", "images", "image_data"), _Field(_EMPTY, TEXT_ONLY)),
    "modalities": _Field((["text"], []), TEXT_ONLY),
    "verbosity": _Field(("medium",)),
    "moderation": _Field(_EMPTY),
    # What the response holds
    "prompt_logprobs": _Field(),
    **dict.fromkeys(("n_probs", "post_sampling_probs", "logprob_token_ids"), _Field(_EMPTY, ": use logprobs")),
    **dict.fromkeys(("return_tokens", "return_token_ids", "return_tokens_as_token_ids"), _Field(_EMPTY)),
    **dict.fromkeys(("return_prompt_text", "include_stop_str_in_output", "no_stop_trim"), _Field(_EMPTY)),
    **dict.fromkeys(("skip_special_tokens", "include_reasoning", "separate_reasoning"), _Field((True,))),
    "reasoning_format": _Field(("auto", "deepseek")),
    "parse_tool_calls": _Field((True,)),
    # Fields that one route has and the other lacks
    **dict.fromkeys(("messages", "tools", "documents"), _Field(_EMPTY, " here: use /v1/chat/completions")),
    **dict.fromkeys(("prompt", "echo"), _Field(_EMPTY, " here: use /v1/completions")),
    "top_logprobs": _Field(_EMPTY, " here: use logprobs"),
}
# Of ollama's `options`, these only say how to load the model.
_LOADING_OPTIONS = {"num_ctx", "num_batch", "num_gpu", "num_thread", "main_gpu", "low_vram", "use_mmap", "use_mlock"}


def unsupported(name: str | None, remedy: str = "") -> ApiError:
    return ApiError(400, f"{name} is not supported{remedy}.", param=name, code="unsupported_parameter")


def refuse_unsupported(extra: Mapping[str, Any]) -> None:
    """Checks the fields of a request that its route does not declare."""
    for name, value in extra.items():
        if value is not None and (field := _FIELDS.get(name)) and value not in field.off:
            raise unsupported(name, field.remedy)
    options = extra.get("options")
    for name, value in options.items() if isinstance(options, dict) else ():
        if value is not None and name not in _LOADING_OPTIONS:
            raise unsupported(f"options.{name:.40}", ": put sampling settings at the top of the request")
