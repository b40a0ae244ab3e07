"""Writes random checkpoints in the shapes of published models. It needs no network."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

QWEN3 = {"head_dim": 128, "num_attention_heads": 32, "vocab_size": 151936, "max_position_embeddings": 40960}
SHAPES = {
    "Qwen3-8B": {
        **QWEN3,
        "model_type": "qwen3",
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_key_value_heads": 8,
    },
    "Qwen3-30B-A3B": {
        **QWEN3,
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 48,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
    "Qwen3-0.6B": {
        **QWEN3,
        "model_type": "qwen3",
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
    },
}
GROUP = 32
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": GROUP, "symmetric": True}
QUANTIZED = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"layers": {"targets": ["Linear"], "weights": INT4}},
    "ignore": ["lm_head", "re:.*mlp.gate$"],
}
BRANCH = 0.3  # of each half of a layer beside the embedding, so that both count and each token has its own experts
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def normal(rows: int, columns: int, spread: float) -> torch.Tensor:
    return torch.randn(rows, columns, dtype=torch.bfloat16, device=DEVICE).mul_(spread).cpu()


def matrices(names: list[str], rows: int, columns: int, gain: float, int4: bool) -> dict[str, torch.Tensor]:
    """Each takes inputs of unit size to outputs of about `gain`."""
    spread, count = gain / columns**0.5, len(names)
    tables = {"weight": normal(count * rows, columns, spread)} if not int4 else {}
    if int4:
        codes = torch.randint(256, (count * rows, columns // 2), dtype=torch.uint8, device=DEVICE)
        tables = {"weight_packed": codes.view(torch.int32).cpu()}
        tables["weight_scale"] = normal(count * rows, columns // GROUP, spread / 4.6)
        tables["weight_shape"] = torch.tensor([rows, columns] * count)
    parts = ((kind, zip(names, table.chunk(count), strict=True)) for kind, table in tables.items())
    return {f"{name}.{kind}": part for kind, own in parts for name, part in own}


def layer(config: dict, name: str, int4: bool) -> dict[str, torch.Tensor]:
    hidden, dim, experts = config["hidden_size"], config["head_dim"], config.get("num_experts")
    queries, keys = (dim * config[f"num_{kind}_heads"] for kind in ("attention", "key_value"))
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    norms |= {"self_attn.q_norm": dim, "self_attn.k_norm": dim}
    tensors = {f"{name}.{norm}.weight": torch.ones(size, dtype=torch.bfloat16) for norm, size in norms.items()}
    mlps = [f"{name}.mlp.experts.{number}" for number in range(experts)] if experts else [f"{name}.mlp"]
    width, attention = config["moe_intermediate_size" if experts else "intermediate_size"], [f"{name}.self_attn"]
    for modules, kinds, *shape in (
        (attention, ["q"], queries, hidden, 1),
        (attention, ["k", "v"], keys, hidden, 1),
        (attention, ["o"], hidden, queries, BRANCH),
        (mlps, ["gate", "up"], width, hidden, 1),
        (mlps, ["down"], hidden, width, BRANCH),
    ):
        tensors |= matrices([f"{module}.{kind}_proj" for module in modules for kind in kinds], *shape, int4)
    return tensors | (matrices([f"{name}.mlp.gate"], experts, hidden, 1, False) if experts else {})


def write(folder: Path, config: dict, int4: bool) -> Path:
    """With int4, the embedding, the head and the routers stay in bf16. Its tokenizer knows only bytes."""
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    hidden, vocabulary, count = config["hidden_size"], config["vocab_size"], config["num_hidden_layers"]

    def shard(number: int) -> dict[str, str]:
        tensors = layer(config, f"model.layers.{number}", int4) if number < count else {}
        if number == count:
            tensors = matrices(["lm_head"], vocabulary, hidden, 2, False)
            tensors["model.embed_tokens.weight"] = normal(vocabulary, hidden, 1)
            tensors["model.norm.weight"] = torch.ones(hidden, dtype=torch.bfloat16)
        save_file(tensors, folder / (file := f"model-{number + 1:05}-of-{count + 1:05}.safetensors"))
        return dict.fromkeys(tensors, file)

    with ThreadPoolExecutor(8) as pool:
        files = {name: file for each in pool.map(shard, range(count, -1, -1)) for name, file in each.items()}
    tokenizer = Tokenizer(
        models.BPE({each: id for id, each in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config | ({"quantization_config": QUANTIZED} if int4 else {})))
    return folder
