"""Counts answers, and scores them against labels and a reference, in memory that does not grow with the records."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from tightfit.errors import TightfitError
from tightfit.jobs.decide.questions import MAX_OPTIONS, MAX_QUESTIONS, Question, to_text
from tightfit.jobs.records.line_reader import normalize_name

_CALIBRATION_BINS = 10
_MAX_NAME_CHARS = 200
_MAX_OPTION_CHARS = 500
_MAX_COUNTED_OPTIONS = 4096  # of all questions together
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
    correct_by_chance: float = 0.0
    squared_error: float = 0.0
    calibration_gaps: list[float] = field(default_factory=lambda: [0.0] * _CALIBRATION_BINS)
    """For each bin of the top probability: the sum of those probabilities, minus the number of correct answers."""
    compared: int = 0
    agreed: int = 0
    total_variation: float = 0.0

    def add(
        self, question: Question, probabilities: Sequence[float], label: int | None, reference: Sequence[float] | None
    ) -> None:
        predicted = question.likeliest(probabilities)
        top_probability = probabilities[predicted]
        if label is not None:
            is_correct = predicted == label
            self.labelled += 1
            self.correct += int(is_correct)
            self.correct_by_chance += 1 / len(probabilities)
            self.squared_error += sum((p - float(index == label)) ** 2 for index, p in enumerate(probabilities))
            calibration_bin = min(int(top_probability * _CALIBRATION_BINS), _CALIBRATION_BINS - 1)
            self.calibration_gaps[calibration_bin] += top_probability - float(is_correct)
        if reference is not None:
            self.compared += 1
            self.agreed += int(predicted == question.likeliest(reference))
            self.total_variation += sum(abs(p - q) for p, q in zip(probabilities, reference, strict=True)) / 2

    def scores(self) -> dict[str, float | None]:
        def mean(total: float, count: int) -> float | None:
            return total / count if count else None

        return {
            "labelled": self.labelled,
            "accuracy": mean(self.correct, self.labelled),
            "chance": mean(self.correct_by_chance, self.labelled),
            "brier": mean(self.squared_error, self.labelled),
            "calibration_error": mean(sum(map(abs, self.calibration_gaps)), self.labelled),
            "compared": self.compared,
            "agreement": mean(self.agreed, self.compared),
            "distance": mean(self.total_variation, self.compared),
        }


@dataclass
class _OptionCount:
    """How often one option was the answer, and how often the label. The fields are keys of `--json`."""

    legend: str | None
    """A level's description, if every record gives the same one."""
    answers: int = 0
    labels: int = 0


@dataclass
class _QuestionTally:
    """The scores and the counts of the questions that have one id."""

    sums: _ScoreSums = field(default_factory=_ScoreSums)
    options: dict[str, _OptionCount] | None = field(default_factory=dict)
    """None once the records have brought too many different options to count."""

    def count(self, question: Question, *, answer: int, label: int | None, max_new_options: int) -> None:
        if self.options is None:
            return
        new_names = question.options.keys() - self.options.keys()
        too_many = len(new_names) > min(max_new_options, MAX_OPTIONS - len(self.options))
        if too_many or any(len(name) > _MAX_OPTION_CHARS for name in new_names):
            self.options = None
            return
        for index, (name, description) in enumerate(question.options.items()):
            legend = to_text(description)[:_MAX_NAME_CHARS] if question.type == "score" else None
            count = self.options.setdefault(name, _OptionCount(legend))
            count.answers += int(index == answer)
            count.labels += int(index == label)
            if count.legend != legend:
                count.legend = None

    def scores(self) -> dict[str, Any]:
        options = {name: asdict(count) for name, count in self.options.items()} if self.options else None
        return {**self.sums.scores(), "options": options, "unanimous": self._unanimous_option()}

    def _unanimous_option(self) -> str | None:
        """Returns the option that every answer chose, if there were several answers and several options."""
        options = self.options or {}
        chosen = [name for name, count in options.items() if count.answers]
        if len(chosen) == 1 and len(options) > 1 and options[chosen[0]].answers > 1:
            return chosen[0]
        return None


class DecisionScorer:
    """Accumulates scores, overall and by question, and counts each question's answers.

    Every record may bring new questions, so only the first `MAX_QUESTIONS` ids get scores and counts of their own.
    """

    def __init__(self) -> None:
        self._overall = _ScoreSums()
        self._by_question: dict[str, _QuestionTally] = {}
        self._counted_options = 0

    def add(
        self, question: Question, probabilities: Sequence[float], label: int | None, reference: Sequence[float] | None
    ) -> None:
        """Adds one answer. `label` is the correct option's index, and `reference` the reference's probabilities."""
        self._overall.add(question, probabilities, label, reference)
        name = question.id[:_MAX_NAME_CHARS]
        if name not in self._by_question and len(self._by_question) == MAX_QUESTIONS:
            return
        tally = self._by_question.setdefault(name, _QuestionTally())
        tally.sums.add(question, probabilities, label, reference)

        options_of_others = self._counted_options - len(tally.options or ())
        tally.count(
            question,
            answer=question.likeliest(probabilities),
            label=label,
            max_new_options=_MAX_COUNTED_OPTIONS - self._counted_options,
        )
        self._counted_options = options_of_others + len(tally.options or ())

    def scores(self) -> dict[str, Any]:
        by_question = {name: tally.scores() for name, tally in self._by_question.items()}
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
