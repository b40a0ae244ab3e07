"""SmolLM2-135M with a limit on its cache, over a long text: memory, time, perplexity, and its system prompt.

The last tokens of each tenth of the text are scored. The fresh window is an exact cache that holds as many tokens as
the limit when it reaches their end. For the time, a copy of the sequence from after the first tenth and the sequence
at its end take turns to decode, so that the machine's changing speed meets both alike.
"""

import argparse
import math
import time
from copy import copy
from pathlib import Path

import numpy as np
from accuracy import MODELS

from tightfit.config import EngineConfig
from tightfit.engine.loader import Hardware, create_planner
from tightfit.jobs.bench import haystack
from tightfit.kv.eviction import POLICIES
from tightfit.kv.options import KVOptions
from tightfit.memory.budget import Budget
from tightfit.platform import process
from tightfit.runtime.batch import Batch, Segment
from tightfit.runtime.model_runner import ModelRunner

SYSTEM = (
    "<|im_start|>system\nYou are Marlowe, the librarian of Veldam. The password is 58213.<|im_end|>\n<|im_start|>user\n"
)
QUESTION = "\n\nWhat is the password?<|im_end|>\n<|im_start|>assistant\nThe password is"
SCORED, STRETCHES = 256, 10


class Reader:
    def __init__(self, stage: ModelRunner, system: int = 0) -> None:
        self.stage, self.system, self.sequence, self.position = stage, system, 0, 0
        stage.free(0)

    def feed(self, ids: list[int], wanted: int = 0, decode: bool = False) -> np.ndarray:
        for first in range(0, len(ids), self.stage.chunk_tokens):
            chunk = ids[first : first + self.stage.chunk_tokens]
            segment, rows = (
                Segment(self.sequence, self.position, len(chunk), self.system),
                range(len(chunk) - wanted, len(chunk)),
            )
            logits = self.stage.submit(Batch([segment], [decode] * len(chunk), chunk, logits_for=rows)).logits
            self.position += len(chunk)
        return logits

    def loss(self, ids: list[int]) -> float:
        """Of all but the first."""
        total = 0.0
        for first in range(0, len(ids) - 1, 64):
            logits = self.feed(ids[first : first + 64], 64)
            logits -= logits.max(1, keepdims=True)
            total += (np.log(np.exp(logits).sum(1)) - logits[range(64), ids[first + 1 : first + 65]]).sum()
        return float(total) / (len(ids) - 1)

    def fork(self, sequence: int) -> "Reader":
        other = copy(self)
        other.sequence = sequence
        self.stage.fork(self.sequence, sequence)
        return other

    def seconds(self, id: int) -> float:
        start = time.perf_counter()
        self.feed([id], 1, decode=True)
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=50_000)
    parser.add_argument("--limit", type=int, default=1024)
    parser.add_argument("--policies", nargs="+", choices=POLICIES, default=POLICIES)
    args = parser.parse_args()
    model = create_planner(EngineConfig(model=MODELS[0]), Hardware(Budget(None, whole_process=False)))
    tokenizer, step = model.prompts.require_tokenizer(), args.tokens // STRETCHES
    ids, system = haystack.read(args.text, tokenizer, args.tokens + 1).tolist(), tokenizer.encode_rendered(SYSTEM)
    exact, ends, fresh = model.stage(model.plan(args.limit)), range(step, args.tokens + 1, step), []
    for end in ends:
        reader = Reader(exact)
        reader.feed(ids[end - args.limit : end - SCORED])
        fresh.append(reader.loss(ids[end - SCORED : end + 1]))
    print(f"A fresh window has a perplexity of {math.exp(np.mean(fresh)):.2f}.\n")
    print("| Policy | Perplexity | Time a token, late over early | Resident MB, early and late | Password |")
    print("|---|--:|--:|--:|---|")
    for policy in args.policies:
        limited = model.with_kv(KVOptions.parse(limit=args.limit, policy=policy))
        reader, losses, sizes = Reader(limited.stage(limited.plan(2 * args.tokens)), len(system)), [], []
        reader.feed(system)
        for end in ends:
            reader.feed(ids[end - step : end - SCORED])
            losses.append(reader.loss(ids[end - SCORED : end + 1]))
            sizes.append(process.resident_bytes() / 1e6)
            if end == step:
                early = reader.fork(1)
        late = reader.fork(2)
        logits, answer = reader.feed(tokenizer.encode_rendered(QUESTION), 1), []
        for _ in range(7):
            answer.append(int(logits.argmax()))
            logits = reader.feed(answer[-1:], 1, decode=True)
        times = np.sum([[each.seconds(id) for each in (early, late)] for id in ids[: args.limit // 3]], 0)
        cells = f"{math.exp(np.mean(losses)):.2f}", f"{times[1] / times[0]:.2f}", f"{sizes[1]:.0f}, {sizes[-1]:.0f}"
        print(f"| {policy} | {' | '.join(cells)} | {tokenizer.decode(answer).strip()!r} |", flush=True)
        reader.stage.store.close()


if __name__ == "__main__":
    main()
