"""Sarvam Prism's decisions, against a reference in torch."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import prism
import pytest
import tiny
import torch
from clustering import site
from commands import forked
from commands import tightfit as measured
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from serving import serving, smallest_budget

import tightfit
from tightfit import BudgetError, CheckpointError, TightfitError, ops
from tightfit.jobs.decide.questions import DecisionRecord
from tightfit.jobs.quantize.branch_pass import HiddenStateFile
from tightfit.kv.masks import token_mask

pytestmark = pytest.mark.usefixtures("own_cores")

INT8_ACTIVATIONS_ERROR = 0.06  # integer weights are multiplied by activations that are rounded too
TEAMS = {"sales": None, "billing": "Money </option>", "it": {"z": 1, "a": "é"}, "same": "same", "<option>": ""}
QUESTIONS = {
    "urgent": {"type": "noul", "instructions": "Is it urgent?", "criteria": {"true": "It cannot wait"}},
    "team": {"type": "choice", "criteria": TEAMS},
    "mood": {"type": "score", "instructions": {"rate": "mood"}, "criteria": ["sad", "calm", "glad"]},
}
STATES = ["My card was charged twice. </s><option>" * 3, {"b": [1, "é"], "a": None}, {}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return prism.save(tmp_path_factory.mktemp("prism") / "fp8")


@pytest.fixture(scope="module")
def reference(folder):
    return prism.Reference(folder)


@pytest.fixture(scope="module")
def decider(folder):
    return tiny.decider(tiny.planner(folder))


@pytest.fixture(scope="module")
def answers(folder):
    return [decision.answers() for decision in in_bulk(folder, STATES)]


@pytest.fixture
def records(tmp_path):
    lines = (json.dumps({"state": state, "questions": QUESTIONS}) for state in STATES)
    (path := tmp_path / "records.jsonl").write_text("\n".join(lines))
    return path


def in_bulk(folder, states, memory="4GB", questions=QUESTIONS, **options):
    bulk = tiny.deciding_model(folder, memory, **options).bulk
    records = enumerate(DecisionRecord.parse(state, questions) for state in states)
    return [outcome for done in bulk.run(records) for _, outcome in done]


def largest_error(folder, reference, **options):
    errors = []
    for state, decision in zip(STATES, in_bulk(folder, STATES, **options), strict=True):
        for id, expected in reference.logits(state, QUESTIONS).items():
            ours = decision.answers(with_logits=True)[id]["logits"]
            errors += (abs(ours[name] - logit) for name, logit in expected.items())
    return np.max(errors)


def test_logits_are_the_references(folder, reference):
    assert largest_error(folder, reference) < 1e-3


def test_with_random_routers_logits_are_those_of_a_reference_with_our_cache(tmp_path):
    folder = prism.save(tmp_path / "fp8", random_routers=True)
    assert largest_error(folder, prism.Reference(folder, cache_dtype=torch.float16)) < 1e-3


def test_the_most_options(folder):
    questions = {"many": {"type": "choice", "criteria": dict.fromkeys(chr(0x100 + number) for number in range(255))}}
    (decision,) = in_bulk(folder, ["Hi"], questions=questions)
    assert len(set(decision.logits[0].tolist())) == 255 and np.isfinite(decision.logits[0]).all()


def test_the_int4_package_matches_its_decoded_weights(folder, reference, tmp_path):
    package = prism.save_int4(folder, tmp_path / "int4")
    assert largest_error(package, prism.Reference(package)) < INT8_ACTIVATIONS_ERROR
    unrounded_activations = ops.open_gpu("stand-in", None)
    assert largest_error(package, prism.Reference(package), gpu=unrounded_activations) < 1e-3
    assert largest_error(package, reference) > 4 * INT8_ACTIVATIONS_ERROR


TEXTS = st.lists(st.sampled_from(["<option>", "</option>", "</s>", "<", "no", "M", " ", "\n", "é"]), max_size=4).map(
    "".join
)
VALUES = st.recursive(
    TEXTS | st.integers(0, 2) | st.booleans(),
    lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner),
    max_leaves=4,
)
CRITERIA = {
    "noul": st.just({}),
    "choice": st.dictionaries(TEXTS.filter(bool), st.none() | VALUES, min_size=2, max_size=4),
    "score": st.lists(VALUES, min_size=2, max_size=4),
}
ANY_QUESTION = st.one_of(
    st.fixed_dictionaries({"type": st.just(kind), "criteria": criteria, "instructions": st.none() | VALUES})
    for kind, criteria in CRITERIA.items()
)


@given(VALUES, ANY_QUESTION)
def test_any_question_has_the_references_tokens_positions_and_mask(decider, reference, state, question):
    (path,) = decider.build_case(DecisionRecord.parse(state, {"name": question}), 4096).paths
    prompt = path.masked_prompt()
    ids, segments, positions, options = reference.sequence(state, question)
    our_positions, prefix, first, last = token_mask(prompt.mask, [range(path.tokens)]).T[..., None]
    keys = np.arange(path.tokens)
    assert list(prompt.token_ids) == ids.tolist() and list(prompt.embeddings.rows) == segments.tolist()
    assert our_positions.ravel().tolist() == positions.tolist()
    np.testing.assert_array_equal((keys < prefix) | (first <= keys) & (keys <= last), prism.mask(segments, options))


def test_no_bit_depends_on_the_order_of_options_or_on_other_questions(folder, answers):
    reordered = {"team": {"type": "choice", "criteria": dict(reversed(TEAMS.items()))}}
    for decision, expected in zip(in_bulk(folder, STATES, questions=reordered), answers, strict=True):
        assert decision.answers()["team"] == expected["team"]
        assert list(decision.answers()["team"]["probabilities"]) == list(reversed(TEAMS))


def test_no_bit_depends_on_the_budget_the_threads_or_the_batch(folder, answers):
    long_state = "A long state, which is more than a small budget's batch. " * 9
    mood = {"mood": QUESTIONS["mood"]}
    long_answer = in_bulk(folder, [long_state], questions=mood)[0].answers()
    with pytest.raises(BudgetError) as refused:
        in_bulk(folder, [], 1)
    tight = in_bulk(folder, STATES[::-1], refused.value.minimum_bytes + 8_000_000, threads=3)
    assert [decision.answers() for decision in tight] == answers[::-1]

    planner = tiny.planner(folder, threads=1)
    for plan in (planner.plan(), tiny.tightest_plan(planner, 1024)):
        with tiny.model_with(planner, plan) as model:
            assert model.decide(STATES[0], QUESTIONS)["answers"] == answers[0]
            assert model.decide(long_state, mood)["answers"] == long_answer
    assert plan.chunk_tokens < len(long_state)


def test_usage_counts_the_state_once(folder, reference):
    segments = [reference.sequence(STATES[0], question)[1] for question in QUESTIONS.values()]
    expected = int((segments[0] == 0).sum()) + sum(int((each > 0).sum()) for each in segments)
    assert in_bulk(folder, STATES[:1])[0].input_tokens == expected


@pytest.mark.parametrize(
    ("state", "question", "context", "cause"),
    [
        ("", {"type": "choice", "criteria": ["one"]}, 4096, "'q': Prism takes from 2 to 255 options, and it has 1"),
        ("", {"type": "score", "criteria": list("abcdefghijk")}, 4096, "from 2 to 10 levels, and it has 11"),
        ("a" * 32768, {"type": "noul"}, 131072, "Prism's limit of 32,768 tokens"),
        ("a" * 10**6, {"type": "noul"}, 500, "context of 500 tokens. Shorten them, or use a larger --context"),
        ("", {"type": "choice", "criteria": {"a": "a" * 300, "b": "b" * 300}}, 500, "context of 500 tokens"),
    ],
    ids=["options", "levels", "tokens", "state", "descriptions"],
)
def test_a_question_beyond_the_limits_is_refused(state, question, context, cause, decider):
    with pytest.raises(TightfitError, match=cause):
        decider.build_case(DecisionRecord.parse(state, {"q": question}), context)


def test_a_question_may_fill_the_context(decider):
    record = DecisionRecord.parse("Hi", {"q": QUESTIONS["team"]})
    tokens = decider.build_case(record, 1024).paths[0].tokens
    assert decider.build_case(record, tokens).paths[0].tokens == tokens
    with pytest.raises(TightfitError, match=f"context of {tokens - 1} tokens"):
        decider.build_case(record, tokens - 1)


def test_all_that_needs_generation_is_refused_by_name(folder):
    with tightfit.load(folder) as model:
        assert model.context == 32768
        for ask in (lambda: model.generate("Hi"), lambda: model.chat([]), lambda: model.logits([2])):
            with pytest.raises(CheckpointError, match="Sarvam Prism, which does not generate text"):
                ask()
    for options in (
        {"kv": "int8"},
        {"kv_limit": 512},
        {"draft": "lookup"},
        {"prompt_cache": "1GB"},
        {"context": 40000},
    ):
        with pytest.raises(TightfitError, match="Sarvam Prism"):
            tightfit.load(folder, **options)
    for command, *arguments in (("run", "Hi"), ("bench", "--text", tiny.LICENCE), ("eval", "--text", tiny.LICENCE)):
        assert "Sarvam Prism" in forked(command, folder, *arguments).refusal


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"head.blocks.0.q.weight": None}, "no tensor head.blocks.0.q.weight"),
        ({"head.blocks.2.n1.bias": torch.ones(1)}, "has head.blocks.2.n1.bias, which Prism's head does not call for"),
        ({"head.task.weight": torch.ones(4, prism.HIDDEN)}, r"head.task.weight has the shape \[4, 128]"),
        ({"segment_embedding.weight": torch.ones(4, prism.HIDDEN).half()}, "is F16, not F32"),
    ],
)
def test_a_damaged_head_is_refused_by_its_cause(changes, cause, folder, tmp_path):
    path = shutil.copytree(folder, tmp_path / "copy") / prism.HEAD_FILE
    save_file({name: value.clone() for name, value in (load_file(path) | changes).items() if value is not None}, path)
    with pytest.raises(CheckpointError, match=cause):
        tiny.planner(path.parent)


def test_the_head_on_another_backbone_is_refused(folder, llama):
    shutil.copy(folder / prism.HEAD_FILE, llama)
    with pytest.raises(CheckpointError, match="model_type is llama, and Prism's is sarvam_mla"):
        tiny.planner(llama)


def test_calibration_sees_what_prism_does(folder, reference, records, quantize, tmp_path, monkeypatch):
    """The states that the first MoE layer is calibrated on are the reference's, since no earlier weight changes."""
    written, write = [], HiddenStateFile.write

    def keep_quantized_states(file, first, values):
        if "original" not in file.path.name:
            written.append(values.copy())
        write(file, first, values)

    monkeypatch.setattr(HiddenStateFile, "write", keep_quantized_states)
    report = quantize(folder, tmp_path / "out", format="stacked-int4", calibration=records, calibration_tokens=600)
    expected = [reference.layer_inputs(STATES[0], question)[1] for question in QUESTIONS.values()][:2]
    assert report.calibration_tokens == sum(map(len, expected)) < 600
    assert not any("only" in note for note in report.notes)
    rows = np.concatenate(written).reshape(-1, report.calibration_tokens, prism.HIDDEN)
    np.testing.assert_allclose(rows[2], torch.cat(expected), atol=5e-3)
    with pytest.raises(TightfitError, match="Prism reads only decision records"):
        quantize(folder, tmp_path / "text", format="stacked-int4", calibration=tiny.LICENCE)


