"""Prints how many cores one step could keep busy, as a Markdown table. It needs no network, and only one core.

The figure is work over critical path. Work is a step's CPU time on one thread. For the critical path, the step is
divided as for --threads threads, and one thread runs and times every task: it is the longest task of each parallel
job, and all the time between jobs, Python's included. Each time is the least of some rounds. The figure leaves out
memory bandwidth and the cost of starting a job, so it is an upper bound on the speed-up.

Each model is a few random int4 layers in a published shape, whose times are scaled to all the model's layers. Its
vocabulary is small, so the head adds almost no work, and nothing is sampled.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tightfit
from benchmarks.support.paths import RANDOM_MODELS
from benchmarks.support.shapes import CONFIGS, KIMI_K2, LLAMA_3_8B
from tightfit.ops import PAGE_TOKENS, _native
from tightfit.runtime.batch import Batch, Segment
from tightfit.runtime.model_runner import ModelRunner

MODELS = {
    "Llama-3-8B": LLAMA_3_8B,
    "Qwen3-30B-A3B": CONFIGS["Qwen3-30B-A3B"],
    "Kimi-K2": KIMI_K2 | {"n_routed_experts": 32, "first_k_dense_replace": 0},  # one layer's 384 would take 9 GB
}
TRACED_LAYERS = {"Llama-3-8B": 1, "Qwen3-30B-A3B": 4, "Kimi-K2": 1}
SEQUENCE = -1  # a number that the scheduler never uses


class Section(NamedTuple):
    """A part of a step: its CPU seconds, and those of each task of each of its parallel jobs."""

    seconds: float
    jobs: list[list[float]]


def critical_path(rounds: tuple[Section, ...]) -> float:
    serial = min(section.seconds - sum(map(sum, section.jobs)) for section in rounds)
    jobs = zip(*(section.jobs for section in rounds), strict=True)
    return serial + sum(float(np.min(tasks, axis=0).max()) for tasks in jobs)


class TracedSequence:
    """One sequence, whose steps are each traced in three sections: before the layers, the layers, and after them."""

    def __init__(self, runner: ModelRunner, instruction_set: str, depth: int) -> None:
        self._runner = runner
        self._instruction_set = instruction_set
        self._depth = depth
        self._sections: list[Section] = []
        self._began = 0.0
        runner.run_layers = self._as_section(runner.run_layers)
        self._fill_cache()

    def trace(self, *, threads: int, tokens: int, rounds: int) -> list[tuple[Section, ...]]:
        """Returns every round of each section. A single token is in decode, and its first step captures the graph."""
        self._runner.truncate(SEQUENCE, self._depth)
        self._runner.store.backend.machine = _native.Machine(self._instruction_set, threads)
        if tokens == 1:
            self._step(self._depth, tokens)
            replay = self._runner._replay
            if replay._graph:
                replay._graph = self._as_section(replay._graph)
            steps = [self._step(self._depth + 1 + number, tokens) for number in range(rounds)]
        else:
            steps = []
            for _ in range(rounds):
                self._runner.truncate(SEQUENCE, self._depth - tokens)
                steps.append(self._step(self._depth - tokens, tokens))
        return list(zip(*steps, strict=True))

    def _fill_cache(self) -> None:
        """Computes one page and copies it, since attention takes as long whatever the keys are."""
        self._step(0, PAGE_TOKENS)
        store = self._runner.store
        with store.batch(tokens=1):
            store.make_room(tokens=1, segments=[Segment(SEQUENCE, PAGE_TOKENS, self._depth - PAGE_TOKENS)])
            with store.kv.importing(SEQUENCE, self._depth) as tables:
                for pool, table in zip(store.kv.pools, tables, strict=True):
                    records = pool.read_records(table.pages[0])
                    copies = [pool.add_page(records, encoded=False) for _ in range(self._depth // PAGE_TOKENS - 1)]
                    pool.replace_pages(table, slice(1, None), copies)
                    table.length = self._depth

    def _step(self, position: int, tokens: int) -> list[Section]:
        ids = np.random.default_rng(0).integers(self._runner.decoder.vocab_size, size=tokens).tolist()
        batch = Batch([Segment(SEQUENCE, position, tokens)], [tokens == 1] * tokens, ids, logits_for=[tokens - 1])
        self._next_section()
        self._sections = []
        self._runner.submit(batch)
        self._next_section()
        return self._sections.copy()

    def _as_section(self, function: Callable[..., None]) -> Any:
        def run(*args: Any, **kwargs: Any) -> None:
            self._next_section()
            function(*args, **kwargs)
            self._next_section()

        return run

    def _next_section(self) -> None:
        seconds = time.thread_time() - self._began
        machine = self._runner.store.backend.machine
        self._sections.append(Section(seconds, machine.stop_trace() or []))
        machine.start_trace()
        self._began = time.thread_time()


def checkpoint(name: str, work: Path) -> Path:
    folder = work / f"{name}-trace"
    if (folder / "config.json").exists():  # and so there is no need to import torch
        return folder
    from benchmarks.support.random_checkpoints import write_checkpoint

    config = MODELS[name] | {"num_hidden_layers": TRACED_LAYERS[name], "vocab_size": 1024}
    return write_checkpoint(folder, config, int4=True)


def print_rows(name: str, args: argparse.Namespace) -> None:
    repeats = (1, MODELS[name]["num_hidden_layers"] / TRACED_LAYERS[name], 1)  # of each section
    with tightfit.load(checkpoint(name, args.work), context=args.depth + PAGE_TOKENS, threads=1) as model:
        runner = model._engine.runner
        assert isinstance(runner, ModelRunner)
        sequence = TracedSequence(runner, model._engine.planner.spec.device.instruction_set, args.depth)
        prefill_tokens = min(args.prefill, runner.chunk_tokens)
        for phase, tokens, rounds in (("decode", 1, 10 * args.rounds), ("prefill", prefill_tokens, args.rounds)):
            alone = sequence.trace(threads=1, tokens=tokens, rounds=rounds)
            divided = sequence.trace(threads=args.threads, tokens=tokens, rounds=rounds)
            work = np.dot(repeats, [min(section.seconds for section in rounds) for rounds in alone])
            path = np.dot(repeats, [critical_path(rounds) for rounds in divided])
            jobs = len(divided[1][0].jobs) // TRACED_LAYERS[name]
            cells = [name, phase, tokens, jobs, f"{1e3 * work:,.0f}", f"{1e3 * path:,.1f}"]
            print(f"| {' | '.join(map(str, cells))} | **{work / path:.0f}** |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--threads", type=int, default=64)
    parser.add_argument("--depth", type=int, default=8192, help="tokens, in whole pages")
    parser.add_argument("--prefill", type=int, default=512, help="tokens")
    parser.add_argument("--rounds", type=int, default=2, help="of prefill; decode has ten times as many")
    parser.add_argument("--work", type=Path, default=RANDOM_MODELS)
    args = parser.parse_args()

    columns = ["Tokens", "Jobs a layer", "Work, ms", "Critical path, ms", "Ratio"]
    print(f"| Model | Phase | {' | '.join(columns)} |\n|---|---|{'--:|' * len(columns)}", flush=True)
    for name in args.models:
        print_rows(name, args)


if __name__ == "__main__":
    main()
