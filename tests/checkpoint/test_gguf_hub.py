"""`REPO:TYPE`, downloaded or fetched by the range, against a Hub on loopback."""

import re

import pytest
from commands import forked
from gguf_llama import save_gguf
from hub_server import Hub

import tightfit

pytestmark = pytest.mark.usefixtures("own_cores")

RUN = ("Hi", "--raw", "--max-tokens", 4, "--ignore-eos", "--seed", 0, "--json")
VOCAB_SIZE = 6000  # so that a header takes several requests


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    repo = tmp_path_factory.mktemp("repo")
    save_gguf(repo / "BF16/Tiny-BF16.gguf", "BF16", vocab_size=VOCAB_SIZE, width=256, tensors_per_split=10)
    for type_name in ("F32", "F16", "Q8_0", "Q4_0"):
        save_gguf(repo / f"Tiny-{type_name}.gguf", type_name, vocab_size=VOCAB_SIZE, width=256, seed=1)
    for stray in ("config.json", "mmproj-BF16.gguf", "imatrix.gguf"):
        (repo / stray).write_text("{}")
    return repo


@pytest.fixture(scope="module")
def expected(repo):
    with tightfit.load(repo / "BF16") as model:
        return model.generate("Hi", max_tokens=4, ignore_eos=True, seed=0).token_ids


@pytest.fixture
def hub(repo, tmp_path):
    hub = Hub(repo, tmp_path / "home")
    hub.lfs = True
    yield hub
    hub.close()


@pytest.mark.parametrize("ranges", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_only_the_named_type_is_downloaded_and_it_runs_again_offline(hub, expected, ranges):
    hub.ranges = ranges
    assert forked("run", "hf.co/org/tiny:bf16", *RUN, env=hub.env).json["token_ids"] == expected
    downloaded = sorted(path.name for path in hub.home.rglob("*.gguf"))
    assert downloaded == [f"Tiny-BF16-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
    hub.close()
    assert forked("run", "org/tiny:BF16", *RUN, env=hub.env).json["token_ids"] == expected


@pytest.mark.slow
def test_types_are_fetched_by_the_range_and_cached_apart(hub, expected):
    def cached():
        return {model["repo"] for model in forked("cache", "list", "--json", env=hub.env).json["models"]}

    assert forked("run", "org/tiny:f16", *RUN, "--disk", "12MB", env=hub.env).status == 0
    assert forked("run", "org/tiny:bf16", *RUN, "--disk", "12MB", env=hub.env).json["token_ids"] == expected
    offline = hub.env | {"HF_HUB_OFFLINE": "1"}  # which works only if the second type has evicted some of the first
    assert forked("run", "org/tiny:bf16", *RUN, "--disk", "12MB", env=offline).json["token_ids"] == expected
    assert cached() == {"org/tiny:F16", "org/tiny:BF16"} and not list(hub.home.rglob("*.gguf"))
    forked("cache", "clear", "hf.co/org/tiny:f16", env=hub.env)
    assert cached() == {"org/tiny:BF16"}
    forked("cache", "clear", "org/tiny", env=hub.env)
    assert not cached()


def test_a_repos_types_are_listed_from_a_few_headers(hub):
    listed = forked("run", "org/tiny", "Hi", "--memory", "9MB", env=hub.env)
    assert listed.status == 1 and "Name one, as in org/tiny:Q4_0. In a budget of 9MB:" in listed.err
    rows = re.findall(r"^  (\w+) +[\d.]+MB  needs (at least|about) \d+MB; fits whole in", listed.err, re.MULTILINE)
    assert [label for label, _ in rows] == ["Q4_0", "Q8_0", "F16", "BF16", "F32"]
    assert len(set(hub.resolves())) == 3 and hub.sent < 2_000_000
