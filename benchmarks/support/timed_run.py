"""One timed run of one engine. As a program, it takes a `TimedRun` as JSON and prints `Speeds` as JSON.

It imports only the engine that it runs, so llama.cpp may run under a Python that has no tightfit.
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

Generate = Callable[[list[int], int], Iterator[int]]
"""Takes a prompt and a number of tokens, and yields that many greedy token ids."""


class TimedRun(NamedTuple):
    """What to time. `memory` and `draft` are for tightfit alone."""

    engine: str
    model: str
    prompts: list[list[int]]
    decode_tokens: int
    threads: int
    memory: int | None = None
    draft: str = "none"


class Speeds(NamedTuple):
    """Tokens a second in each phase."""

    prefill: float
    decode: float


def open_engine(run: TimedRun) -> Generate:
    context = max(map(len, run.prompts)) + run.decode_tokens + 1
    if run.engine == "llama.cpp":
        from benchmarks.support.llama_cpp_peer import LlamaCpp

        return LlamaCpp(Path(run.model), context=context, threads=run.threads).generate

    import tightfit

    model = tightfit.load(run.model, context=context, memory=run.memory, threads=run.threads, draft=run.draft)

    def generate(prompt: list[int], count: int) -> Iterator[int]:
        for token in model.stream(prompt, max_tokens=count, temperature=0, ignore_eos=True):
            yield token.id

    return generate


def main() -> None:
    run = TimedRun(**json.loads(sys.argv[1]))
    generate = open_engine(run)
    list(generate(run.prompts[0][:16], 2))  # warms up
    prefill_seconds = decode_seconds = 0.0
    for prompt in run.prompts:
        start = time.perf_counter()
        token_times = [time.perf_counter() for _ in generate(prompt, run.decode_tokens + 1)]
        prefill_seconds += token_times[0] - start
        decode_seconds += token_times[-1] - token_times[0]
    speeds = Speeds(
        prefill=sum(map(len, run.prompts)) / prefill_seconds,
        decode=len(run.prompts) * run.decode_tokens / decode_seconds,
    )
    print(json.dumps(speeds._asdict()))


if __name__ == "__main__":
    main()
