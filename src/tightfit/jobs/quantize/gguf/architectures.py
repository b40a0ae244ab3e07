"""llama.cpp's architectures as targets: which one a model becomes, and what llama.cpp expects of its tensors."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.checkpoint.gguf.architecture_rope import FREQUENCY_DIVISORS, LONG_FACTORS, ROPE_TENSORS, SHORT_FACTORS
from tightfit.errors import CheckpointError
from tightfit.jobs.quantize.gguf import hybrid_keys, latent_keys, transformer_keys
from tightfit.jobs.quantize.gguf.source_settings import Keys, SourceSettings, text_model_type

_QKV = ("attn_q", "attn_k", "attn_v")
_EVERY_LINEAR = (*_QKV, "attn_output", "ffn_gate", "ffn_up", "ffn_down")
_GPT_OSS_BIASES = (*_QKV, "attn_output", "ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")


class Architecture(NamedTuple):
    """One value of `general.architecture`."""

    name: str
    own_keys: Callable[[SourceSettings], Keys] = transformer_keys.no_more_keys
    """Returns the keys that it has beside, or in place of, those of every architecture."""
    family: str = ""
    """The `model_type` under which tensor_tables.py has its tensors' names, if they differ from the common ones."""
    biases: tuple[str, ...] = _QKV
    """The matrices that may have a bias."""
    rope_tensors: tuple[str, ...] = ()
    """The tensors of RoPE's factors that it reads."""
    head: Literal["either", "tied", "untied"] = "either"
    has_window: bool = False
    """Whether llama.cpp applies a sliding window."""
    mlp_norm: Literal["ffn_norm", "post_attention_norm"] = "ffn_norm"
    """Its name for `post_attention_layernorm`, if that is the norm before the MLP."""
    adjacent_rope_pairs: bool = False
    tiled_value_heads: bool = False


_LLAMA = Architecture(
    "llama", family="mixtral", biases=_EVERY_LINEAR, rope_tensors=ROPE_TENSORS, adjacent_rope_pairs=True
)
_GRANITE = _LLAMA._replace(name="granite", own_keys=transformer_keys.granite, family="granitemoe")
_NEMOTRON = Architecture("nemotron_h", hybrid_keys.nemotron_h, "nemotron_h", biases=_EVERY_LINEAR)
_QWEN3_5 = Architecture(
    "qwen35", hybrid_keys.qwen3_5, "qwen3_5_moe_text", mlp_norm="post_attention_norm", tiled_value_heads=True
)
_ARCHITECTURES = (
    _LLAMA,
    _LLAMA._replace(name="mistral3", own_keys=transformer_keys.mistral3),
    Architecture("smollm3", adjacent_rope_pairs=True),
    _GRANITE,
    _GRANITE._replace(name="granitemoe"),
    _GRANITE._replace(
        name="granitehybrid",
        own_keys=hybrid_keys.granite_hybrid,
        family="granitemoehybrid",
        rope_tensors=(FREQUENCY_DIVISORS,),
    ),
    _NEMOTRON,
    _NEMOTRON._replace(name="nemotron_h_moe"),
    Architecture("qwen2", transformer_keys.qwen2),
    Architecture("qwen3"),
    Architecture("qwen3moe"),
    Architecture("qwen3vl", transformer_keys.qwen3_vl),
    Architecture("qwen3vlmoe", transformer_keys.qwen3_vl),
    Architecture("qwen3next", hybrid_keys.qwen3_next, "qwen3_next", mlp_norm="post_attention_norm"),
    _QWEN3_5,
    _QWEN3_5._replace(name="qwen35moe"),
    _QWEN3_5._replace(name="qwen4exp", own_keys=hybrid_keys.qwen4_exp, family="qwen4_exp_text"),
    Architecture("olmoe", transformer_keys.olmoe, head="untied"),
    Architecture("minimax-m2", transformer_keys.minimax_m2, "minimax_m2", head="untied"),
    Architecture("phi3", transformer_keys.phi3, "phi3", rope_tensors=(LONG_FACTORS, SHORT_FACTORS)),
    Architecture(
        "gpt-oss",
        transformer_keys.gpt_oss,
        "gpt_oss",
        biases=_GPT_OSS_BIASES,
        head="untied",
        has_window=True,
        mlp_norm="post_attention_norm",
    ),
    Architecture("glm4moe", transformer_keys.glm4_moe, mlp_norm="post_attention_norm"),
    Architecture("gemma2", transformer_keys.gemma2, "gemma2", head="tied", has_window=True),
    Architecture("gemma3", transformer_keys.gemma3, "gemma3_text", has_window=True),
    Architecture(
        "gemma4", transformer_keys.gemma4, "gemma4_text", biases=(), rope_tensors=(FREQUENCY_DIVISORS,), has_window=True
    ),
    Architecture("deepseek2", latent_keys.deepseek2, "deepseek_v3", biases=()),
    Architecture("deepseek32", latent_keys.deepseek32, "deepseek_v32", biases=()),
    Architecture("deepseek4", latent_keys.deepseek4, "deepseek_v4", biases=(), head="untied", has_window=True),
    Architecture("glm-dsa", latent_keys.glm_dsa, "glm_moe_dsa", biases=()),
    Architecture("glm5-next", hybrid_keys.glm5_next, "glm5_next_text", biases=(), head="untied"),
    Architecture("mistral4", latent_keys.mistral4, "mistral4", biases=()),
    Architecture("kimi-linear", hybrid_keys.kimi_linear, "kimi_linear", biases=(), head="untied"),
    Architecture("kimi-k3", hybrid_keys.kimi_k3, "kimi_linear", biases=(), head="untied"),
)
_BY_NAME = {architecture.name: architecture for architecture in _ARCHITECTURES}
_OLLAMA_NAMES = {"gptoss": "gpt-oss"}

