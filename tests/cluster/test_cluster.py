"""A model on Dask workers gives the bits that one process gives, whatever happens to them."""

import json
import os
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
import tiny
from clustering import ANSWER, MACHINES, PROMPT, outputs, site
from commands import forked
from commands import tightfit as command
from hub_server import Hub
from hypothesis import given
from hypothesis import strategies as st
from serving import PLAIN_COMPLETIONS, serving, until

import tightfit
from tightfit import TightfitError
from tightfit.cluster.dask_transport import head_address
from tightfit.cluster.messages import SequenceEdit
from tightfit.cluster.placement import parse_layers
from tightfit.cluster.token_history import TokenHistory
from tightfit.runtime.batch import Batch, Segment

pytestmark = pytest.mark.slow

BUDGETS = {"one": 200_000_000, "two": 170_000_000, "three": 400_000_000}


@pytest.fixture(scope="module")
def seven(tmp_path_factory):
    """Layers that neither two nor three workers divide."""
    return tiny.save(tmp_path_factory.mktemp("seven"), "granitemoe", num_hidden_layers=7)


@pytest.fixture
def here(tmp_path, monkeypatch):
    with site(tmp_path) as made:
        monkeypatch.setenv("TIGHTFIT_CLUSTER_SECRET", str(made.secret))
        yield made


def workers_of(head):
    return {each["name"]: each for each in forked("cluster", "status", head, "--json").json["workers"]}


@PLAIN_COMPLETIONS
def test_one_two_and_three_workers_give_the_same_bits_and_keep_their_budgets(here, seven, checkpoints, tmp_path):
    head, expected, daemons = here.head().address, outputs(seven), {}
    for (name, budget), machine in zip(BUDGETS.items(), MACHINES, strict=True):
        daemons[name] = here.join(head, name, budget, machine)
        assert daemons[name].address
        assert outputs(seven, cluster=head) == expected
        spans = sorted(tuple(map(int, each["layers"].split("-"))) for each in workers_of(head).values())
        assert [layer for first, last in spans for layer in range(first, last + 1)] == [*range(7)]

    for folder, options in (
        (checkpoints("qwen3_5_moe"), {}),
        (checkpoints("kimi_k25", "int4"), {}),
        (checkpoints("llama"), {"kv": "affine4"}),
        *((checkpoints(family), {}) for family in ("gemma4_text", "glm_moe_dsa", "qwen4_moe", "deepseek_v4")),
    ):
        assert outputs(folder, cluster=head, **options) == outputs(folder, **options)

    hybrid = checkpoints("qwen3_5_moe")
    for folder, draft in ((seven, "lookup"), (hybrid, hybrid)):
        assert outputs(folder, cluster=head, draft=draft) == outputs(folder)

    scoring = "eval", seven, "--text", tiny.LICENCE, "--chunks", 3, "--chunk-tokens", 96, "--json"
    assert forked(*scoring, "--cluster", head).json == forked(*scoring).json
    records = tmp_path / "records.jsonl"
    lines = ({"state": "Help! " * count, "questions": {"urgent": {"type": "noul"}}} for count in range(1, 30))
    records.write_text("\n".join(map(json.dumps, lines)))
    for name, flags in (("near", ()), ("far", ("--cluster", head))):
        assert forked("decide", seven, records, "--out", tmp_path / name, *flags).status == 0
    assert (tmp_path / "far").read_text() == (tmp_path / "near").read_text()

    with tightfit.load(seven) as model:
        texts = [model.generate("Hi " * count, **ANSWER).text for count in range(1, 60, 10)]
    with serving(seven, "--cluster", head, "--memory", "250MB") as server, ThreadPoolExecutor(6) as pool:
        asked = {"max_tokens": 24, "temperature": 1, "seed": 3, "extra_body": {"ignore_eos": True}}
        answers = pool.map(lambda count: server.complete("Hi " * count, **asked), range(1, 60, 10))
        assert [answer.choices[0].text for answer in answers] == texts
        assert server.peak() <= 250e6
    assert all(daemons[name].peak() <= budget for name, budget in BUDGETS.items())


