"""One client of a server must not harm another, nor learn its prompts."""

import asyncio
import json
import resource
import socket
from collections import Counter
from contextlib import ExitStack, closing
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import httpx2
import pytest
import tiny
from openai.types.chat import ChatCompletionChunk
from serving import PLAIN_COMPLETIONS, serving, smallest_budget, until

from tightfit.engine.async_engine import AsyncEngine
from tightfit.engine.output_processor import RequestOutput
from tightfit.engine.prompt_progress import PromptProgress
from tightfit.jobs.decide.engine_task import DecisionTask
from tightfit.jobs.decide.questions import DecisionRecord
from tightfit.runtime.request import CacheOwner
from tightfit.server import streaming
from tightfit.server.completion_bodies import ChatResponseBuilder, CompletionResponseBuilder
from tightfit.server.startup import ServerLimits
from tightfit.text.output_parser import OutputDelta

pytestmark = [pytest.mark.usefixtures("own_cores"), PLAIN_COMPLETIONS]

KEYS = "--api-key", "first", "--api-key", "second"
RUNNING = {"is_delivered": False, "is_validated": True, "error": None, "refusal": None}  # a task's state


@pytest.fixture(scope="module")
def server(checkpoints):
    with serving(checkpoints("llama"), *KEYS, "--threads", 1) as server:
        yield server


def connect(server):
    url = httpx2.URL(server.url)
    return socket.create_connection((url.host, url.port), 30)


def crowd(server, clients, request):
    """Sends `request` over that many connections at once, which stay open. Counts the responses' statuses."""
    url, (_, hard) = httpx2.URL(server.url), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

    async def post(reader, writer):
        writer.write(request)
        return int((await reader.readline()).split()[1])

    async def everyone():
        with ExitStack() as opened:
            links = [await asyncio.open_connection(url.host, url.port) for _ in range(clients)]
            for _, writer in links:
                opened.callback(writer.transport.abort)
            return Counter(await asyncio.gather(*(post(*link) for link in links)))

    return asyncio.run(asyncio.wait_for(everyone(), 200))


def completion(size=0, headers=""):
    body = json.dumps({"prompt": "Hi", "max_tokens": 1}).ljust(size)
    headers += f"Host: localhost\r\nContent-Length: {len(body)}\r\n"
    return f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n{body}".encode()


@pytest.mark.slow
def test_two_thousand_clients_at_once_keep_the_smallest_budget(checkpoints):
    budget = smallest_budget(checkpoints("llama"), "--threads", 1)
    with serving(checkpoints("llama"), "--memory", budget, "--threads", 1) as server:
        assert crowd(server, 2000, completion(250_000).replace(b'tokens": 1', b'tokens":-2')) == {400: 2000}
        statuses = crowd(server, 200, completion(250_000))
        assert statuses.keys() <= {200, 429} and statuses[200]
        assert crowd(server, 100, completion(headers="a:\r\n" * 3000)) == {400: 100}
        assert server.peak() <= budget


def test_more_clients_than_open_files_wait_their_turn(checkpoints):
    with serving(checkpoints("llama"), "--threads", 1, before=("prlimit", "--nofile=64")) as server:
        assert crowd(server, 300, completion()) == {200: 300}
        assert "ulimit -n" in server.log


def test_clients_that_send_nothing_or_half_a_request_do_not_lock_others_out(checkpoints):
    with (
        serving(checkpoints("llama"), "--threads", 1, before=("prlimit", "--nofile=64")) as server,
        ExitStack() as idle,
    ):
        for start in (b"", b"POST /v1/comp", completion(1000)[:-10]) * 12:
            idle.enter_context(connect(server)).sendall(start)
        assert httpx2.get(f"{server.url}/health", trust_env=False, timeout=30).status_code == 200


