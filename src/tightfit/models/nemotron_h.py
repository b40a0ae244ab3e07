"""Nemotron-H and Nemotron 3: each layer is one block, of Mamba-2, attention without RoPE, an MLP or an MoE."""

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.layers.attention import Attention
from tightfit.layers.interfaces import Block
from tightfit.layers.mamba import Mamba2
from tightfit.layers.mlp import Mlp, read_act_fn
from tightfit.layers.moe import ExpertLatent, MoeBlock
from tightfit.layers.residual import pre_norm
from tightfit.layers.rope import ignore_rope
from tightfit.models import deepseek_v3
from tightfit.models.decoder import DecoderLayer, DecoderModel, hidden_norm
from tightfit.models.spellings import read_step_limits, respell, with_current_layer_types, with_setting

_DEFAULTS = {
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "mlp_hidden_act": "relu2",
    "num_experts_per_tok": 2,
    "routed_scaling_factor": 1.0,
}
_SPELLINGS = {
    "layer_types": "layers_block_type",
    "rms_norm_eps": "layer_norm_epsilon",
    "head_dim": "attention_head_dim",
    "n_groups": "mamba_n_groups",
    "conv_kernel": "mamba_d_conv",
    "use_conv_bias": "mamba_conv_bias",
    "time_step_limit": "mamba_dt_limit",
}
_TYPE_OF_LETTER = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}
_PROJECTIONS = ("up_proj", "down_proj")  # there is no gate


def build(config: Config) -> DecoderModel:
    config = _with_layer_types(respell(config.with_defaults(**_DEFAULTS), **_SPELLINGS))
    config.require(mamba_hidden_act="silu", sliding_window=None)
    config.ignore("chunk_size", "mamba_chunk_size", "rescale_prenorm_residual", "moe_shared_expert_overlap")
    ignore_rope(config)
    act_fn = read_act_fn(config, "mlp_hidden_act", gated=False)

    def mixer(index: int) -> Block:
        match config.list_of("layer_types", str)[index]:
            case "linear_attention":
                return _mamba(config, index)
            case "full_attention":
                return Attention(config, index, "mixer", rope=False)
            case "moe":
                return _moe(config, index, act_fn)
        return Mlp(config, index, "mixer", bias=config.flag("mlp_bias"), projections=_PROJECTIONS, act_fn=act_fn)

    def layer(index: int) -> DecoderLayer:
        return DecoderLayer(pre_norm(hidden_norm(config, f"layers.{index}.norm"), mixer(index)))

    return DecoderModel(config, layer, layer_types=list(_TYPE_OF_LETTER.values()))


def _with_layer_types(config: Config) -> Config:
    """Returns a config that lists its layers' types and counts them. Older ones have a letter for each layer."""
    config = with_current_layer_types(config)
    key = "hybrid_override_pattern"
    if key in config or "layer_types" not in config:
        letters = config.text(key)
        if not letters or not set(letters) <= _TYPE_OF_LETTER.keys():
            raise config.unsupported(key, f"Each letter must be one of {''.join(_TYPE_OF_LETTER)}.")
        config = with_setting(config, "layer_types", [_TYPE_OF_LETTER[letter] for letter in letters], source=key)
    return config.with_defaults(num_hidden_layers=len(config.list_of("layer_types", str)))


def _mamba(config: Config, index: int) -> Mamba2:
    return Mamba2(
        config,
        index,
        "mixer",
        heads=config.integer("mamba_num_heads", 128),
        head_dim=config.integer("mamba_head_dim", 64),
        groups=config.integer("n_groups", 8),
        state_dim=config.integer("ssm_state_size", 128),
        conv_kernel_size=config.integer("conv_kernel", 4),
        eps=config.number("rms_norm_eps"),
        bias=config.flag("use_bias"),
        conv_bias=config.flag("use_conv_bias", default=True),
        step_limits=read_step_limits(config),
    )


def _moe(config: Config, index: int, act_fn: ops.Gate) -> MoeBlock:
    num_experts = config.integer("n_routed_experts", 8)
    shared_width = config.integer("moe_shared_expert_intermediate_size", 7688)
    shared = Mlp(config, index, "mixer.shared_experts", width=shared_width, projections=_PROJECTIONS, act_fn=act_fn)
    latent = None
    if "moe_latent_size" in config:
        latent = ExpertLatent(config.integer("moe_latent_size"), projections=("fc1_latent_proj", "fc2_latent_proj"))
    return MoeBlock(
        config,
        index,
        "mixer",
        num_experts=num_experts,
        width=config.integer("moe_intermediate_size", 7688),
        router=deepseek_v3.grouped_router(config, num_experts, ops.Scoring.sigmoid),
        correction_bias="gate.e_score_correction_bias",
        latent=latent,
        act_fn=act_fn,
        shared_expert=shared,
    )
