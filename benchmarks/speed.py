"""Prints tightfit's speed beside llama.cpp's, as a Markdown table. Run it with nothing else running."""

import argparse
import contextlib
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil
from ballast import leaving
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.engine.prompt_encoder import PromptEncoder

HERE = Path(__file__).parent
MODELS = {"granite": "ibm-granite/granite-3.1-1b-a400m-instruct", "SmolLM2-1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct"}
FILES = ["*.json", "model.safetensors"]
PROMPT_TOKENS, DECODE_TOKENS = 512, 64
LEFT_BYTES, OUTSIDE_BYTES = 1 << 30, 123_741_824  # what tightfit leaves to the interpreter and the benchmark
SETTINGS = {
    "int4": "int4, resident",
    "bf16": "bf16, resident",
    "streamed": "bf16, 1 GiB left",
    "drafted": "bf16, 1 GiB left, chat with a draft",
}
DRAFTS = {"SmolLM2-1.7B": "HuggingFaceTB/SmolLM2-135M-Instruct"}
CHATS = [
    "Why is the sky blue?",
    "Write a Python function that checks whether a number is prime.",
    "Write a short email to my landlord about a broken heater.",
]
STEADY_TOKENS = 8  # for each prompt, where every token reads the same bytes and takes seconds


def prepare(name: str, work: Path) -> dict[str, dict[str, Path]]:
    """Each engine's model, by precision. What is not in `work` yet is made."""
    source = Path(snapshot_download(MODELS[name], allow_patterns=FILES))
    ours, bf16, q4 = (work / f"{name}-{kind}" for kind in ("int4", "BF16.gguf", "Q4_0.gguf"))
    if not ours.exists():
        subprocess.run([sys.executable, "-m", "tightfit", "quantize", source, ours], check=True, stdout=sys.stderr)
    if not q4.exists():
        from peer import convert

        convert(source, bf16, q4)
    return {"int4": {"tightfit": ours, "llama.cpp": q4}, "bf16": {"tightfit": source, "llama.cpp": bf16}}


def trial(engine: str, model: Path, prompts: list[list[int]], left: int | None, **job: Any) -> dict[str, float]:
    """With so many bytes of the machine's memory `left`."""
    job = {"engine": engine, "model": str(model), "prompts": prompts, "tokens": DECODE_TOKENS, **job}
    job["memory"] = left and left - OUTSIDE_BYTES
    files = list(model.glob("*.safetensors")) if model.is_dir() else [model]
    command = [job.pop("python", sys.executable), HERE / "trial.py", json.dumps(job)]
    with leaving(left, files) if left else contextlib.nullcontext():
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def prose(model: Path, text: Path, tokens: int) -> list[int]:
    ids = Tokenizer.from_file(str(model / "tokenizer.json")).encode(text.read_text("utf-8-sig")[: 20 * tokens]).ids
    if len(ids) < tokens:
        raise SystemExit(f"{text} has fewer than {tokens} tokens.")
    return ids[:tokens]


def chats(model: Path) -> list[list[int]]:
    prompts = PromptEncoder(Checkpoint(model), 1 << 30)
    texts = (prompts.render([{"role": "user", "content": text}], 512) for text in CHATS)
    return [prompts.ids(text, 512, rendered=True) for text in texts]


def row(name: str, setting: str, args: argparse.Namespace) -> str:
    """The engines take turns, and each keeps its best."""
    models = prepare(name, args.work)["int4" if setting == "int4" else "bf16"]
    ours, left = models["tightfit"], LEFT_BYTES if setting in ("streamed", "drafted") else None
    prompts = chats(ours) if setting == "drafted" else [prose(ours, args.text, PROMPT_TOKENS)]
    jobs: dict[str, dict[str, Any]] = {"tightfit": {}, "llama.cpp": {"python": args.peer_python}}
    for job in jobs.values() if left and name in DRAFTS else ():
        job["tokens"] = STEADY_TOKENS
    if setting == "drafted":
        jobs["tightfit"] = {"draft": snapshot_download(DRAFTS[name], allow_patterns=FILES)}
    runs: dict[str, list[dict[str, float]]] = {engine: [] for engine in models}
    for _ in range(args.rounds):
        for engine, model in models.items():
            runs[engine].append(trial(engine, model, prompts, left, threads=args.threads, **jobs[engine]))
    cells = [name, SETTINGS[setting]]
    for phase in ("prefill", "decode"):
        ours, theirs = (max(run[phase] for run in runs[engine]) for engine in ("tightfit", "llama.cpp"))
        cells += [f"{speed:.{0 if speed >= 100 else 1 if speed >= 10 else 2}f}" for speed in (ours, theirs)]
        cells.append(f"**{ours / theirs:.2f}x**")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=HERE.parent / "LICENSE", help="where the prompt comes from")
    parser.add_argument("--work", type=Path, default=HERE.parent / "build/models", help="for 9 GB of converted models")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--peer-python", default=sys.executable, help="a Python with another build of llama.cpp")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    print("| Model | Weights | Prefill | llama.cpp | Ratio | Decode | llama.cpp | Ratio |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for setting in args.only:
        for name in args.models:
            if setting != "drafted" or name in DRAFTS:
                print(row(name, setting, args), flush=True)


if __name__ == "__main__":
    main()
