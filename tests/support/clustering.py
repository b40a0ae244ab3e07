"""Runs heads, workers and relays on loopback, as a user does."""

import os
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tiny
from commands import TIGHTFIT, forked
from serving import until

import tightfit

PROMPT = tiny.ids(150)
ANSWER = {"max_tokens": 24, "temperature": 1, "seed": 3, "ignore_eos": True}

CORES = sorted(os.sched_getaffinity(0))
MACHINES = [("taskset", "-c", str(CORES[0])), ("taskset", "-c", str(CORES[-1])), ()]
"""Commands to run nodes under. On different cores they count as different machines, so batches are pipelined."""


class Daemon:
    def __init__(self, arguments, log, ready, env, before):
        self._log, self._ready = log, ready
        with log.open("w") as file:
            self.process = subprocess.Popen([*before, *TIGHTFIT, *map(str, arguments)], stderr=file, env=env)

    @property
    def log(self):
        return self._log.read_text()

    @property
    def address(self):
        """Waits until it listens."""
        until(lambda: self.process.poll() is not None or re.search(self._ready, self.log), 120)
        found = re.search(self._ready, self.log)
        assert found, self.log
        return found[1]

    def peak(self):
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1])


class Site:
    """Daemons with one secret. `before` is a command to run one under."""

    def __init__(self, folder, env):
        self.folder, self.daemons, self.secret = folder, [], folder / "secret.pem"
        self.env = {**env, "TIGHTFIT_CLUSTER_SECRET": str(self.secret)}
        assert forked("cluster", "init", env=self.env).status == 0

    def head(self, *flags, before=()):
        return self._start(["cluster", "head", "--port", 0, *flags], r"is at (\S+)", before)

    def join(self, head, name, memory="300MB", before=(), flags=()):
        flags = "--name", name, "--memory", memory, "--threads", 1, *flags
        return self._start(["cluster", "join", head, *flags], r"from (\S+),", before)

    def stage(self, model, layers, *flags, port=0, before=()):
        flags = "--layers", layers, "--port", port, "--memory", "300MB", "--threads", 1, *flags
        return self._start(["stage", model, *flags], r"is at (\S+)", before)

    def _start(self, arguments, ready, before):
        self.daemons.append(Daemon(arguments, self.folder / f"{len(self.daemons)}.log", ready, self.env, before))
        return self.daemons[-1]


@contextmanager
def site(folder, env=os.environ):
    made = Site(folder, env)
    try:
        yield made
        assert not [daemon.log for daemon in made.daemons if "Traceback" in daemon.log]
    finally:
        for daemon in made.daemons:
            daemon.process.kill()
            daemon.process.wait()


def outputs(folder, **options):
    """All that a model gives, as values that compare exactly."""
    with tightfit.load(folder, context=256, **options) as model:
        logits = model.logits(PROMPT)
        assert np.isfinite(logits).all()
        chat = [{"role": "user", "content": "Tell me a story. " * 5}]
        answers = [model.generate(PROMPT, **ANSWER), model.chat(chat, **ANSWER), model.chat(chat, **ANSWER)]
        decision = model.decide("Help!", {"urgent": {"type": "noul"}})
        return logits.tobytes(), [each.token_ids for each in answers], decision
