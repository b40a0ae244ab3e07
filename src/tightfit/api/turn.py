"""From a client's request to all that its answer needs: token ids, a reader, and perhaps a grammar."""

from array import array
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from tightfit.base.errors import TightfitError, whole_number
from tightfit.engine.prompts import Prompts
from tightfit.kv.limit import Limit
from tightfit.text import lark, prefill
from tightfit.text.chat import Message, as_text
from tightfit.text.dialects import HARMONY, THINK
from tightfit.text.grammar import Guide
from tightfit.text.history import History
from tightfit.text.reply import Expected, PlainReader, Reader, chat_reader
from tightfit.text.tools import Offer, Tool
from tightfit.text.transcript import CONTEXT_TOKENS, Transcript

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
    continue_final_message: bool | None = None
    """By default, the last message is continued if it is the assistant's and calls no tool."""
    stops: Sequence[str] | None = None
    """None means the model's own."""
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    bad_words: Sequence[str] = ()
    add_special_tokens: bool = True
    """Whether a plain prompt gets the tokens that the model expects at its start."""


class Turn(NamedTuple):
    ids: list[int]
    system: int
    """The tokens that a KV limit must keep."""
    marks: tuple[int, ...]
    """Lengths of prefixes that later requests will probably share, in ascending order."""
    stop_ids: Set[int]
    reader: Callable[[], Reader]
    guide: Callable[[], Guide] | None
    banned: Sequence[Sequence[int]] = ()
    """The tokens of each bad word."""


def prepare(prompts: Prompts, ask: Ask, context: int, limit: Limit | None) -> Turn:
    """For one thread at a time. Readers and guides may run on others meanwhile."""
    if (ask.prompt is None) == (ask.messages is None):
        raise TightfitError("A request needs a prompt or messages, and not both.")
    if not all(ask.stops or ()):
        raise TightfitError("A stop string cannot be empty.")
    if prompts.tokenizer:
        prompts.tokenizer.yield_to_threads()
    asked_ids = {
        whole_number("A token id in stop_token_ids", id, 0, prompts.vocabulary - 1) for id in ask.stop_token_ids
    }
    stops = prompts.stops(ask.stops)
    if ask.prompt is not None:
        turn = _completion(prompts, ask.prompt, ask, stops, context)
    else:
        turn = _chat(prompts, as_text(ask.messages), ask, stops, context, limit)
        # A reader looks for stop strings only in content, and takes some special tokens as marks.
        controls = prompts.require_tokenizer().controls
        asked_ids |= {controls[stop] for stop in stops if stop in controls}
    end_ids = set() if ask.ignore_eos and not turn.guide else turn.stop_ids
    return turn._replace(stop_ids=end_ids | asked_ids, banned=_spellings(prompts, ask.bad_words))


def _spellings(prompts: Prompts, words: Sequence[str]) -> list[Sequence[int]]:
    """Encodes each word with and without a space before it, as vLLM does."""
    texts = {lead + word.lstrip() for word in words if word.strip() for lead in ("", " ")}
    texts |= {word for word in words if word.isspace()}
    return [array("i", prompts.require_tokenizer().encode_inner(text, controls=True)) for text in texts]


def _completion(prompts: Prompts, prompt: str | Sequence[int], ask: Ask, stops: Sequence[str], context: int) -> Turn:
    if ask.tools:
        raise TightfitError("Tools need messages, not a plain prompt.")
    ids = prompts.ids(prompt, context, rendered=not ask.add_special_tokens, answer=True)
    transcript = partial(Transcript, prompts.tokenizer, stops, before=ids[-CONTEXT_TOKENS:])
    guide = None if ask.schema is None else prompts.grammars.compile(lark.of_schema(ask.schema), prompts.stop_ids)
    marks = (len(ids) - 1,) if len(ids) > 1 else ()
    return Turn(ids, 0, marks, prompts.stop_ids, lambda: PlainReader(transcript()), guide)


def _chat(
    prompts: Prompts, messages: list[Message], ask: Ask, stops: Sequence[str], context: int, limit: Limit | None
) -> Turn:
    for role in {message["role"] for message in messages}.difference(_ROLES):
        raise TightfitError(f"A message's role must be one of {', '.join(_ROLES)}, not {role!r:.40}.")
    tools = [Tool.parse(entry) for entry in ask.tools]
    offer = Offer.parse(tools, ask.tool_choice, ask.parallel_tool_calls, ask.schema)
    tools = tools if offer.tools else []  # a model that is shown tools calls them, whatever it is allowed
    tokenizer, history = prompts.require_tokenizer(), prompts.history(tools)
    if ask.template.get("documents") and "documents" not in history.template.source:
        raise TightfitError("This model's chat template does not take documents. Put them in a message.")
    continued = _continued_message(messages, ask)
    text = prompts.render(
        messages, context, tools, ask.template, continue_final=ask.continue_final_message is not False
    )
    ids = prompts.ids(text, context, rendered=True, answer=True)
    system = prompts.pinned(messages, context, limit, tools, ask.template)
    marks = prompts.marks(messages, text, ids, context, tools, ask.template)

    expected = _expect(history, offer, messages, text)
    if continued:
        thinks = prefill.is_reasoning(continued, history.template)
        expected = replace(expected, continues=True, may_think=False, thinks=thinks)
    endings = {tokenizer.added[token] for token in expected.dialect.stop_tokens if token in tokenizer.added}
    stop_ids = prompts.stop_ids | endings
    guide = _guide(prompts, expected, continued, stop_ids) if offer.enforced else None
    if offer.schema:  # a reader asks only whether there is one, and a queue of them would outgrow the budget
        expected = replace(expected, offer=offer._replace(schema={}))
    return Turn(ids, system, marks, stop_ids, partial(chat_reader, tokenizer, expected, stops), guide)


def _continued_message(messages: Sequence[Message], ask: Ask) -> Message | None:
    """Returns the message that the answer continues, unless that is empty or there is none."""
    last = messages[-1]
    if ask.continue_final_message and not prefill.can_continue(last):
        raise TightfitError(
            "continue_final_message, or add_generation_prompt as false, needs a last message "
            "of the assistant's, without tool calls."
        )
    if ask.continue_final_message is False or not prefill.can_continue(last) or prefill.is_empty(last):
        return None
    return last


def _guide(prompts: Prompts, expected: Expected, continued: Message | None, stop_ids: Set[int]) -> Callable[[], Guide]:
    """Compiles the answer's grammar. Content that the answer continues counts as its beginning."""
    tokenizer, offer = prompts.require_tokenizer(), expected.offer
    if continued is None or (expected.thinks and expected.dialect is not HARMONY):
        return prompts.grammars.compile(lark.of_answer(expected, tokenizer.controls), stop_ids)
    if offer.schema is None or offer.tools or expected.thinks:
        raise TightfitError(
            "The assistant's last message cannot be continued under this tool_choice, strict tool or schema. "
            "Set continue_final_message to false for a new answer."
        )
    content = continued["content"]
    if content.lstrip().startswith(expected.thinking.opening):
        content = content.partition(expected.thinking.closing)[2]
    prefix = array("i", tokenizer.encode_inner(content.lstrip()))
    return prompts.grammars.compile(lark.of_schema(offer.schema), stop_ids, prefix)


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
