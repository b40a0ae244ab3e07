"""A budget is kept inside a container, and every minimum that is named works."""

import json
import re
import shutil

import pytest
import tiny
from clustering import site
from commands import forked
from commands import tightfit as measured
from serving import serving
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import tightfit
from tightfit import BudgetError
from tightfit.cluster.local import _within_headroom
from tightfit.memory.budget import Budget
from tightfit.platform import process
from tightfit.sizes import MB

pytestmark = pytest.mark.slow


def named_minimum(message):
    return int(re.search(r"--memory (\d+)MB", str(message))[1]) * MB


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Puts this process in a control group with so many bytes left."""
    headroom = process.headroom

    def limit(left, file="memory.max"):
        group = tmp_path / "root/sys/fs/cgroup/box"
        group.mkdir(parents=True)
        (group / "memory.max").write_text("max\n")
        (group / file).write_text(f"{left + 1000}\n")
        (group / "memory.current").write_text("1000\n")
        (tmp_path / "root/proc/self").mkdir(parents=True)
        (tmp_path / "root/proc/self/cgroup").write_text("0::/box\n")
        monkeypatch.setattr(process, "headroom", lambda: headroom(tmp_path / "root"))

    return limit


@pytest.mark.parametrize("file", ["memory.max", "memory.high"])
def test_a_budget_above_the_containers_limit_is_lowered_to_it(file, container, checkpoints, caplog):
    container(250 * MB, file)
    with tightfit.load(checkpoints("llama"), memory="1GB") as model:
        assert model._engine.planner.budget.bytes == 242 * MB
    assert "This container has only 242MB of memory left, so that is the budget, and not 1GB" in caplog.text


def test_a_budget_inside_the_containers_limit_is_left_alone(container, caplog):
    container(250 * MB)
    assert Budget("200MB", whole_process=False).bytes == 200 * MB
    assert not caplog.text


def test_a_container_that_is_too_small_is_named_as_the_cause(container, checkpoints):
    container(20 * MB)
    with pytest.raises(BudgetError, match=r"The 19MB that this container has left is too small"):
        tightfit.load(checkpoints("llama"), memory="1GB")


def test_local_workers_share_what_the_container_has(container, monkeypatch, caplog):
    container(1000 * MB)
    monkeypatch.setattr(process, "private_bytes", lambda: 0)
    assert _within_headroom([300 * MB, 300 * MB]) == [300 * MB, 300 * MB]
    assert _within_headroom([900 * MB, 900 * MB]) == [385 * MB, 385 * MB]
    assert "for the workers" in caplog.text


def test_more_than_the_machine_has_is_lowered_for_run_and_kept_for_plan(checkpoints):
    ran = forked("run", checkpoints("llama"), "Hi", "--max-tokens", 1, "--memory", "100000GB")
    assert ran.status == 0 and "of memory left, so that is the budget" in ran.err
    planned = forked("plan", checkpoints("llama"), "--memory", "100000GB", "--json")
    assert planned.json["budget_bytes"] == 10**14 and "for a larger one" in planned.err


def test_a_minimum_that_rests_on_a_measurement_allows_for_the_next_one(monkeypatch):
    def overhead(resident):
        monkeypatch.setattr(process, "resident_bytes", lambda: resident)
        budget = Budget(1, whole_process=True)
        return budget, budget.overhead_bytes(threads=1, on_hub=False, remote=0)

    budget, first = overhead(199 * MB)
    assert budget.too_small_error(first).minimum_bytes >= overhead(201 * MB)[1] > first


@pytest.fixture(scope="module")
def large_vocabulary(tmp_path_factory):
    """A model with as many tokens and merges as Gemma 3."""
    size = 262_144
    folder = tiny.save(tmp_path_factory.mktemp("large"), "qwen2", vocab_size=size, hidden_size=32, num_hidden_layers=2)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens, merges = ["<s>", "</s>", *alphabet], []
    for stem in (token for token in tokens if token not in ("<s>", "</s>")):
        if len(tokens) >= size:
            break
        merges += [(stem, letter) for letter in alphabet]
        tokens += [stem + letter for letter in alphabet]
    vocabulary = {token: id for id, token in enumerate(tokens[:size])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [pair for pair in merges if "".join(pair) in vocabulary]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize("second", ["draft", "draft with another file", "reference"])
def test_the_minimum_covers_a_second_large_tokenizer(second, large_vocabulary, tmp_path):
    other = shutil.copytree(large_vocabulary, tmp_path / "other")
    if second == "draft with another file":
        (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text() + "\n")
    arguments = ["run", large_vocabulary, "Hi", "--max-tokens", 4, "--draft", other]
    if second == "reference":
        arguments = ["decide", large_vocabulary, *job_arguments("decide", tmp_path), "--against", other]
    minimum = named_minimum(measured(*arguments, "--memory", 1).refusal)
    ran = measured(*arguments, "--memory", minimum)
    assert ran.status == 0, ran.err
    assert ran.peak <= minimum


def job_arguments(command, folder):
    question = {"fine": {"type": "noul", "instructions": "Is it fine?"}}
    (folder / "records.jsonl").write_text(json.dumps({"state": "It is.", "questions": question}))
    return {
        "decide": [folder / "records.jsonl", "--out", folder / "out.jsonl"],
        "eval": ["--text", tiny.LICENCE, "--chunks", 1, "--chunk-tokens", 64],
        "quantize": [folder / "out"],
        "bench": ["--contexts", 128],
    }[command]


@pytest.mark.parametrize("command", ["decide", "eval", "quantize", "bench"])
def test_a_job_runs_at_the_minimum_that_is_planned_for_it(command, checkpoints, tmp_path):
    model, arguments = checkpoints("llama"), [*job_arguments(command, tmp_path), "--threads", 1]
    planned = measured("plan", model, "--for", command, *arguments, "--memory", "50MB", "--json").json
    assert not planned["fits"]
    assert [path.name for path in tmp_path.iterdir()] == ["records.jsonl"]
    ran = measured(command, model, *arguments, "--memory", planned["minimum_bytes"])
    assert ran.status == 0, ran.err
    assert ran.peak <= planned["minimum_bytes"]


def test_plan_gives_the_minimum_of_serve(checkpoints):
    model = checkpoints("llama")
    needed = named_minimum(measured("serve", model, "--memory", 1).refusal)
    assert f"`serve` needs {needed // MB}MB" in measured("plan", model).out
    assert not measured("plan", model, "--for", "serve", "--memory", needed - MB, "--json").json["fits"]

    flags = "--parallel", 2, "--queue", 0
    minimum = measured("plan", model, "--for", "serve", *flags, "--json").json["minimum_bytes"]
    assert minimum < needed
    with serving(model, *flags, "--memory", minimum) as server:
        assert server.complete(max_tokens=2).usage.completion_tokens


def test_plan_refuses_arguments_that_its_command_lacks(checkpoints):
    model = checkpoints("llama")
    assert "--parallel" in forked("plan", model, "--parallel", 2).err
    assert "--text" in forked("plan", model, "--for", "serve", "--text", "file").err
    assert "--draft" in forked("plan", model, "--for", "quantize", "out", "--draft", "lookup").err
    assert "one of run, serve" in forked("plan", model, "--for", "chat").refusal


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text"])
def test_stages_at_their_minimum_serve_a_client(family, checkpoints, tmp_path):
    model, following = checkpoints(family), []
    with site(tmp_path) as here:
        nodes = {}
        for layers in ("2", "0-1"):
            planned = measured("plan", model, "--for", "stage", "--layers", layers, "--threads", 1, "--json")
            minimum = planned.json["minimum_bytes"]
            node = here.stage(model, layers, "--memory", minimum, *following)
            nodes[node], following = minimum, ["--next", node.address]
        with tightfit.load(model, cluster=node.address) as client:
            assert len(client.generate(tiny.ids(400), max_tokens=8, ignore_eos=True).token_ids) == 8
        assert all(node.peak() <= minimum for node, minimum in nodes.items())
