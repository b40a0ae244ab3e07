"""Granite: Llama with multipliers on the embedding, the attention scores, the residual branches and the logits."""

from collections.abc import Callable, Sequence
from functools import partial

from tightfit.checkpoint.config import Config
from tightfit.layers.attention import Attention
from tightfit.layers.embedding import TokenEmbedding
from tightfit.layers.interfaces import Block
from tightfit.layers.mlp import Mlp
from tightfit.models.decoder import ATTENTION_TYPES, DecoderLayer, DecoderModel, transformer_layer

DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6}


def build(config: Config) -> DecoderModel:
    config = config.with_defaults(**DEFAULTS)
    return build_with_blocks(config, partial(attention, config), partial(Mlp, config, bias=config.flag("mlp_bias")))


def attention(config: Config, index: int, *, rope: bool = True) -> Attention:
    bias = config.flag("attention_bias")
    scale = config.number("attention_multiplier", 1.0)
    return Attention(config, index, qkv_bias=bias, out_bias=bias, rope=rope, scale=scale)


def build_with_blocks(
    config: Config,
    mixer: Callable[[int], Block],
    mlp: Callable[[int], Block],
    layer_types: Sequence[str] = ATTENTION_TYPES,
) -> DecoderModel:
    """Builds Granite with the two blocks that `mixer` and `mlp` return for each layer's index."""
    residual_scale = config.number("residual_multiplier", 1.0)

    def layer(index: int) -> DecoderLayer:
        return transformer_layer(config, index, mixer(index), mlp(index), residual_scale=residual_scale)

    return DecoderModel(
        config,
        layer,
        embedding=TokenEmbedding(config, scale=config.number("embedding_multiplier", 1.0)),
        logit_scale=1 / config.number("logits_scaling", 1.0),
        layer_types=layer_types,
    )
