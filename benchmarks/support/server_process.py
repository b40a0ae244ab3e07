"""Runs `tightfit serve` on loopback, with a client for it."""

import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.support.commands import TIGHTFIT

_ANSWER_SECONDS = 3600


class ServerProcess:
    """A running server, with an `openai` client and a plain HTTP one."""

    def __init__(self, process: subprocess.Popen[bytes], log: Path, api_key: str | None) -> None:
        """Waits until the server listens."""
        self._process = process
        self._log = log
        _wait_until(lambda: process.poll() is not None or "/v1" in self.log, seconds=600)
        address = re.search(r"(http://\S+)/v1", self.log)
        if not address:
            raise SystemExit(f"The server did not start:\n{self.log}")
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.http = httpx2.Client(base_url=address[1], headers=headers, timeout=120, trust_env=False)
        self.client = openai.OpenAI(
            base_url=address[0], api_key=api_key or "none", max_retries=0, timeout=_ANSWER_SECONDS
        )
        self._model = self.client.models.list().data[0].id

    @property
    def log(self) -> str:
        return self._log.read_text()

    def chat(self, messages: Any, **options: Any) -> Any:
        return self.client.chat.completions.create(model=self._model, messages=messages, **options)

    def metrics(self) -> dict[str, float]:
        """Returns each sample of /metrics, by its name without the prefix and then its labels' values."""
        values = {}
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            for sample in family.samples:
                values[" ".join([sample.name.removeprefix("tightfit_"), *sample.labels.values()])] = sample.value
        return values

    def wait_until_idle(self) -> None:
        """Waits until no request runs or waits, and none holds a KV page."""

        def is_idle() -> bool:
            metrics = self.metrics()
            return not any(metrics[name] for name in ("requests_running", "requests_waiting", "kv_used_bytes"))

        _wait_until(is_idle, seconds=30)

    def peak_bytes(self) -> int:
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])


@contextmanager
def start_server(model: str, flags: Sequence[str]) -> Iterator[ServerProcess]:
    """Runs a server on a free port. A traceback in its log fails the benchmark."""
    api_key = flags[flags.index("--api-key") + 1] if "--api-key" in flags else None
    command = [*TIGHTFIT, "serve", model, "--port", "0", *flags]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        try:
            server = ServerProcess(process, Path(log.name), api_key)
            with server.http, server.client:
                yield server
            if "Traceback" in server.log:
                raise SystemExit(server.log)
        finally:
            process.kill()


def _wait_until(condition: Callable[[], bool], *, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"The server was not ready after {seconds} seconds.")
        time.sleep(0.02)
