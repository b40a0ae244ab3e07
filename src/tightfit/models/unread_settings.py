"""Refuses the settings that a family did not read, if they could change the arithmetic.

Configs also carry notes from training tools, so an unread key is judged by the words in its name.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from tightfit.checkpoint.config import Config
from tightfit.errors import CheckpointError

# Each key lists the spellings of one setting. Its value lists what a family that reads none of them does anyway, and
# so accepts. Where that is empty, the setting is judged by its name, as any other is.
_SPELLINGS: dict[tuple[str, ...], tuple[object, ...]] = {
    ("hidden_act", "hidden_activation", "activation_function", "mlp_hidden_act"): (),
    ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps", "norm_epsilon"): (),
    ("num_hidden_layers", "num_layers", "n_layers", "n_layer"): (),
    ("tie_word_embeddings", "tie_embeddings", "tied_embeddings"): (),
    ("rope_theta", "default_theta", "rotary_base", "rotary_emb_base"): (),
    ("partial_rotary_factor", "rotary_pct", "rotary_percent", "rope_pct"): (),
    ("rope_interleave", "rope_interleaved", "rope_traditional"): (False,),
    ("position_embedding_type",): ("rope", "rotary"),
    ("sliding_window", "sliding_window_size"): (),
    ("use_rope",): (True,),
    ("is_causal", "causal"): (True,),
    ("scale_attn_weights",): (True,),
    ("use_rms_norm", "rms_norm"): (True,),
    ("use_qk_norm", "qk_norm", "qk_layernorm", "apply_qk_norm"): (False,),
    ("attn_output_gate",): (False,),
    ("embedding_multiplier", "scale_emb"): (1,),
    ("residual_multiplier",): (1,),
    ("logits_scaling",): (1,),
    ("logit_scale",): (1,),
    ("interpolate_factor",): (1,),
    ("full_attn_mod",): (1,),
    ("num_experts_per_tok", "experts_per_token", "num_experts_per_token", "moe_topk", "moe_top_k"): (),
    ("norm_topk_prob", "moe_renormalize", "route_norm"): (),
    ("scoring_func", "score_function", "score_func"): ("softmax",),
    ("topk_method",): ("greedy",),
    ("routed_scaling_factor", "route_scale"): (1,),
    ("n_group", "num_expert_groups"): (1,),
    ("topk_group",): (1,),
}


def _any_word(patterns: str) -> re.Pattern[str]:
    """Compiles a search for any of the space-separated `patterns` as a whole word of a snake_case name."""
    alternatives = "|".join(patterns.split())
    return re.compile(rf"(?:^|_)(?:{alternatives})(?:_|$)", re.IGNORECASE)


_ROUTING = _any_word("moe experts? router? routed routing topk scor(?:e|ing) groups?")
_ARITHMETIC = _any_word(
    r"attn attention qk qkv kv sinks? causal bidirectional softmax sparse sparsity index(?:er)? \w*window swa chunk"
    r" \w*rope nope rotary yarn ntk logn alibi theta position(?:al)? pos"
    r" \w*norm normalize ln eps epsilon residual pre post parallel_block layers? loops? recurrent"
    r" block_types prefix_lm dim_model_base m?hc ple"
    r" act activation \w*glu gated? gating mlp ffn shared embed(?:dings?)? emb logits? head"
    r" scaled? scaling scalar multipliers? mult mup factor alpha beta \w*cap(?:ping)? clip clamp limit"
)
# These override the words above. They concern training, other parts of the model, or how a sum is computed.
_NO_EFFECT = _any_word(
    r"\w*drop(?:out)? init(?:ializer)? loss aux jitter noise capacity train(?:ing|able)? freeze tune lr gradient"
    r" lora beam mtp nextn medusa eagle draft vision visual image img video audio speech mm project(?:or|ion)"
    r" id index$ dtype fp32 implementation flash fused? kernels? cache unsloth pooling classifier"
    r" output_(?:attentions|router_logits|scores|logits) logits_to_keep chunk_size_feed_forward"
)
# For these, false or 0 does not mean that a feature is absent: it takes away something that the family does.
_ON_IN_EVERY_FAMILY = re.compile(r"use_(?:rotary|position)\w*|causal_\w+|final_\w*norm|\w+_multiplier")
# The tensors' names and shapes reveal these settings, and every tensor is checked.
_SHOWN_BY_TENSORS = re.compile(
    r"\w*(?:_bias|intermediate_size|head_dim|head_size|_heads?|_rank)|(?:moe_)?(?:n|num)_(?:\w+_)?experts"
    r"|(?:mlp|moe)_layer_(?:types|freq)|mlp_only_layers|decoder_sparse_step|(?:embedding|ffn|ffn_hidden)_(?:size|dim)"
)


def refuse_unread(config: Config, *, model_type: str, is_moe: bool) -> None:
    """Raises for the first setting that the family did not read, unless it is neutral or repeats one that was read."""
    for key, value in config.values.items():
        if value is None or key in config.used:
            continue
        if not is_moe and _ROUTING.search(key):  # a dense model has no router for it to change
            continue

        spellings = next((names for names in _SPELLINGS if key in names), ())
        read_spelling = next((name for name in spellings if name in config.used), None)
        accepted_values = _SPELLINGS.get(spellings)
        if read_spelling:
            if not _equivalent(value, config.used[read_spelling]):
                raise config.conflict(key, read_spelling, config.used[read_spelling])
        elif accepted_values:
            if value not in accepted_values:
                raise config.unsupported(key, f"{model_type} supports only {json.dumps(accepted_values[0])}.")
        else:
            is_neutral = not value and not _ON_IN_EVERY_FAMILY.fullmatch(key)
            if not is_neutral and _could_change_arithmetic(key):
                raise config.unsupported(key, f"{model_type} has no such setting. Remove it if it is a leftover.")


def refuse_misplaced(outer_config: Config, text_values: Mapping[str, Any]) -> None:
    """Raises for a setting outside a multimodal model's `text_config` that the text model does not share."""
    for key, value in outer_config.values.items():
        if value and value != text_values.get(key) and _could_change_arithmetic(key):
            raise CheckpointError(
                f"{outer_config.name}: {key} {value!r:.80} is outside text_config, where it would have no effect. "
                "Move it into text_config."
            )


def _could_change_arithmetic(key: str) -> bool:
    """Judges by the words in its name whether a setting could change the model's output."""
    if _NO_EFFECT.search(key) or _SHOWN_BY_TENSORS.fullmatch(key):
        return False
    return bool(_ARITHMETIC.search(key) or _ROUTING.search(key))


def _equivalent(stated: object, used: object) -> bool:
    """Returns whether two values of a setting mean the same. "swish" is another name for "silu"."""
    return stated == used or (stated, used) in (("silu", "swish"), ("swish", "silu"))
