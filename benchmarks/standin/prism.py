"""Sarvam Prism: its sizes and tensors, which are 106 GB in FP8 and 59 GB as the INT4 package."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.standin import tensors
from benchmarks.standin.tensors import Shape, Tensor, mlp_shapes, normal, norms, touched
from benchmarks.standin.writer import write_checkpoint, write_shard

LAYERS = 32
HIDDEN = 4096
DENSE_WIDTH = 16384
VOCABULARY = 262144
EXPERTS = 128
TOP_K = 8
EXPERT_WIDTH = 2048
INT4_GROUP = 128
HEAD_WIDTH = 512

YARN = {"factor": 40, "original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1}
CONFIG = {
    "model_type": "sarvam_mla",
    "vocab_size": VOCABULARY,
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "rms_norm_eps": 1e-6,
    "num_attention_heads": 64,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "max_position_embeddings": 131072,
    "rope_theta": 10000.0,
    "rope_scaling": {"type": "deepseek_yarn", **YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
    "first_k_dense_replace": 1,
    "intermediate_size": DENSE_WIDTH,
    "moe_intermediate_size": EXPERT_WIDTH,
    "num_experts": EXPERTS,
    "num_shared_experts": 1,
    "num_experts_per_tok": TOP_K,
    "routed_scaling_factor": 2.5,
}
INT4_CONFIG = {"quantization": {"routed_experts": {"bits": 4, "group_size": INT4_GROUP}}}


def fp8(name: str, shape: Shape) -> Iterator[Tensor]:
    yield Tensor(name, "F8_E4M3", shape)
    yield Tensor(f"{name}_scale", "F32", shape[:-1])


def fp8_modules(prefix: str, shapes: dict[str, Shape]) -> Iterator[Tensor]:
    for name, shape in shapes.items():
        yield from fp8(f"{prefix}.{name}.weight", shape)


def experts(prefix: str, *, int4: bool) -> Iterator[Tensor]:
    for name, (rows, columns) in {"gate_up": (2 * EXPERT_WIDTH, HIDDEN), "down": (HIDDEN, EXPERT_WIDTH)}.items():
        if int4:
            yield Tensor(f"{prefix}.{name}_qweight", "U8", (EXPERTS, rows, columns // 2))
            yield Tensor(f"{prefix}.{name}_scales", "F32", (EXPERTS, rows, columns // INT4_GROUP))
        else:
            yield from fp8(f"{prefix}.{name}_proj", (EXPERTS, rows, columns))


def layer(index: int, *, int4: bool) -> Iterator[Tensor]:
    prefix = f"model.layers.{index}"
    attention: dict[str, Shape] = {
        "q_proj": (12288, HIDDEN),
        "kv_a_proj_with_mqa": (576, HIDDEN),
        "kv_b_proj": (16384, 512),
        "o_proj": (HIDDEN, 8192),
    }
    yield from norms(prefix, {"input_layernorm": HIDDEN, "post_attention_layernorm": HIDDEN})
    yield from norms(f"{prefix}.self_attn", {"kv_a_layernorm": 512})
    yield from fp8_modules(f"{prefix}.self_attn", attention)
    if index == 0:
        yield from fp8_modules(f"{prefix}.mlp", mlp_shapes(HIDDEN, DENSE_WIDTH))
        return
    yield tensors.router(f"{prefix}.mlp.gate.weight", EXPERTS, HIDDEN)._replace(dtype="F32")
    yield normal(f"{prefix}.mlp.gate.e_score_correction_bias", (EXPERTS,), std=0.01, dtype="F32")
    yield from fp8_modules(f"{prefix}.mlp.shared_experts", mlp_shapes(HIDDEN, EXPERT_WIDTH))
    yield from touched(TOP_K / EXPERTS, experts(f"{prefix}.mlp.experts", int4=int4))


def decision_head() -> Iterator[Tensor]:
    yield normal("segment_embedding.weight", (4, HIDDEN), std=1, dtype="F32")
    yield normal("head.task.weight", (3, HIDDEN), std=1, dtype="F32")
    shapes: dict[str, Shape] = dict.fromkeys(("norm_in", "norm_out"), (HIDDEN,))
    shapes |= dict.fromkeys(("pd", "po"), (HEAD_WIDTH, HIDDEN))
    for block in ("blocks.0", "blocks.1"):
        shapes |= {f"{block}.{name}": (HIDDEN,) for name in ("n1", "n2")}
        shapes |= {f"{block}.{name}": (HEAD_WIDTH, HIDDEN) for name in ("q", "k", "v", "mlp.0")}
        shapes |= {f"{block}.{name}": (HIDDEN, HEAD_WIDTH) for name in ("o", "mlp.2")}
    for tensor in tensors.modules("head", shapes, bias=True):
        yield tensor._replace(dtype="F32")


def write(folder: Path, *, int4: bool) -> None:
    ends = [tensors.embedding("model.embed_tokens.weight", VOCABULARY, HIDDEN), *norms("model", {"norm": HIDDEN})]
    shards: list[Iterable[Tensor]] = [*(layer(index, int4=int4) for index in range(LAYERS)), ends]
    write_checkpoint(folder, config=CONFIG | INT4_CONFIG if int4 else CONFIG, shards=shards, vocab_size=VOCABULARY)
    with (folder / "decision_head.safetensors").open("wb") as file:
        write_shard(file, list(decision_head()), np.random.default_rng(0))
