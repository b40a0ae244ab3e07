"""Prints tightfit's speed beside llama.cpp's and ik_llama.cpp's, as a Markdown table. Run it alone."""

import argparse
import json
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import psutil

from benchmarks.support.ballast import occupy_memory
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


def measure_ik_llama(
    llama_bench: Path, file: Path, *, threads: int, decode_tokens: int = DECODE_TOKENS, free_bytes: int | None = None
) -> Speeds:
    """Times ik_llama.cpp with its own benchmark, which draws random tokens.

    `-rtr 1` repacks the weights into memory at load, so it is left out if only `free_bytes` are left.
    """
    phases = ["-p", str(PROMPT_TOKENS), "-n", "0", "-gp", f"{PROMPT_TOKENS},{decode_tokens}"]
    options = ["-t", str(threads), "-rtr", "0" if free_bytes else "1", "-r", "1", "-o", "json"]
    with occupy_memory(free_bytes, uncached=[file]) if free_bytes else nullcontext():
        output = subprocess.check_output([llama_bench, "-m", file, *phases, *options], stderr=subprocess.DEVNULL)
    prefill, decode = json.loads(output)
    return Speeds(prefill=prefill["avg_ts"], decode=decode["avg_ts"])


def table_heading(first_column: str, *, has_ik_llama: bool) -> str:
    peers = ["llama.cpp", "ik_llama.cpp"] if has_ik_llama else ["llama.cpp"]
    columns = ["Prefill", *peers, "Decode", *peers]
    return f"| {first_column} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}"


def format_speeds(rounds: list[list[Speeds]]) -> str:
    """Returns the cells of each engine's best speed in each phase. Ours comes first, and a peer's has our ratio."""

    def three_digits(speed: float) -> str:
        return f"{speed:.{0 if speed >= 100 else 1 if speed >= 10 else 2}f}"

    cells = []
    for phase in Speeds._fields:
        ours, *peers = (max(getattr(speeds, phase) for speeds in runs) for runs in zip(*rounds, strict=True))
        cells += [three_digits(ours), *(f"{three_digits(theirs)}, **{ours / theirs:.2f}x**" for theirs in peers)]
    return " | ".join(cells)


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

    engines = [
        partial(measure, our_run, free_bytes=free_bytes),
        partial(measure, their_run, free_bytes=free_bytes, python=args.peer_python),
    ]
    if args.ik_llama_bench:
        options = {"threads": args.threads, "decode_tokens": decode_tokens, "free_bytes": free_bytes}
        engines.append(partial(measure_ik_llama, args.ik_llama_bench, checkpoints["llama.cpp"], **options))
    rounds = [[engine() for engine in engines] for _ in range(args.rounds)]
    return f"| {name}, {SETTINGS[setting]} | {format_speeds(rounds)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=DEFAULT_TEXT, help="where the prompt comes from")
    parser.add_argument("--work", type=Path, default=CONVERTED_MODELS, help="for 9 GB of converted models")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--peer-python", default=sys.executable, help="a Python with another build of llama.cpp")
    parser.add_argument("--ik-llama-bench", type=Path, help="ik_llama.cpp's llama-bench, to time that too")
    args = parser.parse_args()

    print(table_heading("Model", has_ik_llama=bool(args.ik_llama_bench)))
    for setting in args.only:
        for name in args.models:
            if setting != "drafted" or name in DRAFT_MODELS:
                print(measure_row(name, setting, args), flush=True)


if __name__ == "__main__":
    main()
