"""What users stored with commit 311e1da still opens or resumes.

That commit wrote the files in support/released, whose README.md says how. These tests keep to the command line and the
documented Python names, so a refactoring should never have to change them.
"""

import json
import os
import shutil
from contextlib import closing
from pathlib import Path

import commands
import ml_dtypes  # noqa: F401  (gives numpy a bfloat16)
import numpy as np
import pytest
from hub_server import Hub
from safetensors.numpy import load_file, save_file

import tightfit

RELEASED = Path(__file__).parent / "support/released"

# The stored files are keyed by these, and by the relative name "model".
MODEL_MTIME = 1_700_000_000
HUB_COMMIT = "0123456789abcdef0123456789abcdef01234567"

TOKEN_IDS = list(range(40, 48))
QUANTIZE_FLAGS = ["--calibration", "calibration.txt", "--chunk-tokens", 64, "--min-expert-tokens", 16, "--json"]
DECIDE = ["decide", "model", "records.jsonl", "--questions", "questions.json", "--out"]
GREEDY = ["--raw", "--temperature", 0, "--ignore-eos", "--context", 256, "--json"]


@pytest.fixture(autouse=True)
def user_folder(tmp_path, monkeypatch):
    """Runs each test in a folder with the model and the jobs' inputs as they were, and with an empty cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    restore("inputs")
    for path in Path("model").iterdir():
        os.utime(path, (MODEL_MTIME, MODEL_MTIME))


def restore(name, into="."):
    shutil.copytree(RELEASED / name, into, dirs_exist_ok=True)


def logits(model, token_ids=TOKEN_IDS, **options):
    with tightfit.load(model, context=256, **options) as loaded:
        return loaded.logits(token_ids)


def relative_error(ours, expected):
    return np.linalg.norm(ours - expected) / np.linalg.norm(expected)


def tensors(folder):
    return {name: value for path in Path(folder).glob("*.safetensors") for name, value in load_file(path).items()}


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def widen_experts(width):
    """Pads the model's experts with zeros. It computes the same, but a budget can now be too small for all of them."""
    weights = tensors("model")
    for name, weight in weights.items():
        if ".experts." in name:
            padded = np.zeros((len(weight), width) if ".w2." in name else (width, weight.shape[1]), weight.dtype)
            padded[: weight.shape[0], : weight.shape[1]] = weight
            weights[name] = padded
    save_file(weights, "model/model.safetensors")
    config = Path("model/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"intermediate_size": width}))


def budget_for_some_experts():
    """Widens the experts to 3 MB each, and returns a budget that holds only some of the eight."""
    widen_experts(16384)
    minimum = commands.tightfit("plan", "model", "--context", 256, "--memory", "1MB", "--json").json["minimum_bytes"]
    return minimum + 8_000_000


def start_hub():
    hub = Hub(Path("model").resolve(), Path("hf").resolve())
    hub.commits = {HUB_COMMIT: hub.commits[hub.branches["main"]]}
    hub.branches = {"main": HUB_COMMIT}
    return closing(hub)


@pytest.mark.parametrize("folder", ["inputs/model", "quantized"])
def test_a_checkpoint_gives_the_logits_that_it_gave(folder):
    expected = load_file(RELEASED / "logits.safetensors")[Path(folder).name]
    assert relative_error(logits(RELEASED / folder), expected) < 0.02


def test_a_stopped_quantize_job_resumes_after_its_first_layer():
    restore("quantize-job")
    journal = json.loads(Path(".int4.tightfit-partial/journal.json").read_text())
    [first_layer] = journal["progress"]["model"]["layers"]
    stored = tensors(".int4.tightfit-partial/model")

    resumed = commands.forked("quantize", "model", "int4", *QUANTIZE_FLAGS)
    unbroken = commands.forked("quantize", "model", "unbroken", *QUANTIZE_FLAGS)

    assert "Resuming" in resumed.err and "Resuming" not in unbroken.err
    assert resumed.json["layers"][0] == first_layer  # with its seconds, which a second attempt would not repeat
    assert len(resumed.json["layers"]) == len(unbroken.json["layers"])
    assert not Path(".int4.tightfit-partial").exists()
    for name, value in tensors("int4").items():
        if ".layers.0." in name:
            assert value.tobytes() == stored[name].tobytes(), name

    # The first layer keeps that release's method, so the two differ. But the resumed one must be about as accurate.
    expected = logits("model")
    assert relative_error(logits("int4"), expected) < 1.25 * relative_error(logits("unbroken"), expected)


def test_a_stopped_decide_job_resumes_after_its_last_row():
    restore("decide-job")
    stored = Path("answers.jsonl").read_bytes()
    done = len(read_rows("answers.jsonl"))
    total = len(read_rows("records.jsonl"))
    assert 0 < done < total

    resumed = commands.forked(*DECIDE, "answers.jsonl")
    unbroken = commands.forked(*DECIDE, "unbroken.jsonl")

    assert resumed.status == unbroken.status == 0, resumed.err + unbroken.err
    assert "Resuming" in resumed.err and f"after {done} of {total} records" in resumed.err
    assert Path("answers.jsonl").read_bytes().startswith(stored)
    for row, expected in zip(read_rows("answers.jsonl"), read_rows("unbroken.jsonl"), strict=True):
        assert (row["id"], row["input_tokens"]) == (expected["id"], expected["input_tokens"])
        assert row["answers"]["late"]["noul"] == pytest.approx(expected["answers"]["late"]["noul"], abs=0.005)


def test_a_disk_cache_serves_the_weights_with_no_range_fetched():
    restore("disk-cache", into="hf/assets/tightfit")
    with start_hub() as hub:
        cached = commands.forked("run", "org/tiny", "Hi", "--max-tokens", 8, "--disk", "100MB", *GREEDY, env=hub.env)
        assert cached.json["stats"]["bytes_fetched"] == 0
        assert not [call.path for call in hub.calls if call.path.endswith(".safetensors")]
    assert not list(Path("hf").rglob("*.safetensors"))
    local = commands.forked("run", "model", "Hi", "--max-tokens", 8, *GREEDY)
    assert cached.json["token_ids"] == local.json["token_ids"]


def test_a_kv_auto_record_is_used_without_measuring():
    plan = ["plan", "model", "--kv", "auto", "--json"]  # `plan` never measures
    assert "--kv auto" in commands.forked(*plan).refusal
    restore("kv-auto", into="cache/tightfit/kv-auto")
    [record] = Path("cache/tightfit/kv-auto").iterdir()
    os.utime(record, (MODEL_MTIME, MODEL_MTIME))
    assert commands.forked(*plan).status == 0

    token_ids = list(range(2, 258))  # enough for pages to leave the exact window
    ours = logits("model", token_ids, kv="auto")
    assert np.array_equal(ours, logits("model", token_ids, kv=json.loads(record.read_text())["kv"]))
    assert not np.array_equal(ours, logits("model", token_ids))
    assert list(record.parent.iterdir()) == [record] and record.stat().st_mtime == MODEL_MTIME


def test_the_experts_use_counts_are_loaded_and_added_to():
    folder = Path("cache/tightfit/experts")
    run = ["run", "model", "zzzzzzzz", "--max-tokens", 8, "--memory", budget_for_some_experts(), *GREEDY]

    def saved_shares():
        [path] = folder.iterdir()
        return np.fromfile(path, "<f4")[1:]  # after the version, each expert's share of the tokens

    first = commands.tightfit(*run).json
    of_this_run = saved_shares()
    shutil.rmtree(folder)
    restore("expert-counts", into=folder)
    before = saved_shares()
    assert np.abs(of_this_run - before).max() > 0.1

    assert commands.tightfit(*run).json["token_ids"] == first["token_ids"]
    # The stored shares count as 1,024 tokens. This run adds its prompt's 8, and 7 of its answer's.
    np.testing.assert_allclose(saved_shares(), (1024 * before + 15 * of_this_run) / (1024 + 15), atol=1e-4)
