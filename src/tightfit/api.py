"""The Python interface: `load`, and the `Model` that it returns."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from inspect import Parameter, Signature
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from tightfit.config import EngineConfig, PathOrRepo, SamplingParams, flags_of
from tightfit.engine.engine import Engine
from tightfit.engine.input_processor import Chat
from tightfit.engine.loader import create_planner, open_hardware
from tightfit.engine.prompt_encoder import Prompt
from tightfit.engine.stream import Completion, Logprob, Stats, Stream, Token
from tightfit.engine.task import PrefillTask
from tightfit.errors import TightfitError
from tightfit.jobs.decide.decider_factory import choose_decider, reserve_for_decision_head
from tightfit.jobs.decide.engine_task import DecisionTask
from tightfit.jobs.decide.interfaces import Decider
from tightfit.jobs.decide.questions import DecisionRecord
from tightfit.progress import no_progress
from tightfit.runtime.request import Request
from tightfit.text.chat_template import Message

__all__ = ["Completion", "Logprob", "Model", "Stats", "Stream", "Token", "load"]


class Model:
    """A loaded model. Threads may share one, and their answers then share each pass over the weights.

    The `options` of a request are the fields of `SamplingParams`, such as `max_tokens`, `tools` and `response_format`.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._first_planner = engine.planner
        self._spec = engine.planner.spec
        self.context = engine.plan.context
        """The most tokens in a prompt and its answer together."""

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        """Continues a text, or a list of token ids."""
        return self.stream(prompt, **options).completion()

    def chat(self, messages: Sequence[Message], **options: Any) -> Completion:
        """Answers a conversation, through the model's chat template."""
        return self.stream_chat(messages, **options).completion()

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """Like `generate`, but yields each token as it comes."""
        return Stream(self._engine, self._engine.generate(prompt, SamplingParams.from_options(options)))

    def stream_chat(self, messages: Sequence[Message], **options: Any) -> Stream:
        """Like `chat`, but yields each token as it comes."""
        return Stream(self._engine, self._engine.generate(Chat(messages), SamplingParams.from_options(options)))

    def batch(self, prompts: Iterable[Prompt | Sequence[Message]], **options: Any) -> list[Completion]:
        """Answers many prompts at once, and returns their completions in order.

        A text or a list of token ids is continued as by `generate`, and a conversation is answered as by `chat`, with
        the same tokens. A prompt that is malformed or too long is refused before any is answered.
        """
        from tightfit.jobs.batch.completions import complete_all

        if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
            raise TightfitError("batch takes a list of texts or of conversations.")
        return complete_all(
            self._engine,
            [_as_prompt(each) for each in prompts],
            SamplingParams.from_options(options),
            first_planner=self._first_planner,
        )

    def logits(self, token_ids: Sequence[int]) -> NDArray[np.float32]:
        """Returns [tokens, vocabulary]. The array is the caller's, and does not count against the budget."""
        self._spec.require_generation()
        ids = self._checked_ids(token_ids)
        logits = np.empty((len(ids), self._spec.decoder.vocab_size), np.float32)
        self._engine.run(PrefillTask(Request(ids, logits_out=logits)))
        return logits

    def hidden_states(self, token_ids: Sequence[int]) -> NDArray[np.float32]:
        """Returns [tokens, width], after the last norm. It needs no language-model head. The array is the caller's."""
        ids = self._checked_ids(token_ids)
        states = np.empty((len(ids), self._spec.decoder.hidden_size), np.float32)
        self._engine.run(PrefillTask(Request(ids, states_out=states)))
        return states

    def embed(
        self,
        texts: str | Sequence[Prompt],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
    ) -> NDArray[np.float32]:
        """Returns [texts, width], or [width] for a single text. A text that is too long is refused, and never cut.

        Args:
            texts: Each is a text, or the model's token ids with its special tokens.
            prompt: A text to put before each. The default is the model's own, if it has one.
            prompt_name: The name of one of the model's prompts, such as "query".
            dimensions: Keeps only so many of the first dimensions, and normalizes again if the model normalizes.
        """
        from tightfit.engine.embedding.texts import embed_texts

        prefix = self._engine.planner.require_embedder().find_prompt(prompt=prompt, prompt_name=prompt_name)
        if isinstance(texts, str):
            return embed_texts(self._engine, [texts], prompt=prefix, dimensions=dimensions).ravel()
        return embed_texts(self._engine, texts, prompt=prefix, dimensions=dimensions)

    def decide(self, state: Any, questions: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a probability for each option of each question, in the shape of SystemOne's response."""
        with self._engine.encoding(state, questions):
            case = self._decider.build_case(DecisionRecord.parse(state, questions), self.context)
        task = DecisionTask(case, hidden_size=self._spec.decoder.hidden_size)
        self._engine.run(task)
        return task.decision.response(self._spec.name)

    def close(self) -> None:
        """Gives the memory back."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @cached_property
    def _decider(self) -> Decider:
        return choose_decider(self._spec, self._engine.planner.prompts)

    def _checked_ids(self, token_ids: Sequence[int]) -> list[int]:
        with self._engine.encoding(token_ids):
            return self._engine.planner.prompts.encode(token_ids, self.context)


def _as_prompt(item: Any) -> Prompt | Chat:
    """Tells a conversation from a text or a list of token ids."""
    if isinstance(item, Mapping):
        raise TightfitError("batch takes a list of conversations, each of which is a list of messages.")
    is_conversation = isinstance(item, list | tuple) and any(isinstance(each, Mapping) for each in item)
    return Chat(item) if is_conversation else cast(Prompt, item)


def load(path_or_repo: PathOrRepo, **options: Any) -> Model:
    """Loads a model inside a memory budget, from a folder, a GGUF file, a Hub id, `REPO:TYPE` or `ollama:NAME`.

    The options are the fields of `EngineConfig`, and have the names of the command line's flags. `memory` bounds how
    much the process grows from here on: bytes, or a size such as "1GB". Its default is 80% of what is available.
    """
    config = EngineConfig(model=path_or_repo, **options)
    with ExitStack() as resources:
        hardware = resources.enter_context(open_hardware(config, whole_process=False))
        planner = reserve_for_decision_head(create_planner(config, hardware, progress=no_progress))
        return Model(Engine(planner, planner.plan(), resources=resources))


# So that `help(load)` and notebooks list the options.
load.__signature__ = Signature(  # type: ignore[attr-defined]
    [
        Parameter("path_or_repo", Parameter.POSITIONAL_OR_KEYWORD),
        *(Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in flags_of(EngineConfig)),
    ]
)
