"""Qwen3.5: Gated DeltaNet in most layers and gated attention in the rest, with norms that scale by 1 + weight."""

from collections.abc import Callable

from tightfit.checkpoint.config import Config
from tightfit.layers.attention import Attention, is_full_attention
from tightfit.layers.delta_net import GatedDeltaNet
from tightfit.layers.interfaces import Block, Indexer
from tightfit.layers.mlp import Mlp
from tightfit.models.decoder import DecoderLayer, DecoderModel, hidden_norm, transformer_layer

DEFAULTS = {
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


def build(config: Config) -> DecoderModel:
    return build_with_mlp(config.with_defaults(num_key_value_heads=4), lambda index: Mlp(config, index))


def build_with_mlp(config: Config, mlp: Callable[[int], Block], *, interleaved: bool = False) -> DecoderModel:
    """Builds Qwen3.5 with the MLP block that `mlp` returns for each layer's index. `interleaved` is DeltaNet's."""
    config = config.with_defaults(**DEFAULTS)
    config.require(hidden_act="silu", attn_output_gate=True, output_gate_type="swish")
    if config.flag("use_sliding_window", default=True):
        config.require(sliding_window=None)

    def attention(index: int) -> Block:
        if not is_full_attention(config, index, period=4, period_key="full_attention_interval"):
            return GatedDeltaNet(config, index, interleaved=interleaved)
        return gated_attention(config, index)

    def layer(index: int) -> DecoderLayer:
        return transformer_layer(config, index, attention(index), mlp(index), plus_one=True)

    final_norm = hidden_norm(config, "norm", plus_one=True)
    return DecoderModel(config, layer, final_norm=final_norm, layer_types=("full_attention", "linear_attention"))


def gated_attention(config: Config, index: int, indexer: Indexer | None = None) -> Attention:
    """Returns Qwen3.5's attention block, which Qwen4 has too."""
    bias = config.flag("attention_bias")
    return Attention(
        config,
        index,
        qkv_bias=bias,
        out_bias=bias,
        qk_norm="head",
        plus_one=True,
        partial_rope=True,
        output_gate=True,
        indexer=indexer,
    )
