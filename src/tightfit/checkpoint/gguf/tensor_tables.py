"""The canonical name of each of GGUF's tensors, by family. Names within a layer leave out `blk.N.` and its like."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

_NONE: Mapping[str, str] = MappingProxyType({})

MODEL_MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
# `{moe}` stands for the family's name for its MoE block.
LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "{moe}.gate",
    "ffn_gate_exps": "{moe}.experts.gate_proj",
    "ffn_up_exps": "{moe}.experts.up_proj",
    "ffn_gate_up_exps": "{moe}.experts.gate_up_proj",
    "ffn_down_exps": "{moe}.experts.down_proj",
    "ffn_gate_shexp": "{moe}.shared_experts.gate_proj",
    "ffn_up_shexp": "{moe}.shared_experts.up_proj",
    "ffn_down_shexp": "{moe}.shared_experts.down_proj",
}
# Tensors that are no module's weight or bias. ollama leaves out the last part of some names.
LAYER_PARAMETERS = {
    "attn_sinks.weight": "self_attn.sinks",
    "attn_sinks": "self_attn.sinks",
    "exp_probs_b.bias": "{moe}.gate.e_score_correction_bias",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_dt": "linear_attn.dt_bias",
}
DELTA_NET_MODULES = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
SINGLE_EXPERT_MODULES = {"ffn_gate": "w1", "ffn_up": "w3", "ffn_down": "w2"}  # Mixtral's first files have no stacks


class FamilyNames(NamedTuple):
    """Where a family differs from the tables above."""

    modules: Mapping[str, str | None] = _NONE
    """None refuses a module."""
    parameters: Mapping[str, str] = _NONE
    model_modules: Mapping[str, str] = _NONE
    model_parameters: Mapping[str, str] = _NONE
    moe_block: str = "mlp"
    has_delta_net: bool = False
    """Whether its `linear_attention` layers have `DELTA_NET_MODULES`, some of whose names attention has too."""


_LATENT_ATTENTION = {
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    "attn_k_b": "self_attn.embed_q",  # MLX has the same halves of `kv_b_proj`, under these names
    "attn_v_b": "self_attn.unembed_out",
}
_GEMMA_NORMS = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_GATED_SHARED_EXPERT = {
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}

FAMILY_NAMES = {
    "deepseek_v3": FamilyNames(_LATENT_ATTENTION),
    "gemma2": FamilyNames(_GEMMA_NORMS),
    "gemma3_text": FamilyNames(_GEMMA_NORMS),
    "gemma4_text": FamilyNames(
        modules={
            **_GEMMA_NORMS,
            "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
            "post_ffw_norm_1": "post_feedforward_layernorm_1",
            "post_ffw_norm_2": "post_feedforward_layernorm_2",
            "ffn_gate_inp": "router.proj",
            "ffn_gate_exps": "experts.gate_proj",
            "ffn_up_exps": "experts.up_proj",
            "ffn_gate_up_exps": "experts.gate_up_proj",
            "ffn_down_exps": "experts.down_proj",
            "inp_gate": "per_layer_input_gate",
            "proj": "per_layer_projection",
            "post_norm": "post_per_layer_input_norm",
        },
        parameters={
            "layer_output_scale.weight": "layer_scalar",
            "ffn_gate_inp.scale": "router.scale",
            "ffn_down_exps.scale": "router.per_expert_scale",  # for NVFP4, times each expert's global scale
        },
        model_modules={
            "per_layer_token_embd": "model.embed_tokens_per_layer",
            "per_layer_model_proj": "model.per_layer_model_projection",
            "per_layer_proj_norm": "model.per_layer_projection_norm",
        },
    ),
    "gpt_oss": FamilyNames(
        {
            "attn_out": "self_attn.o_proj",  # ollama's name
            "ffn_gate_inp": "mlp.router",
            "ffn_gate_up_exps": None,  # writers differ on whether its rows alternate
        }
    ),
    "granitemoe": FamilyNames({"ffn_gate_inp": "block_sparse_moe.router.layer"}, moe_block="block_sparse_moe"),
    "minimax_m2": FamilyNames(
        parameters={"exp_probs_b.bias": "block_sparse_moe.e_score_correction_bias"}, moe_block="block_sparse_moe"
    ),
    "mixtral": FamilyNames(moe_block="block_sparse_moe"),
    "phi3": FamilyNames({"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}),
    "qwen3_5_text": FamilyNames(has_delta_net=True),
    "qwen3_5_moe_text": FamilyNames(_GATED_SHARED_EXPERT, has_delta_net=True),
}
"""By `model_type`."""