def test_the_answer_goes_on_whoever_dies_freezes_or_joins(here, seven, monkeypatch):
    monkeypatch.setenv("TIGHTFIT_CLUSTER_TIMEOUT", "2")
    head, options = here.head().address, {**ANSWER, "max_tokens": 800}
    daemons = {name: here.join(head, name, before=machine) for name, machine in zip("abc", MACHINES, strict=True)}
    assert all(daemon.address for daemon in daemons.values())
    with tightfit.load(seven) as model:
        expected = iter(model.generate(PROMPT, **options).token_ids)

    def goes_on():
        assert [next(stream).id for _ in range(3)] == [next(expected) for _ in range(3)]
        return True

    with tightfit.load(seven, cluster=head) as model:
        stream = model.stream(PROMPT, **options)
        goes_on()
        daemons["b"].process.kill()  # the middle one
        goes_on()
        daemons["c"].process.send_signal(signal.SIGSTOP)  # the last
        goes_on()
        daemons["d"] = here.join(head, "d")
        assert daemons["d"].address
        until(lambda: goes_on() and not time.sleep(0.2) and "Running layers" in daemons["d"].log)
        daemons["a"].process.kill()  # the first
        goes_on()
        daemons["d"].process.kill()
        began = time.monotonic()
        with pytest.raises(TightfitError, match=r"Too few nodes are left to go on\. d cannot be reached"):
            list(stream)
        assert time.monotonic() - began < 60  # it does not hang


def test_a_worker_that_cannot_be_reached_is_named(here, seven, monkeypatch, caplog):
    head = here.head().address
    monkeypatch.setenv("TIGHTFIT_CLUSTER_TIMEOUT", "2")
    with socket.socket() as closed:
        closed.bind(("127.0.0.2", 0))
        outer = f"127.0.0.2:{closed.getsockname()[1]}"
        assert here.join(head, "hidden", flags=["--advertise", outer]).address == f"tls://{outer}"
        named = f"hidden cannot be reached. Its address is tls://{outer}. .* --advertise"
        with pytest.raises(TightfitError, match=named):
            tightfit.load(seven, cluster=head)
        assert here.join(head, "open").address
        caplog.clear()
        with tightfit.load(seven, cluster=head) as model:
            assert model.logits(PROMPT).tobytes() == tiny.logits(seven, PROMPT).tobytes()
    assert len(re.findall(named, caplog.text)) == 1


def test_a_worker_behind_nat_is_reached_at_its_advertised_address(here, seven):
    def pipe(source, sink):
        with suppress(OSError), sink:
            while data := source.recv(1 << 16):
                sink.sendall(data)

    def forward():
        with suppress(OSError):
            while True:
                ends = router.accept()[0], socket.create_connection(("127.0.0.1", port))
                forwarded.append(ends)
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=pipe, args=pair, daemon=True).start()

    head, forwarded = here.head().address, []
    with socket.create_server(("127.0.0.2", 0)) as router:
        port = router.getsockname()[1]  # the worker listens on the same port, of its own address
        threading.Thread(target=forward, daemon=True).start()
        assert here.join(head, "a", flags=["--advertise", f"127.0.0.2:{port}"]).address
        with tightfit.load(seven, cluster=head) as model:
            assert model.logits(PROMPT).tobytes() == tiny.logits(seven, PROMPT).tobytes()
        router.shutdown(socket.SHUT_RDWR)
    assert forwarded
    assert "--advertise takes" in forked("cluster", "join", head, "--advertise", "a:b").refusal


