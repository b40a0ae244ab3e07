"""Parses questions and builds their answers, in the JSON shapes of the SystemOne API.

A question has one of three types: `noul` (yes or no), `choice` (one of some named options) or `score` (a level on a
scale). The `state` is the text or JSON value that the questions are about.
"""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.errors import TightfitError
from tightfit.text.chat_template import map_texts

QUESTION_TYPES = ("noul", "choice", "score")
"""In the order of a joint head's type embeddings."""
MAX_QUESTIONS = 256
MAX_OPTIONS = 255
MAX_CONTEXTS_PER_RECORD = 4
"""A record's state and all its questions together may have this many times the context's tokens."""

_EXAMPLE = '{"urgent": {"type": "noul", "instructions": "Is it urgent?"}}'


class Question(NamedTuple):
    """One validated question."""

    id: str
    type: str
    instructions: Any
    """Any JSON value, or None if there are no instructions."""
    options: Mapping[str, Any]
    """Each option's description, which is any JSON value, by the option's name.

    The names are `true` and `false`, a choice's own names, or the levels `0`, `1` and so on.
    """
    omitted: tuple[str, ...] = ()
    """Which of a noul's `true` and `false` its criteria leave out. Clef treats those differently from null ones."""

    @property
    def text(self) -> str:
        """What the model is asked: the instructions, or the id if there are none."""
        return self.id if self.instructions in (None, "") else to_text(self.instructions)

    def likeliest(self, probabilities: Sequence[float]) -> int:
        """Returns the index of the likeliest option. A choice's tie goes by name, so that its order does not matter."""
        top = max(probabilities)
        tied = [index for index, probability in enumerate(probabilities) if probability == top]
        return min(tied, key=list(self.options).__getitem__) if self.type == "choice" else tied[0]


class DecisionRecord(NamedTuple):
    """A state and the questions to answer about it."""

    state: Any
    questions: Sequence[Question]

    @classmethod
    def parse(cls, state: object, questions: object) -> "DecisionRecord":
        """Validates a state and parses its questions, both as a user gave them."""
        if state is None:
            raise TightfitError("There is no state.")
        check_json(state, "The state")
        return cls(state, parse_questions(questions))


class Decision(NamedTuple):
    """The model's logits for each of a record's questions, from which the answers are derived."""

    questions: Sequence[Question]
    logits: Sequence[NDArray[np.float32]]
    """One array for each question, in the order of its options."""
    input_tokens: int
    top_is_confidence: bool = False
    """Whether an answer's confidence is the top probability itself, as it is for a joint-schema head."""

    def answers(self, with_logits: bool = False) -> dict[str, dict[str, Any]]:
        """Returns each question's answer, by the question's id."""
        answers = {}
        for question, logits in zip(self.questions, self.logits, strict=True):
            probabilities = np.exp(log_softmax(logits))
            answer = _build_answer(question, probabilities, top_is_confidence=self.top_is_confidence)
            if with_logits:
                answer["logits"] = dict(zip(question.options, logits.tolist(), strict=True))
            answers[question.id] = answer
        return answers

    def response(self, model: str) -> dict[str, Any]:
        """Returns the body of a SystemOne response."""
        usage = {"input_tokens": self.input_tokens, "output_tokens": 0}
        return {"model": model, "answers": self.answers(), "usage": usage}


def parse_questions(questions: object) -> list[Question]:
    """Parses and validates the `questions` object of a request."""
    if not isinstance(questions, Mapping) or not questions:
        raise TightfitError(f"questions must be an object with at least one question, such as {_EXAMPLE}.")
    if len(questions) > MAX_QUESTIONS:
        raise TightfitError(f"There are {len(questions):,} questions, and the limit is {MAX_QUESTIONS}.")
    parsed = []
    for question_id, fields in questions.items():
        try:
            parsed.append(_parse_question(question_id, fields))
        except TightfitError as error:
            raise TightfitError(f"Question {question_id!r:.60}: {error}") from None
    return parsed


def to_text(value: object, subject: str = "It", *, sort_keys: bool = True) -> str:
    """Returns a string unchanged, and any other value as compact JSON.

    `subject` is what an error message calls the value.
    """
    try:
        text = value if isinstance(value, str) else _compact_json(map_texts(value, str), sort_keys=sort_keys)
        text.encode()
    except TightfitError:
        raise TightfitError(f"{subject} is nested deeper than the limit of 32 levels.") from None
    except UnicodeEncodeError:
        raise TightfitError(f"{subject} has half of a surrogate pair, which is not text.") from None
    except (TypeError, ValueError) as error:
        raise TightfitError(f"{subject} is not JSON: {error}.") from None
    return text


