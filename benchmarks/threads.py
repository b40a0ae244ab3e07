"""Prints prefill and decode speed by thread count and context length, as a Markdown table. Run it alone.

The models are random Q4_0 files in the shapes of published ones, so it needs no network. Each figure is for tokens that
follow `depth` others, and is the best of some rounds. Nothing is sampled. With --llama-bench, llama.cpp runs the same
file in the same way.
"""

import argparse
import json
import subprocess
import time
from pathlib import Path

import numpy as np

import tightfit
from benchmarks.support.paths import RANDOM_MODELS
from benchmarks.support.random_gguf import write_gguf
from benchmarks.support.shapes import CONFIGS, model_config
from benchmarks.support.timed_run import Speeds
from tightfit.ops import _native
from tightfit.platform import process
from tightfit.runtime.batch import Batch, Segment
from tightfit.runtime.model_runner import ModelRunner

SEQUENCE = -1  # a number that the scheduler never uses

SpeedTable = dict[tuple[int, int], Speeds]
"""By depth and thread count."""


class TimedSequence:
    """One sequence of a loaded model. The weights and the KV cache stay while the thread count changes."""

    def __init__(self, model: tightfit.Model) -> None:
        runner = model._engine.runner
        assert isinstance(runner, ModelRunner)
        self._runner = runner
        self._instruction_set = model._engine.planner.spec.device.instruction_set
        self._random = np.random.default_rng(0)
        self._length = 0

    def use_threads(self, threads: int) -> None:
        self._runner.truncate(SEQUENCE, self._length)  # drops the captured step, which refers to the old threads
        self._runner.store.backend.machine = _native.Machine(self._instruction_set, threads)

    def seek(self, depth: int) -> None:
        """Cuts the sequence to `depth` tokens, or fills it up to that."""
        if depth < self._length:
            self._runner.truncate(SEQUENCE, depth)
            self._length = depth
        self._append(depth - self._length, decode=False)

    def speed(self, *, depth: int, tokens: int, decode: bool) -> float:
        self.seek(depth)
        began = time.perf_counter()
        self._append(tokens, decode=decode)
        return tokens / (time.perf_counter() - began)

    def _append(self, tokens: int, *, decode: bool) -> None:
        end = self._length + tokens
        while self._length < end:
            count = 1 if decode else min(self._runner.chunk_tokens, end - self._length)
            ids = self._random.integers(self._runner.decoder.vocab_size, size=count).tolist()
            segment = Segment(SEQUENCE, position=self._length, tokens=count)
            self._runner.submit(Batch([segment], [decode] * count, ids, logits_for=[count - 1]))
            self._length += count


def measure_tightfit(file: Path, args: argparse.Namespace) -> SpeedTable:
    table = {}
    with tightfit.load(file) as model:
        sequence = TimedSequence(model)
        sequence.seek(args.prefill)  # reads the experts
        for depth in args.depths:
            sequence.use_threads(max(args.threads))
            sequence.seek(depth)
            for threads in args.threads:
                sequence.use_threads(threads)
                rounds = range(args.rounds)
                table[depth, threads] = Speeds(
                    prefill=max(sequence.speed(depth=depth, tokens=args.prefill, decode=False) for _ in rounds),
                    decode=max(sequence.speed(depth=depth, tokens=args.decode, decode=True) for _ in rounds),
                )
    return table


def measure_llama_cpp(file: Path, args: argparse.Namespace) -> SpeedTable:
    """Runs llama-bench, with its defaults for everything that is not measured."""
    options = {
        "--model": file,
        "--threads": ",".join(map(str, args.threads)),
        "--n-depth": ",".join(map(str, args.depths)),
        "--n-prompt": args.prefill,
        "--n-gen": args.decode,
        "--repetitions": args.rounds,
        "--output": "json",
    }
    words = [str(word) for option in options.items() for word in option]
    results = json.loads(subprocess.check_output([args.llama_bench, *words]))
    prefills = {(each["n_depth"], each["n_threads"]): max(each["samples_ts"]) for each in results if each["n_prompt"]}
    decodes = {(each["n_depth"], each["n_threads"]): max(each["samples_ts"]) for each in results if each["n_gen"]}
    return {key: Speeds(prefill=prefills[key], decode=decodes[key]) for key in prefills}


def print_rows(name: str, args: argparse.Namespace) -> None:
    file_name = f"{name}-{args.layers}-layers" if args.layers else name
    file = write_gguf(args.work / f"{file_name}.gguf", model_config(name, args.layers))
    own_table = measure_tightfit(file, args)
    peer_table = measure_llama_cpp(file, args) if args.llama_bench else None
    for (depth, threads), speeds in own_table.items():
        cells = [file_name, f"{depth:,}", str(threads)]
        for phase, speed in speeds._asdict().items():
            cells.append(f"{speed:.1f}")
            if peer_table:
                peer_speed = getattr(peer_table[depth, threads], phase)
                cells.append(f"{peer_speed:.1f}, **{speed / peer_speed:.2f}x**")
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    cores = process.usable_cores()
    halvings = [cores >> times for times in range(cores.bit_length())]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CONFIGS, default=["Qwen3-0.6B"])
    parser.add_argument("--threads", type=int, nargs="+", default=halvings)
    parser.add_argument("--depths", type=int, nargs="+", default=[0, 4096])
    parser.add_argument("--prefill", type=int, default=512, help="tokens")
    parser.add_argument("--decode", type=int, default=32, help="tokens")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--layers", type=int, help="fewer than the models have, for a quick look")
    parser.add_argument("--llama-bench", type=Path, help="llama.cpp's llama-bench, to time that too")
    parser.add_argument("--work", type=Path, default=RANDOM_MODELS)
    args = parser.parse_args()

    peers = ["llama.cpp"] if args.llama_bench else []
    columns = ["Depth", "Threads", "Prefill", *peers, "Decode", *peers]
    print(f"| Model | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}", flush=True)
    for name in args.models:
        print_rows(name, args)


if __name__ == "__main__":
    main()
