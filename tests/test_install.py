"""The declared dependencies resolve from the registry alone, and the lowest versions that they allow work."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import commands
import pytest
import tiny
from hub_server import Hub
from serving import serving
from tiktoken_files import write_tiktoken

import tightfit
from tightfit.ops import _native
from tightfit.server.request_body import zstd

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
PYPROJECT = ROOT / "pyproject.toml"
EXTRAS = tomllib.loads(PYPROJECT.read_text())["project"]["optional-dependencies"]
GREEDY = ("Hi", "--max-tokens", 8, "--ignore-eos", "--temperature", 0, "--context", 256, "--json")


def uv(*arguments, stdin=""):
    """Unlike pip, uv sees none of the wheels that a machine may keep on disk."""
    command = [sys.executable, "-m", "uv", "--quiet", "--no-python-downloads", *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("python", ["3.11", "3.13"])
@pytest.mark.parametrize("extra", EXTRAS)
def test_every_extra_resolves(extra, python):
    assert "numpy==" in uv("pip", "compile", PYPROJECT, "--extra", extra, "--python-version", python)


@pytest.mark.parametrize("neighbour", ["transformers==5.17.0", "sentence-transformers==6.0.0"])
def test_it_resolves_beside_other_libraries(neighbour):
    extras = ["--extra", "torch", "--extra", "ui", "--extra", "cluster"]
    assert neighbour in uv("pip", "compile", PYPROJECT, "-", *extras, stdin=neighbour)


@pytest.fixture(scope="module")
def lowest_python(tmp_path_factory):
    """An environment with the lowest version of each dependency, and a copy of the package that is built already."""
    folder = tmp_path_factory.mktemp("lowest")
    uv("venv", folder, "--python", sys.executable)
    python, extras = folder / "bin/python", ["--extra", "cluster", "--extra", "plot"]
    uv("pip", "install", "-p", python, "--resolution=lowest-direct", "--compile-bytecode", "-r", PYPROJECT, *extras)
    (packages,) = folder.glob("lib/*/site-packages")
    shutil.copytree(Path(tightfit.__file__).parent, packages / "tightfit")
    shutil.copy(_native.__file__, packages / "tightfit/ops")
    metadata = packages / f"tightfit-{importlib.metadata.version('tightfit')}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(importlib.metadata.distribution("tightfit").read_text("METADATA"))
    return python


@pytest.fixture
def lowest(lowest_python):
    """Makes the tests' commands run with the lowest versions."""
    commands.TIGHTFIT[0] = str(lowest_python)
    yield
    commands.TIGHTFIT[0] = sys.executable


def token_ids(model, *flags, env=None):
    return commands.tightfit("run", model, *GREEDY, *flags, env=env).json["token_ids"]


def expected_ids(model):
    return commands.forked("run", model, *GREEDY).json["token_ids"]  # which has the current versions


def test_lowest_versions_run_inside_the_smallest_budget(lowest, checkpoints):
    model = checkpoints("mixtral")
    minimum = commands.tightfit("plan", model, "--context", 256, "--json").json["minimum_bytes"]
    ran = commands.tightfit("run", model, *GREEDY, "--memory", minimum)
    assert ran.json["token_ids"] == expected_ids(model)
    assert ran.peak <= minimum
    assert commands.tightfit("run", "--help").status == 0
    assert commands.tightfit("run", model, "--no-such-flag").status == 2
    assert commands.tightfit("plan", model, "--for", "quantize", "out", "--json").json["fits"]


def test_lowest_versions_read_tiktoken(lowest, llama):
    write_tiktoken(llama)
    assert token_ids(llama) == expected_ids(llama)


@pytest.mark.parametrize("flags", [[], ["--disk", "100MB"]], ids=["downloaded", "by the range"])
def test_lowest_versions_use_the_hub(flags, lowest, checkpoints, tmp_path):
    model = checkpoints("mixtral")
    hub = Hub(model, tmp_path / "home")
    try:
        assert token_ids("org/tiny", *flags, env=hub.env) == expected_ids(model)
        assert "org/absent" in commands.tightfit("run", "org/absent", "Hi", env=hub.env).refusal
    finally:
        hub.close()
    assert token_ids("org/tiny", *flags, env=hub.env | {"HF_HUB_OFFLINE": "1"}) == expected_ids(model)


def test_lowest_versions_serve(lowest, checkpoints):
    schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"enum": ["yes", "no"]}}}
    with serving(checkpoints("llama"), "--api-key", "secret") as server:
        assert json.loads(server.chat(response_format=schema).choices[0].message.content) in ("yes", "no")
        chunks = list(server.chat(max_tokens=4, stream=True, extra_body={"ignore_eos": True}))
        assert chunks[-1].choices[0].finish_reason == "length"
        body = zstd.compress(json.dumps({"prompt": "Hi", "max_tokens": 1}).encode())
        headers = {"Content-Encoding": "zstd", "Content-Type": "application/json"}
        assert server.http.post("/v1/completions", content=body, headers=headers).status_code == 200
        assert server.http.post("/v1/completions", json={"prompt": {}}).status_code == 400
        assert "/v1/chat/completions" in server.http.get("/openapi.json").json()["paths"]
        server.idle()
        assert server.metrics()["generated_tokens_total"] > 4
        server.process.terminate()
        assert server.process.wait(30) == 0


def test_lowest_versions_quantize_and_plot(lowest, checkpoints, tmp_path):
    flags = ["--calibration", tiny.CALIBRATED["calibration"], "--calibration-tokens", 256, "--plot", tmp_path / "a.png"]
    ran = commands.tightfit("quantize", checkpoints("llama"), tmp_path / "out", *flags)
    assert ran.status == 0, ran.err
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_lowest_versions_form_a_cluster(lowest, checkpoints):
    assert token_ids(checkpoints("llama"), "--cluster", "local:2") == expected_ids(checkpoints("llama"))


def test_the_lowest_transformers_takes_our_cache(tmp_path):
    (requirement,) = (line for line in EXTRAS["torch"] if line.startswith("transformers"))
    uv("pip", "install", "-p", sys.executable, "--target", tmp_path, "--resolution=lowest-direct", requirement)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/integrations/test_integrations.py"]
    env = os.environ | {"PYTHONPATH": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()[-3000:]