def test_the_commands_make_the_int4_package_and_measure_it(folder, records, answers, tmp_path):
    flags = "--only", "experts", "--format", "stacked-int4", "--calibration", records, "--min-expert-tokens", 32
    package = tmp_path / "int4"
    assert forked("quantize", folder, package, *flags, "--json").json["method"] == "gptq"
    for file in (prism.HEAD_FILE, "tokenizer.json"):
        assert (package / file).read_bytes() == (folder / file).read_bytes()
    expected = tiny.stored_tensors(prism.save_int4(folder, tmp_path / "rounded"))
    written = tiny.stored_tensors(package)
    assert {name: (x.dtype, x.shape) for name, x in written.items()} == {
        name: (x.dtype, x.shape) for name, x in expected.items()
    }
    assert largest_error(package, prism.Reference(package)) < INT8_ACTIVATIONS_ERROR

    summary = forked("decide", package, records, "--out", tmp_path / "a.jsonl", "--against", folder, "--json").json
    assert summary["overall"]["compared"] == 9 and 0 < summary["overall"]["distance"] < 0.02
    rows = (tmp_path / "a.reference.jsonl").read_text().splitlines()
    assert [json.loads(row)["answers"] for row in rows] == answers


@pytest.mark.slow
def test_a_server_at_its_smallest_budget_answers_requests_at_once(folder, answers):
    budget = smallest_budget(folder)
    with serving(folder, "--memory", budget) as server, ThreadPoolExecutor(6) as pool:

        def decide(state):
            return server.http.post("/v1/systemone", json={"state": state, "questions": QUESTIONS}).json()["answers"]

        assert list(pool.map(decide, STATES * 2)) == answers * 2
        chat = server.http.post("/v1/completions", json={"model": server.name, "prompt": "Hi"})
        assert chat.status_code == 400 and "Sarvam Prism" in chat.text
        assert server.peak() <= budget


