"""Gemma 3: a norm on both sides of each block, all scaling by 1 + w, and a window and a rope by layer type."""

from tightfit.checkpoint.config import Config
from tightfit.layers.attention import Attention
from tightfit.layers.block import PostNorm, is_full_attention
from tightfit.layers.mlp import GatedMlp, read_gate
from tightfit.models.decoder import DecoderLayer, DecoderModel, hidden_norm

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
    ropes, bias = config.section("rope_parameters"), config.flag("attention_bias")
    full_rope = ropes.section("full_attention").values
    sliding_rope = ropes.section("sliding_attention").values
    for key in ropes.values.keys() - ropes.used.keys():
        if ropes.values[key] not in (None, "default"):
            raise config.unsupported("rope_parameters", "It must have a section for each layer type, and no more.")
    local_theta = config.number("rope_local_base_freq") if "rope_local_base_freq" in config else None
    if local_theta and sliding_rope.get("rope_theta") not in (None, local_theta):
        raise config.conflict("rope_local_base_freq", "sliding_attention's rope_theta", sliding_rope["rope_theta"])
    full = config.with_values(rope_parameters=full_rope)
    sliding = config.with_values(rope_parameters=sliding_rope, rope_scaling=None, rope_theta=local_theta)
    period = config.integer("_sliding_window_pattern", 6)  # transformers writes its default here, even beside a list
    scale, gate = config.number("query_pre_attn_scalar") ** -0.5, read_gate(config, "hidden_activation")

    def layer(index: int) -> DecoderLayer:
        slides = not is_full_attention(config, index, period=period, period_key="sliding_window_pattern")
        attention = Attention(
            sliding if slides else full,
            index,
            qkv_bias=bias,
            out_bias=bias,
            norms="head",
            plus_one=True,
            scale=scale,
            slides=slides,
        )
        mixer = PostNorm(attention, hidden_norm(config, f"layers.{index}.post_attention_layernorm", True))
        mlp = PostNorm(
            GatedMlp(config, index, gate=gate), hidden_norm(config, f"layers.{index}.post_feedforward_layernorm", True)
        )
        return DecoderLayer(config, index, mixer, mlp, plus_one=True, mlp_norm="pre_feedforward_layernorm")

    return DecoderModel(full, layer, embedding_scale=config.integer("hidden_size") ** 0.5, plus_one=True)
