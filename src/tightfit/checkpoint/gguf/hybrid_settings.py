"""Reads the settings of GGUF's architectures that have recurrent layers."""

from tightfit.checkpoint.config import Config
from tightfit.checkpoint.conventions import CONVENTIONS_KEY
from tightfit.checkpoint.gguf import latent_settings
from tightfit.checkpoint.gguf.common_settings import (
    SIGMOID_GATING,
    Settings,
    decoder,
    granite_multipliers,
    grouped_query_decoder,
    per_layer,
    read_layer_types,
    sigmoid_experts,
    softmax_experts,
)
from tightfit.checkpoint.gguf.model_files import GgufModel


def qwen3_5(gguf: GgufModel, keys: Config) -> Settings:
    keys.require(**{"ssm.v_head_reordered": True})  # only ollama's files state it
    settings = grouped_query_decoder(gguf, keys, "qwen3_5_text")
    value_heads = keys.integer("ssm.time_step_rank")
    period = keys.integer("full_attention_interval", 4)
    return settings | {
        "layer_types": read_layer_types(keys, "attention.recurrent_layers", period=period, other="linear_attention"),
        "linear_conv_kernel_dim": keys.integer("ssm.conv_kernel"),
        "linear_num_key_heads": keys.integer("ssm.group_count"),
        "linear_key_head_dim": keys.integer("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys.integer("ssm.inner_size") // value_heads,
        CONVENTIONS_KEY: {"tiled_value_heads": True, "norms_include_one": True, "exponentiated_decay": True},
    }


def qwen3_5_moe(gguf: GgufModel, keys: Config) -> Settings:
    return {
        **qwen3_5(gguf, keys),
        **softmax_experts(keys, "num_experts"),
        "model_type": "qwen3_5_moe_text",
        "moe_intermediate_size": keys.integer("expert_feed_forward_length"),
        "shared_expert_intermediate_size": keys.integer("expert_shared_feed_forward_length"),
    }


def qwen3_next(gguf: GgufModel, keys: Config) -> Settings:
    """Qwen3-Next. Only the first files keep its fused projection, and the others have Qwen3.5's."""
    settings = qwen3_5_moe(gguf, keys)
    settings[CONVENTIONS_KEY]["tiled_value_heads"] = False
    if any(tensor.name.endswith(".ssm_in.weight") for tensor in gguf.tensors):
        settings["model_type"] = "qwen3_next"
    return settings


def granite_hybrid(gguf: GgufModel, keys: Config) -> Settings:
    settings = grouped_query_decoder(gguf, keys, "granitemoehybrid")
    settings |= granite_multipliers(keys, settings["head_dim"])
    heads = keys.integer("ssm.time_step_rank")
    expansion, remainder = divmod(keys.integer("ssm.inner_size"), settings["hidden_size"])
    if remainder:
        raise keys.unsupported("ssm.inner_size", "It must be a multiple of embedding_length.")
    settings |= {
        "layer_types": _layer_types(gguf, other="full_attention"),
        "position_embedding_type": "rope" if keys.flag("rope.scaling.finetuned", default=True) else "nope",
        "mamba_n_heads": heads,
        "mamba_expand": expansion,
        "mamba_n_groups": keys.integer("ssm.group_count"),
        "mamba_d_state": keys.integer("ssm.state_size"),
        "mamba_d_conv": keys.integer("ssm.conv_kernel"),
        "mamba_conv_bias": _has_convolution_bias(gguf),
        "shared_intermediate_size": keys.integer("expert_shared_feed_forward_length", settings["intermediate_size"]),
        "num_local_experts": 0,
        CONVENTIONS_KEY: {"adjacent_rope_pairs": True, "exponentiated_decay": True, "split_projections": True},
    }
    return settings | (softmax_experts(keys, "num_local_experts") if "expert_count" in keys else {})


def nemotron_h(gguf: GgufModel, keys: Config) -> Settings:
    """Nemotron-H and Nemotron 3, whose layers are each one block: Mamba-2, attention, an MLP or an MoE."""
    settings = grouped_query_decoder(gguf, keys, "nemotron_h")
    mlp_type = "moe" if "expert_count" in keys else "mlp"
    layer_types = zip(_layer_types(gguf, other="full_attention"), per_layer(gguf, "feed_forward_length"), strict=True)
    heads = keys.integer("ssm.time_step_rank")
    settings |= {
        "layer_types": [mlp_type if mlp_width else layer_type for layer_type, mlp_width in layer_types],
        "mamba_num_heads": heads,
        "mamba_head_dim": keys.integer("ssm.inner_size") // heads,
        "n_groups": keys.integer("ssm.group_count"),
        "ssm_state_size": keys.integer("ssm.state_size"),
        "conv_kernel": keys.integer("ssm.conv_kernel"),
        "use_conv_bias": _has_convolution_bias(gguf),
        CONVENTIONS_KEY: {"exponentiated_decay": True},
    }
    if mlp_type == "moe":
        settings |= sigmoid_experts(keys, gating=SIGMOID_GATING)
        settings["moe_shared_expert_intermediate_size"] = keys.integer("expert_shared_feed_forward_length")
        settings["moe_latent_size"] = keys.integer("moe_latent_size", 0) or None
    return settings


def kimi_linear(gguf: GgufModel, keys: Config) -> Settings:
    keys = keys.with_defaults(expert_weights_norm=True)
    settings = decoder(gguf, keys, "kimi_linear") | sigmoid_experts(keys, gating=SIGMOID_GATING)
    return settings | latent_settings.latent_attention(keys) | kimi_delta_attention(gguf, keys, other="full_attention")


def kimi_k3(gguf: GgufModel, keys: Config) -> Settings:
    """Kimi Linear with attention residuals, latent experts and output gates. The tensors show which parts it has."""
    modules = {tensor.name.split(".")[2] for tensor in gguf.tensors if tensor.name.count(".") > 2}
    settings: Settings = kimi_linear(gguf, keys) | {
        "hidden_act": "situ",
        "activation_situ_beta": keys.number("activation.situ_beta"),
        "activation_situ_linear_beta": keys.number("activation.situ_linear_beta"),
        "attn_res_block_size": keys.integer("attn_res.block_size"),
        "routed_expert_hidden_size": keys.integer("expert_latent_length", 0) or None,
        "latent_moe_use_norm": "ffn_routed_norm" in modules,
        "mla_use_output_gate": "attn_gate" in modules,
        "use_full_rank_gate": "ssm_g" in modules,
    }
    settings[CONVENTIONS_KEY]["residual_queries_include_norms"] = True
    return settings


def kimi_delta_attention(gguf: GgufModel, keys: Config, *, other: str) -> Settings:
    """Returns the settings of Kimi Delta Attention. The layers that do not have it are of the `other` type."""
    keys.ignore("kda.gate_lower_bound")  # which the family checks
    shapes = (tensor.shape for tensor in gguf.tensors if tensor.name.endswith(".ssm_beta.weight") and tensor.shape)
    return {
        "layer_types": _layer_types(gguf, other=other),
        "linear_num_heads": next(shapes, (keys.integer("attention.head_count"),))[0],
        "linear_lower_bound": keys.values.get("kda.gate_lower_bound"),
        "linear_head_dim": keys.integer("kda.head_dim"),
        "linear_conv_kernel_dim": keys.integer("ssm.conv_kernel"),
        CONVENTIONS_KEY: {"exponentiated_decay": True},
    }


def _layer_types(gguf: GgufModel, *, other: str) -> list[str]:
    """Returns `layer_types` for a file in which a recurrent layer is one that has no KV heads."""
    return [other if heads else "linear_attention" for heads in per_layer(gguf, "attention.head_count_kv")]


def _has_convolution_bias(gguf: GgufModel) -> bool:
    return any(tensor.name.endswith(".ssm_conv1d.bias") for tensor in gguf.tensors)
