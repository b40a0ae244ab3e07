"""Reads the settings that many of GGUF's architectures share, under transformers' names."""

from typing import Any

from tightfit.checkpoint.config import Config
from tightfit.checkpoint.gguf.architecture_keys import read_keys
from tightfit.checkpoint.gguf.architecture_rope import read_rope, rotary_fraction
from tightfit.checkpoint.gguf.model_files import GgufModel
from tightfit.errors import CheckpointError

Settings = dict[str, Any]
"""Some of a config's values, under transformers' names."""

SOFTMAX_GATING = 1
SIGMOID_GATING = 2
SQRT_SOFTPLUS_GATING = 4

_MAX_LAYERS = 1024


def decoder(gguf: GgufModel, keys: Config, model_type: str) -> Settings:
    """Returns the settings that every architecture has."""
    keys.require(**{"attention.causal": True})
    shapes = {tensor.name: tensor.shape for tensor in gguf.tensors}
    if not shapes.get("token_embd.weight"):
        raise CheckpointError(f"{gguf.name} has no matrix token_embd.weight.")
    return {
        "model_type": model_type,
        "vocab_size": shapes["token_embd.weight"][0],
        "hidden_size": keys.integer("embedding_length"),
        "intermediate_size": keys.integer("feed_forward_length", 0) or None,  # an MoE may have no dense MLP
        "num_hidden_layers": count_layers(keys),
        "num_nextn_predict_layers": keys.integer("nextn_predict_layers", 0),
        "num_attention_heads": keys.integer("attention.head_count"),
        "max_position_embeddings": keys.integer("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": read_rope(gguf, keys),
        "tie_word_embeddings": "output.weight" not in shapes,
    }


def grouped_query_decoder(gguf: GgufModel, keys: Config, model_type: str) -> Settings:
    """Returns the settings that every architecture without MLA has."""
    settings = decoder(gguf, keys, model_type)
    num_heads = settings["num_attention_heads"]
    head_dim = keys.integer("attention.key_length", max(1, settings["hidden_size"] // num_heads))
    keys.require(**{"attention.value_length": head_dim})
    settings["rope_parameters"]["partial_rotary_factor"] = rotary_fraction(keys, head_dim)
    return settings | {"head_dim": head_dim, "num_key_value_heads": keys.integer("attention.head_count_kv", num_heads)}


def count_layers(keys: Config) -> int:
    """Returns the number of layers, without those for multi-token prediction, which GGUF counts too."""
    blocks = keys.integer("block_count", most=_MAX_LAYERS)
    return blocks - keys.integer("nextn_predict_layers", 0, most=blocks - 1)


def per_layer(gguf: GgufModel, key: str) -> list[int]:
    """Returns an architecture's setting for each layer. The file may have one number for all of them."""
    metadata = gguf.metadata
    architecture = metadata.text("general.architecture")
    num_layers = count_layers(read_keys(gguf, architecture))
    full_key = f"{architecture}.{key}"
    if not isinstance(metadata.values.get(full_key), list):
        return [metadata.integer(full_key, least=0)] * num_layers
    values: list[int] = metadata.list_of(full_key, int)
    if len(values) < num_layers:
        raise metadata.unsupported(full_key, f"It must have an item for each of the {num_layers} layers.")
    return values[:num_layers]


def granite_multipliers(keys: Config, head_dim: int) -> Settings:
    """Returns the factors by which Granite scales its embeddings, scores, branches and logits."""
    return {
        "attention_multiplier": keys.number("attention.scale", head_dim**-0.5),
        "embedding_multiplier": keys.number("embedding_scale", 1.0),
        "residual_multiplier": keys.number("residual_scale", 1.0),
        "logits_scaling": keys.number("logit_scale"),
    }


def softmax_experts(keys: Config, count_name: str, *, renormalize: bool = True) -> Settings:
    """Returns the settings of an MoE with a softmax router. `count_name` is the family's for the number of experts."""
    keys.require(
        expert_gating_func=SOFTMAX_GATING, expert_weights_scale=1, expert_group_count=1, expert_group_used_count=1
    )
    renormalize = keys.flag("norm_top_k_prob", renormalize)  # ollama's name for it
    return {
        count_name: keys.integer("expert_count"),
        "num_experts_per_tok": keys.integer("expert_used_count"),
        "norm_topk_prob": keys.flag("expert_weights_norm", renormalize),
    }


def sigmoid_experts(keys: Config, *, gating: int) -> Settings:
    """Returns the settings of DeepSeek-V3's MoE. `gating` is the function of a file that states none."""
    if keys.integer("expert_gating_func", gating) != SIGMOID_GATING:
        raise CheckpointError(
            f"{keys.name}: expert_gating_func is not {SIGMOID_GATING}, the sigmoid router of DeepSeek-V3. "
            "Others, such as DeepSeek-V2's softmax router, are not supported."
        )
    return grouped_experts(keys)


def grouped_experts(keys: Config) -> Settings:
    """Returns the settings of DeepSeek-V3's MoE, other than its router's function."""
    groups = keys.integer("expert_group_count", 1)
    return {
        "first_k_dense_replace": keys.integer("leading_dense_block_count", 0),
        "n_routed_experts": keys.integer("expert_count"),
        "n_shared_experts": keys.integer("expert_shared_count", 0),
        "num_experts_per_tok": keys.integer("expert_used_count"),
        "moe_intermediate_size": keys.integer("expert_feed_forward_length"),
        "n_group": groups,
        "topk_group": keys.integer("expert_group_used_count", groups),
        "routed_scaling_factor": keys.number("expert_weights_scale", 1.0),
        "norm_topk_prob": keys.flag("expert_weights_norm"),
    }


def sliding_layer_types(keys: Config, *, period: int) -> list[str]:
    """Returns `layer_types` for a pattern of sliding windows, which is either a period or a flag for each layer."""
    key = "attention.sliding_window_pattern"
    if not isinstance(keys.values.get(key), list):
        period = keys.integer(key, period)
        keys = keys.with_values(**{key: None})
    return read_layer_types(keys, key, period=period, other="sliding_attention")


def read_layer_types(keys: Config, flags_key: str, *, period: int, other: str) -> list[str]:
    """Returns `layer_types`. The array `flags_key` marks the layers of the `other` type.

    Without that array, the last of every `period` layers has full attention.
    """
    num_layers = count_layers(keys)
    flags = keys.list_of(flags_key, bool) or [(layer + 1) % period != 0 for layer in range(num_layers)]
    if len(flags) < num_layers:
        raise keys.unsupported(flags_key, f"It must have an item for each of the {num_layers} layers.")
    return [other if flag else "full_attention" for flag in flags[:num_layers]]
