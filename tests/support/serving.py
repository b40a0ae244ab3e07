"""Runs `tightfit serve` on loopback, as a user does."""

import json
import re
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2
import openai
import pytest
from commands import TIGHTFIT, tightfit
from prometheus_client.parser import text_string_to_metric_families

PLAIN_COMPLETIONS = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word for them


class Server:
    def __init__(self, process, log, key):
        self.process, self.pid, self._log = process, process.pid, log
        until(lambda: process.poll() is not None or "/v1" in self.log, 120)
        assert process.poll() is None, self.log
        self.url = re.search(r"(http://\S+)/v1", self.log)[1]
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx2.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0)
        self.name = self.client.models.list().data[0].id

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def peak(self):
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[1])

    def metrics(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return {" ".join([each.name.removeprefix("tightfit_"), *each.labels.values()]): each.value for each in samples}

    def idle(self):
        """Waits until every place and page is free."""
        until(lambda: not any(map(self.metrics().get, ("requests_running", "requests_waiting", "kv_used_bytes"))))

    def send(self, path, body):
        """A connection with a request on it, whose answer is not read."""
        url, data = httpx2.URL(self.url), json.dumps(body, separators=(",", ":"))
        link, key = socket.create_connection((url.host, url.port), 30), self.client.api_key
        head = f"Host: localhost\r\nAuthorization: Bearer {key}\r\nContent-Length: {len(data)}"
        link.sendall(f"POST {path} HTTP/1.1\r\n{head}\r\n\r\n{data}".encode())
        return link

    def chat(self, content="Hi", **options):
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        return self.client.chat.completions.create(model=self.name, messages=messages, **options)

    def complete(self, prompt="Hi", **options):
        return self.client.completions.create(model=self.name, prompt=prompt, **options)


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def smallest_budget(model, *flags):
    return int(re.search(r"--memory (\d+)MB", tightfit("serve", model, "--memory", 1, *flags).refusal)[1]) * 10**6


@contextmanager
def serving(model, *flags, before=()):
    """`before` is a command that starts the server, such as `prlimit`."""
    flags = list(map(str, flags))
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen([*before, *TIGHTFIT, "serve", str(model), "--port", "0", *flags], stderr=log)
        try:
            server = Server(process, log, flags[flags.index("--api-key") + 1] if "--api-key" in flags else None)
            with server.http, server.client:
                yield server
            assert "Traceback" not in server.log, server.log
        finally:
            process.kill()
            process.wait()
