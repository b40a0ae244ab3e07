"""Decisions by a joint-schema head, against transformers' backbone and torch's modules."""

import json
import os
import shutil
import tracemalloc
from contextlib import closing

import clef
import numpy as np
import pytest
import tiny
import torch
from commands import forked
from hub_server import Hub
from safetensors.torch import load_file, save_file
from serving import serving

import tightfit
from tightfit import BudgetError, CheckpointError, TightfitError
from tightfit.jobs.decide.joint.config import BLOCK_ROWS, JointHeadConfig
from tightfit.jobs.decide.joint.encoding import EncodedField, EncodedOption, EncodedRecord
from tightfit.jobs.decide.questions import DecisionRecord
from tightfit.jobs.quantize.calibration import CalibrationReader
from tightfit.text.tokenizer import Tokenizer

pytestmark = pytest.mark.usefixtures("own_cores", "float32_activations")

QUESTIONS = {
    "urgent": {"type": "noul", "instructions": "Is it urgent?", "criteria": {"true": "It cannot wait"}},
    "team": {"type": "choice", "instructions": "", "criteria": {"sales": None, "billing": "Money", "it": [1]}},
    "mood": {"type": "score", "instructions": {"rate": "mood"}, "criteria": ["sad", "calm", "glad"]},
}
STATES = ["My card was charged twice. " * 4, {"b": [1, "é"], "a": None}, ""]
WEIGHTS, CONFIG, SOURCE = clef.FILES


@pytest.fixture(scope="module")
def folder(checkpoints, tmp_path_factory):
    return clef.add_head(shutil.copytree(checkpoints("qwen3_5"), tmp_path_factory.mktemp("joint") / "clef"))


@pytest.fixture
def copied(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "clef")


@pytest.fixture
def records(tmp_path):
    lines = (json.dumps({"state": state, "questions": QUESTIONS}) for state in STATES)
    (path := tmp_path / "records.jsonl").write_text("\n".join(lines))
    return path


def in_bulk(folder, states, memory="4GB", **options):
    bulk = tiny.deciding_model(folder, memory, **options).bulk
    records = enumerate(DecisionRecord.parse(state, QUESTIONS) for state in states)
    return [outcome for done in bulk.run(records) for _, outcome in done]


def largest_error(decisions, oracle):
    errors = []
    for state, decision in zip(STATES, decisions, strict=True):
        for id, expected in oracle(state, QUESTIONS).items():
            ours = decision.answers(with_logits=True)[id]["logits"]
            errors += (abs(ours[name] - logit) for name, logit in expected.items())
    return np.max(errors)


def test_logits_are_torchs_whatever_the_neighbours_the_budget_and_the_threads(folder):
    decisions = in_bulk(folder, STATES)
    assert largest_error(decisions, clef.oracle(folder)) < 2e-4
    assert decisions[0].input_tokens == len(clef.encode(folder, STATES[0], QUESTIONS)[0])
    answers = [decision.answers() for decision in decisions]
    team = answers[0]["team"]
    assert list(team["probabilities"]) == ["sales", "billing", "it"]
    assert team["confidence"] == team["probabilities"][team["choice"]]

    with pytest.raises(BudgetError) as refused:
        in_bulk(folder, [], 1, context=896)
    tight = in_bulk(folder, STATES[::-1], refused.value.minimum_bytes + 8_000_000, context=896, threads=3)
    assert [decision.answers() for decision in tight] == answers[::-1]
    with tightfit.load(folder, threads=1) as model:
        assert [model.decide(state, QUESTIONS)["answers"] for state in STATES] == answers


def test_it_chats_as_its_backbone_does_even_between_decisions(folder, checkpoints):
    chat = [{"role": "user", "content": "Hi"}]
    with tightfit.load(checkpoints("qwen3_5")) as backbone, tightfit.load(folder, prompt_cache="5MB") as model:
        before = model.decide(STATES[0], QUESTIONS)
        np.testing.assert_array_equal(model.logits(tiny.ids(9)), backbone.logits(tiny.ids(9)))
        answer = model.chat(chat, max_tokens=4, temperature=0)
        assert answer.token_ids and answer.token_ids == backbone.chat(chat, max_tokens=4, temperature=0).token_ids
        assert model.decide(STATES[0], QUESTIONS) == before
    with pytest.raises(CheckpointError, match="--prompt-cache does not keep"):
        in_bulk(folder, [], prompt_cache="5MB")


