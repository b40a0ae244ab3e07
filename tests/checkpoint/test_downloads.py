"""Downloads that are resumed and shared among connections, and outages that are waited out."""

import json
import logging
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import pytest
import tiny
from commands import TIGHTFIT, forked
from commands import tightfit as measured
from hub_server import FAULTS, Hub, disk_usage, sha256
from huggingface_hub.utils import httpx
from hypothesis import given
from hypothesis import strategies as st
from serving import serving, until

from tightfit import CheckpointError
from tightfit.checkpoint.remote import retry
from tightfit.checkpoint.remote.download import CONNECTIONS
from tightfit.checkpoint.remote.partial_file import PartialFile

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_cores")]

MB = 10**6
RUN = ("run", "org/tiny", "Hi", "--max-tokens", "4", "--ignore-eos", "--seed", "0", "--context", "64", "--json")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """About 40 MB in one shard."""
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_local_experts": 16}
    return tiny.save(tmp_path_factory.mktemp("download"), "mixtral", **shape)


@pytest.fixture(scope="module")
def size(folder):
    return (folder / "model.safetensors").stat().st_size


@pytest.fixture
def hub(folder, tmp_path):
    hub = Hub(shutil.copytree(folder, tmp_path / "repo"), tmp_path / "home")
    hub.lfs = True
    yield hub
    hub.close()


def unfinished(hub):
    return list(hub.home.rglob("*.incomplete"))


def assert_downloaded(hub, folder):
    """The shard is where huggingface_hub looks for it, and nothing else is left."""
    cache, original = hub.home / "hub", folder / "model.safetensors"
    path = huggingface_hub.try_to_load_from_cache("org/tiny", "model.safetensors", cache_dir=cache)
    assert sha256(Path(path)) == sha256(original)
    assert not unfinished(hub) and not huggingface_hub.scan_cache_dir(cache).warnings


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=lambda how: how.name)
def test_a_download_that_is_stopped_at_80_percent_is_resumed(hub, folder, size, how):
    def saved():
        return any(PartialFile(path, size).missing_bytes <= 0.25 * size for path in unfinished(hub))

    hub.hold_after = 0.8 * size
    with subprocess.Popen([*TIGHTFIT, *RUN], env=hub.env) as process:
        try:
            until(saved)
        finally:
            process.send_signal(how)
    hub.hold_after = None
    assert forked("plan", "org/tiny", "--json", env=hub.env).json["remote_bytes"] <= 0.25 * size
    assert forked(*RUN, env=hub.env).json["stats"]["bytes_fetched"] < 0.3 * size
    assert_downloaded(hub, folder)


def test_one_shard_comes_over_several_connections_inside_the_smallest_budget(hub, folder, size):
    memory = measured("plan", "org/tiny", "--context", 64, "--json", env=hub.env).json["minimum_bytes"]
    hub.rate = 50 * MB
    ran = measured(*RUN, "--memory", memory, env=hub.env)
    assert ran.json["stats"]["bytes_fetched"] == pytest.approx(size, rel=0.01) and ran.peak <= memory
    assert hub.most_senders >= CONNECTIONS / 2
    assert_downloaded(hub, folder)


def test_a_shard_of_more_than_50_gb(hub, tmp_path):
    """All but its ends count as downloaded already, and are a hole in the file."""
    shard, size = tmp_path / "repo/model.safetensors", 51 * 10**9
    with shard.open("r+b") as file:
        file.seek(size - 3)
        file.write(b"end")
    hub.lfs = False
    partial = PartialFile(hub.home / f"hub/models--org--tiny/blobs/{hub.oid(shard)}.tightfit.incomplete", size)
    partial.filled = [len(piece) for piece in partial.pieces]
    partial.filled[0] = 0
    partial.filled[-1] -= 1000
    partial.path.parent.mkdir(parents=True)
    partial.save()
    assert len(forked(*RUN, env=hub.env).json["token_ids"]) == 4
    (path,) = hub.home.rglob("model.safetensors")
    with path.open("rb") as file:
        file.seek(size - 3)
        assert file.read() == b"end"
    path.resolve().unlink(), shard.unlink()


def test_a_download_survives_every_fault(hub, folder):
    hub.fault_rate, hub.stall_seconds, hub.faulty_hub = 0.3, 0.1, False
    while set(hub.injected) != set(FAULTS):
        for path in hub.home.rglob("model.safetensors"):
            path.resolve().unlink(), path.unlink()
        assert forked(*RUN, env=hub.env).status == 0
    assert_downloaded(hub, folder)


