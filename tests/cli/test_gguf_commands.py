"""Every command on a GGUF file, and beside the safetensors checkpoint that the file stands for."""

import json
import re
from pathlib import Path

import pytest
import tiny
from commands import forked
from commands import tightfit as measured
from gguf_llama import save_gguf, save_safetensors
from serving import serving

import tightfit
from tightfit.memory.expert_stats import ExpertStats
from tightfit.sizes import MB

pytestmark = pytest.mark.usefixtures("own_cores")

TEXT = ("--text", Path(__file__).parents[2] / "LICENSE", "--chunks", 1, "--chunk-tokens", 64, "--json")
ANSWER = {"max_tokens": 20, "ignore_eos": True, "temperature": 0}


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    return save_gguf(tmp_path_factory.mktemp("gguf") / "Tiny-F32.gguf", tensors_per_split=20)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_safetensors(tmp_path_factory.mktemp("original"))


def answer(model, **options):
    with tightfit.load(model, **options) as loaded:
        return loaded.chat([{"role": "user", "content": "Hi"}], **ANSWER)


def test_either_format_drafts_for_the_other(gguf, original, slow_steps):
    def sampled(model, **options):
        with tightfit.load(model, **options) as loaded:
            return loaded.generate("Hi", max_tokens=80, ignore_eos=True, temperature=2, seed=1)

    expected = sampled(original).token_ids
    assert sampled(original, draft="lookup").stats.accepted_tokens < 8  # so what is accepted below is the draft's
    for model, draft in ((gguf, original), (original, gguf)):
        completion = sampled(model, draft=draft)
        assert completion.token_ids == expected
        assert completion.stats.accepted_tokens > 0.6 * len(expected)


def test_eval_compares_the_formats_in_either_direction(gguf, original, tmp_path):
    assert forked("eval", original, "--against", gguf, *TEXT).json["kl"] < 1e-4
    rounded = save_gguf(tmp_path / "Tiny-Q4_0.gguf", "Q4_0")
    assert 1e-3 < forked("eval", rounded, "--against", original, *TEXT).json["kl"] < 0.1


def test_decide_takes_a_gguf_reference_for_a_model_and_not_for_an_earlier_output(gguf, tmp_path):
    record = {"state": "It is.", "questions": {"fine": {"type": "noul", "instructions": "Is it fine?"}}}
    (tmp_path / "records.jsonl").write_text(json.dumps(record))
    decided = forked("decide", gguf, tmp_path / "records.jsonl", "--out", tmp_path / "out.jsonl", "--against", gguf)
    assert decided.status == 0, decided.err
    reference_row = json.loads((tmp_path / "out.reference.jsonl").read_text())
    assert json.loads((tmp_path / "out.jsonl").read_text()) == record | reference_row


def test_quantize_makes_no_safetensors_of_a_gguf(gguf, tmp_path):
    assert "is GGUF, so it can only become a GGUF" in forked("quantize", gguf, tmp_path / "out").refusal


@pytest.mark.slow
def test_bench_and_serve(gguf):
    assert forked("bench", gguf, "--contexts", 128, "--kv", "int8", "--json").json["results"]
    with serving(gguf) as server:
        served = server.chat(max_tokens=20, temperature=0, extra_body={"ignore_eos": True})
        assert (server.name, served.choices[0].message.content) == (str(gguf), answer(gguf).text)


@pytest.mark.slow
def test_a_clusters_workers_open_the_file_that_the_client_chose(gguf):
    assert answer(f"{gguf.parent}:f32", cluster="local:2", memory="900MB").token_ids == answer(gguf).token_ids


@pytest.mark.slow
def test_each_file_of_a_folder_has_its_own_records(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for type_name in ("F16", "F32"):
        save_gguf(tmp_path / f"models/Tiny-{type_name}.gguf", type_name, experts=4)
    for name in ("models:F16", "models:F32", "models/Tiny-F16.gguf"):
        answer(f"{tmp_path}/{name}", kv="auto")
        planner = tiny.planner(f"{tmp_path}/{name}")
        ExpertStats(planner.spec.weight_map).save()
    for records in ("experts", "kv-auto"):
        assert len(list(tmp_path.glob(f"cache/tightfit/{records}/*"))) == 2


@pytest.mark.slow
def test_the_smallest_budget_covers_a_long_header_and_its_vocabulary(tmp_path):
    model = save_gguf(tmp_path / "large.gguf", "Q8_0", vocab_size=262_144)
    arguments = ("run", model, "Hi", "--max-tokens", 4)
    minimum = int(re.search(r"--memory (\d+)MB", measured(*arguments, "--memory", 1).refusal)[1]) * MB
    ran = measured(*arguments, "--memory", minimum)
    assert ran.status == 0, ran.err
    assert ran.peak <= minimum