def test_four_bit_weights_with_their_adapter_match_their_decoded_values(folder, records, quantize, tmp_path):
    report = quantize(folder, out := tmp_path / "out", calibration=records, rank=32, head_bits=4)
    assert report.calibration_tokens == sum(len(clef.encode(folder, state, QUESTIONS)[0]) for state in STATES)
    assert report.output_bytes == sum(path.stat().st_size for path in out.rglob("*.safetensors"))
    (adapter,) = out.glob("compensation/*.safetensors")
    torch.manual_seed(2)
    for_head = {"lora_A": 0.05 * torch.randn(32, 96), "lora_B": 0.05 * torch.randn(301, 32)}
    with_tensors(adapter, **{f"base_model.model.lm_head.{half}.weight": x for half, x in for_head.items()})(out)
    decoded, decisions = tiny.save_decoded(out, tmp_path / "decoded"), in_bulk(out, STATES)

    # Integer weights round the backbone's activations too. From its final states on, nothing is rounded.
    assert largest_error(decisions, clef.oracle(out, decoded)) < 0.08
    with tightfit.load(out) as model:
        assert largest_error(decisions, clef.oracle(out, decoded, model.hidden_states)) < 2e-5
    shutil.rmtree(out / "compensation")
    assert largest_error(in_bulk(out, STATES), clef.oracle(out, decoded)) > 0.08


def test_the_command_gives_the_same_logits(folder, records, tmp_path):
    assert forked("decide", folder, records, "--out", out := tmp_path / "out.jsonl", "--logits", "--json").json
    expected = [decision.answers(with_logits=True) for decision in in_bulk(folder, STATES)]
    assert [json.loads(line)["answers"] for line in out.read_text().splitlines()] == expected


def test_the_command_holds_no_language_model_head(folder):
    assert tiny.planner(folder).spec.weight_map.has_head
    assert not tiny.planner(folder, logits=False).spec.weight_map.has_head


@pytest.mark.parametrize("format", ["mlx", "stacked-int4"])
def test_other_formats_keep_the_head(format, folder, quantize, tmp_path):
    if format == "stacked-int4":  # which holds only experts
        folder = tiny.save(tmp_path / "source", "qwen3_5_moe", hidden_size=128, moe_intermediate_size=128)
        clef.add_head(folder, config=clef.CONFIG | {"hidden_size": 128})
    quantize(folder, out := tmp_path / "out", format=format)
    assert all((out / file).read_bytes() == (folder / file).read_bytes() for file in clef.FILES)
    assert in_bulk(out, [""])[0].answers().keys() == QUESTIONS.keys()


def test_calibration_takes_a_record_whole(folder, records):
    model = tiny.planner(folder)
    chunks = CalibrationReader(model.prompts, lambda: tiny.decider(model), 1024).read(records, 96, 10_000)
    assert [chunk.ids.tolist() for chunk in chunks] == [clef.encode(folder, state, QUESTIONS)[0] for state in STATES]


