"""One client of a server must not harm another, nor learn its prompts."""

import asyncio
import json
import resource
import socket
from collections import Counter
from contextlib import ExitStack

import httpx2
import pytest
from serving import PLAIN_COMPLETIONS, serving, smallest_budget, until

pytestmark = [pytest.mark.usefixtures("own_cores"), PLAIN_COMPLETIONS]

KEYS = "--api-key", "first", "--api-key", "second"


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


def test_two_thousand_clients_at_once_keep_the_smallest_budget(checkpoints):
    budget = smallest_budget(checkpoints("llama"), "--threads", 1)
    with serving(checkpoints("llama"), "--memory", budget, "--threads", 1) as server:
        statuses = crowd(server, 2000, completion(250_000))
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
    server.http.post("/v1/completions", json={"prompt": "private", "max_tokens": 0})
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