def test_a_shard_that_does_not_match_its_hash_is_discarded(hub, folder, size, tmp_path):
    shard = tmp_path / "repo/model.safetensors"
    sha256(shard)
    with shard.open("r+b") as file:
        file.seek(size // 2)
        file.write(b"damage")
    assert "does not match its published SHA-256" in forked(*RUN, env=hub.env).refusal
    assert not unfinished(hub) and not list(hub.home.rglob("*.safetensors"))


def test_a_server_without_ranges_still_gives_the_whole_shard(hub, folder):
    hub.ranges = False
    assert forked(*RUN, env=hub.env).status == 0
    assert_downloaded(hub, folder)


def test_a_cache_without_symbolic_links_holds_the_shard_once(hub, folder, size):
    assert forked(*RUN, env=hub.env | {"HF_HUB_DISABLE_SYMLINKS": "1"}).status == 0
    assert_downloaded(hub, folder)
    assert disk_usage(hub.home) < 1.1 * size


def test_two_processes_download_a_shard_once_and_clear_what_the_library_left(hub, folder, size):
    blobs = hub.home / "hub/models--org--tiny/blobs"
    blobs.mkdir(parents=True)
    (blobs / f"{sha256(folder / 'model.safetensors')}.0a1b2c3d.incomplete").write_bytes(b"left by a killed process")
    processes = [subprocess.Popen([*TIGHTFIT, *RUN], env=hub.env, stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0] and hub.sent < 1.1 * size
    assert_downloaded(hub, folder)


def test_a_download_that_cannot_be_written_names_the_folder(hub):
    code = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10**6,) * 2); import tightfit.__main__"
    done = subprocess.run([sys.executable, "-c", code, *RUN], env=hub.env, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and f"to {hub.home}" in done.stderr
    assert "Set HF_HOME" in forked(*RUN, env=hub.env | {"HF_HOME": "/dev/null/home"}).refusal


@given(size=st.integers(1, 1 << 28), trailer=st.binary(min_size=1, max_size=70), data=st.data())
def test_a_partial_file_keeps_its_progress_and_distrusts_a_damaged_trailer(tmp_path_factory, size, trailer, data):
    path = tmp_path_factory.mktemp("partial") / "file"
    partial = PartialFile(path, size)
    assert partial.missing_bytes == size == sum(map(len, partial.pieces))
    partial.filled = [data.draw(st.integers(0, len(piece))) for piece in partial.pieces]
    partial.save()
    assert PartialFile(path, size).filled == partial.filled
    with path.open("ab") as file:
        file.write(trailer)
    assert PartialFile(path, size).missing_bytes == size
    partial.save()
    with path.open("r+b") as file:
        file.seek(size)
        file.write((2).to_bytes(4, "little"))  # a later version
    assert PartialFile(path, size).missing_bytes == size
    path.unlink()


class Clock:
    """Stands in for the `time` module, and passes time without waiting."""

    now = 1000.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += max(seconds, 1e-6)


def unavailable():
    response = httpx.Response(503, request=httpx.Request("GET", "http://127.0.0.1"))
    return huggingface_hub.errors.HfHubHTTPError("unavailable", response=response)


@pytest.mark.parametrize("error", [httpx.ConnectError("refused"), httpx.ReadTimeout("stalled"), unavailable()], ids=str)
def test_an_outage_is_waited_out_for_ten_minutes_and_announced(error, monkeypatch, caplog):
    monkeypatch.setattr(retry, "time", clock := Clock())
    policy = retry.RetryPolicy("org/tiny")
    policy.was_online = True

    def through_outage(seconds):
        end = clock.now + seconds

        def attempt():
            if clock.now < end:
                raise error
            return "answer"

        return policy(attempt)

    with caplog.at_level(logging.WARNING):
        assert through_outage(60) == "answer"
    assert 2 <= len(caplog.messages) <= 3 and "org/tiny waits for it, for up to 9 min" in caplog.messages[0]
    assert through_outage(595) == "answer"
    began = clock.now
    for _ in range(3):  # the reads that were queued behind the first do not wait again
        with pytest.raises(CheckpointError, match="The Hub"):
            through_outage(10_000)
    assert 600 <= clock.now - began < 610


@pytest.mark.parametrize("disk", [["--disk", "100MB"], []], ids=["by the range", "downloaded"])
def test_an_answer_goes_on_after_an_outage_and_says_so_meanwhile(hub, folder, disk):
    expected = forked("run", folder, *RUN[2:]).json["token_ids"]
    hub.hold_after = 5 * MB
    command = [*TIGHTFIT, *RUN, *disk]
    with subprocess.Popen(command, env=hub.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        until(lambda: hub.sent >= hub.hold_after)
        hub.fault_rate, hub.faults, hub.hold_after = 1, ["reset"], None
        notice = next(line for line in process.stderr if "fetched" not in line)
        hub.fault_rate = 0
        assert "The Hub cannot be reached. org/tiny waits for it" in notice
        assert json.loads(process.communicate()[0])["token_ids"] == expected


@pytest.mark.parametrize("pinned", [False, True], ids=["branch", "commit"])
def test_a_server_that_started_from_its_cache_waits_for_the_hub_and_can_be_stopped_meanwhile(hub, pinned, monkeypatch):
    assert forked(*RUN, "--disk", "100MB", env=hub.env).status == 0
    for name, value in hub.env.items():
        monkeypatch.setenv(name, value)
    revision = hub.branches["main"] if pinned else "main"
    with ThreadPoolExecutor() as pool, serving("org/tiny", "--disk", "100MB", "--revision", revision) as server:
        hub.close()
        answer = pool.submit(server.chat, "Words that need other experts: 0123456789", max_tokens=2)
        until(lambda: "waits for it" in server.log or answer.done())
        assert not answer.done() and server.http.get("/health").status_code == 200
        if pinned:
            server.process.terminate()
            until(lambda: "A second signal" in server.log)
            server.process.terminate()
            assert server.process.wait(30) == 0
        else:
            hub.listen()
            assert answer.result().choices


def test_a_machine_that_is_offline_from_the_start_is_refused_without_waiting(hub):
    assert forked(*RUN, "--disk", "100MB", env=hub.env).status == 0
    hub.close()
    assert "Go online" in forked("run", "org/tiny", "Other words: 0123456789", "--disk", "100MB", env=hub.env).refusal
