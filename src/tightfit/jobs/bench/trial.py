"""One text through one cache: its prompt, then its sequel a token at a time, then its questions."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from tightfit.jobs.bench.haystack import Haystack
from tightfit.kv.paged_cache import KVUsage
from tightfit.platform import process
from tightfit.runtime.batch import Batch, Runner, Segment
from tightfit.runtime.divergence import DivergenceTally


class Trials:
    """The first cache, which is exact, writes its outputs to `reference`, and the others are compared with those."""

    def __init__(
        self, runner: Runner, width: int, reference: BinaryIO, first: bool, advance: Callable[[int], None]
    ) -> None:
        self._runner, self._width, self._reference, self._first = runner, width, reference, first
        self._advance, self._position = advance, 0
        self.logits, self.states = DivergenceTally(), DivergenceTally()
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.recalled: dict[int, list[bool]] = defaultdict(list)
        self.usage, self.peak = KVUsage(), 0

    def run(self, text: Haystack) -> None:
        began = time.perf_counter()
        self._feed(text.prompt[:-1])
        self.seconds["prefill"].append(time.perf_counter() - began)
        self._step(text.prompt[-1], decode=False)
        self.seconds["first"].append(time.perf_counter() - began)
        self.usage = self._runner.usage(0)
        for id in text.sequel:
            began = time.perf_counter()
            outputs = self._step(id)
            self.seconds["token"].append(time.perf_counter() - began)
            self._compare(*outputs)
        for depth, question, answer in text.needles:
            self._feed(question[:-1])
            favourites = [self._step(id)[0].argmax() for id in [question[-1], *answer]]
            self.recalled[depth].append(favourites[:-2] == answer[:-1])  # the number, without its full stop
        self.peak = max(self.peak, process.resident_bytes())  # since the arena's pages are never given back
        self._runner.free(0)
        self._position = 0

    def _feed(self, ids: Sequence[int]) -> None:
        for first in range(0, len(ids), self._runner.chunk_tokens):
            chunk = list(ids[first : first + self._runner.chunk_tokens])
            self._runner.submit(Batch([self._next(len(chunk))], [False] * len(chunk), chunk)).result()

    def _step(self, id: int, decode: bool = True) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The logits, and the last hidden state."""
        state = np.empty((1, self._width), np.float32)
        batch = Batch([self._next(1)], [decode], [id], logits_for=[0], final_states=[(0, state)])
        logits = self._runner.submit(batch).result().logits
        assert logits is not None
        return logits[0], state[0]

    def _next(self, tokens: int) -> Segment:
        self._advance(tokens)
        self._position += tokens
        return Segment(0, self._position - tokens, tokens)

    def _compare(self, *ours: NDArray[np.float32]) -> None:
        theirs = ours
        if self._first:
            self._reference.writelines(each.data for each in ours)
        else:
            theirs = tuple(np.frombuffer(self._reference.read(each.nbytes), np.float32) for each in ours)
        self.logits.add_logits(0, ours[0], theirs[0])
        self.states.add_states(ours[1], theirs[1])
