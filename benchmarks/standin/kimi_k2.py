"""Kimi K2.7-Code: its sizes, its tensors and its 64 shards, which are 595 GB of bf16 and int4."""

from collections.abc import Iterable, Iterator

from benchmarks.standin import tensors
from benchmarks.standin.tensors import Shape, Tensor, mlp_shapes, modules, norms, touched
from benchmarks.standin.tokenizer import token_settings
from benchmarks.support.shapes import KIMI_K2

LAYERS = KIMI_K2["num_hidden_layers"]
HIDDEN = KIMI_K2["hidden_size"]
DENSE_WIDTH = KIMI_K2["intermediate_size"]
VOCABULARY = KIMI_K2["vocab_size"]
EXPERTS = KIMI_K2["n_routed_experts"]
TOP_K = KIMI_K2["num_experts_per_tok"]
EXPERT_WIDTH = KIMI_K2["moe_intermediate_size"]
GROUP = 32
VISION_LAYERS = 27
VISION_HIDDEN = 1152
VISION_WIDTH = 4304

IDS = token_settings(VOCABULARY)
INT4 = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": GROUP, "dynamic": False}
YARN = {"type": "yarn", "factor": 64.0, "original_max_position_embeddings": 4096, "beta_fast": 32.0, "beta_slow": 1.0}
TEXT_CONFIG = {
    **KIMI_K2,
    **IDS,
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "kimi_k2",
    "dtype": "bfloat16",
    "tie_word_embeddings": False,
    "num_nextn_predict_layers": 0,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "attention_bias": False,
    "max_position_embeddings": 262144,
    "rope_theta": 50000.0,
    "rope_scaling": {**YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
    "moe_layer_freq": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.827,
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4}},
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"],
    },
}
CONFIG = {
    **IDS,
    "architectures": ["KimiK25ForConditionalGeneration"],
    "model_type": "kimi_k25",
    "dtype": "bfloat16",
    "tie_word_embeddings": False,
    "media_placeholder_token_id": 163605,
    "text_config": TEXT_CONFIG,
    "vision_config": {
        "vt_num_hidden_layers": VISION_LAYERS,
        "vt_hidden_size": VISION_HIDDEN,
        "vt_intermediate_size": VISION_WIDTH,
        "vt_num_attention_heads": 16,
        "patch_size": 14,
        "merge_kernel_size": [2, 2],
        "mm_hidden_size": VISION_HIDDEN,
        "text_hidden_size": HIDDEN,
    },
}


def int4_expert(prefix: str) -> Iterator[Tensor]:
    for name, (rows, columns) in mlp_shapes(HIDDEN, EXPERT_WIDTH).items():
        yield Tensor(f"{prefix}.{name}.weight_packed", "I32", (rows, columns // 8))
        yield Tensor(f"{prefix}.{name}.weight_scale", "BF16", (rows, columns // GROUP))
        yield Tensor(f"{prefix}.{name}.weight_shape", "I32", (2,))


def layer(index: int) -> Iterator[Tensor]:
    prefix = f"language_model.model.layers.{index}"
    yield from norms(prefix, {"input_layernorm": HIDDEN, "post_attention_layernorm": HIDDEN})
    yield from tensors.latent_attention(f"{prefix}.self_attn", TEXT_CONFIG)
    if index == 0:
        yield from modules(f"{prefix}.mlp", mlp_shapes(HIDDEN, DENSE_WIDTH))
        return
    yield tensors.router(f"{prefix}.mlp.gate.weight", EXPERTS, HIDDEN)
    yield tensors.normal(f"{prefix}.mlp.gate.e_score_correction_bias", (EXPERTS,), std=0.01, dtype="F32")
    yield from modules(f"{prefix}.mlp.shared_experts", mlp_shapes(HIDDEN, EXPERT_WIDTH))
    for expert in range(EXPERTS):
        yield from touched(TOP_K / EXPERTS, int4_expert(f"{prefix}.mlp.experts.{expert}"))


def vision_tower() -> Iterator[Tensor]:
    hidden, width = VISION_HIDDEN, VISION_WIDTH
    block: dict[str, Shape] = {"norm0": (hidden,), "wqkv": (3 * hidden, hidden), "wo": (hidden, hidden)}
    block |= {"norm1": (hidden,), "mlp.fc0": (width, hidden), "mlp.fc1": (hidden, width)}
    for index in range(VISION_LAYERS):
        yield from modules(f"vision_tower.encoder.blocks.{index}", block, bias=True)
    ends = {"encoder.final_layernorm": (hidden,), "patch_embed.proj": (hidden, 3, 14, 14)}
    yield from modules("vision_tower", ends, bias=True)
    yield from modules("vision_tower", {"patch_embed.pos_emb": (64, 64, hidden)})


def shards() -> list[Iterable[Tensor]]:
    """Returns each shard's tensors: one shard a layer, and then three for the rest."""
    ends = [
        tensors.embedding("language_model.model.embed_tokens.weight", VOCABULARY, HIDDEN),
        *norms("language_model.model", {"norm": HIDDEN}),
        tensors.head("language_model.lm_head.weight", VOCABULARY, HIDDEN),
    ]
    merged = 4 * VISION_HIDDEN
    shapes = {"pre_norm": (VISION_HIDDEN,), "proj.0": (merged, merged), "proj.2": (HIDDEN, merged)}
    projector = modules("mm_projector", shapes, bias=True)
    return [*map(layer, range(LAYERS)), ends, touched(0, projector), touched(0, vision_tower())]
