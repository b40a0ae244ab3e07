"""Writes random checkpoints in the shapes of published models. It needs no network."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.support.shapes import BRANCH_GAIN, INT4_STD

GROUP = 32
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": GROUP, "symmetric": True}
QUANTIZED = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"layers": {"targets": ["Linear"], "weights": INT4}},
    "ignore": ["lm_head", "re:.*mlp.gate$"],
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Tensors = dict[str, torch.Tensor]


def normal(rows: int, columns: int, *, std: float) -> torch.Tensor:
    return torch.randn(rows, columns, dtype=torch.bfloat16, device=DEVICE).mul_(std).cpu()


def random_matrices(modules: list[str], rows: int, columns: int, *, gain: float, int4: bool) -> Tensors:
    """Returns a matrix for each module, which maps inputs of unit size to outputs of about `gain`."""
    std = gain / columns**0.5
    count = len(modules)
    if int4:
        codes = torch.randint(256, (count * rows, columns // 2), dtype=torch.uint8, device=DEVICE)
        stacks = {
            "weight_packed": codes.view(torch.int32).cpu(),
            "weight_scale": normal(count * rows, columns // GROUP, std=std / INT4_STD),
            "weight_shape": torch.tensor([rows, columns] * count),
        }
    else:
        stacks = {"weight": normal(count * rows, columns, std=std)}
    tensors = {}
    for suffix, stack in stacks.items():
        for module, part in zip(modules, stack.chunk(count), strict=True):
            tensors[f"{module}.{suffix}"] = part
    return tensors


def attention_shapes(config: dict[str, Any]) -> tuple[dict[str, tuple[int, int]], dict[str, int]]:
    """Returns the shapes of attention's matrices and the sizes of its norms, by module."""
    hidden_size = config["hidden_size"]
    heads = config["num_attention_heads"]
    if "kv_lora_rank" in config:
        q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
        nope_dim, rope_dim, value_dim = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
        matrices = {
            "q_a_proj": (q_rank, hidden_size),
            "q_b_proj": (heads * (nope_dim + rope_dim), q_rank),
            "kv_a_proj_with_mqa": (kv_rank + rope_dim, hidden_size),
            "kv_b_proj": (heads * (nope_dim + value_dim), kv_rank),
            "o_proj": (hidden_size, heads * value_dim),
        }
        return matrices, {"q_a_layernorm": q_rank, "kv_a_layernorm": kv_rank}
    head_dim = config["head_dim"]
    kv_shape = (head_dim * config["num_key_value_heads"], hidden_size)
    matrices = {
        "q_proj": (heads * head_dim, hidden_size),
        "k_proj": kv_shape,
        "v_proj": kv_shape,
        "o_proj": (hidden_size, heads * head_dim),
    }
    return matrices, {} if config["model_type"] == "llama" else {"q_norm": head_dim, "k_norm": head_dim}


def random_layer(config: dict[str, Any], prefix: str, *, int4: bool) -> Tensors:
    """Returns one layer's tensors. In a model with experts, every layer has them."""
    hidden_size = config["hidden_size"]
    experts = config.get("num_experts") or config.get("n_routed_experts")
    mlp_size = config["moe_intermediate_size" if experts else "intermediate_size"]
    mlps = [f"{prefix}.mlp.experts.{expert}" for expert in range(experts)] if experts else [f"{prefix}.mlp"]
    if config.get("n_shared_experts"):
        mlps.append(f"{prefix}.mlp.shared_experts")

    def projections(blocks: list[str], names: list[str], rows: int, columns: int, gain: float = 1) -> Tensors:
        modules = [f"{block}.{name}_proj" for block in blocks for name in names]
        return random_matrices(modules, rows, columns, gain=gain, int4=int4)

    matrices, attention_norms = attention_shapes(config)
    norms = {"input_layernorm": hidden_size, "post_attention_layernorm": hidden_size}
    norms |= {f"self_attn.{name}": size for name, size in attention_norms.items()}
    tensors = {f"{prefix}.{norm}.weight": torch.ones(size, dtype=torch.bfloat16) for norm, size in norms.items()}
    for name, (rows, columns) in matrices.items():
        gain = BRANCH_GAIN if name == "o_proj" else 1
        tensors |= random_matrices([f"{prefix}.self_attn.{name}"], rows, columns, gain=gain, int4=int4)
    tensors |= projections(mlps, ["gate", "up"], mlp_size, hidden_size)
    tensors |= projections(mlps, ["down"], hidden_size, mlp_size, gain=BRANCH_GAIN)
    if experts:
        tensors |= random_matrices([f"{prefix}.mlp.gate"], experts, hidden_size, gain=1, int4=False)
    if "n_routed_experts" in config:
        tensors[f"{prefix}.mlp.gate.e_score_correction_bias"] = torch.zeros(experts)
    return tensors


def random_embedding_and_head(config: dict[str, Any]) -> Tensors:
    vocab_size = config["vocab_size"]
    hidden_size = config["hidden_size"]
    tensors = random_matrices(["lm_head"], vocab_size, hidden_size, gain=2, int4=False)
    tensors["model.embed_tokens.weight"] = normal(vocab_size, hidden_size, std=1)
    tensors["model.norm.weight"] = torch.ones(hidden_size, dtype=torch.bfloat16)
    return tensors


def byte_tokenizer() -> Tokenizer:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return tokenizer


def write_checkpoint(folder: Path, config: dict[str, Any], *, int4: bool) -> Path:
    """Writes a checkpoint, unless it is there. With `int4`, the embedding, the head and the routers stay in bf16."""
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    layers = config["num_hidden_layers"]

    def write_shard(index: int) -> dict[str, str]:
        """Writes one layer or, after the last, the embedding and the head. Returns its part of the weight map."""
        if index < layers:
            tensors = random_layer(config, f"model.layers.{index}", int4=int4)
        else:
            tensors = random_embedding_and_head(config)
        file = f"model-{index + 1:05}-of-{layers + 1:05}.safetensors"
        save_file(tensors, folder / file)
        return dict.fromkeys(tensors, file)

    weight_map: dict[str, str] = {}
    with ThreadPoolExecutor(8) as pool:
        for part in pool.map(write_shard, reversed(range(layers + 1))):  # the largest first
            weight_map |= part
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    if int4:
        config = config | {"quantization_config": QUANTIZED}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
