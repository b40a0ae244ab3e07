"""DeepSeek-V4: hyper-connections, a short window beside compressed attention, and hash routing in the first layers."""

from collections.abc import Mapping

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.layers.compressed_attention import CompressedAttention
from tightfit.layers.hash_routing import HashRoutingEmbedding
from tightfit.layers.interfaces import Carried
from tightfit.layers.mlp import Mlp, read_act_fn
from tightfit.layers.moe import MoeBlock
from tightfit.layers.residual_streams import MAX_STREAMS, HyperConnection, ResidualStreams
from tightfit.layers.rope import Rope, read_rope
from tightfit.models.decoder import DecoderLayer, DecoderModel, count_layers, hidden_norm, read_per_layer
from tightfit.models.spellings import with_setting

_SLIDING = "sliding_attention"
_SPARSE = "compressed_sparse_attention"
_HEAVY = "heavily_compressed_attention"
_TYPE_OF_RATIO = {0: _SLIDING, 4: _SPARSE, 128: _HEAVY}
_MAX_RATIO = 1024
_DEFAULTS = {
    "max_position_embeddings": 1048576,
    "rms_norm_eps": 1e-6,
    "head_dim": 512,
    "partial_rotary_factor": 0.125,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
}


def build(config: Config) -> DecoderModel:
    config = config.with_defaults(**_DEFAULTS)
    config.require(num_key_value_heads=1, rope_interleave=True, scoring_func="sqrtsoftplus", topk_method="noaux_tc")
    config.ignore("index_topk")  # unless a layer has an indexer
    num_layers = count_layers(config)
    layer_types = _layer_types(config)
    ratios = _read_ratios(config)
    window_rope, compressed_rope = _read_ropes(config)
    streams = ResidualStreams(config.integer("hidden_size"), config.integer("hc_mult", 4, most=MAX_STREAMS))
    head = HyperConnection(config, "model.hc_head", streams, head=True)

    first_unhashed = config.integer("num_hash_layers", 3, least=0, most=1024)
    mlp_types = read_per_layer(config, "mlp_layer_types", ["hash_moe", "moe"])
    mlp_types = mlp_types or ["hash_moe"] * first_unhashed
    hashed = [index for index, mlp_type in enumerate(mlp_types[:num_layers]) if mlp_type == "hash_moe"]
    embedding = HashRoutingEmbedding(config, hashed, first_column=streams.width)

    def layer(index: int) -> DecoderLayer:
        layer_type = layer_types[index]
        rope = window_rope if layer_type == _SLIDING else compressed_rope
        attention = CompressedAttention(
            config, index, rope=rope, ratio=ratios[layer_type], sparse=layer_type == _SPARSE
        )
        branches = [
            streams.branch(
                HyperConnection(config, f"model.layers.{index}.hc_{name}", streams),
                block,
                hidden_norm(config, f"layers.{index}.{name}_norm"),
            )
            for name, block in (("attn", attention), ("ffn", _moe(config, index, embedding.columns.get(index))))
        ]
        return DecoderLayer(*streams.enclose(branches, index, num_layers, head=head))

    return DecoderModel(
        config,
        layer,
        embedding=embedding,
        layer_types=list(ratios),
        carried_width=streams.width + embedding.carried_width,
        max_context=config.integer("max_position_embeddings"),
    )


def _moe(config: Config, index: int, hashed_experts: Carried | None) -> MoeBlock:
    act_fn = read_act_fn(config, limit=config.number("swiglu_limit", 10.0))
    width = config.integer("moe_intermediate_size", 2048)
    router = ops.Router(
        config.integer("num_experts_per_tok"),
        renormalize=config.flag("norm_topk_prob", default=True),
        scoring=ops.Scoring.sqrt_softplus,
        scale=config.number("routed_scaling_factor", 1.5),
    )
    shared = Mlp(config, index, "ffn.shared_experts", width=width, projections=("w1", "w3", "w2"), act_fn=act_fn)
    return MoeBlock(
        config,
        index,
        "ffn",
        num_experts=config.integer("n_routed_experts"),
        width=width,
        router=router,
        correction_bias=None if hashed_experts else "gate.bias",
        fixed_experts=hashed_experts,
        act_fn=act_fn,
        shared_expert=shared,
    )


def _layer_types(config: Config) -> list[str]:
    """Returns each layer's type: from `compress_ratios`, which goes on past the last layer, or from `layer_types`."""
    num_layers = count_layers(config)
    if "compress_ratios" in config:
        ratios = config.list_of("compress_ratios", int)[:num_layers]
        if len(ratios) < num_layers or not set(ratios) <= _TYPE_OF_RATIO.keys():
            raise config.unsupported("compress_ratios", f"Each of the {num_layers} layers must have 0, 4 or 128.")
        listed = [_TYPE_OF_RATIO[ratio] for ratio in ratios]
        config = with_setting(config, "layer_types", listed, source="compress_ratios")
    by_default = [_SPARSE if index > 1 and index % 2 else _HEAVY for index in range(num_layers)]
    return read_per_layer(config, "layer_types", list(_TYPE_OF_RATIO.values())) or by_default


def _read_ratios(config: Config) -> dict[str, int]:
    """Returns how many tokens each type of layer compresses into one entry."""
    rates = config.section("compress_rates")
    sparse = config.integer("compress_rate_csa", rates.integer(_SPARSE, 4, most=_MAX_RATIO), most=_MAX_RATIO)
    heavy = config.integer("compress_rate_hca", rates.integer(_HEAVY, 128, most=_MAX_RATIO), most=_MAX_RATIO)
    return {_SLIDING: 0, _SPARSE: sparse, _HEAVY: heavy}


def _read_ropes(config: Config) -> tuple[Rope, Rope]:
    """Returns the RoPE of the layers that have only a window, and that of the others. Only the second is scaled."""
    head_dim = config.integer("head_dim")
    if "qk_rope_head_dim" in config:
        rotary_fraction = config.integer("qk_rope_head_dim") / head_dim
        config = with_setting(config, "partial_rotary_factor", rotary_fraction, source="qk_rope_head_dim")
    stated = config.section("rope_parameters")
    scaling = config.section("rope_scaling").values
    compressed_theta = config.number("compress_rope_theta", 160000.0)

    def rope(parameters: Mapping[str, object], **top_level: object) -> Rope:
        return read_rope(config.with_values(rope_parameters=parameters, **top_level), head_dim, partial=True)

    def compressed_rope(parameters: Mapping[str, object]) -> Rope:
        found = rope(parameters, rope_theta=None)
        states_amplitude = "attention_factor" in {**scaling, **parameters}
        return found if states_amplitude else found._replace(amplitude=1.0)  # here YaRN leaves it alone

    if "main" in stated and "compress" in stated:  # as transformers saves them
        window = rope(stated.section("main").values, rope_scaling=None, rope_theta=None)
        return window, rope(stated.section("compress").values, rope_theta=None)
    window = rope({"rope_theta": stated.values.get("rope_theta")}, rope_scaling=None)
    compressed = compressed_rope({**stated.values, "rope_theta": compressed_theta})
    restated = config.section("compress_rope_parameters").values
    if restated and compressed_rope(restated) != compressed:
        raise config.conflict("compress_rope_parameters", "rope_parameters", stated.values)
    return window, compressed
