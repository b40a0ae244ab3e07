"""Prints tightfit's speed on GGUF files beside llama.cpp's and ik_llama.cpp's, as a Markdown table. Run it alone.

The engines run in turn, and each keeps its best speed in each phase.
"""

import argparse
import json
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil

from benchmarks.speed import DECODE_TOKENS, PROMPT_TOKENS, format_comparison
from benchmarks.support.engines import MODELS, measure
from benchmarks.support.models import download, read_prompt
from benchmarks.support.paths import DEFAULT_TEXT
from benchmarks.support.timed_run import Speeds, TimedRun
from tightfit.sizes import parse_size


def measure_ik_llama(llama_bench: Path, file: Path, *, threads: int) -> Speeds:
    """Times ik_llama.cpp with its own benchmark, which draws random tokens. `-rtr 1` repacks the weights at load."""
    phases = ["-p", str(PROMPT_TOKENS), "-n", "0", "-gp", f"{PROMPT_TOKENS},{DECODE_TOKENS}"]
    options = ["-t", str(threads), "-rtr", "1", "-r", "1", "-o", "json"]
    output = subprocess.check_output([llama_bench, "-m", file, *phases, *options], stderr=subprocess.DEVNULL)
    prefill, decode = json.loads(output)
    return Speeds(prefill=prefill["avg_ts"], decode=decode["avg_ts"])


def measure_row(file: Path, prompt: list[int], args: argparse.Namespace) -> str:
    run = TimedRun("tightfit", str(file), [prompt], decode_tokens=DECODE_TOKENS, threads=args.threads)
    engines: list[Callable[[], Speeds]] = [
        partial(measure, run, free_bytes=args.free),
        partial(measure, run._replace(engine="llama.cpp"), free_bytes=args.free),
    ]
    if args.ik_llama_bench:
        engines.append(partial(measure_ik_llama, args.ik_llama_bench, file, threads=args.threads))
    rounds = [[engine() for engine in engines] for _ in range(args.rounds)]

    cells = [file.stem]
    for phase in Speeds._fields:
        ours, *peers = (max(getattr(speeds, phase) for speeds in runs) for runs in zip(*rounds, strict=True))
        comparisons = [format_comparison(ours, theirs) for theirs in peers]
        cells.append(comparisons[0][0])
        cells += [f"{theirs}, {ratio}" for _, theirs, ratio in comparisons]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS, help="the original, whose tokenizer makes the prompt")
    parser.add_argument("files", nargs="+", type=Path, help="GGUF files that were made from it")
    parser.add_argument("--text", type=Path, default=DEFAULT_TEXT, help="where the prompt comes from")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    setting = parser.add_mutually_exclusive_group()
    setting.add_argument("--ik-llama-bench", type=Path, help="ik_llama.cpp's llama-bench, to time that too")
    setting.add_argument("--free", type=parse_size, help="occupy all of the machine's memory but this much")
    args = parser.parse_args()

    peers = ["llama.cpp", "ik_llama.cpp"] if args.ik_llama_bench else ["llama.cpp"]
    columns = ["Prefill", *peers, "Decode", *peers]
    print(f"| File | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    prompt = read_prompt(args.text, download(MODELS[args.model]), PROMPT_TOKENS)
    for file in args.files:
        print(measure_row(file, prompt, args), flush=True)


if __name__ == "__main__":
    main()
