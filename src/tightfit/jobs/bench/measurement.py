"""Measures one KV cache at one context: prefills a prompt, decodes its continuation, and then asks for its needles."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from tightfit.jobs.bench.haystack import Haystack, Needle
from tightfit.kv.paged_cache import KVUsage
from tightfit.platform import process
from tightfit.runtime.batch import Batch, Runner, Segment
from tightfit.runtime.divergence import DivergenceAccumulator

_SEQUENCE = 0  # only one sequence runs at a time
_UNUSED_TARGET = 0  # the tally wants a target token for its perplexity, which is not reported


@dataclass(frozen=True)
class KVCacheResult:
    """The figures of one cache at one context. The field names are the keys of `--json`."""

    context: int
    cache: str
    kv_bytes: int
    kv_bits_per_value: float
    peak_memory_bytes: int
    prefill_seconds: float
    first_token_seconds: float
    seconds_per_token: float
    kl: float
    cosine: float
    needle_recall: dict[int, float]
    """The share of needles that were recalled, by their depth in percent."""


class KVCacheMeasurement:
    """Runs tests through one runner, and accumulates their timings, divergence and recall.

    The reference, which is the exact cache, writes its outputs to `reference_file`. Every other cache reads them back
    and is compared with them.
    """

    def __init__(
        self,
        runner: Runner,
        *,
        hidden_size: int,
        reference_file: BinaryIO,
        is_reference: bool,
        advance: Callable[[int], None],
    ) -> None:
        self._runner = runner
        self._hidden_size = hidden_size
        self._reference_file = reference_file
        self._is_reference = is_reference
        self._advance = advance
        self._position = 0

        self._logit_divergence = DivergenceAccumulator()
        self._state_divergence = DivergenceAccumulator()
        self._prefill_seconds: list[float] = []
        self._first_token_seconds: list[float] = []
        self._decode_seconds: list[float] = []
        self._recalled_by_depth: dict[int, list[bool]] = defaultdict(list)
        self._kv_usage = KVUsage()
        self._peak_bytes = 0

    def run(self, test: Haystack) -> None:
        """Runs one test, from an empty cache."""
        start = time.perf_counter()
        self._prefill(test.prompt[:-1])
        self._prefill_seconds.append(time.perf_counter() - start)
        self._step(test.prompt[-1], decode=False)
        self._first_token_seconds.append(time.perf_counter() - start)
        self._kv_usage = self._runner.usage(_SEQUENCE)

        for token_id in test.continuation:
            start = time.perf_counter()
            logits, state = self._step(token_id)
            self._decode_seconds.append(time.perf_counter() - start)
            self._compare_with_reference(logits, state)

        for needle in test.needles:
            self._recalled_by_depth[needle.depth].append(self._recalls(needle))

        # The arena's pages are never given back, so the resident size now is the peak of this test.
        self._peak_bytes = max(self._peak_bytes, process.resident_bytes())
        self._runner.free(_SEQUENCE)
        self._position = 0

    def result(self, *, context: int, cache: str) -> KVCacheResult:
        """Returns the figures of the tests so far. Timings, divergence and recall are means."""
        return KVCacheResult(
            context=context,
            cache=cache,
            kv_bytes=self._kv_usage.bytes,
            kv_bits_per_value=self._kv_usage.bits_per_value,
            peak_memory_bytes=self._peak_bytes,
            prefill_seconds=fmean(self._prefill_seconds),
            first_token_seconds=fmean(self._first_token_seconds),
            seconds_per_token=fmean(self._decode_seconds),
            kl=self._logit_divergence.scores(chunks=1).kl or 0.0,
            cosine=self._state_divergence.scores(chunks=1).cosine or 0.0,
            needle_recall={depth: fmean(recalled) for depth, recalled in sorted(self._recalled_by_depth.items())},
        )

    def _recalls(self, needle: Needle) -> bool:
        """Feeds a needle's question and answer, and returns whether greedy decoding would have given the number."""
        self._prefill(needle.question[:-1])
        predictions = []
        for token_id in (needle.question[-1], *needle.answer):
            logits, _ = self._step(token_id)
            predictions.append(logits.argmax())
        number = needle.answer[:-1]  # without its full stop
        return predictions[: len(number)] == number

    def _prefill(self, token_ids: Sequence[int]) -> None:
        chunk_tokens = self._runner.chunk_tokens
        for start in range(0, len(token_ids), chunk_tokens):
            chunk = list(token_ids[start : start + chunk_tokens])
            batch = Batch([self._next_segment(len(chunk))], decode=[False] * len(chunk), token_ids=chunk)
            self._runner.submit(batch).result()

    def _step(self, token_id: int, *, decode: bool = True) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Feeds one token, and returns its logits and its final hidden state."""
        state = np.empty((1, self._hidden_size), np.float32)
        batch = Batch(
            [self._next_segment(1)], decode=[decode], token_ids=[token_id], logits_for=[0], final_states=[(0, state)]
        )
        logits = self._runner.submit(batch).result().logits
        assert logits is not None
        return logits[0], state[0]

    def _next_segment(self, tokens: int) -> Segment:
        """Returns the segment for the sequence's next tokens, and reports them as progress."""
        self._advance(tokens)
        segment = Segment(sequence=_SEQUENCE, position=self._position, tokens=tokens)
        self._position += tokens
        return segment

    def _compare_with_reference(self, logits: NDArray[np.float32], state: NDArray[np.float32]) -> None:
        reference_logits = self._reference_for(logits)
        reference_state = self._reference_for(state)
        self._logit_divergence.add_logits(_UNUSED_TARGET, logits, reference_logits)
        self._state_divergence.add_hidden_states(state, reference_state)

    def _reference_for(self, output: NDArray[np.float32]) -> NDArray[np.float32]:
        """Returns the reference's counterpart of the next output. The reference itself stores the output instead."""
        if self._is_reference:
            self._reference_file.write(output.data)
            return output
        return np.frombuffer(self._reference_file.read(output.nbytes), np.float32)
