"""Gemma 3: Gemma 2 with norms on queries and keys in place of the cap on scores, and a RoPE for each layer type."""

from tightfit.checkpoint.config import Config
from tightfit.layers.attention import Attention, is_full_attention
from tightfit.models import gemma2
from tightfit.models.decoder import DecoderModel


def build(config: Config) -> DecoderModel:
    config = config.with_defaults(**gemma2.DEFAULTS, vocab_size=262208, max_position_embeddings=131072, rope_theta=1e6)
    config.require(attn_logit_softcapping=None)
    bias = config.flag("attention_bias")
    full_config, sliding_config = split_by_layer_type(config)
    period = config.integer("_sliding_window_pattern", 6)  # transformers writes its default here, even beside a list
    scale = config.number("query_pre_attn_scalar", 256) ** -0.5

    def attention(index: int) -> Attention:
        sliding = not is_full_attention(config, index, period=period, period_key="sliding_window_pattern")
        return Attention(
            sliding_config if sliding else full_config,
            index,
            qkv_bias=bias,
            out_bias=bias,
            qk_norm="head",
            plus_one=True,
            scale=scale,
            sliding=sliding,
        )

    return gemma2.build_with_attention(full_config, attention)


def split_by_layer_type(config: Config) -> tuple[Config, Config]:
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
