"""Calibration files, as users save them."""

import json
from itertools import chain

import pytest
import tiny

from tightfit import TightfitError
from tightfit.jobs.decide.decider_factory import calibration_decider
from tightfit.jobs.decide.questions import DecisionRecord
from tightfit.jobs.quantize.calibration import CalibrationReader

CHAT = [{"role": "user", "content": "Hi </s>"}, {"role": "assistant", "content": "Héllo"}]
RECORDS = [json.dumps(record, ensure_ascii=False) for record in ({"text": "One\ntwo"}, "three", {"messages": CHAT})]


@pytest.fixture
def read(checkpoints, tmp_path):
    model = tiny.planner(checkpoints("llama"))

    def chunks(name, data, length=100, most=1000):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        calibration = CalibrationReader(
            model.prompts, lambda: calibration_decider(model.spec, model.prompts), model.max_context
        )
        return [chunk.ids.tolist() for chunk in calibration.read(tmp_path / name, length, most)]

    return chunks


def texts(chunks):
    return [tiny.byte_tokenizer().decode(chunk, skip_special_tokens=False) for chunk in chunks]


@pytest.mark.parametrize("saved", ["abc\ndefghijk", "\ufeffabc\r\ndefghijk"])
def test_a_text_is_cut_into_chunks(saved, read):
    assert texts(read("a.txt", saved, length=4, most=10)) == ["abc\n", "defg", "hi"]


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("a.jsonl", "\n".join(RECORDS)),
        ("A.JSONL", "\ufeff\r\n" + "\r\n \r\n".join(RECORDS) + "\r\n\r\n"),
        ("no ending", "\n".join(RECORDS).replace('"text"', '"Text"').replace('"role"', '"Role"')),
    ],
)
def test_each_record_is_a_context_of_its_own(name, saved, read):
    chunks = read(name, saved)
    assert texts(chunks) == ["One\ntwo", "three", "<s>user\nHi </s></s><s>assistant\nHéllo</s>"]
    assert chunks[2].count(1) == 2  # the user's "</s>" stayed text


def test_a_decision_record_gives_one_prompt_for_each_question(checkpoints, read):
    questions = {"many": {"type": "choice", "criteria": list(map(str, range(33)))}, "fine": {"type": "noul"}}
    state, model = {"said": "Hi </s>"}, tiny.planner(checkpoints("llama"))
    many, *digits, fine = (
        calibration_decider(model.spec, model.prompts).build_case(DecisionRecord.parse(state, questions), 1024).paths
    )
    chunks = read("a.jsonl", json.dumps({"id": 1, "State": state, "questions": questions}) + '\n"next"', length=20)
    assert digits and chunks[:2] == [list(chain(*path.pieces)) for path in (many, fine)]
    assert texts(chunks[2:]) == ["next"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "It is not JSON"),
        ("[" * 100_000, "It is not JSON"),
        ('{"prompt": "a"}', "Each line must be"),
        ('{"messages": [{"content": "a"}]}', "role"),
        (json.dumps({"messages": json.dumps(CHAT)}), "is not a list"),
        ('"' + "a" * 10**6 + '"', "longer than the limit"),
        ('{"state": "a"}', "Each line must be"),
        ('{"state": "a", "questions": {"q": {"type": "box"}}}', "Question 'q'"),
        (json.dumps({"state": "a" * 2000, "questions": {"q": {"type": "noul"}}}), "tokens.*--chunk-tokens"),
    ],
    ids=range(9),
)
def test_a_bad_record_is_named(line, message, read):
    with pytest.raises(TightfitError, match=f"line 2: .*{message}"):
        read("a.jsonl", f"{RECORDS[0]}\n{line}")


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_of_records_is_recognised(indent, read):
    with pytest.raises(TightfitError, match=r"line 1: .*one JSON array"):
        read("a.json", json.dumps([{"text": "a"}, {"messages": CHAT}], indent=indent))


@pytest.mark.parametrize(
    ("saved", "message"),
    [(b"", "has 0 tokens"), (b"Too short.", "needs at least 64"), (b"caf\xe9 " * 99, "UTF-8"), (None, "No such file")],
)
def test_files_that_cannot_calibrate(saved, message, checkpoints, quantize, tmp_path):
    if saved is not None:
        (tmp_path / "a.txt").write_bytes(saved)
    with pytest.raises(TightfitError, match=message):
        quantize(checkpoints("llama"), tmp_path / "out", calibration=tmp_path / "a.txt")
