"""SmolLM2-1.7B in int4 after 4,096 tokens: each cache's speed beside llama.cpp's, and the exact one spilled in 600MB.

The engines take turns: our caches by the chunk of the prompt, and then all of them by bursts of decoding.
"""

import argparse
import hashlib
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from tightfit.config import EngineConfig
from tightfit.engine.loader import Hardware, create_planner
from tightfit.memory.budget import Budget
from tightfit.platform import process
from tightfit.runtime.batch import Batch, Segment

TOKENS, BURST, ROUNDS = 4096, 8, 8
SPILLED_BUDGET = "600MB"


class Ours:
    def __init__(self, model: Path, text: Path, kv: str, memory: str | None = None) -> None:
        planner = create_planner(
            EngineConfig(model=model, kv=kv), Hardware(Budget(memory, whole_process=memory is not None))
        )
        self.prompt = planner.prompts.ids(text.read_text(encoding="utf-8-sig")[: 6 * TOKENS], 8192)[:TOKENS]
        self.stage = planner.load_runner(planner.plan(TOKENS + BURST * ROUNDS))
        self.position, self.hashes = 0, []

    def feed(self, ids: list[int], decode: bool) -> None:
        batch = Batch([Segment(0, self.position, len(ids))], [decode] * len(ids), ids, logits_for=[len(ids) - 1])
        self.logits, self.position = self.stage.submit(batch).logits, self.position + len(ids)

    def prefill(self) -> None:
        self.feed(self.prompt[self.position :][: self.stage.chunk_tokens], False)

    def greedy(self) -> Iterator[None]:
        while True:
            self.hashes.append(hashlib.sha1(self.logits).hexdigest())
            yield self.feed([int(self.logits.argmax())], True)


def timed(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def spilled(model: Path, text: Path) -> None:
    ours, seconds = Ours(model, text, "exact", SPILLED_BUDGET), 0.0
    while ours.position < TOKENS:
        seconds += timed(ours.prefill)
    speeds = TOKENS / seconds, BURST / timed(list, islice(ours.greedy(), BURST))
    print(json.dumps([*speeds, process.peak_resident_bytes(), ours.hashes]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--work", type=Path, default=Path(__file__).parent.parent / "build/models")
    parser.add_argument("--kv", nargs="+", default=["affine4"])
    parser.add_argument("--spilled", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.spilled:
        return spilled(args.spilled, args.text)
    from peer import Peer
    from speed import prepare

    args.work.mkdir(parents=True, exist_ok=True)
    models = prepare("SmolLM2-1.7B", args.work)["int4"]
    ours = {kv: Ours(models["tightfit"], args.text, kv) for kv in ["exact", *args.kv]}
    prefill, exact = dict.fromkeys(ours, 0.0), ours["exact"]
    while exact.position < TOKENS:
        for kv, engine in ours.items():
            prefill[kv] += timed(engine.prefill)
    streams = {kv: engine.greedy() for kv, engine in ours.items()}
    peer = Peer(models["llama.cpp"], TOKENS + BURST * ROUNDS + 1, process.usable_cores())
    streams["llama.cpp, f16"] = peer.greedy(exact.prompt, BURST * ROUNDS + 1)
    prefill["llama.cpp, f16"] = timed(next, streams["llama.cpp, f16"])
    rounds = [{name: timed(list, islice(stream, BURST)) for name, stream in streams.items()} for _ in range(ROUNDS)]
    print("| Cache | Prefill | Decode |\n|---|--:|--:|")
    for name in streams:
        print(
            f"| {name} | {TOKENS / prefill[name]:.1f} | {BURST / min(each[name] for each in rounds):.2f} |", flush=True
        )
    output = subprocess.check_output([sys.executable, __file__, args.text, "--spilled", models["tightfit"]])
    first, later, peak, hashes = json.loads(output)
    print(f"| exact, in {SPILLED_BUDGET} | {first:.1f} | {later:.2f} |")
    verdict = "are the same" if hashes == exact.hashes[:BURST] else "DIFFER"
    print(f"\nIts peak is {peak / 1e6:.0f} MB, and its logits {verdict}.")


if __name__ == "__main__":
    main()
