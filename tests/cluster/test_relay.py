"""A chain of `tightfit stage` nodes."""

import pickle
import re
import select
import shutil
import signal
import socket
import threading

import httpx2
import numpy as np
import pytest
import tiny
import torch
from clustering import ANSWER, MACHINES, PROMPT, outputs, site
from commands import forked

import tightfit
from tightfit import BudgetError, TightfitError
from tightfit.cluster.messages import DescribeAction, NodeRequest, NodeResponse, decode, encode

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("five"), "llama", num_hidden_layers=5)


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.setenv("TIGHTFIT_API_KEY", "key")
    with site(tmp_path) as made:
        yield made


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


def chain(here, *nodes, last=()):
    """Of (model, layers)."""
    ports, daemons = free_ports(len(nodes)), []
    for number, (model, layers) in enumerate(nodes):
        following = [*ports, *(ports[each] for each in last)][number + 1 : number + 2]
        flags = [flag for port in following for flag in ("--next", f"http://127.0.0.1:{port}")]
        flags += "--id", f"node-{number}", "--context", 64
        daemons.append(here.stage(model, layers, *flags, port=ports[number], before=MACHINES[number]))
    assert all(daemon.address for daemon in daemons)
    return daemons


def post(node, path="/process", **options):
    return httpx2.post(node.address + path, headers={"Authorization": "Bearer key"}, trust_env=False, **options)


def states(values, first=0, last=4, **changes):
    shape = {"batch_size": len(values), "seq_len": len(values[0]), "layer_start": first, "layer_end": last}
    return {"hidden_states": np.ravel(values).tolist(), **shape, **changes}


@pytest.mark.usefixtures("float32_activations")
def test_a_chain_gives_the_same_bits_and_speaks_json(here, model):
    first, middle, last = nodes = chain(here, (model, "0-1"), (model, "2"), (model, "3-4"))
    assert outputs(model, cluster=first.address) == outputs(model)

    about = httpx2.get(last.address, headers={"Authorization": "Bearer key"}, trust_env=False).json()
    assert (about["space_id"], about["layers"]) == ("node-2", "3-4")
    assert httpx2.get(f"{last.address}/health", trust_env=False).json()["status"] == "healthy"
    oracle = tiny.oracle(model)
    oracle.model.norm = torch.nn.Identity()
    with torch.no_grad():
        hidden = oracle(torch.tensor([PROMPT[:20], PROMPT[20:40]]), output_hidden_states=True).hidden_states
    for end, layers in ((0, [0]), (1, [0, 1, 2, 3, 4]), (9, [0, 1, 2, 3, 4])):
        answer = post(first, json=states(hidden[0].numpy(), last=end, next_url="http://127.0.0.1:1")).json()
        assert (answer["layers_processed"], answer["batch_size"], answer["seq_len"]) == (layers, 2, 20)
        assert np.allclose(answer["hidden_states"], hidden[len(layers)].ravel(), atol=0.05)

    zeros = np.zeros((1, 2, 96))
    for options, status, cause in (
        ({"json": states(zeros, first=2)}, 400, "has the layers 0-1"),
        ({"json": states(zeros[..., :95])}, 400, "190 numbers"),
        ({"json": states(zeros + 1e300)}, 400, "NaN or an infinity"),
        ({"json": states(np.zeros((1, 65, 96)))}, 413, "--context"),
        ({"content": b'{"hidden_states": [NaN'}, 400, "JSON"),
        ({"content": b" " * 10**6}, 413, "limit"),
        ({"content": bytes(10**7), "path": "/v1/relay"}, 413, "limit"),
    ):
        response = post(first, **options)
        assert response.status_code == status and "node-0" in response.text and cause in response.text, response.text
    for call, cause in (
        (pickle.dumps(zeros), "not safetensors"),
        (encode(NodeRequest(client="c", build="0.0.1", action=DescribeAction())), "its caller 0.0.1"),
    ):
        assert cause in decode(post(first, "/v1/relay", content=call).content, NodeResponse)[0].error
    for path in ("/process", "/v1/relay"):
        assert httpx2.post(first.address + path, trust_env=False).status_code == 401
    assert all(node.peak() <= 300e6 for node in nodes)

    last.process.kill()
    response = post(first, json=states(zeros))
    assert response.status_code == 502 and last.address in response.text and "hidden_states" not in response.text
    assert middle.process.poll() is None


