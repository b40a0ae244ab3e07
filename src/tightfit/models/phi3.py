"""Phi-3 and Phi-4: Llama with fused projections, partial RoPE and longrope."""

from tightfit.checkpoint.config import Config
from tightfit.layers.attention import Attention
from tightfit.layers.mlp import Mlp
from tightfit.models.decoder import DecoderLayer, DecoderModel, transformer_layer

_LONGROPE_ALIASES = ("su", "yarn")  # what early Phi-3 configs call longrope


def build(config: Config) -> DecoderModel:
    config = config.with_defaults(
        max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5
    )
    for key in ("rope_scaling", "rope_parameters"):
        rope = config.section(key).values
        renamed = {name: "longrope" for name in ("type", "rope_type") if rope.get(name) in _LONGROPE_ALIASES}
        config = config.with_values(**{key: {**rope, **renamed}})

    def layer(index: int) -> DecoderLayer:
        attention = Attention(config, index, fused_qkv=True, partial_rope=True)
        return transformer_layer(
            config, index, attention, Mlp(config, index, projections=("gate_up_proj", "down_proj"))
        )

    return DecoderModel(config, layer)
