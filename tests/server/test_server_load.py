"""A server under load: its places, its memory, and its end."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx2
import openai
import pytest
import tiny
from serving import PLAIN_COMPLETIONS, serving, smallest_budget, until

from tightfit.engine.request_memory import estimate_parsing_bytes, max_parsing_bytes, max_request_bytes

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_cores"), PLAIN_COMPLETIONS]

CHAT = "/v1/chat/completions"
ENDLESS = {"max_tokens": 100_000, "extra_body": {"ignore_eos": True}}


# 75 MB of experts fill all that is not borrowed, and a context's 48 MB of KV cache must spill to make way for loans.
CROWDED = {"num_hidden_layers": 2, "hidden_size": 32, "num_local_experts": 64, "intermediate_size": 3072}
CROWDED |= {"num_attention_heads": 24, "num_key_value_heads": 24, "head_dim": 256}
LETTERS = {"type": "json_schema", "json_schema": {"schema": {"type": "string", "minLength": 99}}}


@pytest.mark.parametrize("family", ["mixtral", "qwen3_5_text"])
def test_conversations_of_mixed_lengths_keep_the_budget_and_leak_nothing(checkpoints, tmp_path, family):
    """A third are cut off. Some follow a schema or have a large body, and take the memory that the KV cache had."""
    spills = family == "mixtral"
    folder = tiny.save(tmp_path, family, **CROWDED) if spills else checkpoints(family)
    flags = "--context", 1024, "--queue", 16, "--threads", 1
    budget = smallest_budget(folder, *flags) + (2 if spills else 8) * 10**6
    spilled_bytes = set()

    def converse(n):
        messages = [{"role": "user", "content": f"{n:3} " * (180 if n % 50 == 1 else n % 7)}]
        options = {"stream": True, "max_tokens": 120 if 20 <= n < 32 else 4, "ignore_eos": True}
        if n % 10 == 1:
            options |= {"response_format": LETTERS, "metadata": [{}] * 15_000}
        for _ in range(2):
            with server.http.stream("POST", CHAT, json={"messages": messages, **options}) as stream:
                for count, line in enumerate(filter(None, stream.raise_for_status().iter_lines())):
                    assert '"error"' not in line
                    if n % 10 == 1:
                        spilled_bytes.add(server.metrics()["kv_spilled_bytes"])
                    if n % 3 == 0 and count == 2:
                        return
            messages += [{"role": "assistant", "content": "So."}, {"role": "user", "content": "And?"}]

    with serving(folder, "--memory", budget, *flags) as server, ThreadPoolExecutor(24) as pool:
        sizes = []
        for first in (0, 100):
            list(pool.map(converse, range(first, first + 100)))
            server.idle()
            sizes.append(server.metrics()["memory_bytes"])
        metrics = server.metrics()
        assert metrics["requests_total answered"] + metrics.get("requests_total cancelled", 0) == 67 + 2 * 133
        assert server.peak() <= budget
        if spills:
            assert metrics["preemptions_total"] and any(spilled_bytes)
        else:  # with the crowded model, the resident size follows what the arena has lent
            assert sizes[1] - sizes[0] < 3e6
        first = [{"role": "user", "content": "x" * 200}]
        before = server.chat(first, max_tokens=1).usage
        after = server.chat([*first, {"role": "assistant", "content": "So."}, *first], max_tokens=1).usage
        assert after.prompt_tokens_details.cached_tokens == before.prompt_tokens


@pytest.mark.parametrize("ui", [[], ["--ui"]], ids=["api", "ui"])
def test_the_worst_requests_keep_the_smallest_budget(checkpoints, ui):
    flags = "--kv-limit", 256, "--context", 4096, "--threads", 1, *ui
    budget, many = smallest_budget(checkpoints("llama"), *flags), [{}] * 29_000
    assert 0.85 < estimate_parsing_bytes(json.dumps(many).encode(), context=4096) / max_parsing_bytes(4096) < 1
    ask = {"messages": [{"role": "user", "content": "a"}], "stream": True, "ignore_eos": True}
    schema = {"type": "json_schema", "json_schema": {"schema": {"type": "string", "minLength": 999, "examples": many}}}
    at_once = [(CHAT, {"messages": many}), (CHAT, {"messages": [{"role": "user", "content": many}]})]
    at_once += [(CHAT, {**ask, "chat_template_kwargs": {"a": many}})]
    at_once += [(CHAT, {"messages": [{}] * (max_request_bytes(4096) // 3 - 200)})]
    for route in ("queue/join", "cancel") if ui else ():
        at_once += [(f"/gradio_api/{route}", {"fn_index": 0, "session_hash": "a", "event_id": "a", "data": [many]})]
    with serving(checkpoints("llama"), "--memory", budget, *flags) as server, ExitStack() as clients:
        server.http.post(CHAT, json={**ask, "stream": False, "max_tokens": 128, "logprobs": True, "top_logprobs": 20})
        staying = [(CHAT, {**ask, "response_format": schema})] * 14 + [(CHAT, {**ask, "n": 60})]
        for requests, statuses in ((staying, {200}), (at_once * 6, {200, 400, 413, 422, 429})):
            links = [clients.enter_context(server.send(*request)) for request in requests]
            assert {int(link.recv(12)[9:]) for link in links} <= statuses
        assert server.peak() <= budget


@pytest.fixture
def endless(checkpoints):
    with serving(
        checkpoints("llama"), "--kv-limit", 256, "--context", 200_000, "--parallel", 2, "--queue", 1
    ) as server:
        yield server


def test_a_full_queue_answers_429_until_a_client_leaves(endless):
    with ExitStack() as clients:
        running = [clients.enter_context(endless.chat(stream=True, **ENDLESS)) for _ in range(3)]
        with pytest.raises(openai.RateLimitError, match="queue is full") as refused:
            endless.chat()
        assert refused.value.response.headers["retry-after"]
        until(lambda: [endless.metrics()[f"requests_{state}"] for state in ("running", "waiting")] == [2, 1])
        running[0].close()
        assert [next(running[2]) for _ in range(3)][-1].choices
    endless.idle()
    with pytest.raises(openai.APITimeoutError):
        endless.chat(timeout=0.3, **ENDLESS)
    endless.idle()
    assert endless.metrics()["requests_total cancelled"] == 4
    assert [
        endless.http.get("/v1/models", headers={"Host": host}).status_code for host in ("a.example", "[::1]:1")
    ] == [403, 200]


def test_sigterm_finishes_what_is_running_and_waiting_and_a_second_does_not(endless):
    options = {"stream": True, "stream_options": {"include_usage": True}, **ENDLESS}
    forever, *streams = (endless.chat(**{**options, "max_tokens": tokens}) for tokens in (100_000, 200, 100))
    endless.process.send_signal(signal.SIGTERM)
    assert [list(stream)[-1].usage.completion_tokens for stream in streams] == [200, 100]
    with pytest.raises(httpx2.ConnectError):
        httpx2.get(f"{endless.url}/health", trust_env=False)
    assert endless.process.poll() is None
    endless.process.send_signal(signal.SIGTERM)
    assert endless.process.wait(30) == 0
    forever.close()


def test_a_failed_read_fails_its_requests_and_the_server_goes_on(tmp_path):
    folder = tiny.save(tmp_path, "llama", hidden_size=512, intermediate_size=8192)  # more than the reserves can hold
    budget = smallest_budget(folder)
    weights = (folder / "model.safetensors").read_bytes()
    with serving(folder, "--memory", budget) as server:
        assert server.complete().choices
        (folder / "model.safetensors").write_bytes(weights[:1000])
        with pytest.raises(openai.InternalServerError, match=r"model\.safetensors"):
            server.complete("Other")
        with pytest.raises(openai.APIError, match=r"model\.safetensors"):
            list(server.complete("Other", stream=True))
        server.idle()
        assert server.metrics()["requests_total failed"] == 2
