"""Writes the metadata of the architectures whose heads share one latent: DeepSeek's, and those built on them."""

from tightfit.checkpoint.gguf.architecture_rope import DEFAULT_THETA, LOG_MULTIPLIER_UNIT
from tightfit.checkpoint.gguf.common_settings import SOFTMAX_GATING, SQRT_SOFTPLUS_GATING
from tightfit.jobs.quantize.gguf.rope_metadata import full_attention_rope
from tightfit.jobs.quantize.gguf.source_settings import Keys, SourceSettings
from tightfit.jobs.quantize.gguf.transformer_keys import grouped_experts
from tightfit.kv.state_specs import EntriesSpec

_RESIDUAL_STREAMS = 4
_SMALLEST_HADAMARD = 64


def deepseek2(source: SourceSettings) -> Keys:
    return _with_shared_expert(source) | latent_attention(source) | _yarn_mscale(source, may_be_any=True)


def deepseek32(source: SourceSettings) -> Keys:
    return _with_shared_expert(source) | latent_attention(source) | _yarn_mscale(source) | indexer(source)


def glm_dsa(source: SourceSettings) -> Keys:
    return deepseek32(source) | {"attention.indexer.types": ["index_keys" in layer.states for layer in source.layers]}


def mistral4(source: SourceSettings) -> Keys:
    heads = source.attention
    return {
        **_with_shared_expert(source),
        **latent_attention(source),
        **_yarn_mscale(source),
        "expert_gating_func": SOFTMAX_GATING,
        "attention.temperature_scale": heads.query_growth or None,
        "attention.temperature_length": heads.growth_period or None,
    }


def deepseek4(source: SourceSettings) -> Keys:
    entries = (layer.states.get("entries") for layer in source.layers)
    ropes = source.config.section("rope_parameters")
    if "compress" in ropes:
        theta = ropes.section("main").number("rope_theta", DEFAULT_THETA)
        compressed_theta = ropes.section("compress").number("rope_theta", DEFAULT_THETA)
    else:
        theta = ropes.number("rope_theta", source.get("rope_theta", DEFAULT_THETA))
        compressed_theta = float(source["compress_rope_theta"])
    return {
        **indexer(source),
        **hyper_connections(source),
        **swiglu_clamps(source),
        "embedding_length_out": source["hc_mult"] * source.decoder.hidden_size,
        "rope.freq_base": theta,
        "attention.q_lora_rank": source["q_lora_rank"],
        "attention.output_group_count": source["o_groups"],
        "attention.output_lora_rank": source["o_lora_rank"],
        "attention.sliding_window": source["sliding_window"],
        "attention.compress_ratios": [spec.entries.ratio if isinstance(spec, EntriesSpec) else 0 for spec in entries],
        "attention.compress_rope_freq_base": compressed_theta,
        "hash_layer_count": len(source.decoder.embedding.tables),
        "expert_shared_count": 1,
        "expert_gating_func": SQRT_SOFTPLUS_GATING,
        "expert_weights_scale": float(source["routed_scaling_factor"]),
        "expert_weights_norm": source["norm_topk_prob"],
    }


def latent_attention(source: SourceSettings) -> Keys:
    """Returns MLA's sizes. The latent is the one KV head, and the real heads have keys of their own."""
    return {
        "attention.q_lora_rank": source.get("q_lora_rank", 0),
        "attention.kv_lora_rank": source["kv_lora_rank"],
        "attention.value_length": source["kv_lora_rank"],
        "attention.key_length_mla": source["qk_nope_head_dim"] + source["qk_rope_head_dim"],
        "attention.value_length_mla": source["v_head_dim"],
        "rope.dimension_count": source["qk_rope_head_dim"],
    }


def indexer(source: SourceSettings, *, is_rotated: bool = True) -> Keys:
    """Returns an indexer's sizes. If it `is_rotated`, llama.cpp multiplies its keys by a Hadamard matrix."""
    head_dim = source["index_head_dim"]
    if is_rotated and (head_dim < _SMALLEST_HADAMARD or head_dim.bit_count() != 1):
        raise source.inexpressible("index_head_dim", f"It must be a power of two from {_SMALLEST_HADAMARD} up.")
    return {
        "attention.indexer.head_count": source["index_n_heads"],
        "attention.indexer.key_length": head_dim,
        "attention.indexer.top_k": source["index_topk"],
    }


def hyper_connections(source: SourceSettings) -> Keys:
    source.require(hc_mult=_RESIDUAL_STREAMS)
    return {
        "hyper_connection.count": source["hc_mult"],
        "hyper_connection.sinkhorn_iterations": source["hc_sinkhorn_iters"],
        "hyper_connection.epsilon": float(source["hc_eps"]),
    }


def swiglu_clamps(source: SourceSettings) -> Keys:
    limits = [float(source["swiglu_limit"])] * len(source.layers)
    return {"swiglu_clamp_exp": limits, "swiglu_clamp_shexp": limits}


def _with_shared_expert(source: SourceSettings) -> Keys:
    keys = grouped_experts(source)
    if not keys["expert_shared_count"]:
        raise source.inexpressible("n_shared_experts", "It needs a shared expert.")
    return keys


def _yarn_mscale(source: SourceSettings, *, may_be_any: bool = False) -> Keys:
    """Returns YaRN's one coefficient for MLA. Except in `deepseek2`, llama.cpp takes `mscale` to be 1."""
    rope = full_attention_rope(source)
    if rope.text("rope_type") != "yarn":
        return {}
    mscale = rope.values.get("mscale_all_dim")
    if not mscale or (mscale != 1 and not may_be_any):
        needed = "equal and above 0" if may_be_any else "1"
        key = "rope_scaling" if source.get("rope_scaling") else "rope_parameters"
        raise source.inexpressible(key, f"YaRN's mscale and mscale_all_dim must be {needed}.")
    return {"rope.scaling.yarn_log_multiplier": mscale * LOG_MULTIPLIER_UNIT}
