"""Writes the metadata of the architectures with grouped-query attention, and the parts that others share.

Only keys that llama.cpp reads for an architecture are written. A setting that has none is then refused by the check in
round_trip.py.
"""

from tightfit.checkpoint.gguf.architecture_rope import DEFAULT_THETA
from tightfit.checkpoint.gguf.common_settings import SIGMOID_GATING
from tightfit.jobs.quantize.gguf.rope_metadata import full_attention_rope
from tightfit.jobs.quantize.gguf.source_settings import Keys, SourceSettings
from tightfit.layers.rope import rope_settings
from tightfit.models.gemma3 import split_by_layer_type

_MULTIMODAL_AXES = 3
_ROPE_SECTIONS = 4  # the last is for no axis


def decoder(source: SourceSettings) -> Keys:
    """Returns the keys that every architecture has."""
    heads = source.attention
    experts = source.experts
    keys: Keys = {
        "block_count": len(source.layers) + source.mtp_layers,
        "nextn_predict_layers": source.mtp_layers or None,
        "context_length": min(source["max_position_embeddings"], source.decoder.max_context),
        "vocab_size": source.decoder.vocab_size,
        "embedding_length": source.decoder.hidden_size,
        "feed_forward_length": source.get("intermediate_size", experts.intermediate_size if experts else None),
        "attention.head_count": heads.queries,
        "attention.head_count_kv": heads.kv,
        "attention.key_length": heads.dim,
        "attention.value_length": heads.dim,
        "attention.layer_norm_rms_epsilon": float(source["rms_norm_eps"]),
    }
    if experts:
        keys |= {
            "expert_count": experts.count,
            "expert_used_count": experts.top_k,
            "expert_feed_forward_length": experts.intermediate_size,
        }
    return keys


def no_more_keys(source: SourceSettings) -> Keys:
    return {}


def mistral3(source: SourceSettings) -> Keys:
    rope = full_attention_rope(source)
    keys: Keys = {"attention.temperature_scale": source.attention.query_growth or None}
    if rope.text("rope_type") != "yarn":
        return keys
    keys["rope.scaling.yarn_beta_fast"] = rope.number("beta_fast", 32)
    keys["rope.scaling.yarn_beta_slow"] = rope.number("beta_slow", 1)
    if rope.values.get("mscale_all_dim") and source.attention.amplitude == 1:
        keys |= {"rope.scaling.yarn_log_multiplier": 1.0, "rope.scaling.attn_factor": None}
    return keys


def qwen2(source: SourceSettings) -> Keys:
    _require_heads_as_wide_as_hidden(source)
    return {}


def olmoe(source: SourceSettings) -> Keys:
    _require_heads_as_wide_as_hidden(source)
    source.require(num_key_value_heads=source.attention.queries)
    return {}


def minimax_m2(source: SourceSettings) -> Keys:
    return {"expert_gating_func": SIGMOID_GATING}


def granite(source: SourceSettings) -> Keys:
    return {
        "attention.scale": float(source["attention_multiplier"]),
        "embedding_scale": float(source["embedding_multiplier"]),
        "residual_scale": float(source["residual_multiplier"]),
        "logit_scale": float(source["logits_scaling"]),
        "deepstack_mapping": source.stated_keys.get("deepstack_mapping"),
    }


def qwen3_vl(source: SourceSettings) -> Keys:
    """The text model states what its vision encoder's file needs of it."""
    deepstack = source.checkpoint.config.section("vision_config").list_of("deepstack_visual_indexes", int)
    return {
        "rope.dimension_sections": rope_sections(source),
        "n_deepstack_layers": source.stated_keys.get("n_deepstack_layers", len(deepstack)),
    }


def phi3(source: SourceSettings) -> Keys:
    _require_heads_as_wide_as_hidden(source)
    return {"attention.sliding_window": max(source.windows), "rope.scaling.type": None}


def gpt_oss(source: SourceSettings) -> Keys:
    keys = _sliding_windows(source, period=2)
    rope = full_attention_rope(source)
    if rope.text("rope_type") == "yarn":
        keys["rope.scaling.yarn_truncate"] = rope.flag("truncate", default=True)
    return keys


def glm4_moe(source: SourceSettings) -> Keys:
    return grouped_experts(source) | {"rope.dimension_sections": source.stated_keys.get("rope.dimension_sections")}


