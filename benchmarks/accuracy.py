"""Prints the mean KL divergence from transformers in float32, for float weights and for int4 ones.

An int4 checkpoint is compared with its own decoded weights, so the figure is the kernels' error and not rounding's.
The text is cut into chunks of 512 tokens, each run from an empty context, and the second half of each is scored.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

import tightfit

sys.path.append(str(Path(__file__).parent.parent / "tests/support"))
import tiny

MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
]
CHUNK = 512


def download(repo: str) -> Path:
    return Path(snapshot_download(repo, allow_patterns=["*.json", "model.safetensors"]))


def chunks_of(path: Path, model: Path, count: int) -> list[list[int]]:
    text = path.read_text(encoding="utf-8-sig").lstrip("\n")[: 10 * CHUNK * count]
    ids = Tokenizer.from_file(str(model / "tokenizer.json")).encode(text).ids[: CHUNK * count]
    return [ids[start : start + CHUNK] for start in range(0, len(ids) - CHUNK + 1, CHUNK)]


def divergence(reference: Path, ours: Path, chunks: list[list[int]]) -> float:
    oracle = tiny.oracle(reference)
    with tightfit.load(ours, context=CHUNK) as model:
        return np.mean([tiny.kl(tiny.oracle_logits(oracle, ids), model.logits(ids))[CHUNK // 2 :] for ids in chunks])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--chunks", type=int, default=16)
    args = parser.parse_args()
    print("| Model | bf16 | int4 |\n|---|--:|--:|")
    for repo in MODELS:
        source = download(repo)
        chunks = chunks_of(args.text, source, args.chunks)
        with tempfile.TemporaryDirectory() as work:
            int4 = Path(work, "int4")
            subprocess.run([sys.executable, "-m", "tightfit", "quantize", source, int4], check=True, stdout=sys.stderr)
            decoded = tiny.save_decoded(int4, Path(work, "decoded"))
            figures = divergence(source, source, chunks), divergence(decoded, int4, chunks)
        print(f"| {repo} | {figures[0]:.5f} | {figures[1]:.4f} |", flush=True)


if __name__ == "__main__":
    main()
