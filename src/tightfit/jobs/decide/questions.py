"""Questions and their answers, in SystemOne's shapes."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.errors import TightfitError
from tightfit.text.chat_template import map_texts

TYPES = ("noul", "choice", "score")
MOST_QUESTIONS, MOST_OPTIONS = 256, 255

_EXAMPLE = '{"urgent": {"type": "noul", "instructions": "Is it urgent?"}}'


class Question(NamedTuple):
    id: str
    type: str
    instructions: Any
    """Any JSON, like a description. None if there are none."""
    options: Mapping[str, Any]
    """Descriptions by name: `true` and `false`, a choice's own names, or the levels `0`, `1` and so on."""
    omitted: tuple[str, ...] = ()
    """Which of a noul's `true` and `false` the criteria leave out. Clef tells those from ones that are null."""


class Record(NamedTuple):
    state: Any
    questions: Sequence[Question]

    @classmethod
    def of(cls, state: object, questions: object) -> "Record":
        if state is None:
            raise TightfitError("There is no state.")
        text_of(state, "The state")
        return cls(state, parse_questions(questions))


class Decision(NamedTuple):
    questions: Sequence[Question]
    logits: Sequence[NDArray[np.float32]]
    """For each question, in the order of its options."""
    input_tokens: int
    top_is_confidence: bool = False
    """Whether confidence is the top probability itself, as a joint-schema head has it."""

    def answers(self, with_logits: bool = False) -> dict[str, dict[str, Any]]:
        answers = {}
        for question, logits in zip(self.questions, self.logits, strict=True):
            answers[question.id] = answer = _answer(question, np.exp(log_softmax(logits)), self.top_is_confidence)
            if with_logits:
                answer["logits"] = dict(zip(question.options, logits.tolist(), strict=True))
        return answers

    def response(self, model: str) -> dict[str, Any]:
        usage = {"input_tokens": self.input_tokens, "output_tokens": 0}
        return {"model": model, "answers": self.answers(), "usage": usage}


def parse_questions(questions: object) -> list[Question]:
    if not isinstance(questions, Mapping) or not questions:
        raise TightfitError(f"questions must be an object with at least one question, such as {_EXAMPLE}.")
    if len(questions) > MOST_QUESTIONS:
        raise TightfitError(f"There are {len(questions):,} questions, and the limit is {MOST_QUESTIONS}.")
    parsed = []
    for id, fields in questions.items():
        try:
            parsed.append(_question(id, fields))
        except TightfitError as error:
            raise TightfitError(f"Question {id!r:.60}: {error}") from None
    return parsed


def text_of(value: object, what: str = "It") -> str:
    """Text as it is, and any other value as compact JSON with sorted keys."""
    try:
        text = value if isinstance(value, str) else _dumps(map_texts(value, str))
        text.encode()
    except TightfitError:
        raise TightfitError(f"{what} is nested deeper than the limit of 32 levels.") from None
    except UnicodeEncodeError:
        raise TightfitError(f"{what} has half of a surrogate pair, which is not text.") from None
    except (TypeError, ValueError) as error:
        raise TightfitError(f"{what} is not JSON: {error}.") from None
    return text


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True, separators=(",", ":"), allow_nan=False)


def _question(id: object, fields: object) -> Question:
    if not isinstance(id, str) or not id or not isinstance(fields, Mapping):
        raise TightfitError(f"It needs a name, and an object with its type, as in {_EXAMPLE}.")
    fields = _lowered(fields)
    for unknown in fields.keys() - {"type", "instructions", "criteria"}:
        raise TightfitError(f"It has {unknown!r:.40}, and may have only type, instructions and criteria.")
    kind = str(fields.get("type")).strip().lower().replace("yes_no", "noul")
    if kind not in TYPES:
        raise TightfitError(f"Its type must be noul (or yes_no), choice or score, not {fields.get('type')!r:.40}.")
    criteria = fields.get("criteria")
    options = _options(kind, criteria)
    omitted = tuple(name for name in options if name not in _lowered(criteria or {})) if kind == "noul" else ()
    question = Question(id, kind, fields.get("instructions"), options, omitted)
    if not 0 < len(question.options) <= MOST_OPTIONS:
        raise TightfitError(f"It has {len(question.options):,} options, and needs from 1 to {MOST_OPTIONS}.")
    text_of(question)
    return question


def _options(kind: str, criteria: object) -> Mapping[str, Any]:
    listed = criteria if isinstance(criteria, list | tuple) else None
    if kind == "noul":
        given = _lowered(criteria) if isinstance(criteria, Mapping) else {}
        if not isinstance(criteria, Mapping | None) or given.keys() - {"true", "false"}:
            raise TightfitError('Its criteria may describe only "true" and "false".')
        return {"true": given.get("true"), "false": given.get("false")}
    if kind == "score":
        if listed is None or None in listed:
            raise TightfitError("Its criteria must be a list that describes each level, the lowest first.")
        return {str(level): description for level, description in enumerate(listed)}
    names = listed or (criteria if isinstance(criteria, Mapping) else [None])
    if not all(isinstance(name, str) and name for name in names) or len(set(names)) < len(names):
        raise TightfitError("Its criteria must name each option once, as an object of descriptions or as a list.")
    return criteria if isinstance(criteria, Mapping) else dict.fromkeys(names)


def _lowered(fields: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in fields.items()}


def _answer(question: Question, p: NDArray[np.float64], top_is_confidence: bool) -> dict[str, Any]:
    if not np.isfinite(p).all():
        raise TightfitError("The model's logits are not finite. Its weights are probably damaged.")
    if question.type == "noul":
        return {"type": "noul", "noul": float(p[0])}
    count, best, levels = len(p), int(p.argmax()), np.arange(len(p))
    if top_is_confidence or count == 1:
        confidence = p[best]
    elif question.type == "choice":
        confidence = (p[best] - 1 / count) / (1 - 1 / count)
    else:
        confidence = 1 - p @ abs(levels - best) / abs(levels - (count - 1) / 2).mean()
    rest = {
        "confidence": max(0.0, float(confidence)),
        "probabilities": dict(zip(question.options, p.tolist(), strict=True)),
    }
    if question.type == "choice":
        return {"type": "choice", "choice": list(question.options)[best], **rest}
    legend = {
        level: _dumps(each) if isinstance(each, int | float) else each for level, each in question.options.items()
    }
    return {"type": "score", "score": float(p @ levels), "legend": legend, **rest}
