"""gpt-oss: biases everywhere, attention sinks, a sliding window on every other layer, and clamped SwiGLU experts."""

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.layers.attention import Attention, is_full_attention
from tightfit.layers.moe import MoeBlock, softmax_router
from tightfit.models.decoder import DecoderLayer, DecoderModel, transformer_layer
from tightfit.models.spellings import with_default_rope

_DEFAULTS = {
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "rope_theta": 150000.0,
    "num_experts_per_tok": 4,
}
_DEFAULT_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def build(config: Config) -> DecoderModel:
    config = config.with_defaults(**_DEFAULTS)
    config = with_default_rope(config, _DEFAULT_ROPE)
    config.require(hidden_act="silu")
    bias = config.flag("attention_bias", default=True)
    num_experts = config.integer("num_local_experts", 128)
    alpha = config.number("swiglu_alpha", 1.702)
    act_fn = ops.Gate(ops.GateKind.clamped, alpha, limit=config.number("swiglu_limit", 7.0))

    def layer(index: int) -> DecoderLayer:
        sliding = not is_full_attention(config, index, period=2)
        attention = Attention(config, index, qkv_bias=bias, out_bias=bias, sliding=sliding, sinks=True)
        moe = MoeBlock(
            config,
            index,
            num_experts=num_experts,
            width=config.integer("intermediate_size"),
            router=softmax_router(config, num_experts),
            router_name="router",
            bias=True,
            interleaved=True,
            act_fn=act_fn,
        )
        return transformer_layer(config, index, attention, moe)

    return DecoderModel(config, layer)
