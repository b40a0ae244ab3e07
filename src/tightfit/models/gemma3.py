"""Gemma 3: norms that scale by 1 + weight on both sides of each block, and a window and a RoPE for each layer type."""

from tightfit.checkpoint.config import Config
from tightfit.layers.attention import Attention, is_full_attention
from tightfit.layers.embedding import TokenEmbedding
from tightfit.layers.mlp import GatedMlp, read_act_fn
from tightfit.layers.norm import NormedOutput
from tightfit.models.decoder import DecoderLayer, DecoderModel, hidden_norm, transformer_layer

_DEFAULTS = {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "rope_theta": 1e6,
    "hidden_activation": "gelu_pytorch_tanh",
}


def build(config: Config) -> DecoderModel:
    config = config.with_defaults(**_DEFAULTS)
    config.require(attn_logit_softcapping=None, final_logit_softcapping=None, use_bidirectional_attention=False)
    bias = config.flag("attention_bias")
    full_config, sliding_config = _split_by_layer_type(config)
    period = config.integer("_sliding_window_pattern", 6)  # transformers writes its default here, even beside a list
    scale = config.number("query_pre_attn_scalar") ** -0.5
    act_fn = read_act_fn(config, "hidden_activation")

    def layer(index: int) -> DecoderLayer:
        sliding = not is_full_attention(config, index, period=period, period_key="sliding_window_pattern")
        attention = Attention(
            sliding_config if sliding else full_config,
            index,
            qkv_bias=bias,
            out_bias=bias,
            qk_norm="head",
            plus_one=True,
            scale=scale,
            sliding=sliding,
        )
        post_attention_norm = hidden_norm(config, f"layers.{index}.post_attention_layernorm", plus_one=True)
        post_mlp_norm = hidden_norm(config, f"layers.{index}.post_feedforward_layernorm", plus_one=True)
        return transformer_layer(
            config,
            index,
            attention=NormedOutput(attention, post_attention_norm),
            mlp=NormedOutput(GatedMlp(config, index, act_fn=act_fn), post_mlp_norm),
            plus_one=True,
            mlp_norm_name="pre_feedforward_layernorm",
        )

    embedding = TokenEmbedding(config, scale=config.integer("hidden_size") ** 0.5)
    return DecoderModel(full_config, layer, embedding=embedding, final_norm=hidden_norm(config, "norm", plus_one=True))


def _split_by_layer_type(config: Config) -> tuple[Config, Config]:
    """Returns a config for the full-attention layers and one for the sliding layers, each with only its own RoPE."""
    sections = config.section("rope_parameters")
    full_rope = sections.section("full_attention").values
    sliding_rope = sections.section("sliding_attention").values
    for key in sections.values.keys() - sections.used.keys():
        if sections.values[key] not in (None, "default"):
            raise config.unsupported("rope_parameters", "It must have a section for each layer type, and no more.")

    # In the older spelling, rope_theta and rope_scaling are for the full layers, and this is the sliding layers' theta.
    local_theta = config.number("rope_local_base_freq") if "rope_local_base_freq" in config else None
    if local_theta and sliding_rope.get("rope_theta") not in (None, local_theta):
        raise config.conflict("rope_local_base_freq", "sliding_attention's rope_theta", sliding_rope["rope_theta"])
    full_config = config.with_values(rope_parameters=full_rope)
    sliding_config = config.with_values(rope_parameters=sliding_rope, rope_scaling=None, rope_theta=local_theta)
    return full_config, sliding_config