_NAME_OF_MODEL_TYPE = {
    "deepseek_v3": "deepseek2",
    "deepseek_v32": "deepseek32",
    "deepseek_v4": "deepseek4",
    "gemma2": "gemma2",
    "gemma3": "gemma3",
    "gemma4": "gemma4",
    "gemma4_unified": "gemma4",
    "glm4_moe": "glm4moe",
    "glm4_moe_lite": "deepseek2",
    "glm5_next": "glm5-next",
    "glm_moe_dsa": "glm-dsa",
    "gpt_oss": "gpt-oss",
    "granite": "granite",
    "granitemoe": "granitemoe",
    "granitemoehybrid": "granitehybrid",
    "kimi_k2": "deepseek2",
    "kimi_k25": "deepseek2",
    "kimi_k3": "kimi-k3",
    "kimi_linear": "kimi-linear",
    "llama": "llama",
    "minimax_m2": "minimax-m2",
    "ministral3": "mistral3",
    "mistral": "llama",
    "mistral3": "llama",
    "mistral4": "mistral4",
    "mixtral": "llama",
    "nemotron_h": "nemotron_h",
    "olmoe": "olmoe",
    "phi3": "phi3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_5": "qwen35",
    "qwen3_5_moe": "qwen35moe",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
    "qwen3_vl": "qwen3vl",
    "qwen3_vl_moe": "qwen3vlmoe",
    "qwen4_exp": "qwen4exp",
    "smollm3": "smollm3",
}
"""A text model's own type may add `_text`."""


def choose_architecture(checkpoint: Checkpoint, *, is_moe: bool) -> Architecture:
    """Returns the architecture that llama.cpp has for a model, or refuses a model for which it has none."""
    if checkpoint.gguf:
        name = checkpoint.gguf.metadata.text("general.architecture")
        return _BY_NAME[_OLLAMA_NAMES.get(name, name)]

    model_type = text_model_type(checkpoint.config)
    name = _NAME_OF_MODEL_TYPE.get(model_type.removesuffix("_text"), "")
    if not name:
        raise CheckpointError(
            f"{checkpoint.source.name} is a {model_type} model, for which llama.cpp has no decoder architecture. "
            "Quantize it to a folder instead of a GGUF file."
        )
    if name == "kimi-linear" and "attn_res_block_size" in checkpoint.config.text_model():
        name = "kimi-k3"
    if name == "nemotron_h" and is_moe:
        name = "nemotron_h_moe"
    return _BY_NAME[name]
