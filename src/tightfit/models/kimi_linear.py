"""Kimi Linear: delta attention with a decay for each channel in most layers, and MLA without RoPE in the rest.

Kimi K3's text model has this `model_type` too. Its settings add attention residuals, latent experts and output gates.
"""

from tightfit.checkpoint.config import Config
from tightfit.layers.attention_residual import AttentionResiduals
from tightfit.layers.interfaces import Block
from tightfit.layers.kimi_delta import KimiDeltaAttention
from tightfit.layers.mla import LatentAttention
from tightfit.layers.mlp import layer_module
from tightfit.layers.moe import ExpertLatent
from tightfit.layers.norm import RmsNorm
from tightfit.layers.rope import ignore_rope
from tightfit.models import deepseek_v3
from tightfit.models.decoder import DecoderLayer, DecoderModel, count_layers, transformer_layer
from tightfit.models.spellings import respell, with_setting

LINEAR = "linear_attention"
_DEFAULTS = deepseek_v3.DEFAULTS | {
    "max_position_embeddings": 1048576,
    "rms_norm_eps": 1e-5,
    "first_k_dense_replace": 1,
    "q_lora_rank": None,
    "moe_intermediate_size": 1024,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.446,
    "linear_num_heads": 32,
    "linear_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_SPELLINGS = {
    "max_position_embeddings": "model_max_length",
    "n_routed_experts": "num_experts",
    "n_shared_experts": "num_shared_experts",
    "num_experts_per_tok": "num_experts_per_token",
    "n_group": "num_expert_group",
    "norm_topk_prob": "moe_renormalize",
    "scoring_func": "moe_router_activation_func",
}
SECTION_KEYS = {
    "num_heads": "linear_num_heads",
    "head_dim": "linear_head_dim",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
}
"""The top-level spelling of each setting in `linear_attn_config`."""
_K3_SECTION_KEYS = {"gate_lower_bound": "linear_lower_bound", "use_full_rank_gate": "use_full_rank_gate"}
_MOE = "block_sparse_moe"


def build(config: Config) -> DecoderModel:
    config = respell(respell(config.with_defaults(**_DEFAULTS), **_SPELLINGS), n_routed_experts="num_local_experts")
    config = with_linear_section(config, SECTION_KEYS | _K3_SECTION_KEYS, other_type="full_attention", first_layer=1)
    config.require(mla_use_nope=True, use_grouped_topk=True)
    ignore_rope(config)
    layer_types = (LINEAR, "full_attention")
    if "attn_res_block_size" not in config:

        def layer(index: int) -> DecoderLayer:
            return transformer_layer(config, index, _attention(config, index), _mlp(config, index))

        return DecoderModel(config, layer, layer_types=layer_types)

    residuals = AttentionResiduals(config, group_layers=config.integer("attn_res_block_size"))

    def residual_layer(index: int) -> DecoderLayer:
        return DecoderLayer(*residuals.branches(index, _attention(config, index), _mlp(config, index)))

    return DecoderModel(config, residual_layer, layer_types=layer_types, carried_width=residuals.carried_width)


def _attention(config: Config, index: int) -> Block:
    layer_types = config.list_of("layer_types", str)
    is_linear = layer_types[index] == LINEAR if layer_types else index == 0 or index % 4
    if not is_linear:
        return LatentAttention(config, index, rope=False, output_gate=config.flag("mla_use_output_gate"))
    lower_bound = read_lower_bound(config)
    return KimiDeltaAttention(config, index, lower_bound=lower_bound, full_rank_gate=config.flag("use_full_rank_gate"))


def _mlp(config: Config, index: int) -> Block:
    latent = None
    if "routed_expert_hidden_size" in config:
        width = config.integer("routed_expert_hidden_size")
        norm = None
        if config.flag("latent_moe_use_norm"):
            norm = RmsNorm(layer_module(index, _MOE, "routed_expert_norm"), width, config.number("rms_norm_eps"))
        latent = ExpertLatent(width, projections=("routed_expert_down_proj", "routed_expert_up_proj"), norm=norm)
    return deepseek_v3.mlp(config, index, _MOE, latent=latent)


def read_lower_bound(config: Config) -> float:
    """Returns the least logarithm of a decay, or 0 if the config has none."""
    config.ignore("linear_lower_bound")
    bound = config.values.get("linear_lower_bound")
    if bound is not None and (type(bound) not in (int, float) or not -1e30 < bound < 0):
        raise config.unsupported("linear_lower_bound", "It must be a number below 0.")
    return float(bound or 0)


def with_linear_section(config: Config, keys: dict[str, str], *, other_type: str, first_layer: int) -> Config:
    """Returns a config that has the settings of `linear_attn_config` at its top level, under the names in `keys`.

    That section lists the layers of each type by numbers that start at `first_layer`.
    """
    section = config.section("linear_attn_config")
    for key, value in section.values.items():
        if key in keys and value is not None:
            config = with_setting(config, keys[key], value, source=f"linear_attn_config's {key}")
        elif key not in ("kda_layers", "full_attn_layers") and value is not None:
            raise section.unsupported(key, "This architecture has no such setting.")
    if "kda_layers" not in section:
        return config
    numbers = range(first_layer, first_layer + count_layers(config))
    linear_layers = section.list_of("kda_layers", int)
    if sorted(linear_layers + section.list_of("full_attn_layers", int)) != list(numbers):
        raise section.unsupported("kda_layers", f"With full_attn_layers, it must list {numbers[0]} to {numbers[-1]}.")
    layer_types = [LINEAR if number in linear_layers else other_type for number in numbers]
    return with_setting(config, "layer_types", layer_types, source="linear_attn_config")
