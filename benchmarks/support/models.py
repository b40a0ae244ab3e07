"""The published models that the benchmarks run, and prompts for them."""

from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

SMOLLM2_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOLLM2_1_7B = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
ORIGINALS = {
    "granite": GRANITE,
    "SmolLM2-135M": SMOLLM2_135M,
    "SmolLM2-360M": SMOLLM2_360M,
    "SmolLM2-1.7B": SMOLLM2_1_7B,
}
"""The models whose quantized copies are compared, by their names on a command line."""

CHUNK_TOKENS = 512
FIRST_SCORED = CHUNK_TOKENS // 2
"""A chunk's first half is only context."""


def download(repo: str) -> Path:
    """Returns the folder of a model in the Hub's cache."""
    return Path(snapshot_download(repo, allow_patterns=["*.json", "model*.safetensors"]))


def read_chunks(text: Path, model: Path, count: int) -> list[list[int]]:
    """Returns up to `count` whole chunks of `CHUNK_TOKENS` token ids, from the start of a text."""
    tokens = CHUNK_TOKENS * count
    ids = _encode(text.read_text("utf-8-sig").lstrip("\n")[: 10 * tokens], model)[:tokens]
    return [ids[start : start + CHUNK_TOKENS] for start in range(0, len(ids) - CHUNK_TOKENS + 1, CHUNK_TOKENS)]


def read_prompt(text: Path, model: Path, tokens: int) -> list[int]:
    """Returns the first token ids of a text."""
    ids = _encode(text.read_text("utf-8-sig")[: 20 * tokens], model)
    if len(ids) < tokens:
        raise SystemExit(f"{text} has fewer than {tokens} tokens.")
    return ids[:tokens]


def _encode(text: str, model: Path) -> list[int]:
    return Tokenizer.from_file(str(model / "tokenizer.json")).encode(text).ids