def check_json(value: object, subject: str = "It") -> None:
    """Refuses a value that `to_text` could not write."""
    to_text(value, subject)


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    """Returns the logprobs. The sum is exact, so that no bit depends on the order of the options."""
    shifted = logits.astype(np.float64) - logits.max()
    return np.asarray(shifted - np.log(math.fsum(np.exp(shifted))))


def _compact_json(value: object, *, sort_keys: bool = True) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=sort_keys, separators=(",", ":"), allow_nan=False)


def _parse_question(question_id: object, fields: object) -> Question:
    if not isinstance(question_id, str) or not question_id or not isinstance(fields, Mapping):
        raise TightfitError(f"It needs a name, and an object with its type, as in {_EXAMPLE}.")
    fields = _lowercase_keys(fields)
    unknown = fields.keys() - {"type", "instructions", "criteria"}
    if unknown:
        raise TightfitError(f"It has {min(unknown)!r:.40}, and may have only type, instructions and criteria.")
    question_type = str(fields.get("type")).strip().lower().replace("yes_no", "noul")
    if question_type not in QUESTION_TYPES:
        raise TightfitError(f"Its type must be noul (or yes_no), choice or score, not {fields.get('type')!r:.40}.")

    criteria = fields.get("criteria")
    omitted: tuple[str, ...] = ()
    if question_type == "noul":
        options = _noul_options(criteria)
        omitted = tuple(name for name in options if name not in _lowercase_keys(criteria or {}))
    elif question_type == "score":
        options = _score_options(criteria)
    else:
        options = _choice_options(criteria)
    if not 0 < len(options) <= MAX_OPTIONS:
        raise TightfitError(f"It has {len(options):,} options, and needs from 1 to {MAX_OPTIONS}.")

    question = Question(
        id=question_id, type=question_type, instructions=fields.get("instructions"), options=options, omitted=omitted
    )
    check_json(question)
    return question


def _noul_options(criteria: object) -> Mapping[str, Any]:
    given = _lowercase_keys(criteria) if isinstance(criteria, Mapping) else {}
    if not isinstance(criteria, Mapping | None) or given.keys() - {"true", "false"}:
        raise TightfitError('Its criteria may describe only "true" and "false".')
    return {"true": given.get("true"), "false": given.get("false")}


def _score_options(criteria: object) -> Mapping[str, Any]:
    if not isinstance(criteria, list | tuple) or None in criteria:
        raise TightfitError("Its criteria must be a list that describes each level, the lowest first.")
    return {str(level): description for level, description in enumerate(criteria)}


def _choice_options(criteria: object) -> Mapping[str, Any]:
    if isinstance(criteria, Mapping) and _are_distinct_names(list(criteria)):
        return criteria
    if isinstance(criteria, list | tuple) and criteria and _are_distinct_names(criteria):
        return dict.fromkeys(criteria)
    raise TightfitError("Its criteria must name each option once, as an object of descriptions or as a list.")


def _are_distinct_names(names: Sequence[object]) -> bool:
    return all(isinstance(name, str) and name for name in names) and len(set(names)) == len(names)


def _lowercase_keys(fields: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in fields.items()}


def _build_answer(question: Question, probabilities: NDArray[np.float64], *, top_is_confidence: bool) -> dict[str, Any]:
    if not np.isfinite(probabilities).all():
        raise TightfitError("The model's logits are not finite. Its weights are probably damaged.")
    if question.type == "noul":
        return {"type": "noul", "noul": float(probabilities[0])}

    answer: dict[str, Any] = {"type": question.type}
    if question.type == "choice":
        answer["choice"] = list(question.options)[question.likeliest(probabilities.tolist())]
    else:
        answer["score"] = float(probabilities @ np.arange(len(probabilities)))
        answer["legend"] = {
            level: _compact_json(description) if isinstance(description, int | float) else description
            for level, description in question.options.items()
        }
    answer["confidence"] = max(0.0, _confidence(question, probabilities, top_is_confidence=top_is_confidence))
    answer["probabilities"] = dict(zip(question.options, probabilities.tolist(), strict=True))
    return answer


def _confidence(question: Question, probabilities: NDArray[np.float64], *, top_is_confidence: bool) -> float:
    """Returns the confidence in a choice or a score. It is 1 if the model is certain, and can fall below 0."""
    count = len(probabilities)
    best = int(probabilities.argmax())
    if top_is_confidence or count == 1:
        return float(probabilities[best])
    if question.type == "choice":
        chance = 1 / count
        return float((probabilities[best] - chance) / (1 - chance))
    levels = np.arange(count)
    spread = probabilities @ abs(levels - best)
    uniform_spread = abs(levels - (count - 1) / 2).mean()
    return float(1 - spread / uniform_spread)
