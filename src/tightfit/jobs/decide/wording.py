"""Words a question for a chat model, so that the order of its options does not sway the answer.

A small model prefers some positions in a list and some letters, often more than it prefers the right option. So the
options get no letters: the model answers with an option's own name. And the list is shown twice, forwards and
backwards, which gives every option the same mean position at a cost that does not depend on their number.
"""

from collections.abc import Iterable
from string import ascii_uppercase, digits
from typing import NamedTuple

from tightfit.jobs.decide.questions import Question, to_text

_BOOLEAN_ANSWERS = ("True", "False")  # small models are biased towards Yes, and less so towards True


class Wording(NamedTuple):
    """One way to put a question to the model."""

    text: str
    answers: list[str]
    """What the model would write to choose each option, in the order of the question's options."""


def word_question(question: Question) -> list[Wording]:
    """Returns the wordings of a question, whose results are to be averaged.

    A choice is sorted by name, so the model never sees the user's order. A score keeps its order, which is its meaning.
    A noul has no order that a user could change, and one wording.
    """
    if question.type == "noul":
        return [_word_noul(question)]
    lines = _option_lines(question)
    if question.type == "choice":
        answers = list(question.options)
        lines = [line for _, line in sorted(zip(answers, lines, strict=True))]
    else:
        answers = list(lines)

    wordings = []
    for order in [lines, lines[::-1]] if len(lines) > 1 else [lines]:
        listing = "".join(f"- {line}\n" for line in order)
        wordings.append(Wording(f"Question: {question.text}\nOptions:\n{listing}Answer with the best option.", answers))
    return wordings


def word_question_with_letters(question: Question) -> list[Wording]:
    """Returns one wording, with lettered options in their given order. Stored jobs depend on its exact text."""
    if question.type == "noul":
        return [_word_noul(question)]
    lines = _option_lines(question)
    all_labels: Iterable[str] = ascii_uppercase
    if len(lines) > len(ascii_uppercase):
        all_labels = (letter + digit for letter in ascii_uppercase for digit in digits)
    labelled = dict(zip(all_labels, lines, strict=False))
    listing = "".join(f"\n{label}. {line}" for label, line in labelled.items())
    return [Wording(f"Question: {question.text}{listing}", list(labelled))]


def _word_noul(question: Question) -> Wording:
    lines = [f"Question: {question.text} True or False?"]
    for answer, description in zip(_BOOLEAN_ANSWERS, _descriptions(question), strict=True):
        if description:
            lines.append(f"{answer}: {description}")
    return Wording("\n".join(lines), list(_BOOLEAN_ANSWERS))


def _option_lines(question: Question) -> list[str]:
    """Returns how each option is shown: a level by its description, and a choice by its name and its description."""
    descriptions = _descriptions(question)
    if question.type == "score":
        return descriptions
    named = zip(question.options, descriptions, strict=True)
    return [f"{name}: {description}" if description else name for name, description in named]


def _descriptions(question: Question) -> list[str]:
    return ["" if value is None else to_text(value) for value in question.options.values()]
