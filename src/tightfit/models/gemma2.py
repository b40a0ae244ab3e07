"""Gemma 2: norms that scale by 1 + weight on both sides of each block, and soft caps on scores and logits."""

from collections.abc import Callable

from tightfit.checkpoint.config import Config
from tightfit.layers.attention import Attention, is_full_attention
from tightfit.layers.embedding import TokenEmbedding
from tightfit.layers.interfaces import Block
from tightfit.layers.mlp import Mlp, read_act_fn
from tightfit.layers.norm import NormedOutput
from tightfit.layers.residual import ResidualBranch, pre_norm
from tightfit.models.decoder import DecoderLayer, DecoderModel, hidden_norm

DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 4096,
    "hidden_activation": "gelu_pytorch_tanh",
}


def build(config: Config) -> DecoderModel:
    config = config.with_defaults(
        **DEFAULTS, max_position_embeddings=8192, attn_logit_softcapping=50.0, final_logit_softcapping=30.0
    )
    bias = config.flag("attention_bias")
    scale = config.number("query_pre_attn_scalar", 256) ** -0.5
    softcap = read_cap(config, "attn_logit_softcapping")

    def attention(index: int) -> Attention:
        sliding = not is_full_attention(config, index, period=2)
        return Attention(config, index, qkv_bias=bias, out_bias=bias, scale=scale, softcap=softcap, sliding=sliding)

    return build_with_attention(config, attention)


def build_with_attention(config: Config, attention: Callable[[int], Block]) -> DecoderModel:
    """Builds Gemma with the attention block that `attention` returns for each layer's index."""
    config.require(use_bidirectional_attention=False)
    act_fn = read_act_fn(config, "hidden_activation")

    def layer(index: int) -> DecoderLayer:
        return DecoderLayer(
            attention_branch(config, index, attention(index), plus_one=True),
            mlp_branch(config, index, Mlp(config, index, act_fn=act_fn), plus_one=True),
        )

    return DecoderModel(
        config,
        layer,
        embedding=TokenEmbedding(config, scale=config.integer("hidden_size") ** 0.5),
        final_norm=hidden_norm(config, "norm", plus_one=True),
        logit_cap=read_cap(config, "final_logit_softcapping"),
    )


def read_cap(config: Config, key: str) -> float:
    """Returns a soft cap, or 0 if the config has none."""
    return config.number(key) if key in config else 0.0


def attention_branch(config: Config, index: int, block: Block, *, plus_one: bool) -> ResidualBranch:
    before = hidden_norm(config, f"layers.{index}.input_layernorm", plus_one=plus_one)
    after = hidden_norm(config, f"layers.{index}.post_attention_layernorm", plus_one=plus_one)
    return pre_norm(before, NormedOutput(block, after))


def mlp_branch(config: Config, index: int, block: Block, *, plus_one: bool) -> ResidualBranch:
    before = hidden_norm(config, f"layers.{index}.pre_feedforward_layernorm", plus_one=plus_one)
    after = hidden_norm(config, f"layers.{index}.post_feedforward_layernorm", plus_one=plus_one)
    return pre_norm(before, NormedOutput(block, after))