def test_a_proxy_never_sees_calls_to_this_machine(here, model, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        variables = {name: f"http://127.0.0.1:{proxy.getsockname()[1]}" for name in ("http_proxy", "all_proxy")}
        for name, value in (variables | {"no_proxy": ""}).items():
            for spelling in (name, name.upper()):
                monkeypatch.setenv(spelling, value)
                here.env[spelling] = value
        first, _ = chain(here, (model, "0-1"), (model, "2-4"))
        with tightfit.load(model, cluster=first.address.replace("127.0.0.1", "localhost")) as loaded:
            assert loaded.logits(PROMPT).tobytes() == tiny.logits(model, PROMPT).tobytes()
        assert not select.select([proxy], [], [], 0)[0]

        monkeypatch.setenv("TIGHTFIT_CLUSTER_TIMEOUT", "0.5")
        with pytest.raises(TightfitError, match="has not answered"):
            tightfit.load(model, cluster="http://node.invalid:7860")
        with proxy.accept()[0] as asked:
            assert b" http://node.invalid:7860/" in asked.recv(4096)


def test_the_answer_goes_on_when_a_node_comes_back(here, model, monkeypatch):
    first, last = chain(here, (model, "0-2"), (model, "3-4"))
    with tightfit.load(model) as alone:
        expected = alone.generate(PROMPT, **ANSWER).token_ids
    monkeypatch.setenv("TIGHTFIT_CLUSTER_TIMEOUT", "30")
    with tightfit.load(model, cluster=first.address) as split:
        stream = split.stream(PROMPT, **ANSWER)
        next(stream)
        last.process.send_signal(signal.SIGSTOP)
        threading.Timer(0.3, last.process.send_signal, [signal.SIGCONT]).start()
        next(stream)
        last.process.kill()
        last.process.wait()
        here.stage(model, "3-4", port=last.address.rpartition(":")[2])
        assert stream.completion().token_ids == expected


def test_the_stated_budgets_work_and_other_kernels_are_noted(here, model, caplog):
    def remedies(refusal):
        return [each.split() for each in re.findall(r"--memory \d+MB --context \d+", str(refusal))]

    def started(first_flags, last_flags):
        ports = free_ports(2)
        first = here.stage(model, "0-3", *first_flags, "--next", f"http://127.0.0.1:{ports[1]}", port=ports[0])
        last = here.stage(model, "4", *last_flags, port=ports[1], before=("env", "TIGHTFIT_ISA=portable"))
        assert last.address
        return first.address

    def least(layers):
        refusal = forked("stage", model, "--layers", layers, "--memory", "20MB", "--threads", 1, "--port", 0).refusal
        return re.search(r"--memory \d+MB", refusal)[0].split()

    demanding = {"kv_limit": 1024, "context": 100_000}
    with pytest.raises(BudgetError) as refusal:
        tightfit.load(model, cluster=started(least("0-3"), least("4")), **demanding)
    with tightfit.load(model, cluster=started(*remedies(refusal.value)), **demanding):
        assert "kernels differ" in caplog.text


@pytest.mark.parametrize(
    ("layers", "cause"),
    [("3-4", "a gap: node-1 has layers 3-4"), ("1-4", "an overlap: node-1"), ("2-3", "no node has layers 4-4")],
)
def test_layers_that_do_not_meet_are_named(here, model, layers, cause):
    first, _ = chain(here, (model, "0-1"), (model, layers))
    with pytest.raises(TightfitError, match=cause):
        tightfit.load(model, cluster=first.address)


def test_a_loop_other_weights_and_a_wrong_key_are_named(here, model, tmp_path, monkeypatch):
    other = shutil.copytree(model, tmp_path / "other")
    with (other / "model.safetensors").open("r+b") as file:
        file.seek(-200_000, 2)
        file.write(bytes(200_000))
    (looped,), (_, changed) = chain(here, (model, "0-4"), last=[0]), chain(here, (model, "0-1"), (other, "2-4"))
    for node, cause in ((looped, "node-0: the chain has a loop"), (changed, "node-1: .* other weights")):
        with pytest.raises(TightfitError, match=cause):
            tightfit.load(model, cluster=node.address)
    monkeypatch.setenv("TIGHTFIT_API_KEY", "wrong")
    with pytest.raises(TightfitError, match="TIGHTFIT_API_KEY"):
        tightfit.load(model, cluster=changed.address)
    assert "0-4" in forked("stage", model, "--layers", "4-5", "--port", 0).refusal
