"""`--disk`: running from the Hub by the range, against a Hub on loopback."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from itertools import pairwise

import pytest
import tiny
from commands import TIGHTFIT
from commands import forked as command
from commands import tightfit as measured
from hub_server import FAULTS, TOKEN, Hub, disk_usage, watching

import tightfit

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_cores")]

PROMPT, TOKENS, MB = "Hello", 6, 10**6
OPTIONS = {"max_tokens": TOKENS, "ignore_eos": True, "seed": 0}
RUN = (PROMPT, "--raw", "--max-tokens", TOKENS, "--ignore-eos", "--seed", 0, "--context", 64, "--json")
SHAPE = {"hidden_size": 256, "intermediate_size": 512, "num_local_experts": 16, "vocab_size": 4000}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """43 MB in five shards. An expert has 0.8 MB, and the always-used weights 3.3 MB."""
    return tiny.save(tmp_path_factory.mktemp("remote"), "mixtral", shard_size="10MB", **SHAPE)


@pytest.fixture(scope="module")
def expected(folder):
    with tightfit.load(folder, context=64) as model:
        return model.generate(PROMPT, **OPTIONS).token_ids


@pytest.fixture
def hub(folder, tmp_path):
    hub = Hub(folder, tmp_path / "home")
    yield hub
    hub.close()


def run(hub, *options, disk="100MB", repo="org/tiny", **env):
    return command("run", repo, *RUN, "--disk", disk, *options, env=hub.env | env)


def script(hub, code):
    code = f"import json, tightfit\nPROMPT, OPTIONS = {PROMPT!r}, {OPTIONS!r}\n{code}"
    done = subprocess.run([sys.executable, "-c", code], env=hub.env, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def entries(hub):
    return sorted((hub.home / "assets/tightfit/entries").iterdir())


@pytest.mark.parametrize("redirects", [True, False])
@pytest.mark.threads
def test_both_caps_hold_at_their_smallest_and_the_tokens_are_the_folders(hub, expected, redirects):
    hub.redirects = redirects
    assert "smallest that works is --disk 6MB" in run(hub, disk="5MB").refusal
    memory = measured("plan", "org/tiny", "--disk", "6MB", "--context", 64, "--json", env=hub.env).json["minimum_bytes"]
    with watching(hub.home) as sizes:
        ran = measured("run", "org/tiny", *RUN, "--disk", "6MB", "--memory", memory, env=hub.env)
    assert ran.json["token_ids"] == expected and ran.peak <= memory and 4 * MB < max(sizes) <= 6 * MB


def test_gptq_by_the_range_reads_the_source_twice(hub, folder, quantize, tmp_path):
    """Once to run it beside the output, and once to quantize it."""
    quantize(folder, tmp_path / "local", calibration=tiny.LICENCE, calibration_tokens=256)
    options = "--calibration", tiny.LICENCE, "--calibration-tokens", 256, "--disk", "8MB"
    with watching(hub.home) as sizes:
        assert command("quantize", "org/tiny", tmp_path / "out", *options, env=hub.env).status == 0
    fetched, local = tiny.contents(tmp_path / "out"), tiny.contents(tmp_path / "local")
    assert b'base_model: "org/tiny"' in fetched.pop("README.md")  # which a folder's model card cannot say
    del local["README.md"]
    assert fetched == local
    assert max(sizes) <= 8 * MB and hub.sent < 2.1 * 43 * MB


def test_a_token_fetches_what_it_uses_and_what_plan_says(hub, folder):
    planned = command("plan", "org/tiny", "--disk", "20MB", "--memory", "1GB", "--json", env=hub.env).json
    options = ("--raw", "--max-tokens", 1, "--disk", "20MB", "--memory", "1GB", "--json")
    before, fetched = (
        hub.sent,
        command("run", "org/tiny", "x", *options, env=hub.env).json["stats"]["bytes_fetched"],
    )
    assert fetched == hub.sent - before < 0.25 * planned["weight_bytes"]
    assert fetched == pytest.approx(planned["cold_fetch_bytes_per_token"], rel=0.2)
    assert planned["warm_fetch_bytes_per_token"] == 0  # since memory holds every expert
    least = planned["minimum_bytes"]
    tight = command("plan", "org/tiny", "--disk", "20MB", "--memory", least, "--json", env=hub.env).json
    assert tight["warm_fetch_bytes_per_token"] == pytest.approx(6 * 786_432 * (1 - 15.6 / 37.7), rel=0.05)


def test_a_repeated_run_fetches_nothing_at_any_budget_and_works_offline(hub, expected):
    assert run(hub).json["stats"]["bytes_fetched"] > 10 * MB
    least = command("plan", "org/tiny", "--disk", "1GB", "--context", 64, "--json", env=hub.env).json["minimum_bytes"]
    hub.calls.clear()
    again = run(hub, "--memory", least).json
    assert (again["token_ids"], again["stats"]["bytes_fetched"]) == (expected, 0)
    assert all(call.path.startswith("/api/") for call in hub.calls)
    hub.calls.clear()
    assert run(hub, disk="6MB", HF_HUB_OFFLINE="1").json["token_ids"] == expected
    other = command("run", "org/tiny", "Another prompt", "--disk", "100MB", env=hub.env | {"HF_HUB_OFFLINE": "1"})
    assert "not on this machine, and HF_HUB_OFFLINE is set. Unset it" in other.refusal and not hub.calls


def test_one_resolve_a_shard_and_the_token_stays_with_the_hub(hub, expected):
    assert run(hub, repo="org/private", HF_TOKEN=TOKEN).json["token_ids"] == expected
    assert list(Counter(hub.resolves()).values()) == [1] * 5
    assert {(call.at_hub, call.authorization) for call in hub.calls} == {(True, f"Bearer {TOKEN}"), (False, None)}


@pytest.mark.threads
def test_links_that_expire_are_resolved_again_once(hub, expected):
    hub.link_seconds, hub.delay = 0.4, 0.05
    assert run(hub).json["token_ids"] == expected
    calls = [call for call in hub.calls if call.path in hub.resolves()]
    for shard in set(hub.resolves()):
        times = [call.time for call in calls if call.path == shard]
        assert all(later - earlier > 0.4 for earlier, later in pairwise(times))
    assert len(calls) > 5


@pytest.mark.threads
def test_a_rate_limit_is_obeyed(hub, expected):
    hub.redirects, hub.limit = False, 40
    assert run(hub).json["token_ids"] == expected
    assert 0 < hub.injected.count("limit") < 60


def test_one_request_in_ten_fails(hub, expected):
    hub.fault_rate, hub.stall_seconds = 0.1, 1.5
    timeouts = {"HF_HUB_DOWNLOAD_TIMEOUT": "1", "HF_HUB_ETAG_TIMEOUT": "1"}
    while set(hub.injected) != set(FAULTS):
        shutil.rmtree(hub.home, ignore_errors=True)
        assert run(hub, disk="8MB", **timeouts).json["token_ids"] == expected


def test_a_server_without_ranges(hub):
    run(hub, repo="org/private", HF_TOKEN=TOKEN)
    hub.ranges, hub.rate, before = False, 100 * MB, entries(hub)
    for disk in ("100MB", "6MB"):
        assert "does not serve byte ranges, which --disk needs. Run without --disk" in run(hub, disk=disk).refusal
    assert set(before) <= set(entries(hub))


def test_a_pause_until_a_date_is_obeyed(hub):
    hub.fault_rate, hub.faults, hub.retry_after = 1, ["429"], formatdate(time.time() + 3000, usegmt=True)
    assert "429 Too Many Requests" in run(hub).refusal and len(hub.calls) == 1  # it is too long to wait for


def test_what_is_not_the_hub(hub):
    hub.fault_rate, hub.faults = 1, ["portal"]
    endpoints = [hub.address, hub.address.removeprefix("http://"), "http://127.0.0.1:abc"]
    for env in [*({"HF_ENDPOINT": endpoint} for endpoint in endpoints), {"HF_TOKEN": "é"}]:
        assert "HF_ENDPOINT" in run(hub, **env).refusal


@pytest.mark.threads
def test_a_branch_that_moves_changes_nothing_until_the_next_run(hub, expected, tmp_path):
    other = tiny.save(tmp_path / "other", "mixtral", shard_size="10MB", **SHAPE | {"num_hidden_layers": 2})
    old, hub.delay = hub.branches["main"], 0.02
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, hub)
        while not hub.resolves() and not running.done():
            time.sleep(0.01)
        new = hub.push(other)
    assert running.result().json["token_ids"] == expected
    assert run(hub).json["token_ids"] == command("run", other, *RUN).json["token_ids"] != expected
    assert run(hub, "--revision", old).json["stats"]["bytes_fetched"] == 0
    assert [each["commit"] for each in command("cache", "list", "--json", env=hub.env).json["models"]] == [old, new]


def test_shards_in_the_hubs_own_cache_are_used_where_they_lie(hub, expected, folder):
    here = sorted(path.name for path in folder.glob("*.safetensors"))[1:]
    script(hub, f"import huggingface_hub\nfor name in {here}: huggingface_hub.hf_hub_download('org/tiny', name)")
    hub.calls.clear()
    assert run(hub).json["token_ids"] == expected
    assert [call.path.rpartition("/")[2] for call in hub.calls if "/resolve/" in call.path].count(here[0]) == 0
    assert len(hub.resolves()) == 1


def test_a_download_still_counts_after_a_commit_that_left_its_shards_alone(hub, expected, folder, tmp_path):
    command("run", "org/tiny", *RUN, env=hub.env)
    hub.push(shutil.copytree(folder, tmp_path / "next", copy_function=os.symlink))
    hub.calls.clear()
    answer = run(hub).json
    assert (answer["token_ids"], answer["stats"]["bytes_fetched"], hub.resolves()) == (expected, 0, [])


def test_damaged_entries_are_fetched_again(hub, expected):
    first = run(hub).json["stats"]["bytes_fetched"]
    paths = entries(hub)
    flipped, cut, gone, swapped = paths[::4], paths[1::4], paths[2::8], paths[3::4]
    for path in flipped:
        path.write_bytes(bytes([path.read_bytes()[0] ^ 1]) + path.read_bytes()[1:])
    for path in cut:
        path.write_bytes(path.read_bytes()[:-5000])
    for path in gone:
        path.unlink()
    for path, data in zip(swapped, [path.read_bytes() for path in reversed(swapped)], strict=True):
        path.write_bytes(data)
    again = run(hub).json
    assert again["token_ids"] == expected and first / 2 < again["stats"]["bytes_fetched"] < first
    (hub.home / "assets/tightfit/index.sqlite").write_bytes(b"garbage" * 1000)
    assert run(hub).json["token_ids"] == expected and run(hub).json["stats"]["bytes_fetched"] == 0


KILL_AND_RUN = """
import os, random, signal, sys, time
import huggingface_hub._snapshot_download, tokenizers, tightfit.api, tightfit.checkpoint.hub  # once, for all children

