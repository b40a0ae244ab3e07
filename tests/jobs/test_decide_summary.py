"""The summary of `tightfit decide`: each option's count, the accuracy of chance, and the warning."""

from pathlib import Path

import pytest

from tightfit.cli.decide_summary import format_summary
from tightfit.jobs.decide.questions import parse_questions
from tightfit.jobs.decide.scores import DecisionScorer
from tightfit.jobs.decide.summary import DecideSummary, LineErrors


def question(name, kind, criteria=None):
    return parse_questions({name: {"type": kind, "criteria": criteria}})[0]


MOOD = question("mood", "score", ["sad", "calm", "glad"])
URGENT = question("urgent", "noul")


def summarize(answers):
    """Takes each answer as its question, the index of the chosen option, and that of the label."""
    scorer = DecisionScorer()
    for asked, chosen, label in answers:
        scorer.add(asked, [float(index == chosen) for index in range(len(asked.options))], label, None)
    errors = {name: LineErrors() for name in ("errors", "bad_labels", "reference_errors")}
    summary = DecideSummary(records=len(answers), **errors, **scorer.scores())
    return summary, [" ".join(line.split()) for line in format_summary(summary, Path("out")).splitlines()]


def test_options_are_counted_and_chance_is_shown_where_there_are_labels():
    summary, lines = summarize([(MOOD, 0, 0), (MOOD, 2, 1), (MOOD, 2, None), (URGENT, 0, None), (URGENT, 1, None)])
    assert summary.questions["mood"]["options"]["2"] == {"legend": "glad", "answers": 2, "labels": 0}
    assert [line for line in lines[1:] if line] == [
        "mood Answers Share Labels",
        "0: sad 1 33% 1",
        "1: calm 0 0% 1",
        "2: glad 2 67% 0",
        "urgent Answers Share",
        "true 1 50%",
        "false 1 50%",
        "Question Labelled Accuracy Chance Brier Calibration error",
        "mood 2 50.0% 33.3% 1.000 0.500",
        "Overall 2 50.0% 33.3% 1.000 0.500",
        lines[-1],
    ]
    assert "yes/no questions" in lines[-1]
    assert summarize([(MOOD, 0, 0), (URGENT, 0, 0)])[0].overall["chance"] == pytest.approx((1 / 3 + 1 / 2) / 2)


def test_answers_that_all_agree_bring_a_warning_whatever_the_order_of_the_options():
    swapped = [
        (question("tone", "choice", ["good", "bad"]), 1, None),
        (question("tone", "choice", ["bad", "good"]), 0, None),
    ]
    summary, lines = summarize(swapped * 6)
    assert summary.questions["tone"]["unanimous"] == "bad"
    assert "Warning: all 12 answers to 'tone' are 'bad'." in lines


@pytest.mark.parametrize(
    "answers",
    [[(MOOD, 0, None)], [(MOOD, 0, None), (MOOD, 1, None)], [(question("q", "choice", ["only"]), 0, None)] * 3],
)
def test_one_answer_differing_answers_or_one_option_bring_no_warning(answers):
    assert not any("Warning" in line for line in summarize(answers)[1])


@pytest.mark.parametrize(("right", "is_doubted"), [(12, True), (16, True), (17, False), (24, False)])
def test_an_accuracy_that_guesses_could_reach_brings_a_warning(right, is_doubted):
    summary, lines = summarize([(URGENT, at % 2, (at + (at >= right)) % 2) for at in range(24)])
    assert any("'urgent' are right, which is not clearly more than the 50%" in line for line in lines) == is_doubted
    assert ("yes/no questions" in lines[-1]) == is_doubted
    assert "yes/no" not in format_summary(summary, Path("out"), is_chat_model=False)


def test_of_many_options_the_rarest_share_a_row():
    many = question("q", "choice", [f"o{number}" for number in range(40)])
    _, lines = summarize([(many, chosen, None) for chosen in [39, *range(20, 40)]])
    assert (lines[3], lines[-1], len(lines)) == ("o39 2 10%", "29 others 9 43%", 15)


def test_options_that_keep_changing_are_scored_and_not_counted():
    summary, lines = summarize([(question("q", "choice", [f"a{number}", f"b{number}"]), 0, 0) for number in range(200)])
    assert (summary.questions["q"]["options"], summary.questions["q"]["accuracy"]) == (None, 1)
    assert not any("Answers" in line for line in lines)


def test_names_cannot_control_the_terminal():
    _, lines = summarize([(question("\x1b[2J", "choice", ["\x1b[31m", "b"]), 0, 0)] * 2)
    assert "\x1b" not in "".join(lines) and any("Warning" in line for line in lines)
