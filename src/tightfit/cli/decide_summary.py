"""Formats the summary that `tightfit decide` prints."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tightfit.cli.tables import format_table

if TYPE_CHECKING:
    from tightfit.jobs.decide.summary import DecideSummary

# The columns of the scores, each with the format of its cells.
_LABEL_COLUMNS = {
    "labelled": "{:,}",
    "accuracy": "{:.1%}",
    "chance": "{:.1%}",
    "brier": "{:.3f}",
    "calibration_error": "{:.3f}",
}
_COMPARISON_COLUMNS = {"compared": "{:,}", "agreement": "{:.1%}", "distance": "{:.4f}"}
_MAX_LISTED_OPTIONS = 12
_MAX_SHOWN_CHARS = 50
_MIN_LABELS_TO_JUDGE = 10
_STANDARD_ERRORS = 1.645  # guessing beats chance by this many in one run of twenty
_YES_NO_ADVICE = (
    "A small chat model, such as SmolLM2-360M, answers yes/no questions (noul) no better than chance. "
    "Trust such answers only if labels bear them out, or else ask a choice between two telling names."
)


def format_summary(summary: "DecideSummary", out: Path, *, is_chat_model: bool = True) -> str:
    """Returns the number of answered records, each option's count, the scores, what was left out, and warnings."""
    answered = summary.records - summary.errors.count
    sections = [f"Answered {answered:,} of {summary.records:,} records in {out}."]
    sections += [_format_counts(name, scores) for name, scores in summary.questions.items() if scores["options"]]
    if summary.overall["labelled"] or summary.overall["compared"]:
        sections.append(_format_scores(summary))

    left_out = {"Labels left out": summary.bad_labels, "Records that the reference failed": summary.reference_errors}
    for title, errors in left_out.items():
        if errors:
            sections.append("\n".join([f"{title}: {errors.count:,}", *errors.first]))
    if warnings := _warnings(summary):
        sections.append("\n".join(warnings))
    if is_chat_model and any(map(_is_unproven_yes_no, summary.questions.values())):
        sections.append(_YES_NO_ADVICE)
    return "\n\n".join(sections)


def _format_counts(question: str, scores: Mapping[str, Any]) -> str:
    """Returns a table of how often each option was the answer and the label. Of many, the rarest share a row."""
    counts = [
        (_option_title(name, count), count["answers"], count["labels"]) for name, count in scores["options"].items()
    ]
    if len(counts) > _MAX_LISTED_OPTIONS:
        counts.sort(key=lambda count: count[1:], reverse=True)
        _, rare_answers, rare_labels = zip(*counts[_MAX_LISTED_OPTIONS - 1 :], strict=True)
        counts[_MAX_LISTED_OPTIONS - 1 :] = [(f"{len(rare_answers)} others", sum(rare_answers), sum(rare_labels))]

    total = sum(answers for _, answers, _ in counts)
    heading = [question, "Answers", "Share"]
    if scores["labelled"]:
        heading.append("Labels")
    rows = [
        [f"  {title}", f"{answers:,}", f"{answers / total:.0%}", f"{labels:,}"] for title, answers, labels in counts
    ]
    return format_table(heading, [row[: len(heading)] for row in rows])


def _format_scores(summary: "DecideSummary") -> str:
    columns: dict[str, str] = {}
    if summary.overall["labelled"]:
        columns |= _LABEL_COLUMNS
    if summary.overall["compared"]:
        columns |= _COMPARISON_COLUMNS
    heading = ["Question", *(key.replace("_", " ").capitalize() for key in columns)]
    rows = []
    for name, scores in [*summary.questions.items(), ("Overall", summary.overall)]:
        if scores["labelled"] or scores["compared"]:
            cells = ["-" if scores[key] is None else template.format(scores[key]) for key, template in columns.items()]
            rows.append([name, *cells])
    return format_table(heading, rows)


def _warnings(summary: "DecideSummary") -> list[str]:
    """Returns a line for each question whose answers all agree or may be guesses, and then one of advice."""
    lines = []
    for name, scores in summary.questions.items():
        if option := scores["unanimous"]:
            count = scores["options"][option]
            lines.append(f"Warning: all {count['answers']:,} answers to {name!r} are {_option_title(option, count)!r}.")
        elif _may_be_guessing(scores):
            lines.append(
                f"Warning: {scores['accuracy']:.0%} of the {scores['labelled']:,} labelled answers to {name!r} are "
                f"right, which is not clearly more than the {scores['chance']:.0%} of a guess."
            )
    if lines:
        lines.append(
            "If the records differ, the model is not telling them apart. Reword the question, or try a larger model."
        )
    return lines


def _may_be_guessing(scores: Mapping[str, Any]) -> bool:
    """Returns whether a question has enough labels to judge by, and guesses could well have done as well."""
    if scores["labelled"] < _MIN_LABELS_TO_JUDGE or scores["chance"] == 1:
        return False
    standard_error = math.sqrt(scores["chance"] * (1 - scores["chance"]) / scores["labelled"])
    return bool(scores["accuracy"] < scores["chance"] + _STANDARD_ERRORS * standard_error)


def _is_unproven_yes_no(scores: Mapping[str, Any]) -> bool:
    """Returns whether a question is true or false, and no labels show that the model can answer it."""
    is_yes_no = set(scores["options"] or ()) == {"true", "false"}
    return is_yes_no and (scores["labelled"] < _MIN_LABELS_TO_JUDGE or _may_be_guessing(scores))


def _option_title(name: str, count: Mapping[str, Any]) -> str:
    title = f"{name}: {count['legend']}" if count["legend"] else name
    return title if len(title) <= _MAX_SHOWN_CHARS else f"{title[: _MAX_SHOWN_CHARS - 3]}..."
