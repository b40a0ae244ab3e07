"""Prints the speed of SmolLM2-1.7B in int4 at 4,096 tokens, for each KV cache and for llama.cpp.

The last row is the exact cache in a budget of 600MB, where it spills to disk. So that drift in the machine's speed
affects all alike, our caches alternate by the chunk of the prompt, and then all engines by bursts of decoding.

For that last row, the rest of the machine's memory is occupied, so that the page cache cannot hold what spills.
`--only-spilled` measures it alone, and with `--python` it measures the tightfit of another environment too.
"""

import argparse
import hashlib
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.support.paths import CONVERTED_MODELS
from tightfit.config import EngineConfig
from tightfit.engine.loader import Hardware, create_planner
from tightfit.memory.budget import Budget
from tightfit.platform import process
from tightfit.runtime.batch import Batch, Segment
from tightfit.sizes import parse_size

PROMPT_TOKENS = 4096
BURST_TOKENS = 8
BURSTS = 8
DECODE_TOKENS = BURST_TOKENS * BURSTS
SPILLED_TOKENS = 24
SPILLED_BUDGET = "600MB"
PEER = "llama.cpp, f16"


class LongSequence:
    """A model with one KV cache format, and one long sequence that is advanced a step at a time."""

    def __init__(self, model: Path, text: Path, *, kv: str, memory: int | None = None) -> None:
        budget = Budget(memory, whole_process=memory is not None)
        planner = create_planner(EngineConfig(model=model, kv=kv), Hardware(budget))
        start = text.read_text(encoding="utf-8-sig")[: 6 * PROMPT_TOKENS]
        self.prompt = planner.prompts.encode(start, 2 * PROMPT_TOKENS)[:PROMPT_TOKENS]
        if len(self.prompt) < PROMPT_TOKENS:
            raise SystemExit(f"The start of {text} has fewer than {PROMPT_TOKENS} tokens.")
        self.position = 0
        self.logit_hashes: list[str] = []
        self._runner = planner.load_runner(planner.plan(PROMPT_TOKENS + DECODE_TOKENS))

    def time_prefill_chunk(self) -> float:
        """Runs the prompt's next chunk, and returns the seconds that it took."""
        start = time.perf_counter()
        self._feed(self.prompt[self.position : self.position + self._runner.chunk_tokens], decode=False)
        return time.perf_counter() - start

    def generate(self) -> Iterator[int]:
        """Yields greedy tokens without end, each after its own decode step."""
        while True:
            self.logit_hashes.append(hashlib.sha1(self._logits.data).hexdigest())
            token = int(self._logits.argmax())
            self._feed([token], decode=True)
            yield token

    def _feed(self, ids: list[int], *, decode: bool) -> None:
        segment = Segment(sequence=0, position=self.position, tokens=len(ids))
        batch = Batch([segment], [decode] * len(ids), ids, logits_for=[len(ids) - 1])
        logits = self._runner.submit(batch).result().logits
        assert logits is not None
        self._logits = logits
        self.position += len(ids)


def time_tokens(stream: Iterator[int], count: int) -> float:
    """Returns the seconds that a stream takes for its next `count` tokens."""
    start = time.perf_counter()
    list(islice(stream, count))
    return time.perf_counter() - start


def run_spilled(model: Path, text: Path, memory: int) -> None:
    """Prints the exact cache's results in the small budget, as JSON. The budget covers this whole process."""
    sequence = LongSequence(model, text, kv="exact", memory=memory)
    prefill_seconds = 0.0
    while sequence.position < PROMPT_TOKENS:
        prefill_seconds += sequence.time_prefill_chunk()
    decode_seconds = time_tokens(sequence.generate(), SPILLED_TOKENS)
    results = {
        "prefill": PROMPT_TOKENS / prefill_seconds,
        "decode": SPILLED_TOKENS / decode_seconds,
        "peak_bytes": process.peak_resident_bytes(),
        "logit_hashes": sequence.logit_hashes,
    }
    print(json.dumps(results))


