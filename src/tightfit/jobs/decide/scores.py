"""How answers compare with labels and with a reference's, as sums that do not grow with the records."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tightfit.errors import TightfitError
from tightfit.jobs.decide.lines import plain
from tightfit.jobs.decide.questions import MOST_QUESTIONS, Question

BINS = 10

_LONGEST_NAME = 200
_TRUTHS = dict.fromkeys(["true", "t", "yes", "y", "1"], 0) | dict.fromkeys(["false", "f", "no", "n", "0"], 1)


def option_of(label: Any, question: Question) -> int:
    """The place of the option that a label names. A level is named by its number or by its description."""
    names = list(question.options)
    if question.type == "choice" and label in names:
        return names.index(label)
    word = _word(label)
    found = {at for at, name in enumerate(names) if _word(name) == word}
    if question.type == "noul" and word in _TRUTHS:
        found = {_TRUTHS[word]}
    if question.type == "score" and isinstance(label, str):
        found |= {at for at, described in enumerate(question.options.values()) if _word(described) == word}
    if len(found) != 1:
        verdict = "could be more than one option" if found else "is not an option"
        raise TightfitError(f"The label {label!r:.60} {verdict} of {question.id!r:.60}.")
    return found.pop()


@dataclass
class _Sums:
    labelled: int = 0
    right: int = 0
    squares: float = 0.0
    gaps: list[float] = field(default_factory=lambda: [0.0] * BINS)
    """By bin of the top probability: its sum, less the number that were right."""
    compared: int = 0
    same: int = 0
    distance: float = 0.0

    def add(self, p: Sequence[float], truth: int | None, reference: Sequence[float] | None) -> None:
        best = p.index(top := max(p))
        if truth is not None:
            self.labelled += 1
            self.right += best == truth
            self.squares += sum((each - (at == truth)) ** 2 for at, each in enumerate(p))
            self.gaps[min(int(top * BINS), BINS - 1)] += top - (best == truth)
        if reference is not None:
            self.compared += 1
            self.same += best == reference.index(max(reference))
            self.distance += sum(abs(ours - theirs) for ours, theirs in zip(p, reference, strict=True)) / 2

    def scores(self) -> dict[str, float | None]:
        def mean(total: float, count: int) -> float | None:
            return total / count if count else None

        return {
            "labelled": self.labelled,
            "accuracy": mean(self.right, self.labelled),
            "brier": mean(self.squares, self.labelled),
            "calibration_error": mean(sum(map(abs, self.gaps)), self.labelled),
            "compared": self.compared,
            "agreement": mean(self.same, self.compared),
            "distance": mean(self.distance, self.compared),
        }


class Tally:
    """Overall, and for each of the first `MOST_QUESTIONS` names, since every record may bring new ones."""

    def __init__(self) -> None:
        self._overall, self._by_question = _Sums(), dict[str, _Sums]()

    def add(self, question: str, p: Sequence[float], truth: int | None, reference: Sequence[float] | None) -> None:
        if truth is None and reference is None:
            return
        self._overall.add(p, truth, reference)
        if (name := question[:_LONGEST_NAME]) in self._by_question or len(self._by_question) < MOST_QUESTIONS:
            self._by_question.setdefault(name, _Sums()).add(p, truth, reference)

    def scores(self) -> dict[str, Any]:
        by_question = {name: sums.scores() for name, sums in self._by_question.items()}
        return {"overall": self._overall.scores(), "questions": by_question}


def _word(value: Any) -> str:
    """A spreadsheet may have made 2 into 2.0. A minus sign is kept apart from the hyphens that `plain` drops."""
    text = str(value).strip()
    whole, _, fraction = text.replace(",", ".").partition(".")
    return whole if whole.removeprefix("-").isdigit() and not fraction.strip("0") else plain(text)
