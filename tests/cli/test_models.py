"""`pull`, `list` and `rm`, with a Hub on loopback and a cache of their own."""

import json
import shutil

import pytest
from commands import forked, tightfit
from gguf_llama import save_gguf
from hub_server import Hub

RUN = ("Hi", "--max-tokens", 2, "--seed", 0, "--json")


@pytest.fixture
def hub(llama, tmp_path):
    """One repo, with a safetensors checkpoint and three GGUF models. Two of those are the same file."""
    save_gguf(llama / "BF16/Tiny-BF16.gguf", "BF16", tensors_per_split=10)
    save_gguf(llama / "Tiny-Q8_0.gguf", "Q8_0")
    shutil.copy(llama / "Tiny-Q8_0.gguf", llama / "Tiny-Q4_0.gguf")
    hub = Hub(llama, tmp_path / "home")
    hub.lfs = True
    hub.env["OLLAMA_MODELS"] = str(tmp_path / "ollama")
    yield hub
    hub.close()


def listed(hub):
    return {model["name"]: model for model in forked("list", "--json", env=hub.env).json["models"]}


def write_repo(hub, repo, files):
    """Writes files into the cache as huggingface_hub does. Every repo gets the same commit, as a mirror's has."""
    folder = hub.home / f"hub/models--{repo.replace('/', '--')}"
    for path in (folder / "blobs", folder / f"snapshots/{'a' * 40}"):
        path.mkdir(parents=True)
    for name in files:
        (folder / f"blobs/{name}").write_text(name)
        (folder / f"snapshots/{'a' * 40}/{name}").symlink_to(f"../../blobs/{name}")
    return folder


@pytest.mark.slow
def test_what_is_pulled_runs_offline_and_rm_removes_only_what_is_named(hub, llama):
    for name in ("org/tiny", "hf.co/org/tiny:bf16", "org/tiny:Q8_0", "org/tiny:Q4_0"):
        assert forked("pull", name, env=hub.env).out.startswith("Pulled org/tiny")
    hub.close()
    offline = hub.env | {"HF_HUB_OFFLINE": "1"}
    models = listed(hub)
    assert {name: model["status"] for name, model in models.items()} == dict.fromkeys(
        ["org/tiny", "org/tiny:BF16", "org/tiny:Q8_0", "org/tiny:Q4_0"], "complete"
    )
    assert models["org/tiny:BF16"]["bytes"] == sum(path.stat().st_size for path in (llama / "BF16").iterdir())
    assert "Downloaded models take" in forked("cache", "list", env=hub.env).out
    assert forked("run", "org/tiny", *RUN, env=offline).status == 0

    assert "Q8_0, which freed 0B" in forked("rm", "org/tiny:q8_0", "--yes", env=hub.env).out  # Q4_0 has its blob
    assert forked("rm", "org/tiny", "org/tiny:BF16", "-y", env=hub.env).out.count("Deleted") == 2
    assert list(listed(hub)) == ["org/tiny:Q4_0"] and len(list(hub.home.glob("hub/models--*/blobs/*"))) == 1
    assert forked("run", "org/tiny:Q4_0", *RUN, "--raw", env=offline).status == 0
    forked("rm", "org/tiny", "-y", env=hub.env)
    assert not list(hub.home.glob("hub/models--*"))


def test_rm_asks_first_and_refuses_what_is_unclear(hub, tmp_path):
    folder = write_repo(hub, "org/a", ["a-Q4_K_M.gguf", "a-UD-Q4_K_XL.gguf"])
    write_repo(hub, "mirror/a", ["model.safetensors"])
    refusals = {
        "org/a": "several models",
        "org/a:Q4_K_XL": "there is org/a:",
        "ollama:a": "ollama rm",
        "A": "Did you mean mirror/a or org/a:",
        tmp_path: "path",
    }
    for name, message in refusals.items():
        assert message in forked("rm", "mirror/a", name, "--yes", env=hub.env).refusal
    assert "add --yes" in forked("rm", "mirror/a", env=hub.env).err
    assert tightfit("rm", "mirror/a", stdin=b"\n", env=hub.env).status == 1 and len(listed(hub)) == 3

    agreed = tightfit("rm", "mirror/a", stdin=b"Y\n", env=hub.env)
    assert "mirror/a (17B)" in agreed.err and agreed.out == "Deleted mirror/a, which freed 17B.\n"
    assert len(listed(hub)) == len(list(folder.glob("blobs/*"))) == 2


def test_rm_keeps_a_file_that_is_only_linked_into_the_cache(hub, tmp_path):
    (tmp_path / "mine").write_text("weights")
    folder = write_repo(hub, "org/a", [])
    (folder / f"snapshots/{'a' * 40}/model.safetensors").symlink_to(tmp_path / "mine")
    assert "freed 0B" in forked("rm", "org/a", "-y", env=hub.env).out
    assert (tmp_path / "mine").exists() and not folder.exists()


@pytest.mark.slow
def test_list_shows_ollamas_models_partial_downloads_and_the_disk_cache(hub, tmp_path):
    assert "No model has been downloaded" in forked("list", env=hub.env).out
    write_repo(hub, "org/half", ["model-00001-of-00002.safetensors"])
    write_repo(hub, "org/planned", ["config.json"])
    manifests = tmp_path / "ollama/manifests/registry.ollama.ai/library/tiny"
    manifests.mkdir(parents=True)
    (manifests / "cloud").write_text('{"layers": []}')
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{'0' * 64}"}
    (manifests / "1b").write_text(json.dumps({"layers": [layer]}))
    save_gguf(tmp_path / f"ollama/blobs/sha256-{'0' * 64}")
    for name in ("org/tiny", "org/tiny:Q8_0"):
        assert forked("run", name, *RUN, "--raw", "--disk", "50MB", env=hub.env).status == 0

    statuses = {"org/half": "partial", "ollama:tiny:1b": "complete", "org/tiny": "cached", "org/tiny:Q8_0": "cached"}
    assert {name: model["status"] for name, model in listed(hub).items()} == statuses
    forked("rm", "org/tiny", "org/half", "org/planned", "-y", env=hub.env)
    assert set(listed(hub)) == {"ollama:tiny:1b", "org/tiny:Q8_0"}


def test_pull_refuses_before_it_downloads_weights(hub, llama):
    assert "ollama pull tiny" in forked("pull", "ollama:tiny", env=hub.env).refusal
    assert "where it lies" in forked("pull", llama, env=hub.env).refusal
    assert "smallest that works" in forked("pull", "org/tiny", "--memory", "9MB", env=hub.env).refusal
    assert not list(hub.home.rglob("*.safetensors"))
