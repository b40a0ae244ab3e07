"""Mistral Small 4: DeepSeek-V3 with a softmax router, and Ministral 3's queries that grow with their position."""

from tightfit.checkpoint.config import Config
from tightfit.layers.mla import LatentAttention
from tightfit.models import deepseek_v3, ministral3
from tightfit.models.decoder import DecoderLayer, DecoderModel, transformer_layer
from tightfit.models.spellings import with_default_rope

_DEFAULTS = deepseek_v3.DEFAULTS | {
    "max_position_embeddings": 1048576,
    "first_k_dense_replace": 0,
    "q_lora_rank": 1024,
    "kv_lora_rank": 256,
    "qk_nope_head_dim": 64,
    "n_routed_experts": 128,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
}
_DEFAULT_ROPE = {**ministral3.YARN, "factor": 128.0, "original_max_position_embeddings": 8192}


def build(config: Config) -> DecoderModel:
    config = _without_rotary_fraction(with_default_rope(config.with_defaults(**_DEFAULTS), _DEFAULT_ROPE))

    def layer(index: int) -> DecoderLayer:
        attention = LatentAttention(config, index, query_growth=True)
        return transformer_layer(config, index, attention, deepseek_v3.mlp(config, index, scoring="softmax"))

    return DecoderModel(config, layer, layer_types=("full_attention",))


def _without_rotary_fraction(config: Config) -> Config:
    """Drops a `partial_rotary_factor` that only restates the rotary key's share of a whole head."""
    rope_dim = config.integer("qk_rope_head_dim")
    rope = dict(config.section("rope_parameters").values)
    if rope.get("partial_rotary_factor") == rope_dim / (config.integer("qk_nope_head_dim") + rope_dim):
        del rope["partial_rotary_factor"]
    return config.with_values(rope_parameters=rope)
