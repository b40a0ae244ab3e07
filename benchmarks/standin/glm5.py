"""GLM-5: its sizes and tensors, which are 1.5 TB of bf16."""

from collections.abc import Iterable, Iterator

from benchmarks.standin import tensors
from benchmarks.standin.tensors import Tensor, mlp_shapes, modules, norms, touched
from benchmarks.standin.tokenizer import token_settings

LAYERS = 78
DENSE_LAYERS = 3
HIDDEN = 6144
DENSE_WIDTH = 12288
VOCABULARY = 154880
Q_RANK = 2048
INDEX_HEADS = 32
INDEX_DIM = 128
EXPERTS = 256
TOP_K = 8
EXPERT_WIDTH = 2048

CONFIG = {
    **token_settings(VOCABULARY),
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "tie_word_embeddings": False,
    "num_hidden_layers": LAYERS,
    "num_nextn_predict_layers": 1,
    "hidden_size": HIDDEN,
    "rms_norm_eps": 1e-5,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": Q_RANK,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "index_n_heads": INDEX_HEADS,
    "index_head_dim": INDEX_DIM,
    "index_topk": 2048,
    "max_position_embeddings": 202752,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "rope_interleave": True,
    "indexer_rope_interleave": True,
    "first_k_dense_replace": DENSE_LAYERS,
    "intermediate_size": DENSE_WIDTH,
    "moe_intermediate_size": EXPERT_WIDTH,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "num_experts_per_tok": TOP_K,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}


def indexer(prefix: str) -> Iterator[Tensor]:
    shapes = {"wq_b": (INDEX_HEADS * INDEX_DIM, Q_RANK), "wk": (INDEX_DIM, HIDDEN)}
    yield from modules(prefix, {**shapes, "weights_proj": (INDEX_HEADS, HIDDEN)})
    yield from modules(prefix, {"k_norm": (INDEX_DIM,)}, bias=True)


def layer(index: int) -> Iterator[Tensor]:
    prefix = f"model.layers.{index}"
    yield from norms(prefix, {"input_layernorm": HIDDEN, "post_attention_layernorm": HIDDEN})
    yield from tensors.latent_attention(f"{prefix}.self_attn", CONFIG)
    yield from indexer(f"{prefix}.self_attn.indexer")
    if index < DENSE_LAYERS:
        yield from modules(f"{prefix}.mlp", mlp_shapes(HIDDEN, DENSE_WIDTH))
        return
    expert_shapes = mlp_shapes(HIDDEN, EXPERT_WIDTH)
    yield tensors.router(f"{prefix}.mlp.gate.weight", EXPERTS, HIDDEN)
    yield tensors.normal(f"{prefix}.mlp.gate.e_score_correction_bias", (EXPERTS,), std=0.01, dtype="F32")
    yield from modules(f"{prefix}.mlp.shared_experts", expert_shapes)
    for expert in range(EXPERTS):
        yield from touched(TOP_K / EXPERTS, modules(f"{prefix}.mlp.experts.{expert}", expert_shapes))


def draft_layer() -> Iterator[Tensor]:
    prefix = f"model.layers.{LAYERS}"
    yield from layer(LAYERS)
    yield from norms(prefix, {"enorm": HIDDEN, "hnorm": HIDDEN, "shared_head.norm": HIDDEN})
    yield from modules(prefix, {"eh_proj": (HIDDEN, 2 * HIDDEN)})


def shards() -> list[Iterable[Tensor]]:
    ends = [
        tensors.embedding("model.embed_tokens.weight", VOCABULARY, HIDDEN),
        *norms("model", {"norm": HIDDEN}),
        tensors.head("lm_head.weight", VOCABULARY, HIDDEN),
    ]
    return [*map(layer, range(LAYERS)), touched(0, draft_layer()), ends]
