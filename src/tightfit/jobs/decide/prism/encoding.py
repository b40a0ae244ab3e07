"""Encodes each question of a record as the sequence that Prism was trained on.

    State: {state}\\nQuestion: {instructions}\\n<option>{text}</option>\\n<option>{text}</option>\\nAnswer:

Each tag and each text is tokenized alone. The state and the question see each other, both ways. An option sees those
and all of itself. Every option starts at the same position, so none comes before another. The answer sees everything.
"""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from tightfit.engine.prompt_encoder import ContextLengthError, PromptEncoder
from tightfit.errors import TightfitError, check_integer
from tightfit.jobs.decide.questions import MAX_CONTEXTS_PER_RECORD, MAX_OPTIONS, DecisionRecord, Question, to_text
from tightfit.kv.masks import MaskRun
from tightfit.runtime.model_loader import PRISM_MAX_TOKENS

_MIN_OPTIONS = 2
_MAX_LEVELS = 10
_NOUL_TEXTS = {"false": "no", "true": "yes"}
_ESCAPED_BRACKET = "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}"


class EncodedQuestion(NamedTuple):
    """One question's sequence."""

    parts: tuple[Sequence[int], ...]
    """The token ids of the state, the question, the options and the answer. Each part has a segment embedding."""
    mask: Sequence[MaskRun]
    output_rows: Sequence[int]
    """The tokens that the head reads: the last of each option, and then the last of the answer."""


def option_order(question: Question) -> list[str]:
    """Returns the names of a question's options in the order that the sequence has them."""
    if question.type == "noul":
        return list(_NOUL_TEXTS)
    return sorted(question.options) if question.type == "choice" else list(question.options)


class QuestionEncoder:
    """Encodes records with one model's tokenizer."""

    def __init__(self, prompts: PromptEncoder) -> None:
        self._prompts = prompts
        self._tokenizer = prompts.require_tokenizer()
        self._state_tag = self._tokenize("State:")
        self._question_tag = self._tokenize("\nQuestion:")
        self._option_opening = self._tokenize("\n<option>")
        self._option_closing = self._tokenize("</option>")
        self._answer_tag = self._tokenize("\nAnswer:")

    def encode(self, record: DecisionRecord, context: int) -> list[EncodedQuestion]:
        """Encodes a record's questions, which share the state's ids. Refuses one of more than `context` tokens."""
        for question in record.questions:
            _check_option_count(question)
        context = min(context, PRISM_MAX_TOKENS)
        state = self._state_tag + self._tokenize_users(f" {_user_text(record.state)}", context)

        encoded = []
        total_tokens = len(state)
        for question in record.questions:
            encoded.append(self._encode_question(state, question, context))
            total_tokens += sum(map(len, encoded[-1].parts[1:]))
            if total_tokens > MAX_CONTEXTS_PER_RECORD * context:
                raise TightfitError(
                    f"The questions have more than {MAX_CONTEXTS_PER_RECORD * context:,} tokens. Ask fewer at once."
                )
        return encoded

    def _encode_question(self, state: "array[int]", question: Question, context: int) -> EncodedQuestion:
        instructions = self._question_tag + self._tokenize_users(f" {_user_text(question.instructions)}", context)
        shared_tokens = len(state) + len(instructions)
        mask = [MaskRun(shared_tokens, position=0, end=shared_tokens)]
        options = array("i")
        output_rows = []
        for name in option_order(question):
            start = shared_tokens + len(options)
            options += self._option_opening
            options += self._tokenize_users(_option_text(question, name), context)
            options += self._option_closing
            end = shared_tokens + len(options)
            if end + len(self._answer_tag) > context:
                raise _too_long_error(context)
            mask.append(MaskRun(end - start, position=shared_tokens, end=end, gap=(shared_tokens, start)))
            output_rows.append(end - 1)

        longest_option = max(run.tokens for run in mask[1:])
        mask.append(MaskRun(len(self._answer_tag), position=shared_tokens + longest_option))
        output_rows.append(output_rows[-1] + len(self._answer_tag))
        return EncodedQuestion((state, instructions, options, self._answer_tag), mask=mask, output_rows=output_rows)

    def _tokenize_users(self, text: str, context: int) -> "array[int]":
        """Tokenizes a user's text. One that is far too long is refused before it is encoded whole."""
        try:
            self._prompts.estimate_tokens(text, context)
        except ContextLengthError:
            raise _too_long_error(context) from None
        return self._tokenize(text)

    def _tokenize(self, text: str) -> "array[int]":
        ids = array("i", self._tokenizer.encode_ordinary(text))
        check_integer("A token id", max(ids, default=0), 0, self._prompts.vocab_size - 1)
        return ids


def _check_option_count(question: Question) -> None:
    count = len(question.options)
    noun, most = ("levels", _MAX_LEVELS) if question.type == "score" else ("options", MAX_OPTIONS)
    if not _MIN_OPTIONS <= count <= most:
        raise TightfitError(
            f"Question {question.id!r:.60}: Prism takes from {_MIN_OPTIONS} to {most} {noun}, and it has {count}."
        )


def _option_text(question: Question, name: str) -> str:
    if question.type == "noul":
        return _NOUL_TEXTS[name]
    label = _user_text(name)
    description = _user_text(question.options[name])
    if question.type == "choice" and description in ("", label):
        return label
    return f"{label}: {description}"


def _user_text(value: Any) -> str:
    """Returns a user's value as Prism reads it. JSON keeps its keys' order, and no text can open or close an option."""
    if value in (None, {}, [], ()):
        return ""
    text = to_text(value, sort_keys=False)
    return text.replace("<option>", f"{_ESCAPED_BRACKET}option>").replace("</option>", f"{_ESCAPED_BRACKET}/option>")


def _too_long_error(context: int) -> ContextLengthError:
    if context == PRISM_MAX_TOKENS:
        limit = f"Prism's limit of {context:,} tokens. Shorten them."
    else:
        limit = f"the context of {context:,} tokens. Shorten them, or use a larger --context."
    return ContextLengthError(f"The state, one question and its options are longer than {limit}")
