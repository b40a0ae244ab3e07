"""DeepSeek-V4-Flash without its draft layer: its sizes and tensors, which are 156 GB of FP8 and FP4."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.standin import tensors
from benchmarks.standin.tensors import Shape, Tensor, modules, norms, touched
from benchmarks.standin.tokenizer import token_settings

LAYERS = 43
HASH_LAYERS = 3
HIDDEN = 4096
STREAMS = 4
VOCABULARY = 129280
HEADS = 64
HEAD_DIM = 512
Q_RANK = 1024
OUTPUT_GROUPS = 8
OUTPUT_RANK = 1024
INDEX_HEADS = 64
INDEX_DIM = 128
INDEXED_RATIO = 4  # layers that compress by this ratio have overlapping windows, and an indexer
COMPRESS_RATIOS = [0, 0, *(128 if index % 2 else INDEXED_RATIO for index in range(2, LAYERS))]
EXPERTS = 256
TOP_K = 6
EXPERT_WIDTH = 2048
EXPERT_SHAPES = {"w1": (EXPERT_WIDTH, HIDDEN), "w3": (EXPERT_WIDTH, HIDDEN), "w2": (HIDDEN, EXPERT_WIDTH)}
FP8_BLOCK = 128
FP4_GROUP = 32

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "activation_scheme": "dynamic"}
YARN = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536, "beta_fast": 32, "beta_slow": 1}
CONFIG = {
    **token_settings(VOCABULARY),
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "tie_word_embeddings": False,
    "num_hidden_layers": LAYERS,
    "num_nextn_predict_layers": 0,
    "hidden_size": HIDDEN,
    "rms_norm_eps": 1e-6,
    "hc_mult": STREAMS,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "num_attention_heads": HEADS,
    "num_key_value_heads": 1,
    "head_dim": HEAD_DIM,
    "qk_rope_head_dim": 64,
    "q_lora_rank": Q_RANK,
    "o_groups": OUTPUT_GROUPS,
    "o_lora_rank": OUTPUT_RANK,
    "sliding_window": 128,
    "compress_ratios": COMPRESS_RATIOS,
    "index_n_heads": INDEX_HEADS,
    "index_head_dim": INDEX_DIM,
    "index_topk": 512,
    "max_position_embeddings": 1048576,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": YARN,
    "num_hash_layers": HASH_LAYERS,
    "moe_intermediate_size": EXPERT_WIDTH,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "num_experts_per_tok": TOP_K,
    "topk_method": "noaux_tc",
    "scoring_func": "sqrtsoftplus",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
    "expert_dtype": "fp4",
    "quantization_config": {**FP8, "weight_block_size": [FP8_BLOCK, FP8_BLOCK]},
}


def fp8_modules(prefix: str, shapes: Mapping[str, Shape]) -> Iterator[Tensor]:
    for name, (rows, columns) in shapes.items():
        yield Tensor(f"{prefix}.{name}.weight", "F8_E4M3", (rows, columns))
        yield Tensor(f"{prefix}.{name}.scale", "F8_E8M0", (rows // FP8_BLOCK, columns // FP8_BLOCK))


def fp4_modules(prefix: str, shapes: Mapping[str, Shape]) -> Iterator[Tensor]:
    for name, (rows, columns) in shapes.items():
        yield Tensor(f"{prefix}.{name}.weight", "I8", (rows, columns // 2))
        yield Tensor(f"{prefix}.{name}.scale", "F8_E8M0", (rows, columns // FP4_GROUP))


def hyper_connection(prefix: str, *, outputs: int, scales: int) -> Iterator[Tensor]:
    yield Tensor(f"{prefix}_fn", "F32", (outputs, STREAMS * HIDDEN))
    yield Tensor(f"{prefix}_base", "F32", (outputs,))
    yield Tensor(f"{prefix}_scale", "F32", (scales,))


def compressor(prefix: str, *, ratio: int, dim: int) -> Iterator[Tensor]:
    width = 2 * dim if ratio == INDEXED_RATIO else dim
    yield Tensor(f"{prefix}.ape", "F32", (ratio, width))
    yield from modules(prefix, {"wkv": (width, HIDDEN), "wgate": (width, HIDDEN)})
    yield from norms(prefix, {"norm": dim})


def attention(prefix: str, ratio: int) -> Iterator[Tensor]:
    shapes = {
        "wq_a": (Q_RANK, HIDDEN),
        "wq_b": (HEADS * HEAD_DIM, Q_RANK),
        "wkv": (HEAD_DIM, HIDDEN),
        "wo_a": (OUTPUT_GROUPS * OUTPUT_RANK, HEADS * HEAD_DIM // OUTPUT_GROUPS),
        "wo_b": (HIDDEN, OUTPUT_GROUPS * OUTPUT_RANK),
    }
    yield from fp8_modules(prefix, shapes)
    yield from norms(prefix, {"q_norm": Q_RANK, "kv_norm": HEAD_DIM})
    yield Tensor(f"{prefix}.attn_sink", "F32", (HEADS,))
    if ratio:
        yield from compressor(f"{prefix}.compressor", ratio=ratio, dim=HEAD_DIM)
    if ratio == INDEXED_RATIO:
        yield from compressor(f"{prefix}.indexer.compressor", ratio=ratio, dim=INDEX_DIM)
        yield from fp8_modules(f"{prefix}.indexer", {"wq_b": (INDEX_HEADS * INDEX_DIM, Q_RANK)})
        yield from modules(f"{prefix}.indexer", {"weights_proj": (INDEX_HEADS, HIDDEN)})


def hashed_experts(random: np.random.Generator) -> dict[int, NDArray[Any]]:
    """Gives each token id different experts, which are evenly spaced from a random one."""
    first_experts = random.integers(EXPERTS, size=(VOCABULARY, 1))
    return {0: (first_experts + np.arange(TOP_K) * (EXPERTS // TOP_K)) % EXPERTS}


def layer(index: int) -> Iterator[Tensor]:
    prefix = f"layers.{index}"
    yield from norms(prefix, {"attn_norm": HIDDEN, "ffn_norm": HIDDEN})
    for block in ("attn", "ffn"):
        yield from hyper_connection(f"{prefix}.hc_{block}", outputs=(2 + STREAMS) * STREAMS, scales=3)
    yield from attention(f"{prefix}.attn", COMPRESS_RATIOS[index])
    yield tensors.router(f"{prefix}.ffn.gate.weight", EXPERTS, HIDDEN)
    if index < HASH_LAYERS:
        shape = (VOCABULARY, TOP_K)
        yield Tensor(f"{prefix}.ffn.gate.tid2eid", "I64", shape, fill=hashed_experts, touched_share=1 / VOCABULARY)
    else:
        yield tensors.normal(f"{prefix}.ffn.gate.bias", (EXPERTS,), std=0.01, dtype="F32")
    yield from fp8_modules(f"{prefix}.ffn.shared_experts", EXPERT_SHAPES)
    for expert in range(EXPERTS):
        yield from touched(TOP_K / EXPERTS, fp4_modules(f"{prefix}.ffn.experts.{expert}", EXPERT_SHAPES))


def shards() -> list[Iterable[Tensor]]:
    ends = [
        tensors.embedding("embed.weight", VOCABULARY, HIDDEN),
        *hyper_connection("hc_head", outputs=STREAMS, scales=1),
        tensors.normal("norm.weight", (HIDDEN,), mean=1, std=0.1),
        tensors.head("head.weight", VOCABULARY, HIDDEN),
    ]
    return [*map(layer, range(LAYERS)), ends]
