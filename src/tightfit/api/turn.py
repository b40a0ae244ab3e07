"""From a client's request to all that its answer needs: token ids, a reader, and perhaps a grammar."""

from array import array
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from tightfit.engine.prompt_encoder import PromptEncoder
from tightfit.errors import TightfitError, check_integer
from tightfit.kv.eviction import KVLimit
from tightfit.text import assistant_prefill, lark_grammar
from tightfit.text.chat_renderer import ChatRenderer
from tightfit.text.chat_template import Message, normalize_messages
from tightfit.text.detokenizer import CONTEXT_TOKENS, Detokenizer
from tightfit.text.grammar import GrammarMatcher
from tightfit.text.output_parser import OutputParser, ParserConfig, TextParser, chat_parser
from tightfit.text.tool_formats import HARMONY, THINK
from tightfit.text.tools import Tool, ToolPolicy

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
    reader: Callable[[], OutputParser]
    guide: Callable[[], GrammarMatcher] | None
    banned: Sequence[Sequence[int]] = ()
    """The tokens of each bad word."""


def prepare(prompts: PromptEncoder, ask: Ask, context: int, limit: KVLimit | None) -> Turn:
    """For one thread at a time. Readers and guides may run on others meanwhile."""
    if (ask.prompt is None) == (ask.messages is None):
        raise TightfitError("A request needs a prompt or messages, and not both.")
    if not all(ask.stops or ()):
        raise TightfitError("A stop string cannot be empty.")
    if prompts.tokenizer:
        prompts.tokenizer.yield_to_threads()
    asked_ids = {
        check_integer("A token id in stop_token_ids", id, 0, prompts.vocabulary - 1) for id in ask.stop_token_ids
    }
    stops = prompts.stops(ask.stops)
    if ask.prompt is not None:
        turn = _completion(prompts, ask.prompt, ask, stops, context)
    else:
        turn = _chat(prompts, normalize_messages(ask.messages), ask, stops, context, limit)
        # A reader looks for stop strings only in content, and takes some special tokens as marks.
        controls = prompts.require_tokenizer().special_tokens
        asked_ids |= {controls[stop] for stop in stops if stop in controls}
    end_ids = set() if ask.ignore_eos and not turn.guide else turn.stop_ids
    return turn._replace(stop_ids=end_ids | asked_ids, banned=_spellings(prompts, ask.bad_words))


def _spellings(prompts: PromptEncoder, words: Sequence[str]) -> list[Sequence[int]]:
    """Encodes each word with and without a space before it, as vLLM does."""
    texts = {lead + word.lstrip() for word in words if word.strip() for lead in ("", " ")}
    texts |= {word for word in words if word.isspace()}
    return [array("i", prompts.require_tokenizer().encode_inner(text, controls=True)) for text in texts]


def _completion(
    prompts: PromptEncoder, prompt: str | Sequence[int], ask: Ask, stops: Sequence[str], context: int
) -> Turn:
    if ask.tools:
        raise TightfitError("Tools need messages, not a plain prompt.")
    ids = prompts.ids(prompt, context, rendered=not ask.add_special_tokens, answer=True)
    detokenizer = partial(Detokenizer, prompts.tokenizer, stops, before=ids[-CONTEXT_TOKENS:])
    guide = (
        None if ask.schema is None else prompts.grammars.compile(lark_grammar.of_schema(ask.schema), prompts.stop_ids)
    )
    marks = (len(ids) - 1,) if len(ids) > 1 else ()
    return Turn(ids, 0, marks, prompts.stop_ids, lambda: TextParser(detokenizer()), guide)


def _chat(
    prompts: PromptEncoder, messages: list[Message], ask: Ask, stops: Sequence[str], context: int, limit: KVLimit | None
) -> Turn:
    for role in {message["role"] for message in messages}.difference(_ROLES):
        raise TightfitError(f"A message's role must be one of {', '.join(_ROLES)}, not {role!r:.40}.")
    tools = [Tool.parse(entry) for entry in ask.tools]
    offer = ToolPolicy.parse(tools, ask.tool_choice, ask.parallel_tool_calls, ask.schema)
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
        thinks = assistant_prefill.is_reasoning(continued, history.template)
        expected = replace(expected, continues=True, may_reason=False, starts_in_reasoning=thinks)
    endings = {
        tokenizer.added_tokens[token] for token in expected.tool_format.stop_tokens if token in tokenizer.added_tokens
    }
    stop_ids = prompts.stop_ids | endings
    guide = _guide(prompts, expected, continued, stop_ids) if offer.enforced else None
    if offer.schema:  # a reader asks only whether there is one, and a queue of them would outgrow the budget
        expected = replace(expected, tool_policy=offer._replace(schema={}))
    return Turn(ids, system, marks, stop_ids, partial(chat_parser, tokenizer, expected, stops), guide)


def _continued_message(messages: Sequence[Message], ask: Ask) -> Message | None:
    """Returns the message that the answer continues, unless that is empty or there is none."""
    last = messages[-1]
    if ask.continue_final_message and not assistant_prefill.can_continue(last):
        raise TightfitError(
            "continue_final_message, or add_generation_prompt as false, needs a last message "
            "of the assistant's, without tool calls."
        )
    if (
        ask.continue_final_message is False
        or not assistant_prefill.can_continue(last)
        or assistant_prefill.is_empty(last)
    ):
        return None
    return last


def _guide(
    prompts: PromptEncoder, expected: ParserConfig, continued: Message | None, stop_ids: Set[int]
) -> Callable[[], GrammarMatcher]:
    """Compiles the answer's grammar. Content that the answer continues counts as its beginning."""
    tokenizer, offer = prompts.require_tokenizer(), expected.tool_policy
    if continued is None or (expected.starts_in_reasoning and expected.tool_format is not HARMONY):
        return prompts.grammars.compile(lark_grammar.of_answer(expected, tokenizer.special_tokens), stop_ids)
    if offer.schema is None or offer.tools or expected.starts_in_reasoning:
        raise TightfitError(
            "The assistant's last message cannot be continued under this tool_choice, strict tool or schema. "
            "Set continue_final_message to false for a new answer."
        )
    content = continued["content"]
    if content.lstrip().startswith(expected.reasoning_format.opening):
        content = content.partition(expected.reasoning_format.closing)[2]
    prefix = array("i", tokenizer.encode_inner(content.lstrip()))
    return prompts.grammars.compile(lark_grammar.of_schema(offer.schema), stop_ids, prefix)


def _expect(history: ChatRenderer, offer: ToolPolicy, messages: Sequence[Message], prompt: str) -> ParserConfig:
    thinking, end = history.template.reasoning_format, prompt[-100:].rstrip()
    return ParserConfig(
        offer,
        history.tool_format,
        thinking or THINK,
        may_reason=thinking is not None and not end.endswith(thinking.closing),
        starts_in_reasoning=thinking is not None and end.endswith(thinking.opening),
        earlier_calls=sum(len(message.get("tool_calls") or ()) for message in messages),
    )
