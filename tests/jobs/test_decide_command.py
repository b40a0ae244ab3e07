"""`tightfit decide`: the files that it reads and writes, its scores, and resuming."""

import csv
import io
import json
import os
import random
import re
import shutil
import subprocess
import time
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest
import tiny
from commands import TIGHTFIT, forked, tightfit
from hypothesis import given
from hypothesis import strategies as st

from tightfit import TightfitError, load
from tightfit.jobs.decide.column_roles import ColumnChoice
from tightfit.jobs.decide.job import DecideJob
from tightfit.jobs.decide.questions import parse_questions
from tightfit.jobs.decide.record_reader import RecordFile, read_questions
from tightfit.jobs.decide.scores import DecisionScorer, option_index
from tightfit.jobs.decide.summary import label_indices
from tightfit.jobs.records.csv_cells import to_csv_cell
from tightfit.jobs.records.csv_rows import read_csv_rows
from tightfit.jobs.records.journal import open_journal
from tightfit.jobs.records.line_errors import LineErrors
from tightfit.jobs.records.line_reader import BLANK_CHARS, MAX_RECORD_CHARS

pytestmark = pytest.mark.usefixtures("own_cores")

EXAMPLE = Path(__file__).parents[2] / "examples" / "tickets"
ASKED = {
    "urgent": {"type": "noul"},
    "team": {"type": "choice", "criteria": ["sales", "=it"]},
    "mood": {"type": "score", "criteria": ["sad", "calm", "glad"]},
}
QUESTIONS = parse_questions(ASKED)
CLEAN = 'id,text,urgent\na,"Help, now",yes\nb,"Two\nlines ""é""",no\nc,Fine,\n'
READ = [("a", "Help, now", {"urgent": 0}), ("b", 'Two\nlines "é"', {"urgent": 1}), ("c", "Fine", {})]


def write(path, content):
    if isinstance(content, list):
        content = "".join(f"{each if isinstance(each, str) else json.dumps(each)}\n" for each in content)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(path, columns=None, questions=QUESTIONS):
    """A good record as its id, state and labels, and a bad one as its line and error."""
    return [
        (each.line, str(each.record))
        if isinstance(each.record, TightfitError)
        else (each.id, each.record.state, label_indices(each, LineErrors()))
        for each in RecordFile(path, questions, columns or ColumnChoice())
    ]


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("decide")


@pytest.fixture(scope="module")
def questions(scratch):
    return write(scratch / "questions.json", [ASKED])


@pytest.fixture
def job(checkpoints, questions):
    """What the command does, in this process."""

    def run(
        records,
        out,
        model=None,
        logits=False,
        earlier=None,
        asked=questions,
        advance=lambda steps: None,
        letters=False,
        **named,
    ):
        subject = tiny.deciding_model(model or checkpoints("llama"))
        if letters:
            subject = subject._replace(bulk=subject.bulk.with_letters())
        job = DecideJob(records, asked, out, logits, earlier, ColumnChoice(**named))
        return job.run([subject], None, lambda *_: nullcontext(advance), print)

    return run


def test_rows_keep_order_and_ids_and_bad_records_cost_no_other(checkpoints, questions, tmp_path):
    own = {"own": {"type": "yes_no"}}
    lines = [{"id": "z", "state": "Hi"}, "", "{oops", {"id": [7], "state": "x" * 600}, {"state": [1], "questions": own}]
    records, out = write(tmp_path / "r.jsonl", lines), tmp_path / "new" / "out.jsonl"
    options = "--questions", questions, "--out", out, "--logits", "--context", 256, "--json"
    ran = forked("decide", checkpoints("llama"), records, *options)
    assert ran.status == 1 and "2 of 4 records have error rows. Line 3: It is not JSON" in ran.err
    assert json.loads(ran.out)["errors"]["count"] == 2
    rows = rows_of(out)
    assert [(row["id"], row.get("line")) for row in rows] == [("z", None), (2, 3), ([7], 4), (4, None)]
    assert "--context" in rows[2]["error"]
    assert [*rows[0]["answers"]["team"]["logits"]] == ["sales", "=it"]
    with load(checkpoints("llama")) as model:
        for row, state, asked in ((rows[0], "Hi", ASKED), (rows[3], [1], own)):
            assert all(answer.pop("logits") for answer in row["answers"].values())
            assert row["answers"] == model.decide(state, asked)["answers"]


