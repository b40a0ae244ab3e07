"""Prints each weight format's resident speed beside symmetric int4's, as a Markdown table. Run it alone.

The model is random, with SmolLM2-1.7B's layers and almost no head. Decode is counted in bytes of weights a second, and
prefill in tokens. The format and int4 run alternately, and each keeps its best.
"""

import argparse
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import save_file

import tightfit
from benchmarks.support.timed_run import Speeds
from tests.support import packers
from tightfit.ops import _native

HIDDEN = 2048
INTERMEDIATE = 8192
LAYERS = 16
VOCABULARY = 256
PROMPT_TOKENS = 128
DECODE_TOKENS = 32
SHAPES = {
    **{f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"},
    "mlp.gate_proj": (INTERMEDIATE, HIDDEN),
    "mlp.up_proj": (INTERMEDIATE, HIDDEN),
    "mlp.down_proj": (HIDDEN, INTERMEDIATE),
}
CONFIG = {
    "model_type": "llama",
    "hidden_size": HIDDEN,
    "intermediate_size": INTERMEDIATE,
    "num_attention_heads": 32,
    "num_hidden_layers": LAYERS,
    "vocab_size": VOCABULARY,
    "tie_word_embeddings": True,
}
DEFAULT_FORMATS = [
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


def write_checkpoint(folder: Path, packer: Callable[..., Any], settings: dict[str, Any]) -> int:
    """Writes the model in one format, and returns the bytes of its layers' matrices."""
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


def best_speeds(folders: list[Path], rounds: int) -> list[Speeds]:
    """Returns each checkpoint's best speed in prefill, and in decode from an empty context."""
    models = [tightfit.load(folder, context=2 * PROMPT_TOKENS) for folder in folders]
    best = [Speeds(prefill=0.0, decode=0.0)] * len(models)
    for _ in range(rounds):
        for index, model in enumerate(models):
            prefill = model.generate(list(range(PROMPT_TOKENS)), max_tokens=1).stats.prefill_tokens_per_s
            decode = model.generate([0], max_tokens=DECODE_TOKENS, ignore_eos=True).stats.decode_tokens_per_s
            best[index] = Speeds(prefill=max(best[index].prefill, prefill), decode=max(best[index].decode, decode))
    for model in models:
        model.close()
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=packers.FORMATS, default=DEFAULT_FORMATS)
    parser.add_argument("--isas", nargs="+", choices=_native.instruction_sets(), default=_native.instruction_sets()[:1])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print("| Format | Kernels | Decode, GB/s | Of int4's | Prefill, tokens/s | Of int4's |\n|---|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as work:
        int4_folder = Path(work, "int4")
        folder = Path(work, "other")
        int4_bytes = write_checkpoint(int4_folder, partial(packers.compressed, symmetric=True), {})
        for name in args.formats:
            _, packer, settings = cast(tuple[str, Callable[..., Any], dict[str, Any]], packers.FORMATS[name])
            weight_bytes = write_checkpoint(folder, packer, settings)
            os.sync()
            for isa in args.isas:
                os.environ["TIGHTFIT_ISA"] = isa
                speeds, int4_speeds = best_speeds([folder, int4_folder], args.rounds)
                bandwidth = weight_bytes * speeds.decode
                decode = f"{bandwidth / 1e9:.1f} | {bandwidth / (int4_bytes * int4_speeds.decode):.2f}x"
                prefill = f"{speeds.prefill:.0f} | {speeds.prefill / int4_speeds.prefill:.2f}x"
                print(f"| {name} | {isa} | {decode} | {prefill} |", flush=True)
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