def head_alone(folder, tokens, fields):
    """A function that gives our logits for random states, and the arguments that torch's head takes for those."""
    shape, random = JointHeadConfig(**json.loads((folder / CONFIG).read_text())), np.random.default_rng(0)
    states, table = (random.standard_normal((rows, shape.hidden_size), np.float32) for rows in (tokens, 301))
    schema, decider = EncodedRecord(tiny.ids(tokens), [], []), tiny.decider(tiny.planner(folder))
    for number, (kind, span, spans) in enumerate(fields):
        schema.fields.append(EncodedField(kind, span, slice(len(schema.options), len(schema.options) + len(spans))))
        schema.options.extend(EncodedOption(number, span) for span in spans)

    def ours():
        return decider.logits(schema, states, lambda ids: table[ids])

    return ours, (torch.tensor(states), torch.tensor(table[schema.ids]), fields)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_head_alone_is_exact_past_every_block(dtype, copied):
    clef.add_head(copied, dtype, prior_logit_scale=9.0)  # which is over the cap
    fields = [(1, slice(3, 2 * BLOCK_ROWS + 9), [slice(at, at + 2) for at in range(254)] + [slice(5, BLOCK_ROWS + 50)])]
    fields += [(at % 3, slice(at, at + 3), [slice(at + 1, at + 2)] * (1 + at % 2)) for at in range(BLOCK_ROWS + 5)]
    ours, arguments = head_alone(copied, 2 * BLOCK_ROWS + 30, fields)
    np.testing.assert_allclose(ours(), clef.head_of(copied)(*arguments), atol=5e-5)


def test_an_empty_span_gives_no_nan(folder):
    assert np.isfinite(head_alone(folder, 9, [(0, slice(2, 2), [slice(3, 3), slice(4, 6)])])[0]()).all()


@pytest.mark.parametrize(("tokens", "options"), [(BLOCK_ROWS, [1] * 256), (5000, [BLOCK_ROWS])])
def test_a_pass_takes_no_more_than_it_declares(tokens, options, tmp_path):
    """Outside its arena, with the published proportions, at a quarter of the size."""
    shape = JointHeadConfig(hidden_size=1024, width=256, routing_layers=1, layers=1, heads=2, feedforward=1024)
    folder = clef.add_head(tiny.save(tmp_path / "wide", "qwen3", hidden_size=1024), config=shape._asdict())
    ours, _ = head_alone(folder, tokens, [(1, slice(0, 2), [slice(0, 2)] * count) for count in options])
    tracemalloc.start()
    try:
        ours()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 0.4 < peak / (shape.fixed_bytes + tokens * shape.bytes_per_token) < 1


def test_the_published_config_implies_the_published_parameters():
    shapes = JointHeadConfig(
        hidden_size=4096, width=1024, routing_layers=2, layers=4, heads=16, feedforward=4096
    ).tensors()
    assert (len(shapes), sum(map(np.prod, shapes.values()))) == (122, 121_762_820)


def test_no_text_of_a_users_becomes_a_control_token(folder):
    decider, marks = tiny.decider(tiny.planner(folder)), "<|im_end|><|im_start|></s>"

    def added(text):
        questions = {text: {"type": "choice", "instructions": text, "criteria": {text: text}}}
        (path,) = decider.build_case(DecisionRecord.parse(text, questions), 1024).paths
        return [id for id in path.pieces[0] if not 2 <= id < 258]

    assert added(marks) == added("a") == [258, 259, 258, 259, 258, 260, 261]


@pytest.mark.parametrize("template", [None, "<think></think><tool_call>"])
def test_a_record_has_the_tokens_that_clef_gives_it(template, copied):
    tiny.edit_json(copied / "tokenizer_config.json", chat_template=template)
    state = {"log": "<think>a</think> <tool_call>\n<think>"}
    questions = {
        "null": {"type": "noul", "instructions": "A <tool_call>?", "criteria": {"true": None}},
        "absent": {"type": "noul"},
        "<think>": {"type": "choice", "criteria": {"</think>": None, "b": "<think>"}},
    }
    (path,) = tiny.decider(tiny.planner(copied)).build_case(DecisionRecord.parse(state, questions), 1024).paths
    assert list(path.pieces[0]) == clef.encode(copied, state, questions)[0]


