"""Up to a trillion parameters, on the stand-ins that benchmarks/standin writes."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from commands import tightfit as command

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_cores")]

TOKEN_BYTES = 33e9


def write_stand_in(folder, model):
    writing = [sys.executable, "-m", "benchmarks.standin", folder, "--model", model]
    subprocess.run(writing, cwd=Path(__file__).parents[2], check=True)


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kimi") / "standin"
    write_stand_in(folder, "kimi-k2")
    yield folder
    shutil.rmtree(folder)


def test_the_stand_in_has_the_published_sizes(kimi):
    index = json.loads((kimi / "model.safetensors.index.json").read_text())
    sizes = len(index["weight_map"]), len(set(index["weight_map"].values())), index["metadata"]["total_size"]
    assert sizes == (208_550, 64, 595_148_192_736)
    assert index["metadata"]["touched_size"] == pytest.approx(TOKEN_BYTES, rel=0.01)


def test_memory_saves_as_much_reading(kimi):
    small, large = (command("plan", kimi, "--memory", size, "--context", 512, "--json").json for size in ("2GB", "8GB"))
    assert small["read_bytes_per_token"] < TOKEN_BYTES
    assert small["read_bytes_per_token"] - large["read_bytes_per_token"] == pytest.approx(6e9, rel=0.02)
    assert small["kv_bytes"] == 256 * 61 * (512 + 64) * 2  # of a short chat


def test_a_token_at_the_smallest_budget_reads_what_it_touches_once(kimi):
    planned = command("plan", kimi, "--context", 64, "--memory", "1MB", "--json")  # or its probe may take more
    minimum = planned.json["minimum_bytes"]
    ran = command("run", kimi, "Hi", "--raw", "--max-tokens", 1, "--context", 64, "--memory", minimum, "--json")
    assert max(planned.peak, ran.peak) <= minimum < 400e6
    assert len(ran.json["token_ids"]) == 1 and ran.json["stats"]["bytes_read"] == pytest.approx(TOKEN_BYTES, rel=0.05)


@pytest.mark.parametrize(("model", "tokens"), [("qwen4-35b-a3b", 2), ("deepseek-v4-flash", 2), ("glm-5", 0)])
def test_a_token_in_4gb_reads_no_more_than_it_touches(model, tokens, tmp_path):
    """GLM-5 is only planned, since each of its tokens reads 80 GB."""
    folder = tmp_path / model
    write_stand_in(folder, model)
    touched_bytes = json.loads((folder / "model.safetensors.index.json").read_text())["metadata"]["touched_size"]
    if tokens:
        ran = command("run", folder, "Hi", "--raw", "--ignore-eos", "--max-tokens", tokens, "--memory", "4GB", "--json")
        assert len(ran.json["token_ids"]) == tokens and ran.peak <= 4e9
        read_bytes = ran.json["stats"]["bytes_read"] / tokens
    else:
        read_bytes = command("plan", folder, "--memory", "4GB", "--json").json["read_bytes_per_token"]
    shutil.rmtree(folder)
    assert touched_bytes - 4e9 < read_bytes <= 1.05 * touched_bytes
