"""Granite 4: Granite with Mamba-2 in most layers, and a shared MLP beside its experts, if it has any."""

from tightfit.checkpoint.config import Config
from tightfit.checkpoint.conventions import Conventions
from tightfit.layers.interfaces import Block
from tightfit.layers.mamba import Mamba2
from tightfit.layers.mlp import Mlp
from tightfit.layers.rope import ignore_rope
from tightfit.models import granite, granitemoe
from tightfit.models.decoder import DecoderModel, count_layers
from tightfit.models.spellings import read_step_limits, respell, with_current_layer_types

_MAMBA = "linear_attention"


def build(config: Config) -> DecoderModel:
    config = with_current_layer_types(respell(config, layer_types="layers_block_type"))
    config = config.with_defaults(**granite.DEFAULTS)
    layer_types = config.list_of("layer_types", str) or [_MAMBA] * count_layers(config)
    config.require(hidden_act="silu", normalization_function="rmsnorm", sliding_window=None)
    config.ignore("mamba_chunk_size")
    position_embedding = config.text("position_embedding_type", "nope")
    if position_embedding not in ("rope", "nope"):
        raise config.unsupported("position_embedding_type", "It must be rope or nope.")
    ignore_rope(config)  # unless an attention block reads it

    is_split = Conventions.of(config).split_projections
    projections = ("gate_proj", "up_proj", "down_proj") if is_split else ("input_linear", "output_linear")

    def mixer(index: int) -> Block:
        if layer_types[index] == _MAMBA:
            return _mamba(config, index)
        return granite.attention(config, index, rope=position_embedding == "rope")

    def mlp(index: int) -> Block:
        width = config.integer("shared_intermediate_size", 1024)
        shared = Mlp(config, index, "shared_mlp", width=width, projections=projections)
        has_experts = config.integer("num_local_experts", 8, least=0)
        return granitemoe.moe(config, index, shared_expert=shared) if has_experts else shared

    return granite.build_with_blocks(config, mixer, mlp, layer_types=(_MAMBA, "full_attention"))


def _mamba(config: Config, index: int) -> Mamba2:
    heads = config.integer("mamba_n_heads", 128)
    head_dim, remainder = divmod(config.integer("mamba_expand", 2) * config.integer("hidden_size"), heads)
    if remainder or config.values.get("mamba_d_head", "auto") not in ("auto", head_dim):
        raise config.unsupported("mamba_n_heads", "Times mamba_d_head, it must be mamba_expand times hidden_size.")
    return Mamba2(
        config,
        index,
        "mamba",
        heads=heads,
        head_dim=head_dim,
        groups=config.integer("mamba_n_groups", 1),
        state_dim=config.integer("mamba_d_state", 256),
        conv_kernel_size=config.integer("mamba_d_conv", 4),
        eps=config.number("rms_norm_eps"),
        bias=config.flag("mamba_proj_bias"),
        conv_bias=config.flag("mamba_conv_bias", default=True),
        step_limits=read_step_limits(config),
    )