def test_refused_requests_are_logged_and_counted_without_their_text(server):
    before, logged = server.metrics().get("requests_total refused", 0), len(server.log)
    server.http.get("/v1/models", headers={"Authorization": "Bearer private"})
    server.http.get("/v1/models", headers={"Origin": "https://other.example"})
    server.http.post("/v1/completions", json={"prompt": "private" * 200})
    server.http.post("/v1/completions", json={"prompt": "private", "max_tokens": -2})
    server.http.post("/v1/completions", content=bytes(10**6))
    server.http.get("/a%0Ab")
    with connect(server) as link:
        link.sendall(b"private\r\n\r\n")
        until(lambda: "malformed" in server.log[logged:])
    assert server.log[logged:].splitlines() == [
        "refused: 401 from 127.0.0.1 | GET /v1/models | invalid_api_key",
        "refused: 403 from 127.0.0.1 | GET /v1/models | forbidden",
        "refused: 400 from 127.0.0.1 | POST /v1/completions | context_length_exceeded",
        "refused: 400 from 127.0.0.1 | POST /v1/completions | in max_tokens",
        "refused: 413 from 127.0.0.1 | POST /v1/completions | request_too_large",
        "refused: 404 from 127.0.0.1 | GET /a\\nb | not found",
        "refused: 400 from 127.0.0.1 | malformed HTTP",
    ]
    assert server.metrics()["requests_total refused"] == before + 6


