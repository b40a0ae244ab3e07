"""SmolLM3: Llama with no RoPE in every fourth layer."""

from tightfit.checkpoint.config import Config
from tightfit.layers.attention import Attention
from tightfit.layers.mlp import Mlp
from tightfit.models.decoder import DecoderLayer, DecoderModel, read_per_layer, transformer_layer

_DEFAULTS = {
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "use_sliding_window": False,
}


def build(config: Config) -> DecoderModel:
    config = config.with_defaults(**_DEFAULTS).with_values(max_window_layers=None)  # a leftover from Qwen2's config
    bias = config.flag("attention_bias")
    interval = config.integer("no_rope_layer_interval", 4)
    has_rope = read_per_layer(config, "no_rope_layers", [0, 1])  # despite its name, 1 is a layer with RoPE

    def layer(index: int) -> DecoderLayer:
        rope = bool(has_rope[index] if has_rope else (index + 1) % interval)
        attention = Attention(config, index, qkv_bias=bias, out_bias=bias, rope=rope, sliding=not rope)
        return transformer_layer(config, index, attention, Mlp(config, index, bias=config.flag("mlp_bias")))

    return DecoderModel(config, layer)
