"""gpt-oss: biases everywhere, a sink in each head's softmax, a window on every other layer, and clamped experts."""

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.layers.attention import Attention
from tightfit.layers.block import is_full_attention
from tightfit.layers.mlp import MixtureOfExperts, softmax_router
from tightfit.models.decoder import DecoderLayer, DecoderModel

_DEFAULTS = {
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "rope_theta": 150000.0,
    "num_experts_per_tok": 4,
}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def build(config: Config) -> DecoderModel:
    config = config.with_defaults(**_DEFAULTS)
    if "rope_parameters" not in config and not config.section("rope_scaling").values:
        config = config.with_values(rope_parameters=_YARN)
    config.require(hidden_act="silu")
    bias, count = config.flag("attention_bias", True), config.integer("num_local_experts", 128)
    gate = ops.Gate(ops.GateKind.clamped, config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0))

    def layer(index: int) -> DecoderLayer:
        slides = not is_full_attention(config, index, period=2)
        attention = Attention(config, index, qkv_bias=bias, out_bias=bias, slides=slides, sinks=True)
        experts = MixtureOfExperts(
            config,
            index,
            count=count,
            width=config.integer("intermediate_size"),
            router=softmax_router(config, count),
            router_name="router",
            bias=True,
            interleaved=True,
            gate=gate,
        )
        return DecoderLayer(config, index, attention, experts)

    return DecoderModel(config, layer)
