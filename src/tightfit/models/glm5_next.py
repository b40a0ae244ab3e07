"""GLM-5.3-Flash: Kimi Linear's layers between DeepSeek-V4's hyper-connections, with an indexer that pools its keys."""

from tightfit.checkpoint.config import Config
from tightfit.errors import CheckpointError
from tightfit.layers.attention import is_full_attention
from tightfit.layers.indexer import LightningIndexer
from tightfit.layers.interfaces import Block
from tightfit.layers.kimi_delta import KimiDeltaAttention
from tightfit.layers.mla import LatentAttention
from tightfit.layers.residual_streams import MAX_STREAMS, HyperConnection, ResidualStreams
from tightfit.layers.rope import ignore_rope
from tightfit.models import deepseek_v3, deepseek_v32, kimi_linear
from tightfit.models.decoder import DecoderLayer, DecoderModel, count_layers, hidden_norm
from tightfit.models.spellings import with_current_layer_types

_INDEXED = "indexed_attention"
_DEFAULTS = deepseek_v3.DEFAULTS | {
    "max_position_embeddings": 1048576,
    "rms_norm_eps": 1e-5,
    "qk_nope_head_dim": 256,
    "qk_rope_head_dim": 0,
    "v_head_dim": 256,
    "n_routed_experts": 288,
    "n_group": 1,
    "topk_group": 1,
    "index_topk": 2048,
    "index_head_dim": 128,
    "index_n_heads": 32,
    "index_kpool": 16,
    "linear_num_heads": 64,
    "linear_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "linear_lower_bound": -5.0,
}
_SECTION_KEYS = kimi_linear.SECTION_KEYS | {"gate_lower_bound": "linear_lower_bound"}


def build(config: Config) -> DecoderModel:
    config = with_current_layer_types(config.with_defaults(**_DEFAULTS), full_attention=_INDEXED)
    config = kimi_linear.with_linear_section(config, _SECTION_KEYS, other_type=_INDEXED, first_layer=0)
    config.require(hidden_act="silu", qk_rope_head_dim=0, mla_use_nope=True, mhc=True, index_kpool_compress=True)
    config.ignore("indexer_rope_interleave", "base_model_ep_plan")
    ignore_rope(config)
    borrowers = deepseek_v32.read_indexer_borrowers(config)
    streams = ResidualStreams(config.integer("hidden_size"), config.integer("hc_mult", 4, most=MAX_STREAMS))

    def attention(index: int) -> Block:
        if not is_full_attention(config, index, period=4):
            return KimiDeltaAttention(config, index, lower_bound=_read_lower_bound(config))
        if index in borrowers:
            raise CheckpointError(f"{config.name}: indexer_types gives layer {index} no indexer, which it must have.")
        indexer = LightningIndexer(config, index, pooled=True)
        return LatentAttention(config, index, rope=False, latent_eps=config.number("rms_norm_eps"), indexer=indexer)

    def layer(index: int) -> DecoderLayer:
        mlp = deepseek_v3.mlp(config, index, limit=config.number("swiglu_limit", 10.0))
        parts = [("attn", "input_layernorm", attention(index)), ("ffn", "post_attention_layernorm", mlp)]
        branches = [
            streams.branch(
                HyperConnection(config, f"model.layers.{index}.hc_{name}", streams),
                block,
                hidden_norm(config, f"layers.{index}.{norm_name}"),
            )
            for name, norm_name, block in parts
        ]
        return DecoderLayer(*streams.enclose(branches, index, count_layers(config), head=None))

    return DecoderModel(config, layer, layer_types=(kimi_linear.LINEAR, _INDEXED), carried_width=streams.width)


def _read_lower_bound(config: Config) -> float:
    """Returns the least logarithm of a decay, or 0 for none. Beside `linear_attn_config`, null means the default."""
    default = _DEFAULTS["linear_lower_bound"] if "linear_attn_config" in config else 0.0
    return kimi_linear.read_lower_bound(config) or float(default)
