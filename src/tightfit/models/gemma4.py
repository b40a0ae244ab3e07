"""Gemma 4: Gemma 3 with larger heads in its full layers, and by size shared KV, per-layer inputs or experts."""

from tightfit.checkpoint.config import Config
from tightfit.layers.attention import is_full_attention
from tightfit.layers.embedding import TokenEmbedding
from tightfit.layers.interfaces import Carried
from tightfit.layers.mlp import Mlp, read_act_fn
from tightfit.layers.parallel_moe import parallel_moe_branch
from tightfit.layers.per_layer_input import PerLayerEmbedding
from tightfit.layers.residual import scale_hidden
from tightfit.layers.shared_kv_attention import SharedKV, SharedKVAttention
from tightfit.models import gemma2, gemma3
from tightfit.models.decoder import DecoderLayer, DecoderModel, count_layers, read_per_layer
from tightfit.models.spellings import respell, with_default_rope

_FULL = "full_attention"
_SLIDING = "sliding_attention"
_DEFAULTS = gemma2.DEFAULTS | {
    "vocab_size": 262144,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
}
_DEFAULT_ROPE: dict[str, object] = {
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    _SLIDING: {},
}


def build(config: Config) -> DecoderModel:
    config = with_default_rope(config.with_defaults(**_DEFAULTS), _DEFAULT_ROPE)
    config = respell(config, num_experts_per_tok="top_k_experts")
    if config.values.get("use_bidirectional_attention"):
        config.require(use_bidirectional_attention="vision")  # which concerns only an image's tokens
    layer_types = _layer_types(config)
    type_configs = _configs_by_type(config.with_values(layer_types=layer_types))
    num_layers = len(layer_types)
    first_borrower = num_layers - config.integer("num_kv_shared_layers", 0, least=0, most=num_layers - 1)
    act_fn = read_act_fn(config, "hidden_activation")
    borrowers_widen = config.flag("use_double_wide_mlp")
    has_experts = config.flag("enable_moe_block")

    input_width = config.integer("hidden_size_per_layer_input", 0, least=0)
    config.ignore("vocab_size_per_layer_input")  # which counts only if there are such inputs
    inputs = PerLayerEmbedding(config, layers=num_layers, width=input_width) if input_width else None
    shared = _shared_kv(type_configs, layer_types, first_borrower, first_column=num_layers * input_width)
    carried_width = num_layers * input_width + sum(kv.columns.width for kv in shared.values())

    def layer(index: int) -> DecoderLayer:
        kv = shared.get(layer_types[index])
        attention = SharedKVAttention(
            type_configs[layer_types[index]],
            index,
            values_from_keys=config.flag("attention_k_eq_v") and layer_types[index] == _FULL,
            shared=kv if kv and index >= kv.source else None,
        )
        widening = 2 if borrowers_widen and index >= first_borrower else 1
        mlp = Mlp(config, index, width=widening * config.integer("intermediate_size"), act_fn=act_fn)
        branches = [inputs.projection_branch()] if inputs and index == 0 else []
        branches.append(gemma2.attention_branch(config, index, attention, plus_one=False))
        if has_experts:
            branches.append(parallel_moe_branch(config, index, mlp, act_fn))
        else:
            branches.append(gemma2.mlp_branch(config, index, mlp, plus_one=False))
        if inputs:
            branches.append(inputs.input_branch(index, act_fn.kind))
        return DecoderLayer(*branches, scale_hidden(f"model.layers.{index}.layer_scalar"))

    return DecoderModel(
        type_configs[_FULL],
        layer,
        embedding=inputs or TokenEmbedding(config, scale=config.integer("hidden_size") ** 0.5),
        logit_cap=gemma2.read_cap(config, "final_logit_softcapping"),
        carried_width=carried_width,
    )


def _layer_types(config: Config) -> list[str]:
    """Returns each layer's type. The last layer always attends to the whole context."""
    listed = read_per_layer(config, "layer_types", [_FULL, _SLIDING])
    if listed and listed[-1] != _FULL:
        raise config.unsupported("layer_types", f"The last layer must be {_FULL}.")
    earlier_layers = range(count_layers(config) - 1)
    return [*(_FULL if is_full_attention(config, index, period=6) else _SLIDING for index in earlier_layers), _FULL]


def _configs_by_type(config: Config) -> dict[str, Config]:
    """Returns a config for each type of layer, with its own RoPE and the sizes of its own heads."""
    full_config, sliding_config = gemma3.split_by_layer_type(config)
    full_sizes = {"head_dim": config.integer("global_head_dim", 512)}
    full_kv_heads = config.integer("num_global_key_value_heads", config.integer("num_key_value_heads"))
    if config.flag("attention_k_eq_v"):
        full_sizes["num_key_value_heads"] = full_kv_heads
    sizes = _saved_head_sizes(config) if "per_layer_config" in config else {_FULL: full_sizes}
    return {
        _FULL: full_config.with_values(**sizes[_FULL]),
        _SLIDING: sliding_config.with_values(**sizes.get(_SLIDING, {})),
    }


def _saved_head_sizes(config: Config) -> dict[str, dict[str, int]]:
    """Returns the heads' sizes for each type of layer from `per_layer_config`, where transformers saves them."""
    section = config.section("per_layer_config")
    by_layer = {key.lstrip("0") or "0": section.section(key) for key in section.values}
    by_type: dict[str, dict[str, int]] = {}
    for index, layer_type in enumerate(config.list_of("layer_types", str)):
        stated = by_layer.pop(str(index), Config({}, config.name))
        sizes = {key: stated.integer(key) for key in ("head_dim", "num_key_value_heads") if key in stated}
        if len(sizes) < len(stated.values) or by_type.setdefault(layer_type, sizes) != sizes:
            raise config.unsupported("per_layer_config", "Only the heads' sizes may differ, and only by layer type.")
    if by_layer:
        raise config.unsupported("per_layer_config", "Each key must be a layer's number.")
    return by_type


def _shared_kv(
    type_configs: dict[str, Config], layer_types: list[str], first_borrower: int, *, first_column: int
) -> dict[str, SharedKV]:
    """Returns, by layer type, the keys and values that are borrowed: those of the type's last layer that has any."""
    shared = {}
    for layer_type in sorted(set(layer_types[first_borrower:])):
        config = type_configs[layer_type]
        sources = [index for index in range(first_borrower) if layer_types[index] == layer_type]
        if not sources:
            raise config.unsupported("num_kv_shared_layers", f"It leaves no {layer_type} layer to share with.")
        width = 2 * config.integer("num_key_value_heads") * config.integer("head_dim")
        shared[layer_type] = SharedKV(sources[-1], Carried(first_column, width))
        first_column += width
    return shared
