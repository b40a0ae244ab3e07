"""Prints what decoding loses to Python, an idle disk, too many threads or a busy neighbour."""

import argparse
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any
from unittest.mock import patch

import tightfit
from benchmarks.support.simulated_disk import DISKS, simulate_disk
from tightfit.memory import bandwidth_probe
from tightfit.memory.cost_model import streamed_bytes
from tightfit.ops import CpuBackend
from tightfit.runtime.decode_replay import DecodeReplay

CHAT = [{"role": "user", "content": "Tell me the story of a lighthouse keeper."}]
PROBES_PER_ROUND = 4
PROBE_BYTES = 1 << 30
TOO_MANY_THREADS = 16


def load(args: argparse.Namespace, **options: Any) -> tightfit.Model:
    return tightfit.load(args.model, memory=args.memory, context=512, draft="none", **options)


def start_decoding(model: tightfit.Model, tokens: int) -> tightfit.Stream:
    """Returns an answer whose prefill is over."""
    stream = model.stream_chat(CHAT, max_tokens=tokens, seed=0, ignore_eos=True)
    next(stream)
    return stream


def decode_speed(model: tightfit.Model, tokens: int) -> float:
    return start_decoding(model, tokens).completion().stats.decode_tokens_per_s


@contextmanager
def time_calls(owner: type, method: Callable[..., None], seconds: list[float]) -> Iterator[None]:
    """Appends the duration of each call of a class's method to `seconds`."""

    def timed(*arguments: Any, **options: Any) -> None:
        start = time.perf_counter()
        method(*arguments, **options)
        seconds.append(time.perf_counter() - start)

    with patch.object(owner, method.__name__, timed):
        yield


def python_share(args: argparse.Namespace) -> None:
    """Prints an upper bound on Python's share of decoding. Only graph replays and eager matmuls count as kernels."""
    kernel_seconds: list[float] = []
    with load(args) as model:
        stream = start_decoding(model, args.tokens)
        with (
            time_calls(DecodeReplay, DecodeReplay.replay, kernel_seconds),
            time_calls(CpuBackend, CpuBackend.matmul, kernel_seconds),
        ):
            start = time.perf_counter()
            stream.completion()
            seconds = time.perf_counter() - start
    print(f"outside the kernels: at most {1 - sum(kernel_seconds) / seconds:.1%}")


def disk_use(args: argparse.Namespace) -> None:
    """Prints the rate at which decoding reads weights beside the disk's own, and how much of that it uses."""
    probe_rates = []
    seconds = 0.0
    counted: Counter[str] = Counter()
    with simulate_disk(args.disk), load(args) as model:
        runner = model._engine.runner
        spec = model._engine.planner.spec
        shard = spec.checkpoint.source.paths(spec.checkpoint.tensors.files)[0]
        for _ in range(args.rounds):
            if not args.disk:
                probe_rates += [bandwidth_probe.disk_speed(shard, PROBE_BYTES) for _ in range(PROBES_PER_ROUND)]
            stream = start_decoding(model, args.tokens)
            counted.subtract(runner.io_counters()._asdict())
            start = time.perf_counter()
            stream.completion()
            seconds += time.perf_counter() - start
            counted.update(runner.io_counters()._asdict())
        tokens = args.rounds * (args.tokens - 1)
        used_bytes = tokens * streamed_bytes(spec.weight_map, runner.store.plan)
        used_bytes += counted["expert_misses"] * spec.weight_map.expert_bytes // max(1, spec.weight_map.expert_count)
    ours = counted["bytes_read"] / seconds / 1e9
    alone = (DISKS[args.disk].bytes_per_s if args.disk else fmean(probe_rates)) / 1e9
    print(f"reads {ours:.2f} GB/s, and the disk alone {alone:.2f}: {ours / alone:.0%}")
    print(f"{tokens / seconds:.3g} tokens a second, which use {used_bytes / counted['bytes_read']:.0%} of what is read")


def crowded_cores(args: argparse.Namespace) -> None:
    """Prints decode speed with too many threads and beside a busy process, and the CPU time of an idle model."""
    speeds = {}
    for threads in (None, TOO_MANY_THREADS):
        name = f"threads {threads or 'by default'}"
        with load(args, threads=threads) as model:
            speeds[name] = decode_speed(model, args.tokens)
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
                try:
                    speeds[f"{name}, with a busy neighbour"] = decode_speed(model, args.tokens)
                finally:
                    neighbour.kill()
            start = time.process_time()
            time.sleep(1)
            print(f"an idle second takes {1000 * (time.process_time() - start):.1f} ms of CPU")
    for name, speed in speeds.items():
        print(f"{name}: {speed:.1f} tokens a second, {speed / speeds['threads by default']:.0%}")


def main() -> None:
    trials = {"python": python_share, "disk": disk_use, "crowded": crowded_cores}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=trials)
    parser.add_argument("model")
    parser.add_argument("--memory")
    parser.add_argument("--disk", choices=DISKS, help="slow the disk down to one of another kind")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    trials[args.trial](args)


if __name__ == "__main__":
    main()
