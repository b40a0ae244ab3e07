"""Maps a config's `model_type` to its family, and builds the decoder."""

from importlib import import_module

from tightfit.checkpoint.config import Config
from tightfit.layers.rope import ASKED_CONTEXT
from tightfit.models.decoder import DecoderModel
from tightfit.models.unread_settings import refuse_misplaced, refuse_unread

FAMILIES = {
    "deepseek_v3": "deepseek_v3",
    "gemma3": "gemma3",
    "gemma3_text": "gemma3",
    "glm4_moe": "glm4_moe",
    "gpt_oss": "gpt_oss",
    "granite": "granite",
    "granitemoe": "granitemoe",
    "kimi_k2": "deepseek_v3",
    "kimi_k25": "deepseek_v3",
    "llama": "llama",
    "mistral": "mistral",
    "mixtral": "mixtral",
    "olmoe": "olmoe",
    "phi3": "phi3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_5": "qwen3_5",
    "qwen3_5_moe": "qwen3_5_moe",
    "qwen3_5_moe_text": "qwen3_5_moe",
    "qwen3_5_text": "qwen3_5",
    "qwen3_moe": "qwen3_moe",
    "sarvam_mla": "sarvam_mla",
}
"""The module in this package for each `model_type`."""


def other_task(config: Config) -> str | None:
    """The checkpoint's architecture, if that is one which does not generate text."""
    names = config.list_of("architectures", str)
    generating = ("ForCausalLM", "ForConditionalGeneration")
    return next((str(name) for name in names if "For" in name and not name.endswith(generating)), None)


def build_decoder(config: Config, context: int | None = None) -> DecoderModel:
    """`context` is the one that the user asked for, if any."""
    text, outer = config.text_model(), config.text("model_type")
    for level in (config, text):
        if level.text("model_type", outer) not in FAMILIES:
            raise level.unsupported("model_type", f"These architectures are: {', '.join(FAMILIES)}.")
    model_type = text.text("model_type", outer)
    text = Config({**text.values, ASKED_CONTEXT: context}, text.name)  # with its own record of what is read
    decoder: DecoderModel = import_module(f"tightfit.models.{FAMILIES[model_type]}").build(text)
    refuse_unread(text, model_type=model_type, routed=decoder.is_moe)
    refuse_misplaced(config, {**text.used, **text.values})
    return decoder
