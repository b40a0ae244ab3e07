"""Encodes a record as the single prompt that the joint head was trained on.

Each piece of text is tokenized alone, so the span of every question and option ends exactly at a token boundary.
The head calls a question a field.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from tightfit.engine.prompt_encoder import PromptEncoder
from tightfit.errors import CheckpointError, TightfitError
from tightfit.jobs.decide.joint.prompt_text import JointPromptText
from tightfit.jobs.decide.questions import QUESTION_TYPES, DecisionRecord, Question, to_text
from tightfit.text.special_tokens import compile_trie_regex
from tightfit.text.tokenizer import Tokenizer

_OPENING = "<|im_start|>system\n{}<|im_end|>\n<|im_start|>user\nSTATE:\n"
_CLOSING = "\n<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\nJOINT SCHEMA DECISIONS:"
_REQUIRED_TOKENS = ("<|im_start|>", "<|im_end|>")


class EncodedField(NamedTuple):
    """A question's type and its position in the prompt."""

    type: int
    """An index into `QUESTION_TYPES`."""
    span: slice
    """The tokens of its instructions."""
    options: slice
    """Its options, among all the record's options."""


class EncodedOption(NamedTuple):
    """An option's position in the prompt."""

    field: int
    """The index of its question."""
    span: slice
    """The tokens of its name and description."""


class EncodedRecord(NamedTuple):
    """A record as token ids, with the positions of its questions and options."""

    ids: Sequence[int]
    fields: Sequence[EncodedField]
    options: Sequence[EncodedOption]


def option_order(question: Question) -> list[str]:
    """Returns the names of a question's options in the order that the prompt lists them."""
    return sorted(question.options) if question.type == "choice" else list(question.options)


class RecordEncoder:
    """Encodes records for one model's joint head."""

    def __init__(self, prompts: PromptEncoder, prompt_text: JointPromptText) -> None:
        tokenizer = prompts.require_tokenizer()
        for token in _REQUIRED_TOKENS:
            if token not in tokenizer.added_tokens:
                raise CheckpointError(f"This model's tokenizer has no {token}, which its decision head needs.")
        self._prompts = prompts
        self._default_descriptions = prompt_text.noul_descriptions
        self._text_encoder = _UserTextEncoder(tokenizer)
        self._opening = tokenizer.encode_rendered(_OPENING.format(prompt_text.system_prompt))
        self._closing = tokenizer.encode_rendered(_CLOSING)

    def encode(self, record: DecisionRecord, context: int) -> EncodedRecord:
        """Encodes a record, and refuses it as soon as it has more than `context` tokens."""
        prompt = _JointPromptBuilder(self._prompts, self._text_encoder, opening=self._opening, context=context)
        fields: list[EncodedField] = []
        options: list[EncodedOption] = []
        prompt.add_text(to_text(record.state))
        prompt.add_text("\n\nSCHEMA FIELDS:\n")
        for field_index, question in enumerate(record.questions):
            prompt.add_text(f"\nFIELD {field_index + 1}\nID: {question.id}\nTYPE: {question.type}\nINSTRUCTION: ")
            question_span = prompt.add_text(question.text)
            prompt.add_text("\nALLOWED OPTIONS:\n")
            first_option = len(options)
            for number, name in enumerate(option_order(question), start=1):
                prompt.add_text(f"OPTION {number}: ")
                option_span = prompt.add_text(self._option_text(question, name))
                prompt.add_text("\n")
                options.append(EncodedOption(field=field_index, span=option_span))
            prompt.add_text("END FIELD\n")
            type_index = QUESTION_TYPES.index(question.type)
            fields.append(EncodedField(type=type_index, span=question_span, options=slice(first_option, len(options))))
        prompt.add_ids(self._closing)
        return EncodedRecord(ids=array("i", self._prompts.encode(prompt.ids, context)), fields=fields, options=options)

    def _option_text(self, question: Question, name: str) -> str:
        option = {"option_id": name}
        description = self._default_descriptions[name] if name in question.omitted else question.options[name]
        if description is not None:
            option["description"] = description
        return to_text(option)


class _UserTextEncoder:
    """Encodes a user's text as Clef does, except that special tokens stay text.

    Added tokens that are not special, such as `<think>` and `<tool_call>`, are single tokens. `encode_ordinary` alone
    would spell out those that the chat template reserves.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added_token_pattern = compile_trie_regex(
            text for text, token_id in tokenizer.added_tokens.items() if token_id not in tokenizer.hidden_ids
        )

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for index, part in enumerate(self._added_token_pattern.split(text)):
            if index % 2:  # `split` puts the matches at the odd indices
                ids.append(self._tokenizer.added_tokens[part])
            else:
                ids += self._tokenizer.encode_ordinary(part)
        return ids


class _JointPromptBuilder:
    """Collects a prompt's tokens, and raises an error as soon as they exceed the context."""

    def __init__(
        self, prompts: PromptEncoder, text_encoder: _UserTextEncoder, *, opening: Sequence[int], context: int
    ) -> None:
        self.ids = array("i", opening)
        self._prompts = prompts
        self._text_encoder = text_encoder
        self._context = context

    def add_text(self, text: str) -> slice:
        """Appends a text and returns its span. No part of the text becomes a special token."""
        self._prompts.estimate_tokens(
            text, self._context
        )  # refuses a text that is far too long, before it is encoded whole
        return self.add_ids(self._text_encoder.encode(text))

    def add_ids(self, ids: Sequence[int]) -> slice:
        """Appends tokens and returns their span."""
        start = len(self.ids)
        self.ids.extend(ids)
        if len(self.ids) > self._context:
            raise TightfitError(
                f"The state and its questions have at least {len(self.ids):,} tokens, and the context holds "
                f"{self._context:,}. Shorten them, or use a larger --context."
            )
        return slice(start, len(self.ids))
