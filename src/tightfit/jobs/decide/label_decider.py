"""Decides with any chat model: each option gets a label in the prompt, and the labels' logits are compared.

The labels are True and False, or letters. With more than 26 options, a label is a letter and a digit. An option's logit
is then the logprob of its letter plus the logprob of its digit after that letter.
"""

import math
from array import array
from collections.abc import Iterable, Sequence
from string import ascii_uppercase, digits
from typing import NamedTuple

import numpy as np

from tightfit.engine.prompt_encoder import PromptEncoder
from tightfit.engine.task import HeadRows
from tightfit.errors import TightfitError
from tightfit.jobs.decide.interfaces import DecisionCase, Floats, PromptPath
from tightfit.jobs.decide.questions import (
    MAX_CONTEXTS_PER_RECORD,
    Decision,
    DecisionRecord,
    Question,
    log_softmax,
    to_text,
)
from tightfit.runtime.block_manager import common_prefix_length

_MAX_TEMPLATE_TOKENS = 4096
_ANSWER_PREFIX = "Answer:"
_NO_THINKING = {"enable_thinking": False, "thinking": False}
_BOOLEAN_LABELS = (" True", " False")  # small models are biased towards Yes, and less so towards True
_LETTER_LABELS = tuple(f" {letter}" for letter in ascii_uppercase)


class _LabelTokens(NamedTuple):
    """The tokens of a set of labels, up to the position where they differ."""

    prefix: list[int]
    """The tokens that all the labels begin with, such as a space that the tokenizer keeps apart."""
    ids: list[int]
    """For each label, the token that tells it from the others."""


class _PromptTail(NamedTuple):
    """A question's prompt, stored as its difference from the record's first prompt."""

    start: int
    """The number of leading tokens that it shares with the first prompt."""
    ids: "array[int]"


class LabelDecider:
    """The `Decider` for chat models. It builds one prompt for each question, and the prompts share the state."""

    fixed_bytes = 0
    bytes_per_token = 0
    head_runner = None

    def __init__(self, prompts: PromptEncoder, logit_scale: float, logit_cap: float) -> None:
        self._prompts = prompts
        self._template = prompts.chat_renderer().template
        self._logit_scale = np.float32(logit_scale)
        self._logit_cap = np.float32(logit_cap)
        self._booleans = self._tokenize_labels(_BOOLEAN_LABELS)
        self._letters = self._tokenize_labels(_LETTER_LABELS)
        self._digits_after_letter = [self._tokenize_labels(digits, after=letter) for letter in _LETTER_LABELS]
        self._cached_head_rows: dict[int, Floats] = {}

        # What two different requests have in common is the chat template's opening, which all records share.
        one = self._encode_request("A", _MAX_TEMPLATE_TOKENS)
        other = self._encode_request("B", _MAX_TEMPLATE_TOKENS)
        self._template_opening = one[: common_prefix_length(one, other)]

    def build_case(self, record: DecisionRecord, context: int) -> DecisionCase:
        """Builds the record's prefix tree: the template's opening, then the state, then a branch for each question."""
        first_prompt, tails = self._encode_prompts(record, context)

        # Each branch needs a token of its own, so a prompt with an empty tail leaves the trunk one token early.
        trunk_tokens = min(tail.start if tail.ids else tail.start - 1 for tail in tails)
        opening_tokens = min(trunk_tokens, common_prefix_length(first_prompt, self._template_opening))
        trunk_pieces = (first_prompt[:opening_tokens], first_prompt[opening_tokens:trunk_tokens])
        trunk = tuple(piece for piece in trunk_pieces if piece)

        case = _LabelCase(self, record.questions, trunk_tokens=trunk_tokens)
        for question, tail in zip(record.questions, tails, strict=True):
            branch = first_prompt[trunk_tokens : tail.start] + tail.ids
            self._add_paths(case, question, pieces=(*trunk, branch))
        return case

    def logits(self, state: Floats, token_ids: Sequence[int], head_rows: HeadRows) -> Floats:
        """Returns some tokens' logits. Each is computed alone, so that none depends on how many there are."""
        rows = self._cached_head_rows
        missing = [token_id for token_id in token_ids if token_id not in rows]
        if missing:
            rows.update(zip(missing, head_rows(missing), strict=True))
        logits = np.array([(rows[token_id] * state).sum() for token_id in token_ids], np.float32) * self._logit_scale
        if self._logit_cap:
            logits[:] = [self._logit_cap * math.tanh(logit / self._logit_cap) for logit in logits]
        return logits

    def _encode_prompts(self, record: DecisionRecord, context: int) -> tuple["array[int]", list[_PromptTail]]:
        """Returns the first question's prompt and every question's tail, so that the state is stored only once."""
        state = to_text(record.state)
        max_total_tokens = MAX_CONTEXTS_PER_RECORD * context
        first_prompt = array("i")
        tails: list[_PromptTail] = []
        for question in record.questions:
            labels = self._labels_for(question)
            label_tokens = len(labels.prefix)
            if _needs_digits(question):
                label_tokens += 1 + len(self._digits_after_letter[0].prefix)
            request_ids = self._encode_request(f"{state}\n\n{format_question(question)}", context - label_tokens)
            prompt = array("i", request_ids + labels.prefix)
            first_prompt = first_prompt or prompt
            shared = common_prefix_length(first_prompt, prompt)
            tails.append(_PromptTail(start=shared, ids=prompt[shared:]))
            if len(first_prompt) + sum(len(tail.ids) for tail in tails) > max_total_tokens:
                raise TightfitError(f"The questions have more than {max_total_tokens:,} tokens. Ask fewer at once.")
        return first_prompt, tails

    def _add_paths(self, case: "_LabelCase", question: Question, pieces: tuple[Sequence[int], ...]) -> None:
        """Adds a question's prompt. If its labels have digits, also adds one continuation for each letter in use."""
        labels = self._labels_for(question)
        option_count = len(question.options)
        if not _needs_digits(question):
            case.add_path(pieces, label_ids=labels.ids[:option_count])
            return
        group_starts = range(0, option_count, len(digits))  # each letter stands for a group of ten options
        case.add_path(pieces, label_ids=labels.ids[: len(group_starts)])
        for letter_id, digit_labels, start in zip(labels.ids, self._digits_after_letter, group_starts, strict=False):
            continuation = array("i", [letter_id, *digit_labels.prefix])
            case.add_path((*pieces, continuation), label_ids=digit_labels.ids[: option_count - start])

    def _labels_for(self, question: Question) -> _LabelTokens:
        return self._booleans if question.type == "noul" else self._letters

    def _encode_request(self, request: str, max_tokens: int) -> list[int]:
        """Returns the tokens of a chat that asks `request`, up to the end of the answer's prefix.

        The prefix is rendered as a finished answer, because a template closes any reasoning block before one.
        """
        turns = [{"role": "user", "content": request}, {"role": "assistant", "content": _ANSWER_PREFIX}]
        messages = self._prompts.with_model_messages(turns)
        text = self._template.render_escaped(self._template.escape(messages), variables=_NO_THINKING, finished=True)
        if _ANSWER_PREFIX not in text:
            raise TightfitError("This model's chat template does not write an answer as it is given.")
        end = text.rindex(_ANSWER_PREFIX) + len(_ANSWER_PREFIX)
        return self._prompts.encode(text[:end], max_tokens, rendered=True)

    def _tokenize_labels(self, labels: Sequence[str], *, after: str = "") -> _LabelTokens:
        """Tokenizes the labels as they appear behind the answer's prefix and the text `after`."""
        encode = self._prompts.require_tokenizer().encode_ordinary
        lead = encode(_ANSWER_PREFIX + after)
        answers = [encode(_ANSWER_PREFIX + after + label) for label in labels]
        shared = min(common_prefix_length(answers[0], answer) for answer in answers[1:])
        ids = [answer[shared] for answer in answers if len(answer) > shared]

        merges_with_lead = common_prefix_length(lead, answers[0]) < len(lead) or shared < len(lead)
        if merges_with_lead or len(set(ids)) < len(labels):
            raise TightfitError(f"This model's tokenizer does not tell the labels {', '.join(labels[:2])} apart.")
        return _LabelTokens(prefix=answers[0][len(lead) : shared], ids=ids)


