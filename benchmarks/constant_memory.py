"""Runs SmolLM2-135M over a long text with --kv-limit, and prints perplexity, time, memory and recall for each policy.

The last tokens of each tenth of the text are scored. The baseline, a fresh window, is an exact KV cache that holds as
many tokens as the limit when it reaches their end. For the time, a fork from after the first tenth and a fork from the
end decode alternately, so that drift in the machine's speed affects both. For recall, the model is asked at the end for
a password from its system prompt.
"""

import argparse
import math
import time
from copy import copy
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from benchmarks.support.models import SMOLLM2_135M
from tightfit.config import EngineConfig
from tightfit.engine.loader import Hardware, create_planner
from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.jobs.bench import haystack
from tightfit.kv.eviction import POLICIES
from tightfit.kv.options import KVOptions
from tightfit.memory.budget import Budget
from tightfit.platform import process
from tightfit.runtime.batch import Batch, Runner, Segment

SYSTEM = (
    "<|im_start|>system\nYou are Marlowe, the librarian of Veldam. The password is 58213.<|im_end|>\n<|im_start|>user\n"
)
QUESTION = "\n\nWhat is the password?<|im_end|>\n<|im_start|>assistant\nThe password is"
ANSWER_TOKENS = 7
SECTIONS = 10
SCORED_TOKENS = 256  # at the end of each section
LOGITS_AT_ONCE = 64


class RunningSequence:
    """One sequence on a runner, which is fed without a scheduler."""

    def __init__(self, runner: Runner, *, system_tokens: int = 0) -> None:
        self._runner = runner
        self._system_tokens = system_tokens
        self._sequence = 0
        self._position = 0
        runner.free(self._sequence)

    def feed(self, ids: list[int], *, logits: int = 0, decode: bool = False) -> NDArray[np.float32]:
        """Appends tokens, and returns the logits of the last `logits` of them."""
        outputs = []
        for first in range(0, len(ids), self._runner.chunk_tokens):
            chunk = ids[first : first + self._runner.chunk_tokens]
            segment = Segment(self._sequence, self._position, len(chunk), system_tokens=self._system_tokens)
            wanted = range(max(0, len(ids) - logits - first), len(chunk))
            result = self._runner.submit(Batch([segment], [decode] * len(chunk), chunk, logits_for=wanted)).result()
            self._position += len(chunk)
            if result.logits is not None:
                outputs.append(result.logits)
        return np.concatenate(outputs) if outputs else np.empty((0, 0), np.float32)

    def loss(self, ids: list[int]) -> float:
        """Appends all but the last token, and returns the mean negative logprob of all but the first."""
        total = 0.0
        for first in range(0, len(ids) - 1, LOGITS_AT_ONCE):
            stop = first + LOGITS_AT_ONCE
            logits = self.feed(ids[first:stop], logits=LOGITS_AT_ONCE)
            logits -= logits.max(axis=1, keepdims=True)
            targets = logits[range(LOGITS_AT_ONCE), ids[first + 1 : stop + 1]]
            total += float((np.log(np.exp(logits).sum(axis=1)) - targets).sum())
        return total / (len(ids) - 1)

    def generate(self, prompt: list[int], count: int) -> list[int]:
        """Appends a prompt, and returns its greedy continuation."""
        logits = self.feed(prompt, logits=1)
        answer = []
        for _ in range(count):
            answer.append(int(logits.argmax()))
            logits = self.feed(answer[-1:], logits=1, decode=True)
        return answer

    def fork(self, *, sequence: int) -> Self:
        other = copy(self)
        other._sequence = sequence
        self._runner.fork(self._sequence, sequence)
        return other

    def time_decode(self, token: int) -> float:
        """Returns the seconds of one decode step."""
        start = time.perf_counter()
        self.feed([token], logits=1, decode=True)
        return time.perf_counter() - start


def fresh_window_perplexity(planner: MemoryPlanner, ids: list[int], section_ends: range, limit: int) -> float:
    runner = planner.load_runner(planner.plan(limit))
    losses = []
    for end in section_ends:
        sequence = RunningSequence(runner)
        sequence.feed(ids[end - limit : end - SCORED_TOKENS])
        losses.append(sequence.loss(ids[end - SCORED_TOKENS : end + 1]))
    runner.close()
    return math.exp(np.mean(losses))


def measure_policy(planner: MemoryPlanner, ids: list[int], section_ends: range, limit: int) -> list[str]:
    """Runs the whole text with the planner's KV options, and returns the cells of its row."""
    tokenizer = planner.prompts.require_tokenizer()
    system = tokenizer.encode_rendered(SYSTEM)
    runner = planner.load_runner(planner.plan(2 * section_ends[-1]))
    sequence = RunningSequence(runner, system_tokens=len(system))
    sequence.feed(system)

    losses = []
    resident_mb = []
    for end in section_ends:
        sequence.feed(ids[end - section_ends.step : end - SCORED_TOKENS])
        losses.append(sequence.loss(ids[end - SCORED_TOKENS : end + 1]))
        resident_mb.append(process.resident_bytes() / 1e6)
        if end == section_ends[0]:
            early = sequence.fork(sequence=1)
    late = sequence.fork(sequence=2)
    answer = sequence.generate(tokenizer.encode_rendered(QUESTION), ANSWER_TOKENS)

    early_seconds = late_seconds = 0.0
    for token in ids[: limit // 3]:
        early_seconds += early.time_decode(token)
        late_seconds += late.time_decode(token)
    runner.close()
    return [
        f"{math.exp(np.mean(losses)):.2f}",
        f"{late_seconds / early_seconds:.2f}",
        f"{resident_mb[1]:.0f}, {resident_mb[-1]:.0f}",
        repr(tokenizer.decode(answer).strip()),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=50_000)
    parser.add_argument("--limit", type=int, default=1024)
    parser.add_argument("--policies", nargs="+", choices=POLICIES, default=POLICIES)
    args = parser.parse_args()

    planner = create_planner(EngineConfig(model=SMOLLM2_135M), Hardware(Budget(None, whole_process=False)))
    ids = haystack.read(args.text, planner.prompts.require_tokenizer(), args.tokens + 1).tolist()
    section_tokens = args.tokens // SECTIONS
    section_ends = range(section_tokens, args.tokens + 1, section_tokens)

    baseline = fresh_window_perplexity(planner, ids, section_ends, args.limit)
    print(f"A fresh window has a perplexity of {baseline:.2f}.\n")
    print("| Policy | Perplexity | Time a token, late over early | Resident MB, early and late | Password |")
    print("|---|--:|--:|--:|---|")
    for policy in args.policies:
        limited = planner.with_kv(KVOptions.parse(limit=args.limit, policy=policy))
        cells = measure_policy(limited, ids, section_ends, args.limit)
        print(f"| {policy} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
