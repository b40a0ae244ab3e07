"""Decisions by any chat model: each option gets a label, and the labels' logits are compared.

The labels are True and False, or letters. Past 26 options they are a letter and a digit, and an option's logit is the
log-probability of its letter plus that of its digit after the letter.
"""

from array import array
from collections.abc import Sequence
from string import ascii_uppercase, digits
from typing import NamedTuple

import numpy as np

from tightfit.engine.prompt_encoder import PromptEncoder
from tightfit.engine.task import HeadRows
from tightfit.errors import TightfitError
from tightfit.jobs.decide.case import Floats, PromptPath
from tightfit.jobs.decide.questions import Decision, Question, Record, log_softmax, text_of
from tightfit.runtime.block_manager import common_length

CONTEXTS = 4
"""A record's state and all its questions may have as many tokens as so many contexts."""

_LONGEST_OPENING = 4096
_LEAD = "Answer:"
_NO_THINKING = {"enable_thinking": False, "thinking": False}
_TRUTH = (" True", " False")  # small models lean to Yes, and less to True
_LETTERS = tuple(f" {letter}" for letter in ascii_uppercase)


class _Fork(NamedTuple):
    """Where the labels part."""

    before: list[int]
    """Tokens that they all begin with, such as a space that the tokenizer keeps apart."""
    ids: list[int]


class Labels:
    """A `Decider`."""

    wants_every_token, own_bytes, token_bytes = False, 0, 0

    def __init__(self, prompts: PromptEncoder, logit_scale: float) -> None:
        self._prompts, self._template, self._scale = prompts, prompts.history().template, np.float32(logit_scale)
        self._truth, self._letters = self._fork("", _TRUTH), self._fork("", _LETTERS)
        self._digits = [self._fork(letter, digits) for letter in _LETTERS]
        one, other = (self._ids(word, _LONGEST_OPENING) for word in "AB")
        self._opening = one[: common_length(one, other)]
        self._rows: dict[int, Floats] = {}

    def case(self, record: Record, context: int) -> "_Case":
        state, first = text_of(record.state), array("i")
        tails: list[tuple[int, Sequence[int]]] = []  # each prompt, from where it leaves the first one
        for question in record.questions:
            fork = self._truth if question.type == "noul" else self._letters
            extra = len(fork.before) + (len(question.options) > len(_LETTERS)) * (1 + len(self._digits[0].before))
            ids = array("i", self._ids(f"{state}\n\n{wording(question)}", context, extra) + fork.before)
            first = first or ids
            tails.append((same := common_length(first, ids), ids[same:]))
            if len(first) + sum(len(tail) for _, tail in tails) > CONTEXTS * context:
                raise TightfitError(f"The questions have more than {CONTEXTS * context:,} tokens. Ask fewer at once.")
        shared = min(same + min(len(tail) - 1, 0) for same, tail in tails)
        opening = min(shared, common_length(first, self._opening))
        trunk = tuple(piece for piece in (first[:opening], first[opening:shared]) if piece)
        case = _Case(self, record.questions, shared)
        for question, (same, tail) in zip(record.questions, tails, strict=True):
            branch, count = first[shared:same] + array("i", tail), len(question.options)
            fork = self._truth if question.type == "noul" else self._letters
            if count <= len(_LETTERS):
                case.add((*trunk, branch), fork.ids[:count])
                continue
            case.add((*trunk, branch), fork.ids[: len(tens := range(0, count, len(digits)))])
            for letter, after, ten in zip(fork.ids, self._digits, tens, strict=False):
                case.add((*trunk, branch, array("i", [letter, *after.before])), after.ids[: count - ten])
        return case

    def logits(self, state: Floats, ids: Sequence[int], head: HeadRows) -> Floats:
        """Row by row, so that no logit depends on how many there are."""
        if missing := [id for id in ids if id not in self._rows]:
            self._rows.update(zip(missing, head(missing), strict=True))
        return np.array([(self._rows[id] * state).sum() for id in ids], np.float32) * self._scale

    def _ids(self, request: str, context: int, extra: int = 0) -> list[int]:
        """The template closes any reasoning before an answer that it is given, so it is given the lead as one."""
        messages = [{"role": "user", "content": request}, {"role": "assistant", "content": _LEAD}]
        text = self._template.run(self._template.escape(messages), variables=_NO_THINKING, finished=True)
        if _LEAD not in text:
            raise TightfitError("This model's chat template does not write an answer as it is given.")
        return self._prompts.ids(text[: text.rindex(_LEAD)] + _LEAD, context - extra, rendered=True)

    def _fork(self, after: str, labels: Sequence[str]) -> _Fork:
        encode = self._prompts.require_tokenizer().encode_plain
        lead, wholes = encode(_LEAD + after), [encode(_LEAD + after + label) for label in labels]
        same = min(common_length(wholes[0], whole) for whole in wholes[1:])
        ids = [whole[same] for whole in wholes if len(whole) > same]
        if common_length(lead, wholes[0]) < len(lead) or same < len(lead) or len(set(ids)) < len(labels):
            raise TightfitError(f"This model's tokenizer does not tell the labels {', '.join(labels[:2])} apart.")
        return _Fork(wholes[0][len(lead) : same], ids)


class _Case:
    def __init__(self, labels: Labels, questions: Sequence[Question], shared: int) -> None:
        self.paths: list[PromptPath] = []
        self._labels, self._questions, self._tokens = labels, questions, shared
        self._ids: list[Sequence[int]] = []
        self._logits: dict[int, Floats] = {}

    def add(self, pieces: tuple[Sequence[int], ...], ids: Sequence[int]) -> None:
        self.paths.append(PromptPath(pieces))
        self._ids.append(ids)
        self._tokens += len(pieces[-1])

    def take(self, path: int, states: Floats, head: HeadRows) -> None:
        self._logits[path] = self._labels.logits(states[0], self._ids[path], head)

    def decision(self) -> Decision:
        found, logits = (self._logits[path] for path in range(len(self.paths))), []
        for question in self._questions:
            first = next(found)
            if len(question.options) > len(_LETTERS):
                first = np.concatenate([each + log_softmax(next(found)) for each in log_softmax(first)], dtype="f4")
            logits.append(first)
        return Decision(self._questions, logits, self._tokens)


def wording(question: Question) -> str:
    asked = text_of(question.id if question.instructions in (None, "") else question.instructions)
    described = {name: None if each is None else text_of(each) for name, each in question.options.items()}
    if question.type == "noul":
        lines = [f"{word.strip()}: {text}" for word, text in zip(_TRUTH, described.values(), strict=True) if text]
        return "\n".join([f"Question: {asked} True or False?", *lines])
    many = (letter + digit for letter in ascii_uppercase for digit in digits)
    labels = ascii_uppercase if len(described) <= len(_LETTERS) else many
    options = (
        text if question.type == "score" else f"{name}: {text}" if text else name for name, text in described.items()
    )
    return "\n".join(
        [f"Question: {asked}", *(f"{label}. {text}" for label, text in zip(labels, options, strict=False))]
    )
