"""Prints tightfit's speed beside llama.cpp's, as a Markdown table. Run it with nothing else running."""

import argparse
import sys
from pathlib import Path

import psutil

from benchmarks.support.engines import MODELS, measure, prepare_checkpoints
from benchmarks.support.models import SMOLLM2_135M, download, read_prompt
from benchmarks.support.paths import CONVERTED_MODELS, DEFAULT_TEXT
from benchmarks.support.timed_run import Speeds, TimedRun
from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.engine.prompt_encoder import PromptEncoder

PROMPT_TOKENS = 512
DECODE_TOKENS = 64
STREAMED_DENSE_TOKENS = 8  # a streamed dense model reads the same bytes for every token, and takes seconds for each
STREAMED_FREE_BYTES = 1 << 30
SETTINGS = {
    "int4": "int4, resident",
    "bf16": "bf16, resident",
    "streamed": "bf16, 1 GiB left",
    "drafted": "bf16, 1 GiB left, chat with a draft",
}
DENSE_MODELS = {"SmolLM2-1.7B"}
DRAFT_MODELS = {"SmolLM2-1.7B": SMOLLM2_135M}
CHATS = [
    "Why is the sky blue?",
    "Write a Python function that checks whether a number is prime.",
    "Write a short email to my landlord about a broken heater.",
]


def chat_prompts(model: Path) -> list[list[int]]:
    """Returns the token ids of each of `CHATS`, through the model's chat template."""
    any_vocab_size = 1 << 30
    encoder = PromptEncoder(Checkpoint(model), any_vocab_size)
    texts = [encoder.render([{"role": "user", "content": chat}], PROMPT_TOKENS) for chat in CHATS]
    return [encoder.encode(text, PROMPT_TOKENS, rendered=True) for text in texts]


def format_comparison(ours: float, theirs: float) -> list[str]:
    """Returns three cells: both speeds, to about three digits, and their ratio."""
    cells = []
    for speed in (ours, theirs):
        decimals = 0 if speed >= 100 else 1 if speed >= 10 else 2
        cells.append(f"{speed:.{decimals}f}")
    return [*cells, f"**{ours / theirs:.2f}x**"]


def measure_row(name: str, setting: str, args: argparse.Namespace) -> str:
    """Returns one row of the table. The engines run alternately, and each keeps its best speed in each phase."""
    checkpoints = prepare_checkpoints(name, args.work)["int4" if setting == "int4" else "bf16"]
    checkpoint = checkpoints["tightfit"]
    free_bytes = STREAMED_FREE_BYTES if setting in ("streamed", "drafted") else None
    prompts = chat_prompts(checkpoint) if setting == "drafted" else [read_prompt(args.text, checkpoint, PROMPT_TOKENS)]
    decode_tokens = STREAMED_DENSE_TOKENS if free_bytes and name in DENSE_MODELS else DECODE_TOKENS

    our_run = TimedRun("tightfit", str(checkpoint), prompts, decode_tokens=decode_tokens, threads=args.threads)
    their_run = our_run._replace(engine="llama.cpp", model=str(checkpoints["llama.cpp"]))
    if setting == "drafted":
        our_run = our_run._replace(draft=str(download(DRAFT_MODELS[name])), decode_tokens=DECODE_TOKENS)

    ours: list[Speeds] = []
    theirs: list[Speeds] = []
    for _ in range(args.rounds):
        ours.append(measure(our_run, free_bytes=free_bytes))
        theirs.append(measure(their_run, free_bytes=free_bytes, python=args.peer_python))
    cells = [name, SETTINGS[setting]]
    cells += format_comparison(max(run.prefill for run in ours), max(run.prefill for run in theirs))
    cells += format_comparison(max(run.decode for run in ours), max(run.decode for run in theirs))
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=DEFAULT_TEXT, help="where the prompt comes from")
    parser.add_argument("--work", type=Path, default=CONVERTED_MODELS, help="for 9 GB of converted models")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--peer-python", default=sys.executable, help="a Python with another build of llama.cpp")
    args = parser.parse_args()

    print("| Model | Weights | Prefill | llama.cpp | Ratio | Decode | llama.cpp | Ratio |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for setting in args.only:
        for name in args.models:
            if setting != "drafted" or name in DRAFT_MODELS:
                print(measure_row(name, setting, args), flush=True)


if __name__ == "__main__":
    main()
