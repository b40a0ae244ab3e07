"""A loaded model."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from tightfit.api.blueprint import Blueprint
from tightfit.api.stream import Completion, Stream
from tightfit.engine.prompt_encoder import Prompt
from tightfit.errors import TightfitError, check_integer
from tightfit.jobs.decide.questions import Record
from tightfit.jobs.decide.scheduled import ScheduledDecision
from tightfit.memory.planner import MemoryPlan
from tightfit.runtime.batch import IOCounters
from tightfit.runtime.request import Request
from tightfit.runtime.sampler import Sampler
from tightfit.text import assistant_prefill
from tightfit.text.chat_template import Message
from tightfit.text.detokenizer import Detokenizer


class Options(TypedDict, total=False):
    """How to answer. None means the default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None


class Settings:
    """Options, checked."""

    def __init__(self, options: Options) -> None:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TightfitError(f"There is no option {min(unknown)}. There are: {', '.join(Options.__annotations__)}.")
        given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        self.max_tokens = check_integer("max_tokens", given.pop("max_tokens"), 1) if "max_tokens" in given else None
        self.ignore_eos = bool(given.pop("ignore_eos", False))
        stop = given.pop("stop", None)
        self.stops: Sequence[str] | None = stop if stop is None or isinstance(stop, list | tuple) else [stop]
        if not all(isinstance(stop, str) and stop for stop in self.stops or ()):
            raise TightfitError("stop must be text that is not empty, or a list of such.")
        Sampler(**given)  # which checks them
        self.sampling = given
        """The sampler's settings that were given. The model has defaults for the rest."""


class Model:
    """Made by `tightfit.load`. Threads may share one, and their answers then share each pass over the weights."""

    def __init__(self, blueprint: Blueprint, plan: MemoryPlan, owned: ExitStack | None = None) -> None:
        """What is `owned` is closed with it."""
        self.context = plan.context
        """The most tokens in a prompt and its answer together."""
        self._prompts, self._decoder, self._require_head = blueprint.prompts, blueprint.decoder, blueprint.require_head
        with owned or ExitStack() as opened:
            self._blueprint, (self._runner, self._scheduler) = blueprint, blueprint.engine(plan, opened)
            self._close = weakref.finalize(self, opened.pop_all().close)
        self._source, self._limit = blueprint.checkpoint.source, blueprint.kv.limit
        self._lock = threading.RLock()
        self._counted = IOCounters()
        self._close.atexit = False

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        """Continues a text, or a list of token ids."""
        return self.stream(prompt, **options).completion()

    def chat(self, messages: Sequence[Message], **options: Unpack[Options]) -> Completion:
        """Answers a conversation, through the model's chat template."""
        return self.stream_chat(messages, **options).completion()

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """`generate`, a token at a time."""
        return self._stream(prompt, Settings(options))

    def stream_chat(self, messages: Sequence[Message], **options: Unpack[Options]) -> Stream:
        """`chat`, a token at a time."""
        self._require_head()
        return self._stream(self._prompts.render(messages, self.context), Settings(options), messages)

    def logits(self, token_ids: Sequence[int]) -> NDArray[np.float32]:
        """[tokens, vocabulary]. The array is the caller's, and does not count against the budget."""
        self._require_head()
        return self._fill(token_ids, self._decoder.vocab_size, headless=False)

    def hidden_states(self, token_ids: Sequence[int]) -> NDArray[np.float32]:
        """[tokens, width], after the last norm. It needs no language-model head. The array is the caller's too."""
        return self._fill(token_ids, self._decoder.hidden_size, headless=True)

    def decide(self, state: Any, questions: Mapping[str, Any]) -> dict[str, Any]:
        """A probability for each option of each question, as SystemOne's response: `model`, `answers` and `usage`."""
        with self._lock:
            self._check_open()
            case = self._blueprint.decider.case(Record.of(state, questions), self.context)
        deciding = ScheduledDecision(case, self._decoder.hidden_size)
        try:
            while not deciding.done:
                with self._lock:
                    self._check_open()
                    deciding.feed(self._scheduler)
                    self._scheduler.step()
                    deciding.collect(self._runner.head_rows)
        finally:
            deciding.cancel()
        return case.decision().response(self._source.name)

    def close(self) -> None:
        """Gives the memory back."""
        with self._lock:
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _fill(self, token_ids: Sequence[int], width: int, headless: bool) -> NDArray[np.float32]:
        with self._lock:
            ids = self._prompts.ids(token_ids, self.context)
            result = np.empty((len(ids), width), np.float32)
            request = Request(ids, states_out=result) if headless else Request(ids, logits_out=result)
            self._scheduler.add(request)
            self._advance(request, len(ids))
            request.logits_out = request.states_out = None
        return result

    def _stream(self, prompt: Prompt, settings: Settings, messages: Sequence[Message] = ()) -> Stream:
        """`messages` are those that the prompt was rendered from."""
        chat = bool(messages)
        self._require_head()
        with self._lock:
            self._check_open()
            ids = self._prompts.ids(prompt, self.context, rendered=chat, answer=True)
            room = self.context - len(ids)
            continues = not chat or (assistant_prefill.can_continue(messages[-1]) and bool(messages[-1].get("content")))
            stops = self._prompts.stops(settings.stops)
            detokenizer = Detokenizer(self._prompts.tokenizer, stops, before=ids if continues else ())
            sampler = self._prompts.sampler(**settings.sampling)
            stop_ids = set() if settings.ignore_eos else self._prompts.stop_ids
            request = Request(ids, min(settings.max_tokens or room, room), sampler, stop_ids, use_prefix_cache=chat)
            request.sampler = sampler
            if chat:
                request.system_tokens = self._prompts.pinned(messages, self.context, self._limit)
            if chat and not self._runner.capacity.can_truncate:
                request.snapshot_lengths.update(self._prompts.marks(messages, str(prompt), ids, self.context))
            stream = Stream(request, detokenizer, self._advance, self._blueprint.device.gpu)
            self._scheduler.add(request)
        return stream

    def _advance(self, request: Request, tokens: int) -> IOCounters:
        with self._lock:
            self._check_open()
            try:
                while len(request.tokens) <= tokens and not request.finish_reason:
                    self._scheduler.step()
            except BaseException:
                request.finish_reason = "cancelled"
                raise
            if request.error and len(request.tokens) <= tokens:
                raise request.error
            before, self._counted = self._counted, self._runner.io_counters()
            return self._counted.plus(before, -1)

    def _check_open(self) -> None:
        if not self._close.alive:
            raise TightfitError("This model is closed.")
