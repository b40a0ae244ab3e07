"""Maps a config's `model_type` to its family, and builds the decoder."""

from importlib import import_module

from tightfit.checkpoint.config import Config
from tightfit.layers.moe import STICKY_MARGIN
from tightfit.layers.rope import REQUESTED_CONTEXT
from tightfit.models.decoder import DecoderModel
from tightfit.models.unread_settings import refuse_misplaced, refuse_unread

FAMILIES = {
    "bert": "bert",
    "deepseek_v3": "deepseek_v3",
    "deepseek_v32": "deepseek_v32",
    "deepseek_v4": "deepseek_v4",
    "gemma2": "gemma2",
    "gemma3": "gemma3",
    "gemma3_text": "gemma3",
    "gemma4": "gemma4",
    "gemma4_text": "gemma4",
    "gemma4_unified": "gemma4_unified",
    "gemma4_unified_text": "gemma4_unified",
    "glm4_moe": "glm4_moe",
    "glm4_moe_lite": "glm4_moe_lite",
    "glm5_next": "glm5_next",
    "glm5_next_text": "glm5_next",
    "glm_moe_dsa": "glm_moe_dsa",
    "gpt_oss": "gpt_oss",
    "granite": "granite",
    "granitemoe": "granitemoe",
    "granitemoehybrid": "granitemoehybrid",
    "kimi_k2": "deepseek_v3",
    "kimi_k25": "deepseek_v3",
    "kimi_k3": "kimi_linear",
    "kimi_linear": "kimi_linear",
    "llama": "llama",
    "minimax_m2": "minimax_m2",
    "ministral": "mistral",
    "ministral3": "ministral3",
    "mistral": "mistral",
    "mistral3": "mistral",
    "mistral4": "mistral4",
    "mixtral": "mixtral",
    "nemotron_h": "nemotron_h",
    "olmoe": "olmoe",
    "phi3": "phi3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_5": "qwen3_5",
    "qwen3_5_moe": "qwen3_5_moe",
    "qwen3_5_moe_text": "qwen3_5_moe",
    "qwen3_5_text": "qwen3_5",
    "qwen3_moe": "qwen3_moe",
    "qwen3_next": "qwen3_next",
    "qwen3_vl": "qwen3_vl",
    "qwen3_vl_moe": "qwen3_vl_moe",
    "qwen3_vl_moe_text": "qwen3_vl_moe",
    "qwen3_vl_text": "qwen3_vl",
    "qwen4": "qwen4",
    "qwen4_exp": "qwen4_moe",
    "qwen4_exp_text": "qwen4_moe",
    "qwen4_moe": "qwen4_moe",
    "qwen4_moe_text": "qwen4_moe",
    "qwen4_text": "qwen4",
    "roberta": "xlm_roberta",
    "sarvam_mla": "sarvam_mla",
    "smollm3": "smollm3",
    "xlm-roberta": "xlm_roberta",
}
"""The module in this package for each `model_type`. If a wrapper's `text_config` has a type of its own, that counts."""

_GENERATIVE_SUFFIXES = ("ForCausalLM", "ForConditionalGeneration")


def non_generative_architecture(config: Config) -> str | None:
    """Returns the checkpoint's architecture if its head does not generate text, as a classifier's does not."""
    architectures: list[str] = config.list_of("architectures", str)
    for name in architectures:
        names_a_task = "For" in name
        if names_a_task and not name.endswith(_GENERATIVE_SUFFIXES):
            return name
    return None


def build_decoder(config: Config, context: int | None = None, *, sticky_experts: float | None = None) -> DecoderModel:
    """Builds the text decoder that `config` describes, and refuses any setting that it would get wrong by ignoring.

    `context` is the context length that the user asked for, if any, and `sticky_experts` the margin.
    """
    text_config = config.text_model()
    outer_type = config.text("model_type")
    for level in (config, text_config):
        if level.text("model_type", outer_type) not in FAMILIES:
            raise level.unsupported("model_type", f"The supported architectures are: {', '.join(FAMILIES)}.")
    model_type = text_config.text("model_type", outer_type)

    # A new `Config` has its own record of which settings are read, so that record is the family's alone.
    requested = {REQUESTED_CONTEXT: context, STICKY_MARGIN: sticky_experts}
    text_config = Config({**text_config.values, **requested}, text_config.name)
    family = import_module(f"tightfit.models.{FAMILIES[model_type]}")
    decoder: DecoderModel = family.build(text_config)
    refuse_unread(text_config, model_type=model_type, is_moe=decoder.is_moe)
    refuse_misplaced(config, {**text_config.used, **text_config.values})
    return decoder
