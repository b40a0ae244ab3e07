"""From a client's request to all that one answer needs: token ids, a reader, and perhaps a grammar."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tightfit.api.prompts import Prompts
from tightfit.kv.limit import Limit
from tightfit.text.chat import Message
from tightfit.text.grammar import Guide
from tightfit.text.reply import Reader
from tightfit.text.transcript import Transcript


@dataclass(frozen=True)
class Ask:
    prompt: str | Sequence[int] | None = None
    messages: Sequence[Message] | None = None
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    schema: Mapping[str, Any] | None = None
    template: Mapping[str, Any] = field(default_factory=dict)
    stops: Sequence[str] = ()


class Turn(NamedTuple):
    ids: list[int]
    system: int
    marks: tuple[int, ...]
    stop_ids: Set[int]
    reader: Callable[[], Reader]
    guide: Callable[[], Guide] | None


def prepare(prompts: Prompts, ask: Ask, context: int, limit: Limit | None) -> Turn:
    if ask.messages is None:
        ids, system = prompts.ids(ask.prompt or "", context, answer=True), 0
    else:
        system = prompts.pinned(ask.messages, context, limit)
        ids = prompts.ids(prompts.render(ask.messages, context), context, rendered=True, answer=True)
    decode, before = prompts.require_tokenizer().decode, ids[-4:] if ask.messages is None else []
    marks = (len(ids) - 1,) if len(ids) > 1 else ()
    return Turn(ids, system, marks, prompts.stop_ids, lambda: Reader(Transcript(decode, ask.stops, before)), None)
