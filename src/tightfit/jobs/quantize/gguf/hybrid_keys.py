"""Writes the metadata of the architectures that have recurrent layers."""

import math

import numpy as np

from tightfit.checkpoint.gguf.tensor_names import HASH_CONSTANTS
from tightfit.jobs.quantize.gguf import latent_keys
from tightfit.jobs.quantize.gguf.source_settings import Keys, SourceSettings, is_recurrent
from tightfit.jobs.quantize.gguf.transformer_keys import granite, grouped_experts, rope_sections
from tightfit.memory.layer_needs import BlockNeeds
from tightfit.models.spellings import read_step_limits

_INDEXER_NORM_EPS = 1e-6


def qwen3_next(source: SourceSettings) -> Keys:
    source.require(linear_value_head_dim=source["linear_key_head_dim"])
    recurrent = [is_recurrent(layer) for layer in source.layers]
    return {
        "ssm.conv_kernel": source["linear_conv_kernel_dim"],
        "ssm.state_size": source["linear_key_head_dim"],
        "ssm.group_count": source["linear_num_key_heads"],
        "ssm.time_step_rank": source["linear_num_value_heads"],
        "ssm.inner_size": source["linear_num_value_heads"] * source["linear_value_head_dim"],
        "attention.recurrent_layers": recurrent + [False] * source.mtp_layers,
        "full_attention_interval": recurrent.index(False) + 1,  # all that earlier releases of llama.cpp read
        "expert_shared_feed_forward_length": source["shared_expert_intermediate_size"] if source.experts else None,
    }


def qwen3_5(source: SourceSettings) -> Keys:
    return qwen3_next(source) | {"rope.dimension_sections": rope_sections(source)}


def qwen4_exp(source: SourceSettings) -> Keys:
    _require_whole_groups(source, ratio_key="indexer_compress_ratio", top_key="indexer_budget")
    ratio = source["indexer_compress_ratio"]
    return {
        **qwen3_5(source),
        **_ngram_table(source),
        "hyper_connection.count": source["hc_count"],
        "hyper_connection.low_rank": source["hc_lowrank"],
        "attention.indexer.head_count": source["indexer_n_heads"],
        "attention.indexer.key_length": source["indexer_head_dim"],
        "attention.indexer.top_k": source["indexer_budget"],
        "attention.compress_ratios": [ratio if heads else 0 for heads in source.heads],
    }


def granite_hybrid(source: SourceSettings) -> Keys:
    _require_unlimited_steps(source)
    shared_width_key = "expert_shared_feed_forward_length" if source.experts else "feed_forward_length"
    return granite(source) | {
        shared_width_key: source["shared_intermediate_size"],
        "attention.head_count_kv": source.kv_head_counts,
        "rope.scaling.finetuned": bool(source.attention.frequencies),  # for Granite, this says that it has RoPE
        "ssm.conv_kernel": source["mamba_d_conv"],
        "ssm.state_size": source["mamba_d_state"],
        "ssm.group_count": source["mamba_n_groups"],
        "ssm.time_step_rank": source["mamba_n_heads"],
        "ssm.inner_size": source["mamba_expand"] * source.decoder.hidden_size,
    }


def nemotron_h(source: SourceSettings) -> Keys:
    _require_unlimited_steps(source)
    keys: Keys = {
        "feed_forward_length": [_mlp_width(layer) for layer in source.layers],
        "attention.head_count_kv": source.kv_head_counts,
        "attention.layer_norm_epsilon": float(source["rms_norm_eps"]),
        "rope.scaling.finetuned": False,
        "ssm.conv_kernel": source["conv_kernel"],
        "ssm.state_size": source["ssm_state_size"],
        "ssm.group_count": source["n_groups"],
        "ssm.time_step_rank": source["mamba_num_heads"],
        "ssm.inner_size": source["mamba_num_heads"] * source["mamba_head_dim"],
    }
    if source.experts is None:
        return keys
    if "mlp" in source["layer_types"]:
        raise source.inexpressible("layer_types", "It supports dense MLPs or experts, but not both.")
    return {
        **keys,
        **grouped_experts(source),
        "leading_dense_block_count": None,
        "expert_shared_feed_forward_length": source["moe_shared_expert_intermediate_size"],
        "moe_latent_size": source.get("moe_latent_size"),
    }