def test_a_cluster_on_ipv6(here, seven):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6 on loopback")
    head = here.head("--host", "::1").address
    workers = [here.join(head, "a"), here.join(head, "b", flags=["--host", "[::1]", "--advertise", "::1"])]
    assert all(worker.address.startswith("tls://[::1]:") and "Warning" not in worker.log for worker in workers)
    with tightfit.load(seven, cluster=head) as model:
        assert model.logits(PROMPT).tobytes() == tiny.logits(seven, PROMPT).tobytes()
    assert workers_of(head).keys() == {"a", "b"}


@given(st.ip_addresses(), st.integers(1, 65535))
def test_an_address_is_read_in_each_spelling(ip, port):
    host = f"[{ip}]" if ip.version == 6 else str(ip)
    assert head_address(str(ip)) == head_address(f" {host} ") == f"tls://{host}:8786"
    assert head_address(f"{host}:{port}") == head_address(f"tls://{host}:{port}/") == f"tls://{host}:{port}"


def test_nothing_answers_without_the_secret(here, seven, tmp_path_factory):
    head = here.head("--host", "127.0.0.2")
    worker = here.join(head.address, "a")
    with site(tmp_path_factory.mktemp("strangers")) as strangers:
        for arguments in (("cluster", "join", head.address), ("run", seven, "Hi", "--cluster", head.address)):
            assert "another secret" in forked(*arguments, env=strangers.env).refusal
    anonymous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    anonymous.check_hostname, anonymous.verify_mode = False, ssl.CERT_NONE
    for daemon in (head, worker):
        host, port = daemon.address.removeprefix("tls://").split(":")
        with anonymous.wrap_socket(socket.create_connection((host, port), 20)) as link, suppress(OSError):
            assert link.recv(1) == b""  # a member would be greeted
        listening = {each.laddr for each in psutil.Process(daemon.process.pid).net_connections() if not each.raddr}
        assert {each.ip for each in listening - {(host, int(port))}} <= {"127.0.0.1"}
    assert here.secret.stat().st_mode & 0o077 == 0
    assert "already" in forked("cluster", "init").refusal
    joining = "cluster", "join", head.address, "--name", "a", "--memory"
    assert "a worker called a already" in forked(*joining, "200MB").refusal
    assert "for an idle worker" in forked(*joining, "20MB").refusal


def test_a_worker_fetches_only_its_share_and_keeps_the_smallest_budget(tmp_path):
    folder = tiny.save(tmp_path / "model", "llama", hidden_size=768, intermediate_size=3072, num_hidden_layers=5)
    hub = Hub(folder, tmp_path / "home")
    asked = "Hi", "--max-tokens", 4, "--temperature", 0, "--context", 512, "--json"
    try:
        refusal = forked("run", "org/tiny", *asked, "--cluster", "local:2x20MB", env=hub.env).refusal
        budget = int(refusal.partition("--memory ")[2].partition("MB")[0]) * 10**6
        with site(tmp_path, hub.env) as there:
            head, daemons = there.head().address, []
            for name in "ab":
                there.env["HF_HOME"] = str(tmp_path / name)
                daemons.append(there.join(head, name, budget))
            assert all(daemon.address for daemon in daemons)
            there.env["HF_HOME"] = str(tmp_path / "client")
            on_cluster = "run", "org/tiny", *asked, "--cluster", head
            refusal = command(*on_cluster, "--memory", "150MB", env=there.env).refusal
            client_budget = int(refusal.partition("--memory ")[2].partition("MB")[0]) * 10**6
            ran = command(*on_cluster, "--memory", client_budget, env=there.env)
            assert ran.json["token_ids"] == forked("run", folder, *asked).json["token_ids"]
            assert ran.peak <= client_budget < 200e6 and all(daemon.peak() <= budget for daemon in daemons)
            workers = forked("cluster", "status", head, "--json", env=there.env).json["workers"]
    finally:
        hub.close()
    size = (folder / "model.safetensors").stat().st_size
    for worker in workers:
        first, last = map(int, worker["layers"].split("-"))
        assert 0.9 < worker["bytes_fetched"] / (size * (last + 1 - first) / 5) <= 1.1
    assert hub.sent <= 1.1 * size


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2")
def test_across_network_namespaces(here, seven):
    spaces = [f"tightfit-{os.getpid()}-{side}" for side in "ab"]
    if any(subprocess.run(["ip", "netns", "add", space]).returncode for space in spaces):
        pytest.skip("needs network namespaces")
    inside = [["ip", "netns", "exec", space] for space in spaces]
    try:
        pair = ["link", "add", "end", "type", "veth", "peer", "end", "netns", spaces[1]]
        if subprocess.run(["ip", "-n", spaces[0], *pair]).returncode:
            pytest.skip("needs virtual links")
        for number, space in enumerate(spaces, 1):
            for step in (f"addr add 10.99.0.{number}/24 dev end", "link set end up", "link set lo up"):
                subprocess.run(["ip", "-n", space, *step.split()], check=True)
        head = here.head("--host", "10.99.0.1", before=inside[0]).address
        workers = [here.join(head, name, before=before) for name, before in zip("ab", inside, strict=True)]
        assert [worker.address.split(":")[1] for worker in workers] == ["//10.99.0.1", "//10.99.0.2"]
        code = f"import sys, tightfit; m = tightfit.load('{seven}', cluster='{head}'); "
        code += f"sys.stdout.buffer.write(m.logits({PROMPT}).tobytes())"
        done = subprocess.run([*inside[1], sys.executable, "-c", code], capture_output=True)
        assert done.stdout == tiny.logits(seven, PROMPT).tobytes(), done.stderr
    finally:
        for space in spaces:
            subprocess.run(["ip", "netns", "delete", space])