def gemma2(source: SourceSettings) -> Keys:
    return _sliding_windows(source, period=2) | {
        "attn_logit_softcapping": source.attention.softcap or None,
        "final_logit_softcapping": source.decoder.logit_cap or None,
    }


def gemma3(source: SourceSettings) -> Keys:
    return _sliding_windows(source, period=6) | {"rope.freq_base_swa": _sliding_theta(source)}


def gemma4(source: SourceSettings) -> Keys:
    is_sliding = [window > 0 for window in source.windows]
    sliding = next((heads for heads in source.heads if heads and heads.window), source.attention)
    shared_layers = source["num_kv_shared_layers"]
    first_borrower = len(source.layers) - shared_layers
    if first_borrower < 2 or (shared_layers and is_sliding[first_borrower - 2 : first_borrower] != [True, False]):
        raise source.inexpressible(
            "num_kv_shared_layers", "The last two layers with keys of their own must be a sliding one and a full one."
        )
    widths = [layer.linears["down"][0].columns for layer in source.layers]
    return {
        "feed_forward_length": _one_or_each(widths),
        "attention.head_count_kv": _one_or_each(source.kv_head_counts),
        "attention.sliding_window": source["sliding_window"],
        "attention.sliding_window_pattern": is_sliding,
        "attention.shared_kv_layers": shared_layers,
        "attention.key_length_swa": sliding.dim,
        "attention.value_length_swa": sliding.dim,
        "rope.dimension_count_swa": sliding.dim,
        "rope.freq_base_swa": _sliding_theta(source),
        "embedding_length_per_layer_input": source["hidden_size_per_layer_input"],
        "final_logit_softcapping": source.decoder.logit_cap or None,
    }


def grouped_experts(source: SourceSettings, *, gating: int = SIGMOID_GATING) -> Keys:
    """Returns the keys of DeepSeek-V3's MoE."""
    if source.experts is None:
        raise source.inexpressible("first_k_dense_replace", "It needs a layer with experts.")
    groups = source.get("n_group", 1)
    used_groups = source.get("topk_group", groups)
    if used_groups == groups:  # which limits nothing, and which llama.cpp accepts only for one group
        groups = used_groups = 1
    return {
        "leading_dense_block_count": next(index for index, layer in enumerate(source.layers) if layer.experts),
        "expert_shared_count": source.get("n_shared_experts", 1),
        "expert_group_count": groups,
        "expert_group_used_count": used_groups,
        "expert_gating_func": gating,
        "expert_weights_scale": float(source["routed_scaling_factor"]),
        "expert_weights_norm": source["norm_topk_prob"],
    }


def rope_sections(source: SourceSettings) -> list[int]:
    """Returns how multimodal RoPE divides its pairs among time, height and width. By default they take turns."""
    pairs = len(source.attention.frequencies)
    default = [len(range(axis, pairs, _MULTIMODAL_AXES)) for axis in range(_MULTIMODAL_AXES)]
    sections = source.stated_keys.get("rope.dimension_sections")
    sections = sections or full_attention_rope(source).list_of("mrope_section", int) or default
    return [*sections, *[0] * _ROPE_SECTIONS][:_ROPE_SECTIONS]


def _require_heads_as_wide_as_hidden(source: SourceSettings) -> None:
    if source.attention.outputs != source.decoder.hidden_size:
        raise source.inexpressible("head_dim", "It must be hidden_size divided by num_attention_heads.")


def _sliding_windows(source: SourceSettings, *, period: int) -> Keys:
    """Returns the window, and the layers that have it unless they are all but the last of every `period`."""
    is_sliding = [window > 0 for window in source.windows]
    is_usual = is_sliding == [(layer + 1) % period != 0 for layer in range(len(is_sliding))]
    return {
        "attention.sliding_window": source["sliding_window"],
        "attention.sliding_window_pattern": None if is_usual else is_sliding,
    }


def _sliding_theta(source: SourceSettings) -> float:
    stated = source.checkpoint.config.text_model()
    _, sliding = split_by_layer_type(stated.with_defaults(max_position_embeddings=source["max_position_embeddings"]))
    return rope_settings(sliding).number("rope_theta", DEFAULT_THETA)


def _one_or_each(values: list[int]) -> int | list[int]:
    return values[0] if len(set(values)) == 1 else values
