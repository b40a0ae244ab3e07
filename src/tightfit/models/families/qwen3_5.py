"""Qwen3.5: Gated DeltaNet in most layers and gated attention in the rest, with norms that scale by 1 + w."""

from collections.abc import Callable

from tightfit.checkpoint.config import Config
from tightfit.models.attention import Attention
from tightfit.models.block import FeedForward, Mixer, is_full_attention
from tightfit.models.decoder import Layer, Network
from tightfit.models.delta_net import GatedDeltaNet
from tightfit.models.mlp import GatedMlp

_DEFAULTS = {
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
}


def build(config: Config) -> Network:
    return build_with(config.with_defaults(num_key_value_heads=4), lambda index: GatedMlp(config, index))


def build_with(config: Config, mlp: Callable[[int], FeedForward]) -> Network:
    config = config.with_defaults(**_DEFAULTS)
    config.require(hidden_act="silu", attn_output_gate=True, output_gate_type="swish")
    if config.flag("use_sliding_window", True):
        config.require(sliding_window=None)
    bias = config.flag("attention_bias")

    def mixer(index: int) -> Mixer:
        if not is_full_attention(config, index, period=4, period_key="full_attention_interval"):
            return GatedDeltaNet(config, index)
        return Attention(
            config, index, qkv_bias=bias, out_bias=bias, norms="head", plus_one=True, partial_rope=True, gated=True
        )

    def layer(index: int) -> Layer:
        return Layer(config, index, mixer(index), mlp(index), plus_one=True)

    return Network(config, layer, plus_one=True, layer_types=("full_attention", "linear_attention"))