class _LabelCase:
    """The `DecisionCase` of a `LabelDecider`. It collects the labels' logits at the end of each path."""

    working_bytes = 0

    def __init__(self, decider: LabelDecider, questions: Sequence[Question], *, trunk_tokens: int) -> None:
        self.paths: list[PromptPath] = []
        self._decider = decider
        self._questions = questions
        self._input_tokens = trunk_tokens
        self._label_ids: list[Sequence[int]] = []  # by path
        self._logits: dict[int, Floats] = {}  # by path

    def add_path(self, pieces: tuple[Sequence[int], ...], *, label_ids: Sequence[int]) -> None:
        self.paths.append(PromptPath(pieces))
        self._label_ids.append(label_ids)
        self._input_tokens += len(pieces[-1])

    def add_states(self, path_index: int, states: Floats, head_rows: HeadRows) -> None:
        self._logits[path_index] = self._decider.logits(states[0], self._label_ids[path_index], head_rows)

    def decision(self) -> Decision:
        path_logits = (self._logits[index] for index in range(len(self.paths)))
        question_logits = []
        for question in self._questions:
            logits = next(path_logits)
            if _needs_digits(question):  # these are the letters' logits, and a path for each letter's digits follows
                groups = [letter_logprob + log_softmax(next(path_logits)) for letter_logprob in log_softmax(logits)]
                logits = np.concatenate(groups, dtype=np.float32)
            question_logits.append(logits)
        return Decision(self._questions, question_logits, input_tokens=self._input_tokens)


def format_question(question: Question) -> str:
    """Returns a question as the model reads it, with its labelled options."""
    descriptions = {name: None if value is None else to_text(value) for name, value in question.options.items()}
    if question.type == "noul":
        lines = [f"Question: {question.text} True or False?"]
        for label, description in zip(_BOOLEAN_LABELS, descriptions.values(), strict=True):
            if description:
                lines.append(f"{label.strip()}: {description}")
        return "\n".join(lines)

    labels: Iterable[str] = ascii_uppercase
    if _needs_digits(question):
        labels = (letter + digit for letter in ascii_uppercase for digit in digits)
    lines = [f"Question: {question.text}"]
    for label, (name, description) in zip(labels, descriptions.items(), strict=False):
        if question.type == "score":
            lines.append(f"{label}. {description}")
        elif description:
            lines.append(f"{label}. {name}: {description}")
        else:
            lines.append(f"{label}. {name}")
    return "\n".join(lines)


def _needs_digits(question: Question) -> bool:
    return len(question.options) > len(_LETTER_LABELS)