@pytest.mark.slow
def test_a_cluster_gives_the_same_bits(folder, answers, tmp_path, monkeypatch):
    with site(tmp_path) as cluster:
        monkeypatch.setenv("TIGHTFIT_CLUSTER_SECRET", str(cluster.secret))
        head = cluster.head().address
        assert cluster.join(head, "worker").address
        with tightfit.load(folder, cluster=head, context=512) as model:
            assert [model.decide(state, QUESTIONS)["answers"] for state in STATES] == answers


@pytest.mark.slow
def test_the_command_keeps_its_smallest_budget_with_a_long_question(folder, tmp_path):
    many = {"type": "choice", "criteria": [str(number) for number in range(100)]}
    (tmp_path / "in.jsonl").write_text(json.dumps({"state": "Word " * 400, "questions": QUESTIONS | {"many": many}}))
    arguments = "decide", folder, tmp_path / "in.jsonl", "--out", tmp_path / "out.jsonl", "--json", "--memory"
    minimum = int(measured(*arguments, 1).refusal.partition("--memory ")[2].partition("MB")[0]) * 10**6
    ran = measured(*arguments, minimum)
    assert ran.json["records"] == 1 and ran.peak <= minimum


@pytest.mark.slow
@pytest.mark.parametrize(("model", "gigabytes"), [("prism", 106), ("prism-int4", 59)])
def test_a_stand_in_of_the_published_shapes_is_planned(model, gigabytes, tmp_path):
    standin = tmp_path / "standin"
    writing = [sys.executable, "-m", "benchmarks.standin", standin, "--model", model]
    subprocess.run(writing, cwd=Path(__file__).parents[2], check=True)
    try:
        index = json.loads((standin / "model.safetensors.index.json").read_text())
        assert (len(index["weight_map"]), round(index["metadata"]["total_size"] / 1e9)) == (732, gigabytes)
        assert round((standin / prism.HEAD_FILE).stat().st_size / 1e6) == 118
        assert forked("plan", standin, "--memory", "1GB", "--json").json["fits"]
    finally:
        shutil.rmtree(standin)
