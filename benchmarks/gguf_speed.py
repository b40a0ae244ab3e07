"""Prints tightfit's speed on GGUF files beside llama.cpp's and ik_llama.cpp's, as a Markdown table. Run it alone.

The engines run in turn, and each keeps its best speed in each phase.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil

from benchmarks.speed import DECODE_TOKENS, PROMPT_TOKENS, format_speeds, measure_ik_llama, table_heading
from benchmarks.support.engines import MODELS, measure
from benchmarks.support.models import download, read_prompt
from benchmarks.support.paths import DEFAULT_TEXT
from benchmarks.support.timed_run import Speeds, TimedRun
from tightfit.sizes import parse_size


def measure_row(file: Path, prompt: list[int], args: argparse.Namespace) -> str:
    run = TimedRun("tightfit", str(file), [prompt], decode_tokens=DECODE_TOKENS, threads=args.threads)
    engines: list[Callable[[], Speeds]] = [
        partial(measure, run, free_bytes=args.free),
        partial(measure, run._replace(engine="llama.cpp"), free_bytes=args.free),
    ]
    if args.ik_llama_bench:
        engines.append(partial(measure_ik_llama, args.ik_llama_bench, file, threads=args.threads))
    rounds = [[engine() for engine in engines] for _ in range(args.rounds)]

    return f"| {file.stem} | {format_speeds(rounds)} |"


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

    print(table_heading("File", has_ik_llama=bool(args.ik_llama_bench)))
    prompt = read_prompt(args.text, download(MODELS[args.model]), PROMPT_TOKENS)
    for file in args.files:
        print(measure_row(file, prompt, args), flush=True)


if __name__ == "__main__":
    main()
