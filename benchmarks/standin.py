"""Writes a stand-in for Kimi K2.7-Code: its config, tensors and 64 shards, as 595 GB of sparse files in 0.5 GB of disk.

Norms, routers, and the embedding and head rows of the tokens that ordinary text uses are random. The rest are holes,
which read as zeros. So each token goes to its own experts in each layer, and the answer is nonsense.
"""

import argparse
import base64
import itertools
import json
import math
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tightfit.checkpoint.safetensors import DTYPE_BYTES

Tensor = tuple[str, str, tuple[int, ...]]
"""A name, a dtype and a shape."""

LAYERS = 61
HIDDEN = 7168
DENSE_WIDTH = 18432
VOCABULARY = 163840
RANKS = 163584  # tiktoken's ordinary tokens; the special ones follow
HEADS = 64
Q_RANK = 1536
KV_RANK = 512
NOPE_DIM = 128
ROPE_DIM = 64
VALUE_DIM = 128
EXPERTS = 384
EXPERT_WIDTH = 2048
GROUP = 32
VISION_LAYERS = 27
VISION_HIDDEN = 1152
VISION_WIDTH = 4304

IDS = {"bos_token_id": RANKS, "eos_token_id": RANKS + 1, "pad_token_id": VOCABULARY - 1}
INT4 = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": GROUP, "dynamic": False}
YARN = {"type": "yarn", "factor": 64.0, "original_max_position_embeddings": 4096, "beta_fast": 32.0, "beta_slow": 1.0}
TEXT_CONFIG = {
    **IDS,
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "kimi_k2",
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "tie_word_embeddings": False,
    "num_hidden_layers": LAYERS,
    "num_nextn_predict_layers": 0,
    "hidden_size": HIDDEN,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "attention_bias": False,
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS,
    "q_lora_rank": Q_RANK,
    "kv_lora_rank": KV_RANK,
    "qk_nope_head_dim": NOPE_DIM,
    "qk_rope_head_dim": ROPE_DIM,
    "v_head_dim": VALUE_DIM,
    "max_position_embeddings": 262144,
    "rope_theta": 50000.0,
    "rope_scaling": {**YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
    "first_k_dense_replace": 1,
    "intermediate_size": DENSE_WIDTH,
    "moe_layer_freq": 1,
    "moe_intermediate_size": EXPERT_WIDTH,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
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

# The tokenizer has Kimi's size and file format. Its tokens are made up: bytes, pairs of letters, and then filler.
PAIRS = ["".join(pair).encode() for pair in itertools.product(" " + string.ascii_letters, repeat=2)]
USED_TOKENS = [bytes([byte]) for byte in range(256)] + PAIRS
SPECIAL_TOKENS = ["[BOS]", "[EOS]", *(f"<|im_{name}|>" for name in ("end", "user", "assistant", "system", "middle"))]
TEMPLATE = (
    "{% for message in messages %}<|im_{{ message.role }}|>{{ message.get('name') or message.role }}<|im_middle|>"
    "{{ message.content }}<|im_end|>{% endfor %}<|im_assistant|>assistant<|im_middle|>"
)


def weights(prefix: str, shapes: dict[str, tuple[int, ...]], *, bias: bool = False) -> Iterator[Tensor]:
    """Yields the bf16 tensors of some modules, given each one's shape."""
    for name, shape in shapes.items():
        yield f"{prefix}.{name}.weight", "BF16", shape
        if bias:
            yield f"{prefix}.{name}.bias", "BF16", shape[:1]


def mlp(width: int) -> dict[str, tuple[int, ...]]:
    return {"gate_proj": (width, HIDDEN), "up_proj": (width, HIDDEN), "down_proj": (HIDDEN, width)}


def layer(index: int) -> Iterator[Tensor]:
    prefix = f"language_model.model.layers.{index}"
    attention = {
        "q_a_proj": (Q_RANK, HIDDEN),
        "q_a_layernorm": (Q_RANK,),
        "q_b_proj": (HEADS * (NOPE_DIM + ROPE_DIM), Q_RANK),
        "kv_a_proj_with_mqa": (KV_RANK + ROPE_DIM, HIDDEN),
        "kv_a_layernorm": (KV_RANK,),
        "kv_b_proj": (HEADS * (NOPE_DIM + VALUE_DIM), KV_RANK),
        "o_proj": (HIDDEN, HEADS * VALUE_DIM),
    }
    yield from weights(prefix, {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)})
    yield from weights(f"{prefix}.self_attn", attention)
    if index == 0:
        yield from weights(f"{prefix}.mlp", mlp(DENSE_WIDTH))
        return
    yield f"{prefix}.mlp.gate.weight", "BF16", (EXPERTS, HIDDEN)
    yield f"{prefix}.mlp.gate.e_score_correction_bias", "F32", (EXPERTS,)
    yield from weights(f"{prefix}.mlp.shared_experts", mlp(EXPERT_WIDTH))
    for expert, (name, (rows, columns)) in itertools.product(range(EXPERTS), mlp(EXPERT_WIDTH).items()):
        module = f"{prefix}.mlp.experts.{expert}.{name}"
        yield f"{module}.weight_packed", "I32", (rows, columns // 8)
        yield f"{module}.weight_scale", "BF16", (rows, columns // GROUP)
        yield f"{module}.weight_shape", "I32", (2,)


def vision_tower() -> Iterator[Tensor]:
    hidden, width = VISION_HIDDEN, VISION_WIDTH
    block: dict[str, tuple[int, ...]] = {"norm0": (hidden,), "wqkv": (3 * hidden, hidden), "wo": (hidden, hidden)}
    block |= {"norm1": (hidden,), "mlp.fc0": (width, hidden), "mlp.fc1": (hidden, width)}
    for index in range(VISION_LAYERS):
        yield from weights(f"vision_tower.encoder.blocks.{index}", block, bias=True)
    ends = {"encoder.final_layernorm": (hidden,), "patch_embed.proj": (hidden, 3, 14, 14)}
    yield from weights("vision_tower", ends, bias=True)
    yield from weights("vision_tower", {"patch_embed.pos_emb": (64, 64, hidden)})


def shards() -> list[Iterator[Tensor]]:
    """Returns each shard's tensors: one shard a layer, and then three for the rest."""
    ends = {"model.embed_tokens": (VOCABULARY, HIDDEN), "model.norm": (HIDDEN,), "lm_head": (VOCABULARY, HIDDEN)}
    merged = 4 * VISION_HIDDEN
    projector = {"pre_norm": (VISION_HIDDEN,), "proj.0": (merged, merged), "proj.2": (HIDDEN, merged)}
    others = [weights("language_model", ends), weights("mm_projector", projector, bias=True), vision_tower()]
    return [*map(layer, range(LAYERS)), *others]


def random_rows(name: str, shape: tuple[int, ...], random: np.random.Generator) -> Iterator[tuple[int, NDArray[Any]]]:
    """Yields the parts of a tensor that are not holes, each with its first row."""

    def normal(std: float, *rows: int) -> NDArray[Any]:
        return (std * random.standard_normal((*rows, shape[-1]), np.float32)).astype(ml_dtypes.bfloat16)

    if name.endswith("norm.weight"):
        yield 0, 1 + normal(0.1)
    elif name.endswith("mlp.gate.weight"):
        yield 0, normal(HIDDEN**-0.5, EXPERTS)
    elif name.endswith("e_score_correction_bias"):
        yield 0, normal(0.01).astype(np.float32)
    elif name.endswith("lm_head.weight"):  # so wide that one of these tokens wins over all those whose logit is 0
        yield 0, normal(6 * HIDDEN**-0.5, len(USED_TOKENS))
    elif name.endswith("embed_tokens.weight"):
        yield 0, normal(1, len(USED_TOKENS))
        yield RANKS, normal(1, len(SPECIAL_TOKENS))


def write_shard(file: BinaryIO, tensors: list[Tensor], random: np.random.Generator) -> int:
    """Writes a sparse shard, and returns its tensors' bytes.

    The order is that of safetensors' own writer, which stores an expert's codes far from its scales.
    """
    header: dict[str, dict[str, Any]] = {}
    size = 0
    for name, dtype, shape in sorted(tensors, key=lambda tensor: (["F32", "I32", "BF16"].index(tensor[1]), tensor[0])):
        start = size
        size += math.prod(shape) * DTYPE_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, size]}
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    base = file.write(len(text).to_bytes(8, "little") + text)
    file.truncate(base + size)
    for name, _, shape in tensors:
        for row, values in random_rows(name, shape, random):
            file.seek(base + header[name]["data_offsets"][0] + row * values.strides[0])
            file.write(values.tobytes())
    return size


def write_tokenizer(folder: Path) -> None:
    tokens = USED_TOKENS + [b"#%06d" % rank for rank in range(len(USED_TOKENS), RANKS)]
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    added = {id: {"content": text, "special": True} for id, text in enumerate(SPECIAL_TOKENS, RANKS)}
    settings = {"added_tokens_decoder": added, "bos_token": "[BOS]", "eos_token": "[EOS]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": RANKS + SPECIAL_TOKENS.index("<|im_end|>")})
    )
    (folder / "chat_template.jinja").write_text(TEMPLATE)


def write(folder: Path) -> None:
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    files: dict[str, str] = {}
    total = 0
    for number, shard in enumerate(shards(), 1):
        tensors = list(shard)
        path = folder / f"model-{number:05}-of-000064.safetensors"
        with path.open("wb") as file:
            total += write_shard(file, tensors, random)
        files |= {name: path.name for name, _, _ in tensors}
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=2))
    print(f"Wrote {folder}: {len(files):,} tensors, {total:,} bytes.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder, on a filesystem that has sparse files")
    folder = parser.parse_args().folder
    if folder.exists():
        parser.error(f"{folder} exists already")
    write(folder)


if __name__ == "__main__":
    main()