def answer():
    with tightfit.load("org/tiny", disk="10MB", context=64) as model:
        return model.generate("H", **OPTIONS | {"max_tokens": 3}).token_ids

def in_child(work):
    if not (child := os.fork()):
        work()
        os._exit(0)
    return child

moments, seconds = random.Random(0), 0.3
for _ in range(50):
    child = in_child(lambda: list(iter(answer, None)))
    time.sleep(moments.uniform(0, seconds))
    os.kill(child, signal.SIGKILL)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    start = time.monotonic()
    os.waitpid(in_child(lambda: print(answer(), flush=True)), 0)
    seconds = time.monotonic() - start
"""


def test_the_run_after_a_kill_at_any_moment_is_right(hub, folder):
    with tightfit.load(folder, context=64) as model:
        expected = model.generate("H", **OPTIONS | {"max_tokens": 3}).token_ids
    with watching(hub.home, 0.02) as sizes:
        assert script(hub, KILL_AND_RUN) == [expected] * 50
    assert max(sizes) <= 10 * MB < hub.sent / 25  # so the runs did go on fetching and evicting


@pytest.mark.threads
def test_processes_share_a_cache_even_while_it_is_cleared(hub, expected):
    code = "for _ in range(4):\n print(tightfit.load('org/tiny', disk='12MB').generate(PROMPT, **OPTIONS).token_ids)"
    with watching(hub.home) as sizes, ThreadPoolExecutor() as pool:
        runs = [pool.submit(script, hub, code) for _ in range(2)]
        while not all(each.done() for each in runs):
            assert command("cache", "clear", env=hub.env).status == 0
    assert [each.result() for each in runs] == [[expected] * 4] * 2 and max(sizes) <= 12 * MB


def test_a_failed_write_names_the_remedy_and_harms_nothing(hub, expected):
    code = """
import resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 19, 1 << 19))
try:
    tightfit.load("org/tiny", disk="100MB").generate(PROMPT, **OPTIONS)
except tightfit.TightfitError as error:
    print(json.dumps(str(error)))
"""
    assert "If the disk is full, make room or use a smaller --disk" in script(hub, code)[0]
    assert run(hub).json["token_ids"] == expected


@pytest.mark.parametrize("stalled", ["config.json", "00002-of-00005.safetensors", "weights"])
def test_ctrl_c_does_not_wait_for_a_stalled_request(hub, stalled):
    if stalled == "weights":
        command("plan", "org/tiny", "--disk", "100MB", env=hub.env)
        hub.calls, stalled = [], ".safetensors"
    hub.stalled, arguments = stalled, [*TIGHTFIT, "run", "org/tiny", "Hi", "--disk", "100MB"]
    timeouts = {"HF_HUB_DOWNLOAD_TIMEOUT": "100", "HF_HUB_ETAG_TIMEOUT": "100"}
    with subprocess.Popen(arguments, env=hub.env | timeouts) as process:
        while process.poll() is None and not any(call.path.endswith(stalled) for call in hub.calls):
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130


def test_a_terminal_sees_the_fetching_and_no_bars_for_small_files(hub):
    hub.rate, (ours, theirs) = 10 * MB, pty.openpty()
    arguments = [*TIGHTFIT, "run", "org/tiny", *map(str, RUN), "--disk", "100MB"]
    subprocess.run(arguments, env=hub.env, stdout=subprocess.DEVNULL, stderr=theirs, check=True)
    shown = re.sub(r"\x1b(\[[?\d]*\w|\d)", "", os.read(ours, 10_000).decode())
    os.close(ours), os.close(theirs)
    assert (
        re.fullmatch(r"( \[(prompt [^]|]+( \| )?)?(fetched [\d.]+.?B, at [\d.]+.?B/s)?])+", shown)
        and "fetched" in shown
    )


def test_list_and_clear(hub):
    def cache(*arguments):
        return command("cache", *arguments, env=hub.env)

    assert "is empty" in cache("list").out and cache("clear").out == "Freed 0B.\n"
    run(hub), run(hub, repo="org/private", HF_TOKEN=TOKEN)
    listed = cache("list", "--json").json
    assert [each["repo"] for each in listed["models"]] == ["org/private", "org/tiny"]
    assert listed["bytes"] == pytest.approx(disk_usage(listed["folder"]), rel=0.02)
    assert listed["models"][0]["always_used_bytes"] == pytest.approx(3.3 * MB, rel=0.4)
    command("plan", "org/tiny", "--disk", "6MB", env=hub.env), run(hub, "--memory", "9MB", disk="6MB")
    assert cache("list", "--json").json["bytes"] == listed["bytes"]  # neither of those evicts
    assert "nothing of org/typo" in cache("clear", "org/typo").refusal
    assert "MB" in cache("clear", "ORG/private").out and "org/private" not in cache("list").out
    assert "org/tiny" in cache("list").out and "MB" in cache("clear").out and disk_usage(listed["folder"]) < 10_000
