"""Hub ids whose weights are downloaded whole, against a Hub on loopback."""

import shutil

import pytest
from commands import forked as tightfit
from hub_server import TOKEN, Hub

pytestmark = pytest.mark.usefixtures("own_cores")

RUN = ("Hi", "--max-tokens", 4, "--ignore-eos", "--seed", 0, "--json")


@pytest.fixture
def hub(llama, tmp_path):
    (llama / "README.md").write_text("card")
    repo = shutil.copytree(llama, tmp_path / "repo")
    shutil.copytree(llama, repo / "inner")
    hub = Hub(repo, tmp_path / "home")
    yield hub
    hub.close()


def test_a_hub_id_runs_as_its_folder_does_and_again_offline(hub, llama):
    expected, size = tightfit("run", llama, *RUN).json["token_ids"], (llama / "model.safetensors").stat().st_size
    for where in ([], ["--subfolder", "./inner/"]):
        answer = tightfit("run", "org/tiny", *RUN, *where, env=hub.env).json
        assert answer["token_ids"] == expected and answer["stats"]["bytes_fetched"] == pytest.approx(size, rel=0.05)
    hub.close()
    for env in (hub.env, hub.env | {"HF_HUB_OFFLINE": "1"}):
        answer = tightfit("run", "org/tiny", *RUN, env=env).json
        assert (answer["token_ids"], answer["stats"]["bytes_fetched"]) == (expected, 0)


@pytest.mark.parametrize("ranges", [True, False])
def test_plans_and_refusals_download_no_weights(hub, llama, ranges):
    hub.ranges, size = ranges, (llama / "model.safetensors").stat().st_size
    planned = tightfit("plan", "org/tiny", "--json", env=hub.env).json
    assert (planned["fits"], planned["remote_bytes"], planned["disk_bytes"]) == (True, size, None)
    assert "too small" in tightfit("run", "org/tiny", "Hi", "--memory", "9MB", env=hub.env).refusal
    assert not list(hub.home.rglob("*.safetensors")) and (hub.sent < size / 10 or not ranges)


def test_a_model_too_large_for_the_disk_is_refused_before_its_download(hub, llama):
    with (llama / "model.safetensors").open("r+b") as file:
        file.truncate(2 * shutil.disk_usage(llama).free)
    hub.push(llama)
    assert "Add --disk" in tightfit("run", "org/tiny", "Hi", env=hub.env).refusal
    assert "no room" in tightfit("plan", "org/tiny", env=hub.env).out
    assert "use --disk" in tightfit("run", "org/tiny", "Hi", "--disk", "900TB", env=hub.env).refusal
    assert hub.sent < 200_000
    assert len(tightfit("run", "org/tiny", *RUN, "--disk", "10MB", env=hub.env).json["token_ids"]) == 4


@pytest.mark.parametrize("disk", [[], ["--disk", "10MB"]], ids=str)
def test_quantize_fetches_the_side_files(hub, checkpoints, tmp_path, disk):
    assert tightfit("quantize", "org/tiny", tmp_path / "out", *disk, env=hub.env).status == 0
    assert (tmp_path / "out/README.source.md").read_text() == "card"
    card = (tmp_path / "out/README.md").read_text()
    assert 'base_model: "org/tiny"\nbase_model_relation: quantized' in card and hub.branches["main"] in card
    expected = checkpoints("llama", "int4") / "model.safetensors"
    assert (tmp_path / "out/model.safetensors").read_bytes() == expected.read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["org/typo"], "Check its spelling"),
        (["org/private"], "if it is private, set HF_TOKEN"),
        (["org/gated"], "is gated. Ask for access"),
        (["a/b/c"], "neither a folder nor a Hub id"),
        (["org/tiny", "--subfolder", "outer"], "has no subfolder outer"),
        (["org/tiny", "--revision", "v9"], "no such revision"),
    ],
    ids=lambda value: value[-1],
)
def test_repos_that_cannot_be_had(hub, arguments, message):
    assert message in tightfit("run", *arguments, "Hi", "--disk", "10MB", env=hub.env).refusal


def test_a_token_opens_a_gated_repo(hub):
    assert tightfit("run", "org/gated", *RUN, env=hub.env | {"HF_TOKEN": TOKEN}).json["token_ids"]


def test_no_network(hub):
    hub.close()
    assert "cannot be reached" in tightfit("run", "org/tiny", "Hi", env=hub.env).refusal
