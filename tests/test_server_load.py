"""A server under load: its places, its memory, and its end."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx2
import openai
import pytest
import tiny
from commands import tightfit as command
from serving import serving, until

ENDLESS = {"max_tokens": 100_000, "extra_body": {"ignore_eos": True}}


@pytest.mark.parametrize("family", ["mixtral", "qwen3_5_text"])
def test_conversations_with_a_third_cut_off_keep_the_budget_and_leak_nothing(checkpoints, family):
    refusal = command("serve", checkpoints(family), "--memory", "1MB", "--context", 512).refusal
    budget = (int(re.search(r"--memory (\d+)MB", refusal)[1]) + 8) * 10**6

    def converse(n):
        messages = [{"role": "user", "content": f"{n} " * 20}]
        for _ in range(2):
            with server.chat(messages, stream=True, max_tokens=10, extra_body={"ignore_eos": True}) as stream:
                for count, _ in enumerate(stream):
                    if n % 3 == 0 and count == 2:
                        return
            messages += [{"role": "assistant", "content": "So."}, {"role": "user", "content": "And?"}]

    with serving(checkpoints(family), "--memory", budget, "--context", 512) as server, ThreadPoolExecutor(32) as pool:
        sizes = []
        for first in (0, 100):
            list(pool.map(converse, range(first, first + 100)))
            server.idle()
            sizes.append(server.metrics()["memory_bytes"])
        metrics = server.metrics()
        assert metrics["requests_total answered"] + metrics.get("requests_total cancelled", 0) == 67 + 2 * 133
        assert server.peak() <= budget
        assert sizes[1] - sizes[0] < 3e6
        first = [{"role": "user", "content": "x" * 200}]
        before = server.chat(first, max_tokens=1).usage
        after = server.chat([*first, {"role": "assistant", "content": "So."}, *first], max_tokens=1).usage
        assert after.prompt_tokens_details.cached_tokens == before.prompt_tokens


def test_the_worst_requests_keep_the_smallest_budget(checkpoints):
    budget = (
        int(re.search(r"--memory (\d+)MB", command("serve", checkpoints("llama"), "--memory", 1).refusal)[1]) * 10**6
    )
    many = json.dumps([{}] * 85_000, separators=(",", ":"))
    bodies = [
        f'{{"messages": {many}}}',
        f'{{"messages": [{{"role": "user", "content": {many}}}]}}',
        f'{{"messages": [{{"role": "user", "content": "a"}}], "chat_template_kwargs": {{"a": {many}}}, "max_tokens": 1}}',
    ] * 16 + ['{"messages": [{"role": "user", "content": "a"}], "logprobs": true, "top_logprobs": 20, "n": 2}']
    with serving(checkpoints("llama"), "--memory", budget) as server, ThreadPoolExecutor(len(bodies)) as pool:
        statuses = list(
            pool.map(lambda body: server.http.post("/v1/chat/completions", content=body).status_code, bodies)
        )
        server.chat(response_format={"type": "json_object"}, max_tokens=5, n=16)
        assert set(statuses) <= {200, 400, 429}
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
    folder = tiny.save(tmp_path, "llama", intermediate_size=4096)
    budget = re.search(r"--memory (\d+MB)", command("serve", folder, "--memory", 1).refusal)[1]
    weights = (folder / "model.safetensors").read_bytes()
    with serving(folder, "--memory", budget) as server:
        expected = server.complete(seed=0).choices[0].text
        (folder / "model.safetensors").write_bytes(weights[:1000])
        with pytest.raises(openai.InternalServerError, match=r"model\.safetensors"):
            server.complete("Other")
        with pytest.raises(openai.APIError, match=r"model\.safetensors"):
            list(server.complete("Other", stream=True))
        (folder / "model.safetensors").write_bytes(weights)
        assert server.complete(seed=0).choices[0].text == expected
        server.idle()
