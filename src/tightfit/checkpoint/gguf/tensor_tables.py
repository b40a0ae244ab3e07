"""The canonical name of each of GGUF's tensors, by family. Names within a layer leave out `blk.N.` and its like."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

_NONE: Mapping[str, str] = MappingProxyType({})

MODEL_MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
# `{moe}` stands for the family's name for its MoE block, and `{ngrams}` for the module of Qwen4's n-gram table.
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
_INDEXER = {
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
}
_KIMI_DELTA_ATTENTION = {
    **{f"ssm_conv1d_{part}": f"self_attn.{part}_conv1d" for part in "qkv"},
    **{f"ssm_{part}": f"self_attn.{part}_proj" for part in ("f_a", "f_b", "g_a", "g_b")},
    "ssm_beta": "self_attn.b_proj",
    "ssm_norm": "self_attn.o_norm",
}
_KIMI_DELTA_PARAMETERS = {"ssm_a": "self_attn.A_log", "ssm_dt.bias": "self_attn.dt_bias"}
_MIXING_PARTS = ("fn", "base", "scale")
_HYPER_CONNECTIONS = {
    f"hc_{block}_{part}.weight": f"hc_{block}_{part}" for block in ("attn", "ffn") for part in _MIXING_PARTS
}
_GATED_RESIDUAL = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}


def _mamba_modules(block: str) -> dict[str, str]:
    names = {"ssm_in": "in_proj", "ssm_conv1d": "conv1d", "ssm_norm": "norm", "ssm_out": "out_proj"}
    return {stored: f"{block}.{name}" for stored, name in names.items()}


def _mamba_parameters(block: str) -> dict[str, str]:
    return {"ssm_a": f"{block}.A_log", "ssm_d": f"{block}.D", "ssm_dt.bias": f"{block}.dt_bias"}


def _compressor(stored: str, module: str) -> dict[str, str]:
    return {f"{stored}_kv": f"{module}.wkv", f"{stored}_gate": f"{module}.wgate", f"{stored}_norm": f"{module}.norm"}


def _gated_residual(stored: str, module: str) -> dict[str, str]:
    return {f"{stored}_{part}": f"{module}.{name}" for part, name in _GATED_RESIDUAL.items()}


FAMILY_NAMES = {
    "deepseek_v3": FamilyNames(_LATENT_ATTENTION),
    "deepseek_v32": FamilyNames(_LATENT_ATTENTION | _INDEXER),
    "deepseek_v4": FamilyNames(
        modules={
            "attn_norm": "attn_norm",
            "attn_q_a": "attn.wq_a",
            "attn_q_a_norm": "attn.q_norm",
            "attn_q_b": "attn.wq_b",
            "attn_kv": "attn.wkv",
            "attn_kv_a_norm": "attn.kv_norm",
            "attn_output_a": "attn.wo_a",
            "attn_output_b": "attn.wo_b",
            **_compressor("attn_compressor", "attn.compressor"),
            **_compressor("indexer_compressor", "attn.indexer.compressor"),
            "indexer.attn_q_b": "attn.indexer.wq_b",
            "indexer.proj": "attn.indexer.weights_proj",
            "ffn_norm": "ffn_norm",
            "ffn_gate_shexp": "ffn.shared_experts.w1",
            "ffn_up_shexp": "ffn.shared_experts.w3",
            "ffn_down_shexp": "ffn.shared_experts.w2",
        },
        parameters={
            **_HYPER_CONNECTIONS,
            "attn_sinks.weight": "attn.attn_sink",
            "attn_compressor_ape.weight": "attn.compressor.ape",
            "indexer_compressor_ape.weight": "attn.indexer.compressor.ape",
            "exp_probs_b.bias": "ffn.gate.bias",
            "ffn_gate_tid2eid.weight": "ffn.gate.tid2eid",
        },
        model_parameters={f"output_hc_{part}.weight": f"model.hc_head_{part}" for part in _MIXING_PARTS},
        moe_block="ffn",
    ),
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
    "glm5_next_text": FamilyNames(
        modules=_LATENT_ATTENTION | _INDEXER | _KIMI_DELTA_ATTENTION,
        parameters={
            **_KIMI_DELTA_PARAMETERS,
            **_HYPER_CONNECTIONS,
            "indexer_compressor_gate.weight": "self_attn.indexer.index_kpool_compress_gate",
            "indexer_compressor_ape.weight": "self_attn.indexer.index_kpool_compress_ape",
        },
    ),
    "glm_moe_dsa": FamilyNames(_LATENT_ATTENTION | _INDEXER),
    "gpt_oss": FamilyNames(
        {
            "attn_out": "self_attn.o_proj",  # ollama's name
            "ffn_gate_inp": "mlp.router",
            "ffn_gate_up_exps": None,  # writers differ on whether its rows alternate
        }
    ),
    "granitemoe": FamilyNames({"ffn_gate_inp": "block_sparse_moe.router.layer"}, moe_block="block_sparse_moe"),
    "granitemoehybrid": FamilyNames(
        modules={
            **_mamba_modules("mamba"),
            **{f"ffn_{part}": f"shared_mlp.{part}_proj" for part in ("gate", "up", "down")},
            **{f"ffn_{part}_shexp": f"shared_mlp.{part}_proj" for part in ("gate", "up", "down")},
            "ffn_gate_inp": "block_sparse_moe.router.layer",
        },
        parameters=_mamba_parameters("mamba"),
        moe_block="block_sparse_moe",
    ),
    "kimi_linear": FamilyNames(
        modules={
            **_LATENT_ATTENTION,
            **_KIMI_DELTA_ATTENTION,
            # The rest are Kimi K3's.
            "attn_gate": "self_attn.g_proj",
            "ssm_g": "self_attn.g_proj",
            "attn_res_score": "self_attention_res_proj",
            "ffn_res_score": "mlp_res_proj",
            "ffn_routed_down": "{moe}.routed_expert_down_proj",
            "ffn_routed_up": "{moe}.routed_expert_up_proj",
            "ffn_routed_norm": "{moe}.routed_expert_norm",
        },
        parameters=_KIMI_DELTA_PARAMETERS,
        model_modules={"output_res_score": "model.output_attn_res_proj"},
        moe_block="block_sparse_moe",
    ),
    "minimax_m2": FamilyNames(
        parameters={"exp_probs_b.bias": "block_sparse_moe.e_score_correction_bias"}, moe_block="block_sparse_moe"
    ),
    "mistral4": FamilyNames(_LATENT_ATTENTION),
    "mixtral": FamilyNames(moe_block="block_sparse_moe"),
    "nemotron_h": FamilyNames(
        modules={
            **_mamba_modules("mixer"),
            **{f"attn_{part}": f"mixer.{part}_proj" for part in "qkv"},
            "attn_norm": "norm",
            "attn_output": "mixer.o_proj",
            "ffn_up": "mixer.up_proj",
            "ffn_down": "mixer.down_proj",
            "ffn_latent_down": "mixer.fc1_latent_proj",
            "ffn_latent_up": "mixer.fc2_latent_proj",
        },
        parameters=_mamba_parameters("mixer"),
        moe_block="mixer",
    ),
    "phi3": FamilyNames({"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}),
    "qwen3_5_text": FamilyNames(has_delta_net=True),
    "qwen3_5_moe_text": FamilyNames(_GATED_SHARED_EXPERT, has_delta_net=True),
    "qwen3_next": FamilyNames(
        {**_GATED_SHARED_EXPERT, "ssm_in": "linear_attn.in_proj_qkvz", "ssm_ba": "linear_attn.in_proj_ba"},
        has_delta_net=True,
    ),
    "qwen4_exp_text": FamilyNames(
        modules={
            **_GATED_SHARED_EXPERT,
            **_gated_residual("hc_attn", "attn_hyper_connection"),
            **_gated_residual("hc_ffn", "mlp_hyper_connection"),
            "hc_attn_inject": "attn_hyper_connection.block_inject_weight",
            "hc_ffn_inject": "mlp_hyper_connection.block_inject_weight",
            **{f"indexer.{part}_proj": f"self_attn.indexer.{part}_proj" for part in "qk"},
            **{f"indexer.{part}_norm": f"self_attn.indexer.{part}_layernorm" for part in "qk"},
            **{f"ple_{part}": f"ple.{part}_proj" for part in ("key", "value")},
            **{f"ple_{part}": f"ple.{part}" for part in ("norm_key", "norm_query", "norm_conv", "conv1d")},
        },
        model_modules={
            **_gated_residual("output_hc", "model.hyper_connection_mixer"),
            "per_layer_token_embd": "{ngrams}.ngram_embedding",
        },
        has_delta_net=True,
    ),
}
"""By `model_type`."""


def family_names(model_type: str) -> FamilyNames:
    """Returns all of a family's names: the common tables, with its own differences applied."""
    family = FAMILY_NAMES.get(model_type, FamilyNames())
    return family._replace(
        modules={**LAYER_MODULES, **family.modules},
        parameters={**LAYER_PARAMETERS, **family.parameters},
        model_modules={**MODEL_MODULES, **family.model_modules},
    )