def cached(server, prompt, key="first", **fields):
    body, headers = {"prompt": prompt, "max_tokens": 1, **fields}, {"Authorization": f"Bearer {key}"}
    usage = server.http.post("/v1/completions", json=body, headers=headers).raise_for_status().json()["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_cached_tokens_do_not_give_away_a_number_digit_by_digit(server):
    start = "Remember this, and tell nobody. " * 3 + "The code is "
    cached(server, f"{start}481516. Thank you.")
    assert {cached(server, f"{start}{digit}?") for digit in range(10)} == {64}
    assert cached(server, f"{start}48") == 64
    assert cached(server, f"{start}481516. Thank you. More") == len(f"{start}481516. Thank you.")


@pytest.mark.parametrize(
    "other",
    [{"key": "second"}, {"cache_salt": "b"}, {"cache_salt": None}, {"user": "b"}, {"safety_identifier": "b"}],
    ids=str,
)
def test_no_prompt_is_reused_across_keys_salts_or_users(server, other):
    prompt, own = str(other).ljust(150, "."), {"cache_salt": "a", "user": "a"}
    assert cached(server, prompt, **own) == 0
    assert cached(server, prompt, **own | other) == 0
    assert cached(server, prompt, **own) == cached(server, prompt, **own | other) == 149


def test_a_decision_reuses_whole_pages_and_only_in_its_scope(checkpoints):
    async def reused(names, scope):
        cached_tokens.clear()
        questions = {name: {"type": "noul"} for name in names}
        case = tiny.decider(planner).build_case(DecisionRecord.parse("A long state. " * 20, questions), 1024)
        task = DecisionTask(case, hidden_size=planner.spec.decoder.hidden_size, owner=CacheOwner.new_group(scope))
        service.submit(task)
        await service.wait(task)
        service.release(task)
        return min(cached_tokens)

    async def three_calls():
        return [await reused("ab", b"one"), await reused("cd", b"one"), await reused("ab", b"other")]

    def collect(deciding, head):
        cached_tokens.extend(request.cached_tokens for request in deciding.requests if request.finish_reason)
        return real_collect(deciding, head)

    cached_tokens, real_collect = [], DecisionTask.after_step
    planner = ServerLimits(parallel=2, queue=2, ui=False).applied_to(tiny.planner(checkpoints("qwen3_5_text")))
    with (
        patch.object(DecisionTask, "after_step", collect),
        closing(AsyncEngine("model", planner, planner.plan(1024))) as service,
    ):
        assert asyncio.run(three_calls()) == [0, 256, 0]


def test_a_bias_that_the_draft_has_no_token_for_harms_nobody(checkpoints, tmp_path):
    draft = tiny.save(tmp_path, "llama", vocab_size=tiny.VOCABULARY - 10)
    options = {"max_tokens": 200, "seed": 1, "extra_body": {"ignore_eos": True}}
    with serving(checkpoints("llama"), "--draft", draft, "--threads", 1) as server:
        expected, other = server.complete(**options).choices[0].text, server.complete(stream=True, **options)
        biased = server.complete(logit_bias={str(tiny.VOCABULARY - 1): 1}, **options)
        assert biased.usage.completion_tokens == 200
        assert "".join(chunk.choices[0].text for chunk in other) == expected


def test_a_stream_reports_its_prompts_progress_if_asked(server):
    options = {"stream": True, "max_tokens": 2, "stream_options": {"include_usage": True}, "user": "progress"}
    assert not any(chunk.model_extra for chunk in server.chat("a" * 200, **options))
    options["extra_body"] = {"return_progress": True}
    for chunks in (list(server.chat("a" * 300, **options)), list(server.complete(["b" * 30, "c"], n=2, **options))):
        *_, last = (chunk.prompt_progress for chunk in chunks if chunk.model_extra)
        usage = chunks[-1].usage
        assert last["total"] == last["processed"] == usage.prompt_tokens and last["time_left_ms"] == 0
        assert last["cache"] == usage.prompt_tokens_details.cached_tokens


def test_progress_is_streamed_while_a_step_runs(monkeypatch):
    class Prefilling(SimpleNamespace):
        """An engine whose prompt advances between the stream's looks at it, and which then ends its answer."""

        async def next_outputs(self, task):
            processed = next(self.positions)
            task.prompt_progress = PromptProgress(100, 10, processed, seconds=1.5, seconds_left=(100 - processed) / 10)
            if processed < 100:
                await asyncio.sleep(60)
            task.is_delivered = True
            return [RequestOutput(0, OutputDelta(), finish_reason="stop")]

    async def send(message):
        lines.extend(message.get("body", b"").decode().splitlines())

    monkeypatch.setattr(streaming, "_PROGRESS_SECONDS", 0.001)
    lines, task = [], SimpleNamespace(answers=[0], **RUNNING)
    engine = Prefilling(release=lambda task: None, positions=iter([40, 40, 70, 100]))
    builder = ChatResponseBuilder(task, "model", token_bytes=None, logprobs=False)
    stream = streaming.EventStreamResponse(engine, builder, False, lambda task: None, include_progress=True)
    asyncio.run(asyncio.wait_for(stream({}, asyncio.Future, send), 5))
    _, *reports, end = (ChatCompletionChunk.model_validate_json(line[6:]) for line in lines if "{" in line)
    assert [report.prompt_progress for report in reports] == [
        {"total": 100, "cache": 10, "processed": processed, "time_ms": 1500, "time_left_ms": left}
        for processed, left in [(40, 6000), (70, 3000), (100, 0)]
    ]
    assert end.choices[0].finish_reason == "stop"


@pytest.mark.parametrize(
    "shape", [ChatResponseBuilder, partial(CompletionResponseBuilder, echoes=["", ""])], ids=["chat", "completion"]
)
@pytest.mark.parametrize("tokens_come", [True, False])
def test_a_stream_without_text_is_kept_alive_with_chunks(monkeypatch, shape, tokens_come):
    class Withholding(SimpleNamespace):
        """An engine whose second answer gives no text until the client has had four chunks for it."""

        async def next_outputs(self, task):
            if not finish_reasons(0):
                return [RequestOutput(0, OutputDelta(), finish_reason="stop")]
            if len(finish_reasons(1)) > 3:
                task.is_delivered = True
                return [RequestOutput(1, OutputDelta(), finish_reason="stop")]
            await asyncio.sleep(0 if tokens_come else 60)
            return [RequestOutput(1, OutputDelta())]

    def finish_reasons(index):
        choices = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")]
        return [each["finish_reason"] for each in choices if each["index"] == index and "role" not in str(each)]

    async def send(message):
        lines.extend(message.get("body", b"").decode().splitlines())

    monkeypatch.setattr(streaming, "_KEEP_ALIVE_SECONDS", 0.01)
    lines, job = [], SimpleNamespace(answers=[0, 1], **RUNNING, scores_prompts=False)
    engine = Withholding(release=lambda task: None)
    stream = streaming.EventStreamResponse(
        engine, shape(job, "model", token_bytes=None, logprobs=False), False, lambda job: None
    )
    asyncio.run(asyncio.wait_for(stream({}, asyncio.Future, send), 5))
    assert (finish_reasons(0), finish_reasons(1)) == (["stop"], [None] * 4 + ["stop"])