@pytest.mark.parametrize(
    ("address", "cause"),
    [("127.0.0.1:{port}", "127.0.0.1:{port} cannot be reached"), ("tcp://a", "not a head's"), ("local:0", "workers")],
)
def test_a_bad_address_is_named(here, seven, monkeypatch, address, cause):
    monkeypatch.setenv("TIGHTFIT_CLUSTER_TIMEOUT", "1")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
        with pytest.raises(TightfitError, match=cause.format(port=port)):
            tightfit.load(seven, cluster=address.format(port=port))


def test_on_paper_larger_budgets_get_more_layers_if_weights_must_stream(tmp_path):
    folder = tiny.save(tmp_path, "llama", hidden_size=768, intermediate_size=2048, num_hidden_layers=12)
    found = forked("plan", folder, "--workers", "2x185MB,260MB", "--context", 64, "--json").json
    counts = [len(parse_layers(worker["layers"])) for worker in found["workers"]]
    assert sum(counts) == 12 and counts[2] > max(counts[:2])
    assert all(worker["peak_bytes"] <= worker["budget_bytes"] for worker in found["workers"])
    assert found["pipelined_tokens_per_s"] > found["tokens_per_s"]
    assert not forked("plan", folder, "--workers", "2x100MB", "--json").json["fits"]


STEPS = st.tuples(st.sampled_from(["add", "fork", "truncate", "free"]), st.integers(0, 3), st.integers(0, 9))


@given(st.lists(STEPS, max_size=30), st.integers(1, 7))
def test_a_replay_makes_the_same_sequences(steps, chunk):
    history, again = TokenHistory(), TokenHistory()
    for kind, sequence, number in steps:
        length = len(history._sequences[sequence].tagged_ids) if sequence in history._sequences else 0
        if kind == "add":
            history.add(Batch([Segment(sequence, length, number + 1)], [number > 5] * (number + 1), [2] * (number + 1)))
        else:
            history.edit([SequenceEdit(kind, sequence, number)])
    for edits, batch in history.replay(chunk):
        again.edit(edits)
        if batch:
            assert len(batch.decode) <= chunk
            again.add(batch)
    assert again._sequences == history._sequences
