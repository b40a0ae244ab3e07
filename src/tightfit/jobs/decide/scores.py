"""Scores answers against labels and against a reference's answers, in memory that does not grow with the records."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tightfit.errors import TightfitError
from tightfit.jobs.decide.questions import MAX_QUESTIONS, Question
from tightfit.jobs.records.line_reader import normalize_name

_CALIBRATION_BINS = 10
_MAX_NAME_CHARS = 200
_TRUE_WORDS = ("true", "t", "yes", "y", "1")
_FALSE_WORDS = ("false", "f", "no", "n", "0")


def option_index(label: Any, question: Question) -> int:
    """Returns the index of the option that a label names. A level can be named by its number or its description."""
    names = list(question.options)
    if question.type == "choice" and label in names:
        return names.index(label)

    word = _normalize_label(label)
    if question.type == "noul" and word in _TRUE_WORDS:
        return names.index("true")
    if question.type == "noul" and word in _FALSE_WORDS:
        return names.index("false")

    matches = {index for index, name in enumerate(names) if _normalize_label(name) == word}
    if question.type == "score" and isinstance(label, str):
        descriptions = question.options.values()
        matches |= {index for index, text in enumerate(descriptions) if _normalize_label(text) == word}
    if len(matches) != 1:
        problem = "could be more than one option" if matches else "is not an option"
        raise TightfitError(f"The label {label!r:.60} {problem} of {question.id!r:.60}.")
    return matches.pop()


@dataclass
class _ScoreSums:
    """The running sums behind the scores of one question, or of all questions."""

    labelled: int = 0
    correct: int = 0
    squared_error: float = 0.0
    calibration_gaps: list[float] = field(default_factory=lambda: [0.0] * _CALIBRATION_BINS)
    """For each bin of the top probability: the sum of those probabilities, minus the number of correct answers."""
    compared: int = 0
    agreed: int = 0
    total_variation: float = 0.0

    def add(self, probabilities: Sequence[float], label: int | None, reference: Sequence[float] | None) -> None:
        top_probability = max(probabilities)
        predicted = probabilities.index(top_probability)
        if label is not None:
            is_correct = predicted == label
            self.labelled += 1
            self.correct += int(is_correct)
            self.squared_error += sum((p - float(index == label)) ** 2 for index, p in enumerate(probabilities))
            calibration_bin = min(int(top_probability * _CALIBRATION_BINS), _CALIBRATION_BINS - 1)
            self.calibration_gaps[calibration_bin] += top_probability - float(is_correct)
        if reference is not None:
            self.compared += 1
            self.agreed += int(predicted == reference.index(max(reference)))
            self.total_variation += sum(abs(p - q) for p, q in zip(probabilities, reference, strict=True)) / 2

    def scores(self) -> dict[str, float | None]:
        def mean(total: float, count: int) -> float | None:
            return total / count if count else None

        return {
            "labelled": self.labelled,
            "accuracy": mean(self.correct, self.labelled),
            "brier": mean(self.squared_error, self.labelled),
            "calibration_error": mean(sum(map(abs, self.calibration_gaps)), self.labelled),
            "compared": self.compared,
            "agreement": mean(self.agreed, self.compared),
            "distance": mean(self.total_variation, self.compared),
        }


class DecisionScorer:
    """Accumulates scores, overall and by question.

    Every record may bring new questions, so only the first `MAX_QUESTIONS` ids get scores of their own.
    """

    def __init__(self) -> None:
        self._overall = _ScoreSums()
        self._by_question: dict[str, _ScoreSums] = {}

    def add(
        self, question_id: str, probabilities: Sequence[float], label: int | None, reference: Sequence[float] | None
    ) -> None:
        """Adds one answer. `label` is the correct option's index, and `reference` the reference's probabilities."""
        if label is None and reference is None:
            return
        self._overall.add(probabilities, label, reference)
        name = question_id[:_MAX_NAME_CHARS]
        if name in self._by_question or len(self._by_question) < MAX_QUESTIONS:
            self._by_question.setdefault(name, _ScoreSums()).add(probabilities, label, reference)

    def scores(self) -> dict[str, Any]:
        by_question = {name: sums.scores() for name, sums in self._by_question.items()}
        return {"overall": self._overall.scores(), "questions": by_question}


def _normalize_label(value: Any) -> str:
    """Returns a label in the form in which labels are compared.

    A spreadsheet may have turned 2 into 2.0 or 2,0. Integers bypass `normalize_name`, which would treat a minus sign
    as a hyphen.
    """
    text = str(value).strip()
    integer_part, _, fraction = text.replace(",", ".").partition(".")
    is_integer = integer_part.removeprefix("-").isdigit() and not fraction.strip("0")
    return integer_part if is_integer else normalize_name(text)