@pytest.mark.parametrize("source", ["r.csv", "r.jsonl"])
@pytest.mark.parametrize("out", ["out.csv", "out.jsonl"])
def test_rows_keep_the_inputs_columns(job, tmp_path, source, out):
    columns = {"Text": "Help", "Sent by": "Ann", "error": "E42", "input.error": "E41"}
    summary = job(saved_as(tmp_path / source, ID="a", **columns), tmp_path / out, text=["text"])
    (row,) = (
        rows_of(tmp_path / out) if out == "out.jsonl" else csv.DictReader(io.StringIO((tmp_path / out).read_text()))
    )
    expected = {"id": "a", "Text": "Help", "Sent by": "Ann", "input.error": "E42", "input.input.error": "E41"}
    assert list(row.items())[:5] == list(expected.items()) and not summary.errors


def test_the_summary_is_printed_where_the_output_is_not_unicode(checkpoints, tmp_path):
    records = write(tmp_path / "r.jsonl", [{"state": "Hi", "questions": {"é": {"type": "noul"}}, "labels": {"é": 1}}])
    plain = os.environ | {"PYTHONIOENCODING": "ascii"}
    ran = tightfit("decide", checkpoints("llama"), records, "--out", tmp_path / "out.jsonl", env=plain)
    assert ran.status == 0 and "\n?  " in ran.out, ran.err


def test_the_example_is_scored_against_its_labels_and_another_model(checkpoints, job, tmp_path):
    records, asked, model = EXAMPLE / "tickets.csv", EXAMPLE / "questions.json", checkpoints("llama", "int4")
    command = "decide", model, records, "--questions", asked, "--out", tmp_path / "out.csv"
    summary = forked(*command, "--against", checkpoints("llama"), "--json").json
    overall = summary["overall"]
    assert overall["labelled"] == overall["compared"] == 3 * summary["records"] and 0 < overall["distance"] < 0.5
    report = forked(*command, "--against", tmp_path / "out.reference.jsonl")
    assert re.search(rf"Overall +54 +{overall['accuracy']:.1%} .* {overall['distance']:.4f}", report.out)
    same = job(records, tmp_path / "again.jsonl", model, earlier=tmp_path / "out.csv", asked=asked).overall
    assert same == overall | {"agreement": 1, "distance": 0}


@pytest.mark.parametrize(
    ("earlier", "cause"),
    [
        ([], "fewer rows"),
        ([{"id": 1, "error": "?"}] * 2, "more rows"),
        ([{"id": 2, "error": "?"}], "the id 2 in place of 1"),
        ([{"id": 1, "answers": {"urgent": {"noul": 7}}}], "does not answer 'urgent'"),
        ([{"state": "a"}], "not a row"),
    ],
)
def test_an_earlier_output_must_be_for_the_same_records(questions, tmp_path, earlier, cause):
    records = write(tmp_path / "r.jsonl", [{"state": "a"}])
    with pytest.raises(TightfitError, match=cause):
        DecideJob(records, questions, tmp_path / "out", False, write(tmp_path / "e.jsonl", earlier))


def test_scores_by_hand():
    tally = DecisionScorer()
    tally.add(QUESTIONS[0], [0.75, 0.25], 0, [0.5, 0.5])
    tally.add(QUESTIONS[0], [0.25, 0.75], 0, [1.0, 0.0])
    tally.add(QUESTIONS[0], [1.0, 0.0], 0, None)
    labelled = {"labelled": 3, "accuracy": 2 / 3, "brier": (0.125 + 1.125) / 3, "calibration_error": 0.5 / 3}
    compared = {"compared": 2, "agreement": 0.5, "distance": 0.5}
    assert tally.scores()["overall"] == pytest.approx(labelled | compared | {"chance": 0.5})


