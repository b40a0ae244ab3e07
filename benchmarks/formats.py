"""Prints each weight format's resident speed beside symmetric int4's, as a Markdown table. Run it alone.

The model is random, with SmolLM2-1.7B's layers and almost no head. Decode is counted in bytes of weights a second, and
prefill in tokens. The format and int4 take turns, and each keeps its best.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

import tightfit
from tightfit.ops import _native

sys.path.append(str(Path(__file__).parent.parent / "tests/support"))
import packers

HIDDEN, WIDTH, LAYERS, VOCABULARY = 2048, 8192, 16, 256
PROMPT, ANSWER = 128, 32
SHAPES = {
    **{f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"},
    "mlp.gate_proj": (WIDTH, HIDDEN),
    "mlp.up_proj": (WIDTH, HIDDEN),
    "mlp.down_proj": (HIDDEN, WIDTH),
}
CONFIG = {"model_type": "llama", "hidden_size": HIDDEN, "intermediate_size": WIDTH, "num_attention_heads": 32}
CONFIG |= {"num_hidden_layers": LAYERS, "vocab_size": VOCABULARY, "tie_word_embeddings": True}
DEFAULT = [
    "fp8-block",
    "fp8-row",
    "mxfp4",
    "zero-points",
    "act-order",
    "mlx",
    "mlx-8",
    "gptq-v2",
    "awq",
    "stacked-int4",
]


def write(folder: Path, packer: Callable[..., Any], settings: dict[str, Any]) -> int:
    """Returns the bytes of the layers' matrices."""
    packed = {shape: packer(0.02 * torch.randn(shape))[0] for shape in set(SHAPES.values())}
    tensors = {
        f"model.layers.{layer}.{module}.{kind}": value.contiguous().clone()
        for layer in range(LAYERS)
        for module, shape in SHAPES.items()
        for kind, value in packed[shape].items()
    }
    size = sum(value.nbytes for value in tensors.values())
    norms = [f"layers.{layer}.{name}_layernorm" for layer in range(LAYERS) for name in ("input", "post_attention")]
    tensors |= {f"model.{name}.weight": torch.ones(HIDDEN) for name in ("norm", *norms)}
    folder.mkdir()
    save_file({**tensors, "model.embed_tokens.weight": torch.randn(VOCABULARY, HIDDEN)}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | settings))
    return size


def best_speeds(folders: list[Path], rounds: int) -> list[tuple[float, float]]:
    """Tokens a second for each, in prefill and in decode from an empty context."""
    models = [tightfit.load(folder, context=2 * PROMPT) for folder in folders]
    best = [(0.0, 0.0)] * len(models)
    for _ in range(rounds):
        for index, model in enumerate(models):
            prefill = model.generate(list(range(PROMPT)), max_tokens=1).stats.prefill_tokens_per_s
            decode = model.generate([0], max_tokens=ANSWER, ignore_eos=True).stats.decode_tokens_per_s
            best[index] = max(best[index][0], prefill), max(best[index][1], decode)
    for model in models:
        model.close()
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=packers.FORMATS, default=DEFAULT)
    parser.add_argument("--isas", nargs="+", choices=_native.instruction_sets(), default=_native.instruction_sets()[:1])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print("| Format | Kernels | Decode, GB/s | Of int4's | Prefill, tokens/s | Of int4's |\n|---|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as work:
        int4, other = Path(work, "int4"), Path(work, "other")
        int4_bytes = write(int4, partial(packers.compressed, symmetric=True), {})
        for name in args.formats:
            size = write(other, *packers.FORMATS[name][1:])
            os.sync()
            for isa in args.isas:
                os.environ["TIGHTFIT_ISA"] = isa
                (prefill, decode), (int4_prefill, int4_decode) = best_speeds([other, int4], args.rounds)
                rates = f"{size * decode / 1e9:.1f} | {size * decode / (int4_bytes * int4_decode):.2f}x"
                print(f"| {name} | {isa} | {rates} | {prefill:.0f} | {prefill / int4_prefill:.2f}x |", flush=True)
            shutil.rmtree(other)


if __name__ == "__main__":
    main()
