"""A job gives the answer of the files that it opened, or fails and names the one that changed."""

import os
import shutil

import clef
import numpy as np
import pytest
import tiny
from serving import serving, smallest_budget

import tightfit
from tightfit import CheckpointError
from tightfit.jobs.quantize.recipe import Recipe

IDS, WEIGHTS = tiny.ids(10), "model.safetensors"
CHANGED = r"safetensors changed while it was in use"


def other_bytes(path):
    """Returns a file of the same layout, with other weights."""
    data = np.fromfile(path, np.uint8)
    data[8 + int.from_bytes(data[:8].tobytes(), "little") :: 2] ^= 0x10
    return data.tobytes()


def overwrite(path):
    path.write_bytes(other_bytes(path))


def overwrite_and_restore_times(path):
    before = path.stat()
    overwrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(path):
    path.with_suffix(".new").write_bytes(other_bytes(path))
    path.with_suffix(".new").replace(path)


def streaming(folder, **options):
    planner = tiny.planner(folder, **options)
    return tiny.model_with(planner, tiny.tightest_plan(planner, 64))


@pytest.mark.parametrize("change", [overwrite, overwrite_and_restore_times])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_weights_that_are_overwritten_fail_every_later_call(family, change, checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints(family), tmp_path / "copy")
    with streaming(folder) as model:
        model.logits(IDS)
        change(folder / WEIGHTS)
        for _ in range(2):
            with pytest.raises(CheckpointError, match=CHANGED):
                model.logits(IDS)


@pytest.mark.parametrize(
    "change",
    [
        replace,
        os.unlink,
        lambda path: path.chmod(0o400),
        lambda path: path.chmod(path.stat().st_mode),
        lambda path: path.rename(path.with_suffix(".old")),
        lambda path: os.link(path, path.with_suffix(".link")),
    ],
    ids=["replace", "unlink", "chmod", "chmod to the same", "rename", "link"],
)
def test_a_change_that_leaves_the_open_file_whole_does_no_harm(change, llama):
    with streaming(llama) as model:
        expected = model.logits(IDS)
        change(llama / WEIGHTS)
        assert np.array_equal(model.logits(IDS), expected)


@pytest.mark.parametrize("change", [overwrite, replace])
def test_a_change_between_the_header_and_the_weights(change, llama):
    planner = tiny.planner(llama)
    change(llama / WEIGHTS)
    with pytest.raises(CheckpointError, match=CHANGED):
        tiny.model_with(planner, planner.plan(64))


def test_an_adapter_that_is_overwritten(llama, quantize, tmp_path):
    quantize(llama, tmp_path / "out", rank=2, method="rtn", **tiny.CALIBRATED | {"calibration_tokens": 64})
    with streaming(tmp_path / "out") as model:
        overwrite(tmp_path / "out/compensation/adapter_model.safetensors")
        with pytest.raises(CheckpointError, match=f"adapter_model.{CHANGED}"):
            model.logits(IDS)


def test_a_decision_head_that_is_replaced(checkpoints, tmp_path):
    folder = clef.add_head(shutil.copytree(checkpoints("qwen3_5"), tmp_path / "clef"))
    with tightfit.load(folder) as model:
        replace(folder / clef.FILES[0])
        with pytest.raises(CheckpointError, match=f"joint_head.{CHANGED}"):
            model.decide("Help!", {"urgent": {"type": "noul", "instructions": "Is it urgent?"}})


def test_quantize_writes_nothing_from_a_source_that_changed(llama, tmp_path):
    job = tiny.quantization(llama, tmp_path / "out", Recipe())
    overwrite(llama / WEIGHTS)
    with pytest.raises(CheckpointError, match=CHANGED):
        job.run()
    assert not (tmp_path / "out").exists()


def test_the_server_answers_with_an_error(tmp_path):
    folder = tiny.save(tmp_path, "llama", hidden_size=512, intermediate_size=8192)  # too large to stay resident
    with serving(folder, "--threads", 1, "--memory", smallest_budget(folder, "--threads", 1)) as server:
        request = {"model": server.name, "prompt": "Hi", "max_tokens": 4}
        assert server.http.post("/v1/completions", json=request).status_code == 200
        overwrite(folder / WEIGHTS)
        answer = server.http.post("/v1/completions", json=request | {"prompt": "Bye"})
        assert answer.status_code == 500
        assert "changed while it was in use" in answer.json()["error"]["message"]
        assert server.http.get("/health").status_code == 503
