"""From a client's request to all that its answer needs: token ids, a reader, and perhaps a grammar."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from tightfit.base.errors import TightfitError
from tightfit.engine.prompts import Prompts
from tightfit.kv.limit import Limit
from tightfit.text import lark
from tightfit.text.chat import Message, as_text
from tightfit.text.dialects import THINK
from tightfit.text.grammar import Guide
from tightfit.text.history import History
from tightfit.text.reply import Expected, PlainReader, Reader, chat_reader
from tightfit.text.tools import Offer, Tool
from tightfit.text.transcript import Transcript

_ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class Ask:
    """A prompt to complete, or else messages. The fields have OpenAI's shapes, as plain data."""

    prompt: str | Sequence[int] | None = None
    messages: Sequence[Message] | None = None
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    schema: Mapping[str, Any] | None = None
    template: Mapping[str, Any] = field(default_factory=dict)
    """More variables for the chat template, such as `enable_thinking`."""
    stops: Sequence[str] = ()


class Turn(NamedTuple):
    ids: list[int]
    system: int
    """The tokens that a KV limit must keep."""
    marks: tuple[int, ...]
    """Lengths of prefixes that later requests will probably share, in ascending order."""
    stop_ids: Set[int]
    reader: Callable[[], Reader]
    guide: Callable[[], Guide] | None


def prepare(prompts: Prompts, ask: Ask, context: int, limit: Limit | None) -> Turn:
    """For one thread at a time. Readers and guides may run on others meanwhile."""
    if (ask.prompt is None) == (ask.messages is None):
        raise TightfitError("A request needs a prompt or messages, and not both.")
    if not all(ask.stops):
        raise TightfitError("A stop string cannot be empty.")
    if prompts.tokenizer:
        prompts.tokenizer.yield_to_threads()
    if ask.prompt is not None:
        return _completion(prompts, ask.prompt, ask, context)
    return _chat(prompts, as_text(ask.messages), ask, context, limit)


def _completion(prompts: Prompts, prompt: str | Sequence[int], ask: Ask, context: int) -> Turn:
    if ask.tools:
        raise TightfitError("Tools need messages, not a plain prompt.")
    ids = prompts.ids(prompt, context, answer=True)
    tokenizer = prompts.require_tokenizer() if ask.stops else prompts.tokenizer
    transcript = partial(Transcript, tokenizer.decode if tokenizer else lambda _: "", ask.stops, ids[-4:])
    guide = None if ask.schema is None else prompts.grammars.compile(lark.of_schema(ask.schema), prompts.stop_ids)
    marks = (len(ids) - 1,) if len(ids) > 1 else ()
    return Turn(ids, 0, marks, prompts.stop_ids, lambda: PlainReader(transcript()), guide)


def _chat(prompts: Prompts, messages: list[Message], ask: Ask, context: int, limit: Limit | None) -> Turn:
    for role in {message["role"] for message in messages}.difference(_ROLES):
        raise TightfitError(f"A message's role must be one of {', '.join(_ROLES)}, not {role!r:.40}.")
    tools = [Tool.parse(entry) for entry in ask.tools]
    offer = Offer.parse(tools, ask.tool_choice, ask.parallel_tool_calls, ask.schema)
    tools = tools if offer.tools else []  # a model that is shown tools calls them, whatever it is allowed
    tokenizer, history = prompts.require_tokenizer(), prompts.history(tools)
    text = prompts.render(messages, context, tools, ask.template)
    ids = prompts.ids(text, context, rendered=True, answer=True)
    system = prompts.pinned(messages, context, limit, tools, ask.template)
    marks = prompts.marks(messages, text, ids, context, tools, ask.template)

    expected = _expect(history, offer, messages, text)
    endings = {tokenizer.added[token] for token in expected.dialect.stop_tokens if token in tokenizer.added}
    stop_ids = prompts.stop_ids | endings
    guide = prompts.grammars.compile(lark.of_answer(expected, tokenizer.controls), stop_ids) if offer.enforced else None
    if offer.schema:  # a reader asks only whether there is one, and a queue of them would outgrow the budget
        expected = replace(expected, offer=offer._replace(schema={}))
    return Turn(ids, system, marks, stop_ids, partial(chat_reader, tokenizer, expected, ask.stops), guide)


def _expect(history: History, offer: Offer, messages: Sequence[Message], prompt: str) -> Expected:
    thinking, end = history.template.thinking, prompt[-100:].rstrip()
    return Expected(
        offer,
        history.dialect,
        thinking or THINK,
        may_think=thinking is not None and not end.endswith(thinking.closing),
        thinks=thinking is not None and end.endswith(thinking.opening),
        earlier_calls=sum(len(message.get("tool_calls") or ()) for message in messages),
    )
