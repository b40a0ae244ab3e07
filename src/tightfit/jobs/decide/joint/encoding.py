"""A record as the one prompt that the head was trained on. Each piece is tokenized alone, so spans have exact ends."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from tightfit.engine.prompt_encoder import PromptEncoder
from tightfit.errors import CheckpointError, TightfitError
from tightfit.jobs.decide.joint.wording import Wording
from tightfit.jobs.decide.questions import TYPES, Question, Record, text_of
from tightfit.text.tokenizer import Tokenizer, any_of

_OPENING = "<|im_start|>system\n{}<|im_end|>\n<|im_start|>user\nSTATE:\n"
_CLOSING = "\n<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\nJOINT SCHEMA DECISIONS:"
_MARKS = ("<|im_start|>", "<|im_end|>")


class Field(NamedTuple):
    """A question."""

    type: int
    span: slice
    """The tokens of its instructions."""
    options: slice
    """Its own, among all the record's."""


class Option(NamedTuple):
    field: int
    span: slice


class Schema(NamedTuple):
    ids: Sequence[int]
    fields: Sequence[Field]
    options: Sequence[Option]


def option_order(question: Question) -> list[str]:
    return sorted(question.options) if question.type == "choice" else list(question.options)


class Encoder:
    def __init__(self, prompts: PromptEncoder, wording: Wording) -> None:
        self._prompts, self._yes_no, tokenizer = prompts, wording.yes_no, prompts.require_tokenizer()
        for mark in (mark for mark in _MARKS if mark not in tokenizer.added_tokens):
            raise CheckpointError(f"This model's tokenizer has no {mark}, which its decision head needs.")
        self._text = _TextEncoder(tokenizer)
        self._opening, self._closing = map(tokenizer.encode_rendered, (_OPENING.format(wording.system), _CLOSING))

    def encode(self, record: Record, context: int) -> Schema:
        prompt = _Prompt(self._prompts, self._text, self._opening, context)
        fields: list[Field] = []
        options: list[Option] = []
        prompt.write(text_of(record.state))
        prompt.write("\n\nSCHEMA FIELDS:\n")
        for question in record.questions:
            prompt.write(f"\nFIELD {len(fields) + 1}\nID: {question.id}\nTYPE: {question.type}\nINSTRUCTION: ")
            span = prompt.write(question.id if question.instructions in (None, "") else text_of(question.instructions))
            prompt.write("\nALLOWED OPTIONS:\n")
            first = len(options)
            for number, name in enumerate(option_order(question), 1):
                prompt.write(f"OPTION {number}: ")
                options.append(Option(len(fields), prompt.write(self._option(question, name))))
                prompt.write("\n")
            prompt.write("END FIELD\n")
            fields.append(Field(TYPES.index(question.type), span, slice(first, len(options))))
        prompt.add(self._closing)
        return Schema(array("i", self._prompts.ids(prompt.ids, context)), fields, options)

    def _option(self, question: Question, name: str) -> str:
        description = self._yes_no[name] if name in question.omitted else question.options[name]
        return text_of({"option_id": name} | ({} if description is None else {"description": description}))


class _TextEncoder:
    """Encodes a user's text as Clef does, except that special tokens stay text.

    Added tokens that are not special, such as `<think>` and `<tool_call>`, are single tokens. `encode_plain` alone
    would spell out those that the chat template reserves.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._ordinary_token = any_of(
            text for text, id in tokenizer.added_tokens.items() if id not in tokenizer.hidden_ids
        )

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for index, part in enumerate(self._ordinary_token.split(text)):
            ids += [self._tokenizer.added_tokens[part]] if index % 2 else self._tokenizer.encode_plain(part)
        return ids


class _Prompt:
    """Tokens that are refused as soon as they are too many."""

    def __init__(self, prompts: PromptEncoder, text: _TextEncoder, opening: Sequence[int], context: int) -> None:
        self.ids = array("i", opening)
        self._prompts, self._text, self._context = prompts, text, context

    def write(self, text: str) -> slice:
        """Gives its span. No part of the text becomes a special token."""
        self._prompts.estimate(text, self._context)
        return self.add(self._text.encode(text))

    def add(self, ids: Sequence[int]) -> slice:
        self.ids.extend(ids)
        if len(self.ids) > self._context:
            raise TightfitError(
                f"The state and its questions have at least {len(self.ids):,} tokens, and the context holds "
                f"{self._context:,}. Shorten them, or use a larger --context."
            )
        return slice(len(self.ids) - len(ids), len(self.ids))