def measure_spilled(args: argparse.Namespace, model: Path, python: str) -> dict[str, Any]:
    """Returns the results of `run_spilled`, from a process of its own."""
    from benchmarks.support.ballast import occupy_memory
    from benchmarks.support.engines import OUTSIDE_BYTES

    command = [python, "-m", "benchmarks.long_context", args.text, "--memory", f"{args.memory}B", "--spilled", model]
    ballast = occupy_memory(args.memory + OUTSIDE_BYTES, uncached=model.glob("*.safetensors"))
    with nullcontext() if args.page_cache else ballast:
        results: dict[str, Any] = json.loads(subprocess.check_output(command))
    return results


def compare_spilled(args: argparse.Namespace) -> None:
    from benchmarks.support.engines import prepare_checkpoints

    model = args.model or prepare_checkpoints("SmolLM2-1.7B", args.work)["int4"]["tightfit"]
    print("| Python | Prefill | Decode | Peak | Logits |\n|---|--:|--:|--:|---|")
    for python in [sys.executable, *args.python]:
        spilled = measure_spilled(args, model, python)
        speeds = f"{spilled['prefill']:.1f} | {spilled['decode']:.2f}"
        digest = hashlib.sha1("".join(spilled["logit_hashes"]).encode()).hexdigest()[:8]
        print(f"| {python} | {speeds} | {spilled['peak_bytes'] / 1e6:.0f} MB | {digest} |", flush=True)


def compare_caches(args: argparse.Namespace) -> None:
    # Imported here, or they would count against the budget of `run_spilled`.
    from benchmarks.support.engines import prepare_checkpoints
    from benchmarks.support.llama_cpp_peer import LlamaCpp

    checkpoints = prepare_checkpoints("SmolLM2-1.7B", args.work)["int4"]
    sequences = {kv: LongSequence(checkpoints["tightfit"], args.text, kv=kv) for kv in ["exact", *args.kv]}
    exact = sequences["exact"]
    prefill_seconds = dict.fromkeys(sequences, 0.0)
    while exact.position < PROMPT_TOKENS:
        for kv, sequence in sequences.items():
            prefill_seconds[kv] += sequence.time_prefill_chunk()

    streams = {kv: sequence.generate() for kv, sequence in sequences.items()}
    peer = LlamaCpp(checkpoints["llama.cpp"], context=PROMPT_TOKENS + DECODE_TOKENS + 1, threads=process.usable_cores())
    streams[PEER] = peer.generate(exact.prompt, DECODE_TOKENS + 1)
    prefill_seconds[PEER] = time_tokens(streams[PEER], 1)
    burst_seconds: dict[str, list[float]] = {name: [] for name in streams}
    for _ in range(BURSTS):
        for name, stream in streams.items():
            burst_seconds[name].append(time_tokens(stream, BURST_TOKENS))

    print("| Cache | Prefill | Decode |\n|---|--:|--:|")
    for name in streams:
        prefill = PROMPT_TOKENS / prefill_seconds[name]
        decode = BURST_TOKENS / min(burst_seconds[name])
        print(f"| {name} | {prefill:.1f} | {decode:.2f} |", flush=True)

    spilled = measure_spilled(args, checkpoints["tightfit"], sys.executable)
    print(f"| exact, in {args.memory / 1e6:.0f}MB | {spilled['prefill']:.1f} | {spilled['decode']:.2f} |")
    verdict = "are the same" if spilled["logit_hashes"] == exact.logit_hashes[:SPILLED_TOKENS] else "DIFFER"
    print(f"\nIts peak is {spilled['peak_bytes'] / 1e6:.0f} MB, and its logits {verdict}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--work", type=Path, default=CONVERTED_MODELS)
    parser.add_argument("--kv", nargs="+", default=["affine4"])
    parser.add_argument("--memory", type=parse_size, default=SPILLED_BUDGET, help="the spilled row's budget")
    parser.add_argument("--page-cache", action="store_true", help="leave the machine's free memory to the page cache")
    parser.add_argument("--only-spilled", action="store_true")
    parser.add_argument("--model", type=Path, help="with --only-spilled, another checkpoint")
    parser.add_argument("--python", nargs="+", default=[], help="with --only-spilled, other environments' interpreters")
    parser.add_argument("--spilled", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.spilled:
        run_spilled(args.spilled, args.text, args.memory)
    elif args.only_spilled:
        compare_spilled(args)
    else:
        compare_caches(args)


if __name__ == "__main__":
    main()