def kimi_linear(source: SourceSettings) -> Keys:
    source.require(norm_topk_prob=True)
    for key in ("q_lora_rank", "linear_lower_bound"):
        if source.get(key):
            raise source.inexpressible(key)
    return _kimi_delta_attention(source)


def kimi_k3(source: SourceSettings) -> Keys:
    source.require(use_full_rank_gate=True)
    return _kimi_delta_attention(source) | {
        "expert_latent_length": source.get("routed_expert_hidden_size"),
        "attn_res.block_size": source["attn_res_block_size"],
        "activation.situ_beta": float(source.get("activation_situ_beta", 1)),
        "activation.situ_linear_beta": float(source.get("activation_situ_linear_beta", 1)),
    }


def glm5_next(source: SourceSettings) -> Keys:
    _require_whole_groups(source, ratio_key="index_kpool", top_key="index_topk")
    if not source.get("linear_lower_bound"):
        raise source.inexpressible("linear_lower_bound", "It needs a bound.")
    return {
        **_kimi_delta_attention(source),
        **latent_keys.indexer(source, is_rotated=False),
        **latent_keys.hyper_connections(source),
        **latent_keys.swiglu_clamps(source),
        "attention.layer_norm_epsilon": _INDEXER_NORM_EPS,
        "attention.indexer.kpool": source["index_kpool"],
        "attention.indexer.kpool_select_tail": source["index_kpool_always_select_tail"],
    }


def _kimi_delta_attention(source: SourceSettings) -> Keys:
    """Returns the keys of a model with Kimi Delta Attention, MLA and DeepSeek-V3's MoE."""
    source.require(linear_num_heads=source.attention.queries)
    return {
        **grouped_experts(source),
        **latent_keys.latent_attention(source),
        "attention.head_count_kv": source.kv_head_counts,
        "ssm.conv_kernel": source["linear_conv_kernel_dim"],
        "kda.head_dim": source["linear_head_dim"],
        "kda.gate_lower_bound": float(source.get("linear_lower_bound", 0)) or None,
    }


def _ngram_table(source: SourceSettings) -> Keys:
    """Returns the keys of Qwen4's n-gram embedding, whose hash constants are tensors in the original."""
    layers = [number - 1 for number in sorted(set(source["ple_layer_ids"]))]
    if not layers:
        return {}
    if len(layers) > 1 or not is_recurrent(source.layers[layers[0]]):
        raise source.inexpressible("ple_layer_ids", "It supports n-grams in one layer, of linear attention.")
    (layer,) = layers
    table = source.decoder.embedding.tables[f"{layer}.rows"]
    source.require(ple_embed_dim=source.decoder.hidden_size)
    keys: Keys = {
        "ple.layers": layers,
        "ple.ngram_size": source["ngram_size"],
        "ple.heads_per_ngram": source["heads_per_ngram"],
        "ple.conv_kernel": source["ple_conv_kernel_size"],
        "ple.eos_token_id": source.config.list_of("eos_token_id", int)[0],
        "ple.image_token_id": source.stated_keys.get(
            "ple.image_token_id", source.checkpoint.config.values.get("image_token_id")
        ),
        "embedding_length_per_layer_input": table.columns,
    }
    for key, name in HASH_CONSTANTS.items():
        keys[f"ple.{key}"] = np.array(source.read_integers(f"{layer}.{name}"), np.int64).view(np.uint64)
    return keys


def _mlp_width(layer: BlockNeeds) -> int:
    if layer.experts:
        return layer.experts.intermediate_size
    return layer.linears["down"][0].columns if "down" in layer.linears else 0


def _require_whole_groups(source: SourceSettings, *, ratio_key: str, top_key: str) -> None:
    if source[ratio_key] == 1 or source[top_key] % source[ratio_key]:
        raise source.inexpressible(ratio_key, f"It must be above 1, and divide {top_key}.")


def _require_unlimited_steps(source: SourceSettings) -> None:
    if not any(map(is_recurrent, source.layers)):
        raise source.inexpressible("layer_types", "It needs a Mamba layer.")
    if read_step_limits(source.config) != (0, math.inf):
        raise source.inexpressible("time_step_limit")
