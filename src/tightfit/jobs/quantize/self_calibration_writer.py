"""Fills calibration chunks with text that the model samples, in as large a batch as its engine admits."""

from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tightfit.config import SamplingParams
from tightfit.engine.engine import Engine
from tightfit.engine.generation import GenerationTask
from tightfit.jobs.batch.request import BatchRequest, RecordError
from tightfit.jobs.batch.runner import BatchRunner

LOOP_TOKENS = 32
"""A sample ends once it has repeated so many of its own tokens in a row."""

_TEMPERATURE = 1.0  # the model's own distribution
_MIN_P = 0.001  # but for the far tail, where one token can derail the rest of a text
_SEEDS_PER_CHUNK = 1 << 32


class EncodedPrompt(NamedTuple):
    """A prompt's token ids, and the tokens that end its answer besides the model's usual ones."""

    ids: "array[int]"
    stop_ids: tuple[int, ...] = ()


class ChunkPlan(NamedTuple):
    """A chunk to fill, and the prompts for it. When a sample ends early, the next begins where it ended."""

    number: int
    start: int
    """How many tokens the chunks before it have."""
    ids: NDArray[np.int32]
    first_prompt: EncodedPrompt
    later_prompts: Sequence[EncodedPrompt]


class _Sample:
    """Records the tokens that a task samples, with its end token, and ends the task if it loops."""

    def __init__(self, task: GenerationTask, on_token: Callable[[], None]) -> None:
        self.ids = array("i")
        self._task = task
        request = task.answers[0].request
        select_token = request.select_token
        assert select_token

        def select_and_record(logits: NDArray[np.float32], tokens: Sequence[int], prompt_tokens: int) -> int:
            self.ids.append(select_token(logits, tokens, prompt_tokens))
            on_token()
            if self.ids[-LOOP_TOKENS:].tobytes() in self.ids[:-1].tobytes():
                request.finish_reason = "stop"
            return self.ids[-1]

        request.select_token = select_and_record

    def collect(self) -> None:
        self._task.take_outputs()  # the text is not needed


class _OpenChunk:
    """A chunk that is being filled."""

    def __init__(self, plan: ChunkPlan) -> None:
        self.plan = plan
        self.missing_tokens = len(plan.ids)
        self._samples = 0

    def begin_sample(self) -> BatchRequest | None:
        """Appends the next prompt, and returns the request that answers it, or None if the prompt fills the chunk."""
        plan = self.plan
        prompt = plan.first_prompt
        if self._samples:
            prompt = plan.later_prompts[(plan.number + self._samples) % len(plan.later_prompts)]
        self._samples += 1
        self.append(prompt.ids)
        if not self.missing_tokens:
            return None
        params = SamplingParams(
            max_tokens=self.missing_tokens,
            temperature=_TEMPERATURE,
            min_p=_MIN_P,
            seed=plan.number * _SEEDS_PER_CHUNK + self._samples,
            stop_token_ids=prompt.stop_ids,
        )
        return BatchRequest([prompt.ids], params)

    def append(self, ids: "array[int]") -> None:
        """Appends as many of `ids` as fit."""
        kept = ids[: self.missing_tokens]
        start = len(self.plan.ids) - self.missing_tokens
        self.plan.ids[start : start + len(kept)] = kept
        self.missing_tokens -= len(kept)


class ChunkWriter:
    """Fills chunks. Each one's tokens depend only on its plan, and not on which others share its passes.

    It is also the `BatchRunner`'s iterator of requests. That may be empty after one pass and have more after the next,
    since a chunk's next sample is known only once the one before it has ended.
    """

    def __init__(self, engine: Engine, plans: Iterable[ChunkPlan], advance: Callable[[int], None]) -> None:
        """`advance` is told how many tokens have been added."""
        self._runner = BatchRunner(engine, lambda request, task: _Sample(task, on_token=lambda: advance(1)))
        self._advance = advance
        self._unopened = map(_OpenChunk, plans)
        self._between_samples: deque[_OpenChunk] = deque()
        self._sampling: dict[int, _OpenChunk] = {}
        self._filled: list[int] = []

    def run(self) -> Iterator[list[int]]:
        """Yields after each pass the numbers of the chunks that have become full."""
        with closing(self._runner.run(self)) as passes:
            for ended in passes:
                for number, sample in ended:
                    if isinstance(sample, RecordError):
                        raise sample.error_type(sample.message)
                    chunk = self._sampling.pop(number)
                    chunk.append(sample.ids)
                    if chunk.missing_tokens:
                        self._between_samples.append(chunk)
                    else:
                        self._filled.append(number)
                yield self._filled
                self._filled = []
        yield self._filled

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[int, BatchRequest]:
        while True:
            chunk = self._between_samples.popleft() if self._between_samples else next(self._unopened)
            missing_before = chunk.missing_tokens
            request = chunk.begin_sample()
            self._advance(missing_before - chunk.missing_tokens)
            if request:
                self._sampling[chunk.plan.number] = chunk
                return chunk.plan.number, request
            self._filled.append(chunk.plan.number)