def test_labels_as_they_are_typed():
    urgent, team, mood = QUESTIONS
    assert [option_index(label, urgent) for label in (True, "YES", 1, False, "n ", "0.0")] == [0, 0, 0, 1, 1, 1]
    assert [option_index(label, mood) for label in (2, "2,0", "Glad")] == [2, 2, 2] and option_index("Sales", team) == 0
    stars = parse_questions({"stars": {"type": "score", "criteria": ["1", "2", "3"]}})[0]
    for label, question, cause in ((-1, mood, "not an"), ("maybe", urgent, "not an"), ("2", stars, "more than one")):
        with pytest.raises(TightfitError, match=cause):
            option_index(label, question)


@pytest.mark.slow
def test_killed_at_random_it_writes_the_same_bytes(checkpoints, job, questions, tmp_path):
    chance, out = random.Random(0), tmp_path / "out.jsonl"
    lines = [{"id": f"r{at}", "state": f"{at} " * chance.randrange(40)} if at % 9 else "bad" for at in range(120)]
    job(records := write(tmp_path / "r.jsonl", lines), whole := tmp_path / "whole.jsonl")
    command = "decide", checkpoints("llama"), records, "--questions", questions, "--out", out
    for share in (0, 0.3):
        with subprocess.Popen([*TIGHTFIT, *command], stderr=subprocess.DEVNULL) as process:
            while (
                process.poll() is None and (out.stat().st_size if out.exists() else 0) <= share * whole.stat().st_size
            ):
                time.sleep(0.002)
            time.sleep(chance.uniform(0, 0.02))
            process.kill()
    assert "Resuming" in forked(*command).err
    assert out.read_bytes() == whole.read_bytes()
    assert [row["id"] for row in rows_of(out)] == [f"r{at}" if at % 9 else at + 1 for at in range(120)]


def test_a_write_that_was_cut_at_any_byte_is_finished(tmp_path):
    out, whole = tmp_path / "out", "one\ntwé\n".encode()
    with open_journal(out, {}, 1) as journal:
        journal.append("one\n", 1)
        journal.append("twé\n", 1)
        with pytest.raises(TightfitError, match="Another process"), open_journal(out, {}, 1):
            pass
    for size in range(len("one\n"), len(whole) + 1):
        os.truncate(out, size)
        with open_journal(out, {}, 1) as journal:
            assert (journal.rows, out.read_bytes()) == (2, whole)


def test_another_job_is_refused_and_the_output_is_kept(job, llama, checkpoints, tmp_path):
    records, out = write(tmp_path / "r.csv", CLEAN), tmp_path / "out.jsonl"
    summary, state = job(records, out, llama), tmp_path / ".out.jsonl.tightfit-job"
    assert job(shutil.copy(records, tmp_path / "moved.csv"), out, llama) == summary

    def refused(cause, records=records, model=llama, **options):
        before = out.read_bytes()
        with pytest.raises(TightfitError, match=cause):
            job(records, out, model, **options)
        assert out.read_bytes() == before

    refused("differs in the model", model=checkpoints("llama", "int4"))
    refused("differs in the records", write(tmp_path / "other.csv", CLEAN.replace("Fine", "Fire")))
    refused("differs in --questions", asked=write(tmp_path / "q.json", [{"urgent": ASKED["urgent"]}]))
    refused("differs in --logits", logits=True)
    refused("differs in --text-column", text=["urgent"])
    refused("differs in --text-column, --id-column", text=["text"], id="urgent")
    nulls = ASKED | {"urgent": {"type": "noul", "criteria": {"true": None}}}
    refused("null descriptions", asked=write(tmp_path / "q.json", [nulls]))
    refused("which this job reads", out)
    for edited in (out.read_bytes() + b"\n", out.read_bytes()[:-9], out.read_bytes().upper()):
        write(out, edited)
        refused("has been edited")
    write(state, [json.loads(state.read_text()) | {"version": 2}])
    refused("Another version")
    write(state, "{")
    refused("damaged")
    state.unlink()
    refused("already exists")


@pytest.mark.parametrize("changed", ["r.jsonl", "out.jsonl"])
def test_a_file_that_changes_during_the_job_stops_it(job, tmp_path, changed):
    records = write(tmp_path / "r.jsonl", [{"state": "a" * 200}] * 12)
    with pytest.raises(TightfitError, match=f"{changed} was changed"):
        job(records, tmp_path / "out.jsonl", advance=lambda _: write(tmp_path / changed, [{"state": "b"}]))