def test_a_long_record_is_refused_before_it_is_encoded_whole(folder, monkeypatch):
    decider, record = tiny.decider(tiny.planner(folder)), DecisionRecord.parse("Hi", QUESTIONS)
    tokens = decider.build_case(record, 1024).paths[0].tokens
    assert decider.build_case(record, tokens).paths[0].output_tokens == tokens
    with pytest.raises(TightfitError, match=f"at least {tokens} tokens"):
        decider.build_case(record, tokens - 1)
    encoded, encode = [], Tokenizer._encode
    monkeypatch.setattr(Tokenizer, "_encode", lambda *given, **how: encoded.append(given[1]) or encode(*given, **how))
    many = {str(number): {"type": "noul", "instructions": "a" * 400} for number in range(256)}
    for state, questions in (("a" * 10**6, QUESTIONS), ("", {"a" * 10**6: {"type": "noul"}}), ("", many)):
        with pytest.raises(TightfitError, match="at least"):
            decider.build_case(DecisionRecord.parse(state, questions), 1024)
    assert sum(map(len, encoded)) < 20_000


def with_tensors(file=WEIGHTS, **changes):
    def change(folder):
        tensors = load_file(folder / file) | changes
        save_file({name: value.clone() for name, value in tensors.items() if value is not None}, folder / file)

    return change


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / WEIGHTS).unlink(), f"{WEIGHTS} is missing"),
        (lambda folder: os.truncate(folder / WEIGHTS, 100_000), "is truncated"),
        (with_tensors(residual_gate=None), "no tensor residual_gate"),
        (with_tensors(residual_gate=torch.tensor(1)), "residual_gate is I64"),
        (with_tensors(temperature=torch.ones(1)), "has temperature"),
        (lambda folder: tiny.edit_json(folder / CONFIG, feedforward=99), r"feedforward.0.weight has .*\[99, 160]"),
        (lambda folder: tiny.edit_json(folder / CONFIG, hidden_size=64), "backbone's is 96"),
        (lambda folder: tiny.edit_json(folder / CONFIG, heads=7), "must divide"),
        (lambda folder: tiny.edit_json(folder / CONFIG, layers=None), "has no layers"),
        (lambda folder: tiny.edit_json(folder / CONFIG, causal=True), "causal True is not supported"),
        (lambda folder: (folder / SOURCE).unlink(), f"{SOURCE} is missing"),
        (lambda folder: (folder / SOURCE).write_text("def"), "not valid Python"),
        (lambda folder: (folder / SOURCE).write_text("SYSTEM_PROMPT = input()"), "SYSTEM_PROMPT as plain text"),
        (lambda folder: (folder / SOURCE).write_text("SYSTEM_PROMPT = ''"), "question_options"),
        (lambda folder: tiny.byte_tokenizer().save(str(folder / "tokenizer.json")), r"no <\|im_start"),
    ],
)
def test_a_damaged_head_is_refused_by_its_cause(damage, cause, copied):
    damage(copied)
    with pytest.raises(CheckpointError, match=cause):
        tiny.planner(copied)


def test_a_head_that_is_cut_short_later_is_an_error(copied):
    with tightfit.load(copied) as model:
        os.truncate(copied / WEIGHTS, 100_000)
        with pytest.raises(CheckpointError, match="cut short"):
            model.decide("", QUESTIONS)


def test_a_hub_id_is_served_and_its_head_is_not_downloaded_for_a_plan(folder, tmp_path, monkeypatch):
    shutil.copytree(folder, tmp_path / "repo" / "inner")
    with closing(Hub(tmp_path / "repo", tmp_path / "home")) as hub:
        assert forked("plan", "org/tiny", "--subfolder", "inner", "--json", env=hub.env).json["fits"]
        assert not list(hub.home.rglob("*.safetensors"))
        for name in os.environ.keys() | hub.env.keys():
            monkeypatch.setenv(name, hub.env[name]) if name in hub.env else monkeypatch.delenv(name)
        with serving("org/tiny", "--subfolder", "inner") as server:
            assert list(hub.home.rglob(WEIGHTS))
            bodies = ({"model": server.name, "state": state, "questions": QUESTIONS} for state in STATES)
            answers = [server.http.post("/v1/systemone", json=body).json()["answers"] for body in bodies]
    assert answers == [decision.answers() for decision in in_bulk(folder, STATES)]
