"""Reads the settings of GGUF's architectures that have recurrent layers."""

from tightfit.checkpoint.config import Config
from tightfit.checkpoint.conventions import CONVENTIONS_KEY
from tightfit.checkpoint.gguf.common_settings import (
    Settings,
    grouped_query_decoder,
    read_layer_types,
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
