"""Reads the settings of GGUF's architectures with several residual streams: DeepSeek-V4, GLM-5.3-Flash and Qwen4."""

from itertools import count

from tightfit.checkpoint.config import Config
from tightfit.checkpoint.conventions import CONVENTIONS_KEY
from tightfit.checkpoint.gguf import hybrid_settings, latent_settings
from tightfit.checkpoint.gguf.common_settings import (
    SIGMOID_GATING,
    SQRT_SOFTPLUS_GATING,
    Settings,
    count_layers,
    decoder,
    sigmoid_experts,
)
from tightfit.checkpoint.gguf.model_files import GgufModel
from tightfit.errors import CheckpointError

_MAX_PADDING_ROWS = 1 << 16


def deepseek4(gguf: GgufModel, keys: Config) -> Settings:
    settings = decoder(gguf, keys, "deepseek_v4") | _hyper_connections(keys) | latent_settings.indexer(keys)
    head_dim = keys.integer("attention.key_length")
    keys.require(expert_gating_func=SQRT_SOFTPLUS_GATING, expert_shared_count=1)
    keys.require(**{"attention.value_length": head_dim, "attention.head_count_kv": 1})
    keys.require(embedding_length_out=settings["hidden_size"] * settings["hc_mult"])
    return settings | {
        "head_dim": head_dim,
        "qk_rope_head_dim": keys.integer("rope.dimension_count", most=head_dim),
        "q_lora_rank": keys.integer("attention.q_lora_rank"),
        "o_groups": keys.integer("attention.output_group_count"),
        "o_lora_rank": keys.integer("attention.output_lora_rank"),
        "sliding_window": keys.integer("attention.sliding_window"),
        "compress_ratios": keys.list_of("attention.compress_ratios", int),
        "compress_rope_theta": keys.number("attention.compress_rope_freq_base"),
        "num_hash_layers": keys.integer("hash_layer_count", 0),
        "n_routed_experts": keys.integer("expert_count"),
        "num_experts_per_tok": keys.integer("expert_used_count"),
        "moe_intermediate_size": keys.integer("expert_feed_forward_length"),
        "routed_scaling_factor": keys.number("expert_weights_scale", 1.0),
        "norm_topk_prob": keys.flag("expert_weights_norm"),
        "swiglu_limit": _swiglu_limit(keys),
    }


def glm5_next(gguf: GgufModel, keys: Config) -> Settings:
    settings = decoder(gguf, keys, "glm5_next_text") | sigmoid_experts(keys, gating=SIGMOID_GATING)
    settings |= latent_settings.latent_attention(keys, least_rope_dim=0) | latent_settings.indexer(keys)
    settings |= hybrid_settings.kimi_delta_attention(gguf, keys, other="indexed_attention") | _hyper_connections(keys)
    return settings | {
        "index_kpool": keys.integer("attention.indexer.kpool"),
        "index_kpool_always_select_tail": keys.flag("attention.indexer.kpool_select_tail", default=True),
        "swiglu_limit": _swiglu_limit(keys),
    }


def qwen4_exp(gguf: GgufModel, keys: Config) -> Settings:
    settings = hybrid_settings.qwen3_5_moe(gguf, keys)
    settings[CONVENTIONS_KEY]["split_projections"] = True
    ratios = keys.list_of("attention.compress_ratios", int)
    attention_ratios = {
        ratio for ratio, kind in zip(ratios, settings["layer_types"], strict=False) if kind == "full_attention"
    }
    if len(ratios) < count_layers(keys) or len(attention_ratios) != 1 or 0 in attention_ratios:
        raise keys.unsupported("attention.compress_ratios", "Every attention layer must have the same ratio above 0.")
    settings |= {
        "model_type": "qwen4_exp_text",
        "output_gate_type": "sigmoid",
        "hc_count": keys.integer("hyper_connection.count"),
        "hc_lowrank": keys.integer("hyper_connection.low_rank"),
        "indexer_n_heads": keys.integer("attention.indexer.head_count"),
        "indexer_head_dim": keys.integer("attention.indexer.key_length"),
        "indexer_budget": keys.integer("attention.indexer.top_k"),
        "indexer_compress_ratio": attention_ratios.pop(),
    }
    return settings | (_ngram_table(gguf, keys) if "ple.layers" in keys else {})


def _ngram_table(gguf: GgufModel, keys: Config) -> Settings:
    """Returns the settings of Qwen4's n-gram embedding. The file has only its hash constants and the table's size."""
    layers = keys.list_of("ple.layers", int)
    if len(layers) != 1:
        raise keys.unsupported("ple.layers", "Only one layer with n-grams is supported.")
    keys.ignore("ple.layer_multipliers", "ple.head_offsets", "ple.image_token_id")  # the first two become tensors
    head_sizes = keys.list_of("ple.head_vocab_sizes", int)
    shape = next((tensor.shape for tensor in gguf.tensors if tensor.name == "per_layer_token_embd.weight"), ())
    padding = shape[0] - sum(head_sizes) if shape and head_sizes else -1
    if not 0 <= padding < min(_MAX_PADDING_ROWS, sum(head_sizes)):
        raise CheckpointError(f"{keys.name}: per_layer_token_embd.weight does not fit ple.head_vocab_sizes.")
    return {
        "ple_layer_ids": [layers[0] + 1],
        "ngram_size": keys.integer("ple.ngram_size"),
        "heads_per_ngram": keys.integer("ple.heads_per_ngram"),
        "ple_conv_kernel_size": keys.integer("ple.conv_kernel"),
        "ple_embed_dim": keys.integer("embedding_length_per_layer_input") * len(head_sizes),
        "eos_token_id": keys.integer("ple.eos_token_id", 0),
        "ngram_vocab_size_base": head_sizes[0],
        "make_ngram_vocab_size_divisible_by": next(size for size in count(padding + 1) if shape[0] % size == 0),
    }


def _hyper_connections(keys: Config) -> Settings:
    return {
        "hc_mult": keys.integer("hyper_connection.count"),
        "hc_sinkhorn_iters": keys.integer("hyper_connection.sinkhorn_iterations"),
        "hc_eps": keys.number("hyper_connection.epsilon"),
    }


def _swiglu_limit(keys: Config) -> float:
    """Returns the clamp of the MLPs, which the file states for each layer's routed and shared experts."""
    routed = keys.list_of("swiglu_clamp_exp", float)
    limits: set[float] = {*routed, *keys.list_of("swiglu_clamp_shexp", float)}
    if not routed or len(limits) != 1:
        raise keys.unsupported("swiglu_clamp_exp", "All experts, routed and shared, must have the same clamp.")
    return limits.pop()
