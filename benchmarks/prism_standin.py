"""Writes a stand-in for Sarvam Prism: its tensors' names and shapes, as 106 GB of sparse files in 0.2 GB of disk.

The head, norms, routers and the embeddings of bytes are random. The rest are holes, which read as zeros. So each token
goes to its own experts in each layer, and the decisions are nonsense. The tokenizer has one token for each byte.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes
import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tightfit.checkpoint.safetensors import write_header
from tightfit.jobs.quantize.shards import TensorEntry, data_bytes, file_bytes

LAYERS = 32
HIDDEN = 4096
DENSE_WIDTH = 16384
VOCABULARY = 262144
EXPERTS = 128
EXPERT_WIDTH = 2048
INT4_GROUP = 128
HEAD_WIDTH = 512
USED_TOKENS = 256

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
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 2.5,
}
INT4_CONFIG = {"quantization": {"routed_experts": {"bits": 4, "group_size": INT4_GROUP}}}


def fp8(name: str, *shape: int) -> Iterator[TensorEntry]:
    yield name, "F8_E4M3", shape
    yield f"{name}_scale", "F32", shape[:-1]


def mlp(module: str, width: int) -> Iterator[TensorEntry]:
    yield from fp8(f"{module}.gate_proj.weight", width, HIDDEN)
    yield from fp8(f"{module}.up_proj.weight", width, HIDDEN)
    yield from fp8(f"{module}.down_proj.weight", HIDDEN, width)


def layer(index: int, *, int4: bool) -> Iterator[TensorEntry]:
    prefix = f"model.layers.{index}"
    yield f"{prefix}.input_layernorm.weight", "BF16", (HIDDEN,)
    yield f"{prefix}.post_attention_layernorm.weight", "BF16", (HIDDEN,)
    yield f"{prefix}.self_attn.kv_a_layernorm.weight", "BF16", (512,)
    yield from fp8(f"{prefix}.self_attn.q_proj.weight", 12288, HIDDEN)
    yield from fp8(f"{prefix}.self_attn.kv_a_proj_with_mqa.weight", 576, HIDDEN)
    yield from fp8(f"{prefix}.self_attn.kv_b_proj.weight", 16384, 512)
    yield from fp8(f"{prefix}.self_attn.o_proj.weight", HIDDEN, 8192)
    if index == 0:
        yield from mlp(f"{prefix}.mlp", DENSE_WIDTH)
        return
    yield f"{prefix}.mlp.gate.weight", "F32", (EXPERTS, HIDDEN)
    yield f"{prefix}.mlp.gate.e_score_correction_bias", "F32", (EXPERTS,)
    yield from mlp(f"{prefix}.mlp.shared_experts", EXPERT_WIDTH)
    for name, (rows, columns) in {"gate_up": (2 * EXPERT_WIDTH, HIDDEN), "down": (HIDDEN, EXPERT_WIDTH)}.items():
        module = f"{prefix}.mlp.experts.{name}"
        if int4:
            yield f"{module}_qweight", "U8", (EXPERTS, rows, columns // 2)
            yield f"{module}_scales", "F32", (EXPERTS, rows, columns // INT4_GROUP)
        else:
            yield from fp8(f"{module}_proj", EXPERTS, rows, columns)


def head() -> Iterator[TensorEntry]:
    yield "segment_embedding.weight", "F32", (4, HIDDEN)
    yield "head.task.weight", "F32", (3, HIDDEN)
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(("norm_in", "norm_out"), (HIDDEN,))
    shapes |= dict.fromkeys(("pd", "po"), (HEAD_WIDTH, HIDDEN))
    for block in ("blocks.0", "blocks.1"):
        shapes |= {f"{block}.{name}": (HIDDEN,) for name in ("n1", "n2")}
        shapes |= {f"{block}.{name}": (HEAD_WIDTH, HIDDEN) for name in ("q", "k", "v", "mlp.0")}
        shapes |= {f"{block}.{name}": (HIDDEN, HEAD_WIDTH) for name in ("o", "mlp.2")}
    for name, shape in shapes.items():
        yield f"head.{name}.weight", "F32", shape
        yield f"head.{name}.bias", "F32", shape[:1]


def write_file(path: Path, tensors: list[TensorEntry], random: np.random.Generator) -> None:
    """Writes a safetensors file in which quantized matrices and their scales are holes."""
    header, offsets = write_header(tensors)
    with path.open("wb") as file:
        file.write(header)
        file.truncate(file_bytes(tensors))
        for name, dtype, shape in tensors:
            if dtype not in ("BF16", "F32") or "_scale" in name:
                continue
            if "embed" in name:
                values = random.standard_normal((min(shape[0], USED_TOKENS), HIDDEN), np.float32)
            else:
                values = random.standard_normal(shape, np.float32) / HIDDEN**0.5
            if len(shape) == 1 and name.endswith(".weight"):  # a norm
                values += 1
            file.seek(offsets[name])
            file.write(values.astype(ml_dtypes.bfloat16 if dtype == "BF16" else np.float32).tobytes())


def write_tokenizer(path: Path) -> None:
    vocabulary = {token: number for number, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(path))


def write(folder: Path, *, int4: bool = False) -> None:
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    shards = {f"model-layer-{index:02}.safetensors": list(layer(index, int4=int4)) for index in range(LAYERS)}
    shards["model-embed.safetensors"] = [
        ("model.embed_tokens.weight", "BF16", (VOCABULARY, HIDDEN)),
        ("model.norm.weight", "BF16", (HIDDEN,)),
    ]
    for file, tensors in (shards | {"decision_head.safetensors": list(head())}).items():
        write_file(folder / file, tensors, random)
    files = {name: file for file, tensors in shards.items() for name, _, _ in tensors}
    total = sum(map(data_bytes, shards.values()))
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    write_tokenizer(folder / "tokenizer.json")
    (folder / "config.json").write_text(json.dumps(CONFIG | INT4_CONFIG if int4 else CONFIG, indent=2))
    print(f"Wrote {folder}: {len(files):,} tensors, {total:,} bytes.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder, on a filesystem that has sparse files")
    parser.add_argument("--int4", action="store_true", help="store the routed experts as the INT4 package does")
    arguments = parser.parse_args()
    if arguments.folder.exists():
        parser.error(f"{arguments.folder} exists already")
    write(arguments.folder, int4=arguments.int4)


if __name__ == "__main__":
    main()
