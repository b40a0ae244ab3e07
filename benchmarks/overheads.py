"""Prints what decoding loses to Python, an idle disk, a useless draft model, too many threads or a busy neighbour."""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any
from unittest.mock import patch

import tightfit
from tightfit.memory import bandwidth_probe
from tightfit.ops import CpuBackend
from tightfit.runtime.decode_replay import DecodeReplay
from tightfit.runtime.speculation.proposers import DraftModelProposer
from tightfit.runtime.speculation.speculator import DraftToken

CHAT = [{"role": "user", "content": "Tell me the story of a lighthouse keeper."}]
PROBES_PER_ROUND = 4
PROBE_BYTES = 1 << 30
TOO_MANY_THREADS = 16


def load(args: argparse.Namespace, **options: Any) -> tightfit.Model:
    return tightfit.load(args.model, memory=args.memory, context=512, **options)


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
    """Prints the rate at which decoding reads weights, beside the disk's own."""
    decode_rates = []
    probe_rates = []
    with load(args) as model:
        engine = model._engine
        checkpoint = engine.planner.spec.checkpoint
        shard = checkpoint.source.paths(checkpoint.tensors.files)[0]
        for _ in range(args.rounds):
            probe_rates += [bandwidth_probe.disk_speed(shard, PROBE_BYTES) for _ in range(PROBES_PER_ROUND)]
            stream = start_decoding(model, args.tokens)
            bytes_before = engine.runner.io_counters().bytes_read
            start = time.perf_counter()
            stream.completion()
            seconds = time.perf_counter() - start
            decode_rates.append((engine.runner.io_counters().bytes_read - bytes_before) / seconds)
    ours = fmean(decode_rates) / 1e9
    alone = fmean(probe_rates) / 1e9
    print(f"reads {ours:.2f} GB/s, and the disk alone {alone:.2f}: {ours / alone:.0%}")


def wrong_draft(args: argparse.Namespace) -> None:
    """Prints the cost of a draft model that does all its work, and whose draft tokens are then made wrong."""
    if args.draft is None:
        raise SystemExit("This trial needs --draft MODEL.")
    propose = DraftModelProposer.propose

    def propose_wrongly(*arguments: Any, **options: Any) -> list[DraftToken | None]:
        return [draft and draft._replace(token=0) for draft in propose(*arguments, **options)]

    best = {None: 0.0, args.draft: 0.0}
    for _ in range(args.rounds):
        for draft in best:
            with load(args, draft=draft) as model, patch.object(DraftModelProposer, propose.__name__, propose_wrongly):
                best[draft] = max(best[draft], decode_speed(model, args.tokens))
    print(f"a draft that is always wrong: {best[args.draft] / best[None]:.0%} of the speed without one")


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
    trials = {"python": python_share, "disk": disk_use, "wrong": wrong_draft, "crowded": crowded_cores}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=trials)
    parser.add_argument("model")
    parser.add_argument("--memory")
    parser.add_argument("--draft")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    trials[args.trial](args)


if __name__ == "__main__":
    main()