def test_the_peak_is_under_the_stated_minimum(checkpoints, questions, tmp_path):
    nested = {"state": [[[]]] * (MAX_RECORD_CHARS // 7)}
    wide = {"id": "i" * 200_000, "state": "a"}
    lines = [*[{"state": f"{at:400}"} for at in range(6)], nested, "x" * 30_000_000, *[wide] * 40, *["bad"] * 2000]
    records, out = write(tmp_path / "r.jsonl", lines), tmp_path / "out.csv"
    command = "decide", checkpoints("llama"), records, "--questions", questions, "--out", out
    command += "--against", checkpoints("llama", "int4")
    minimum = int(re.search(r"--memory (\d+)MB", tightfit(*command, "--memory", "1MB").refusal)[1])
    assert not out.exists()
    ran = tightfit(*command, "--memory", f"{minimum}MB")
    assert "Answered 46 of 2,048" in ran.out and ran.peak <= minimum * 10**6, ran.err


SAVED = {
    "clean.csv": CLEAN,
    "windows.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "mac.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": CLEAN.replace(",", ";").replace("Help;", "Help,"),
    "declared.csv": "sep=|\n" + CLEAN.replace(",", "|").replace("Help|", "Help,"),
    "tabs.txt": CLEAN.replace(",", "\t").replace("Help\t", "Help,"),
    "typed.CSV": CLEAN.replace("id,text,urgent", " ID, Text ,Label Urgent").replace("yes", " Yes"),
    "titled.csv": "Tickets, March\n,,\n\n" + CLEAN + ",,\n\n",
    "padded.csv": CLEAN.replace("urgent", "urgent,,").replace("yes", "yes,,").rstrip(",\n"),
    "joined.csv": CLEAN.replace("c,", "\ufeffid,text,urgent\nc,"),
    "flat.jsonl": [
        '\ufeff{"ID": "a", "text": "Help, now", "urgent": true}\r',
        " ",
        {"id": "b", "text": READ[1][1], "label_urgent": "no"},
        {"id": "c", "State": "Fine", "labels": {"urgent": None}},
    ],
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_they_are_saved_read_alike(tmp_path, name):
    assert read(write(tmp_path / name, SAVED[name])) == READ


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("r.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("r.csv", CLEAN.encode("cp1252"), "Line 4 .* not UTF-8"),
        ("r.xlsx", b"PK\3\4\x14\0", "not UTF-8"),
        ("r.csv", "", "no header"),
        ("r.csv", "id,text\n", "no records"),
        ("r.csv", "1,Hello\n2,Bye\n", "Add a header"),
        ("r.csv", "text,Text\na,b\n", "'text' twice"),
        ("r.csv", "id,urgent\na,no\n", "no column for the state"),
        ("r.csv", ",".join(f"c{at}" for at in range(20_000)), "limit is 16,384"),
        ("r.json", '[\n{"state": 1}\n]', "must be JSONL"),
        ("r.jsonl", [{"state": 1, "questions": {"own": {"type": "noul"}}}], "must be JSONL and not CSV"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_file_that_cannot_be_read_is_refused_by_its_cause(questions, tmp_path, name, content, cause):
    with pytest.raises(TightfitError, match=cause):
        DecideJob(write(tmp_path / name, content), questions, tmp_path / "out.csv", False, None)


@pytest.mark.parametrize(
    ("name", "bad", "cause"),
    [
        ("r.csv", 'b,"Never closed', "stray quote"),
        ("r.csv", 'b,"Never closed' + "\n" * 10_001, "stray quote"),
        ("r.csv", "b,Hello, world", "3 cells"),
        ("r.csv", "b,", "nothing under text"),
        ("r.csv", 'b,"' + "line\n" * MAX_RECORD_CHARS + '"', "run on to line"),
        ("r.csv", "b," + "x" * MAX_RECORD_CHARS, "250,000 characters"),
        ("r.jsonl", "[" * (MAX_RECORD_CHARS + 1), "250,000 characters"),
        ("r.jsonl", "[" * MAX_RECORD_CHARS, "32 levels"),
        ("r.jsonl", "1" * 5000, "digits"),
        ("r.jsonl", '{"state": 1, "state": 2}', "twice"),
        ("r.jsonl", '{"state": NaN}', "not JSON"),
        ("r.jsonl", '{"id": "\\ud800", "state": 1}', "surrogate"),
        ("r.jsonl", '{"state": 1, "Images": ["a.png"]}', "only text"),
        ("r.jsonl", '{"stat": 1, "questions": {}}', "no state"),
        ("r.jsonl", '{"id": "b", "text": "", "urgent": true}', "no state"),
        ("r.jsonl", '{"subject": " ", "body": null}', "no state"),
    ],
    ids=lambda value: value[:16],
)
def test_a_bad_record_has_its_line_and_its_cause(tmp_path, name, bad, cause):
    before, after = (
        ("id,text\na,Hi", "c,Bye") if name == "r.csv" else ('\n{"id": "a", "state": "Hi"}', {"id": "c", "text": "Bye"})
    )
    first, (line, error), last = read(write(tmp_path / name, [before, bad, after]))
    assert (first, line, last) == (("a", "Hi", {}), 3, ("c", "Bye", {})) and cause in error


def saved_as(path, **row):
    return write(path, [row] if path.suffix == ".jsonl" else [",".join(row), ",".join(row.values())])


@pytest.mark.parametrize("name", ["r.csv", "r.jsonl"])
def test_the_model_never_sees_a_label(tmp_path, name):
    path = tmp_path / name
    for label in ("label", "Labels"):
        saved_as(path, id="a", text="Help", **{label: "yes"})
        assert read(path, questions=QUESTIONS[:1]) == [("a", "Help", {"urgent": 0})]
        assert read(path) == [("a", "Help", {})]
    with pytest.raises(TightfitError, match=r"any of these: text, gold\. .* --text-column NAME\.$"):
        read(saved_as(path, id="a", text="Help", gold="yes"))
    with pytest.raises(TightfitError, match=r"--text-column NAME, .* --id-column NAME"):
        read(saved_as(path, ticket="a", body="Help"))


@pytest.mark.parametrize("name", ["r.csv", "r.jsonl"])
def test_named_columns_are_the_only_ones_used(tmp_path, name):
    path = saved_as(tmp_path / name, Ticket_No="a", id="7", subject="Hi", body="Help", state="shut", urgent="no")
    assert read(path, ColumnChoice(text=["Body"], id="ticket no")) == [("a", "Help", {"urgent": 1})]
    assert read(path, ColumnChoice(text=["body", "subject"])) == [
        ("7", {"subject": "Hi", "body": "Help"}, {"urgent": 1})
    ]
    for misspelt in (ColumnChoice(text=["body", "subjet"]), ColumnChoice(text=["body"], id="subjet")):
        with pytest.raises(TightfitError, match="'subjet'"):
            read(path, misspelt)


@pytest.mark.parametrize("name", ["r.csv", "r.jsonl"])
def test_a_column_called_state_does_not_hide_the_text(tmp_path, name):
    with pytest.raises(TightfitError, match="any of these: title, state"):
        read(saved_as(tmp_path / name, id="1", title="Server on fire", state="open"), ColumnChoice())


def test_the_command_asks_for_columns_and_takes_them(checkpoints, questions, tmp_path):
    records, out = saved_as(tmp_path / "r.csv", key="a", text="Help", state="Ohio"), tmp_path / "out.jsonl"
    command = "decide", checkpoints("llama"), records, "--questions", questions, "--out", out
    assert "--text-column" in forked(*command).refusal and not out.exists()
    assert "Not used: state." in forked(*command, "--text-column", "text", "--id-column", "key").err
    with load(checkpoints("llama")) as model:
        assert [(row["id"], row["answers"]) for row in rows_of(out)] == [("a", model.decide("Help", ASKED)["answers"])]


def without_columns(path):
    """The bytes of an output as earlier releases wrote it."""
    rows = ({key: row[key] for key in ("id", "answers", "input_tokens")} for row in rows_of(path))
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def as_the_first_release_left_it(whole, out):
    """The first row of `whole`, under a journal with that release's keys and its hash of ASKED."""
    saved = json.loads(whole.with_name(f".{whole.name}.tightfit-job").read_text())
    identity = {key: saved["job"][key] for key in ("the model", "the adapter", "the records", "--logits", "--context")}
    with open_journal(out, identity | {"--questions": "d564a62995075d7660f4f3b416966c58"}, saved["context"]) as journal:
        journal.append(without_columns(whole).decode().splitlines(keepends=True)[0], 1)
    return out


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@pytest.mark.parametrize("columns", [["text"], ["subject", "body"], ["text", "label"]], ids="-".join)
def test_a_job_that_the_first_release_began_resumes_with_letters(job, tmp_path, capsys, suffix, columns):
    rows = [{"id": id} | {name: f"{name} {id}" for name in columns} for id in "abc"]
    lines = rows if suffix == "jsonl" else [",".join(rows[0]), *(",".join(row.values()) for row in rows)]
    records, whole = write(tmp_path / f"r.{suffix}", lines), tmp_path / "whole.jsonl"
    job(records, whole, text=columns, letters=True)
    job(records, named := as_the_first_release_left_it(whole, tmp_path / "named.jsonl"), text=columns)
    assert named.read_bytes() == without_columns(whole)
    assert "goes on with lettered options" in capsys.readouterr().out

    same = as_the_first_release_left_it(whole, tmp_path / "same.jsonl")
    if "label" in columns:
        with pytest.raises(TightfitError, match="showed the model other columns: text, label"):
            job(records, same)
        assert len(rows_of(same)) == 1
    else:
        assert job(records, same) == job(records, same)
        assert same.read_bytes() == without_columns(whole)


def test_questions_may_be_a_whole_request_and_have_a_limit(tmp_path):
    assert read_questions(write(tmp_path / "q", json.dumps({"state": 1, "questions": ASKED}, indent=1))) == QUESTIONS
    with pytest.raises(TightfitError, match="250,000 characters"):
        read_questions(write(tmp_path / "q", "\n" * 2 * MAX_RECORD_CHARS))


CELLS = st.text(st.sampled_from('ab1 é,;|"\t\n'), max_size=8).map(lambda text: text.strip(BLANK_CHARS))


@given(st.lists(st.tuples(CELLS, CELLS).filter(any), max_size=6), st.sampled_from(",;\t|"), st.booleans())
def test_any_table_is_read_back(scratch, rows, separator, titled):
    title = [["Tickets"], []] * titled
    csv.writer(text := io.StringIO(), delimiter=separator).writerows([*title, ["text", "note"], *rows])
    found = read(write(scratch / "any.csv", text.getvalue()), ColumnChoice(text=["text", "note"]))
    assert found == [(at, {"text": text, "note": note}, {}) for at, (text, note) in enumerate(rows, 1)]


PIECES = [*(each.encode() for each in ',;"\n\r{}[]: a1\0\ufeff'), b"\xff", b"id", b'"state"', b"sep=", b"urgent"]


@given(st.lists(st.sampled_from(PIECES), max_size=30).map(b"".join), st.sampled_from(["csv", "jsonl", "txt"]))
def test_any_bytes_are_records_or_are_refused(scratch, content, suffix):
    with suppress(TightfitError):
        read(write(scratch / f"any.{suffix}", content))
    with suppress(TightfitError):
        read_questions(scratch / f"any.{suffix}")


@given(st.text(st.sampled_from('=+-@\uff1d a1;"\t\r\n')))
def test_no_cell_begins_a_formula(text):
    for part in re.split(r"[;\t\r\n]", written := to_csv_cell(text)):
        assert not part.lstrip(' "').startswith((*"=+-@\uff1d",)) or re.fullmatch(r"-1+", written)
    assert written.replace("'", "") == text


def test_a_written_csv_has_no_formula(job, tmp_path):
    records = write(tmp_path / "r.jsonl", [{"id": "=1+1", "state": "a"}, {"id": "@x"}, {"id": -3, "state": "b"}])
    job(records, tmp_path / "out.csv", logits=True)
    rows = [row.cells for row in read_csv_rows(tmp_path / "out.csv", ",")]
    assert [row[0] for row in rows] == ["id", "'=1+1", "'@x", "-3"]
    assert not any(each.startswith(("=", "@")) for row in rows for each in row)
