"""What decoding loses to Python, to an idle disk, to a useless draft, to too many threads and to a busy neighbour."""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import tightfit
from tightfit.memory import bandwidth_probe
from tightfit.ops import CpuBackend
from tightfit.runtime.decode_replay import DecodeReplay
from tightfit.runtime.speculation.proposers import DraftModelProposer

CHAT = [{"role": "user", "content": "Tell me the story of a lighthouse keeper."}]


def speed(model: tightfit.Model, tokens: int) -> float:
    return model.chat(CHAT, max_tokens=tokens, seed=0, ignore_eos=True).stats.decode_tokens_per_s


@contextmanager
def timing(owner: Any, name: str, seconds: list[float]) -> Iterator[None]:
    inner = getattr(owner, name)

    def timed(*arguments: Any) -> None:
        began = time.perf_counter()
        inner(*arguments)
        seconds.append(time.perf_counter() - began)

    with patch.object(owner, name, timed):
        yield


def python(args: argparse.Namespace) -> None:
    """An upper bound: only tapes and plain products count as kernels, and not the steps that record a tape."""
    with tightfit.load(args.model, memory=args.memory, context=512) as model:
        stream, inside = model.stream_chat(CHAT, max_tokens=args.tokens, seed=0, ignore_eos=True), []
        next(stream)
        with timing(DecodeReplay, "play", inside), timing(CpuBackend, "multiply", inside):
            began = time.perf_counter()
            stream.completion()
            print(f"outside the kernels: at most {1 - sum(inside) / (time.perf_counter() - began):.1%}")


def disk(args: argparse.Namespace) -> None:
    with tightfit.load(args.model, memory=args.memory, context=512) as model:
        checkpoint, reached, probed = model._engine.planner.spec.checkpoint, [], []
        for _ in range(args.rounds):
            probed += [
                bandwidth_probe.disk_speed(checkpoint.source.paths(checkpoint.tensors.files)[0], 1 << 30)
                for _ in range(4)
            ]
            stream = model.stream_chat(CHAT, max_tokens=args.tokens, seed=0, ignore_eos=True)
            next(stream)
            before, began = model._engine.runner.io_counters().bytes_read, time.perf_counter()
            stream.completion()
            reached.append((model._engine.runner.io_counters().bytes_read - before) / (time.perf_counter() - began))
    ours, alone = (sum(each) / len(each) / 1e9 for each in (reached, probed))
    print(f"reads {ours:.2f} GB/s, and the disk alone {alone:.2f}: {ours / alone:.0%}")


def wrong(args: argparse.Namespace) -> None:
    """The draft does all its work, and then its guess is spoilt."""
    guess, best = DraftModelProposer.guess, {None: 0.0, args.draft: 0.0}

    def spoilt(*arguments: Any) -> list[Any]:
        return [each and each._replace(token=0) for each in guess(*arguments)]

    for draft in [*best] * args.rounds:
        model = tightfit.load(args.model, memory=args.memory, context=512, draft=draft)
        with model, patch.object(DraftModelProposer, "guess", spoilt):
            best[draft] = max(best[draft], speed(model, args.tokens))
    print(f"a draft that is always wrong: {best[args.draft] / best[None]:.0%} of the speed without one")


def crowded(args: argparse.Namespace) -> None:
    speeds = {}
    for threads in (None, 16):
        with tightfit.load(args.model, memory=args.memory, context=512, threads=threads) as model:
            speeds[f"threads {threads or 'by default'}"] = speed(model, args.tokens)
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
                speeds[f"threads {threads or 'by default'}, with a busy neighbour"] = speed(model, args.tokens)
                neighbour.kill()
            began = time.process_time()
            time.sleep(1)
            print(f"an idle second takes {1000 * (time.process_time() - began):.1f} ms of CPU")
    for name, each in speeds.items():
        print(f"{name}: {each:.1f} tokens a second, {each / next(iter(speeds.values())):.0%}")


def main() -> None:
    trials = {trial.__name__: trial for trial in (python, disk, wrong, crowded)}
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
