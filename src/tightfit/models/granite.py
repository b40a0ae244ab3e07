"""Granite: Llama with multipliers on the embedding, the attention scores, the residual branches and the logits."""

from collections.abc import Callable

from tightfit.checkpoint.config import Config
from tightfit.layers.attention import Attention
from tightfit.layers.embedding import TokenEmbedding
from tightfit.layers.interfaces import Block
from tightfit.layers.mlp import GatedMlp
from tightfit.models.decoder import DecoderLayer, DecoderModel, transformer_layer


def build(config: Config) -> DecoderModel:
    return build_with_mlp(config, lambda index: GatedMlp(config, index, bias=config.flag("mlp_bias")))


def build_with_mlp(config: Config, mlp: Callable[[int], Block]) -> DecoderModel:
    """Builds Granite with the MLP block that `mlp` returns for each layer's index."""
    config = config.with_defaults(max_position_embeddings=2048, rms_norm_eps=1e-6)
    bias = config.flag("attention_bias")
    scale = config.number("attention_multiplier", 1.0)
    residual_scale = config.number("residual_multiplier", 1.0)

    def layer(index: int) -> DecoderLayer:
        attention = Attention(config, index, qkv_bias=bias, out_bias=bias, scale=scale)
        return transformer_layer(config, index, attention, mlp(index), residual_scale=residual_scale)

    return DecoderModel(
        config,
        layer,
        embedding=TokenEmbedding(config, scale=config.number("embedding_multiplier", 1.0)),
        logit_scale=1 / config.number("logits_scaling", 1.0),
    )
