"""One timed run of one engine, in a process of its own. It takes a JSON job and prints a JSON result."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Greedy = Callable[[list[int], int], Iterator[int]]


def open_engine(job: dict[str, Any]) -> Greedy:
    context = max(map(len, job["prompts"])) + job["tokens"] + 1
    if job["engine"] == "llama.cpp":
        from peer import Peer

        return Peer(Path(job["model"]), context, job["threads"]).greedy

    import tightfit

    options = {name: job.get(name) for name in ("memory", "threads", "draft")}
    model = tightfit.load(job["model"], context=context, **options)
    return lambda ids, count: (t.id for t in model.stream(ids, max_tokens=count, temperature=0, ignore_eos=True))


def main() -> None:
    job = json.loads(sys.argv[1])
    greedy, prompts, prefill, decode = open_engine(job), job["prompts"], 0.0, 0.0
    list(greedy(prompts[0][:16], 2))
    for prompt in prompts:
        start = time.perf_counter()
        times = [time.perf_counter() for _ in greedy(prompt, job["tokens"] + 1)]
        prefill, decode = prefill + times[0] - start, decode + times[-1] - times[0]
    print(json.dumps({"prefill": sum(map(len, prompts)) / prefill, "decode": len(prompts) * job["tokens"] / decode}))


if __name__ == "__main__":
    main()
