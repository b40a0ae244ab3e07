"""Runs the command line as a user does."""

import atexit
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

# A child's peak starts at its parent's size, so a small process stands between pytest and the command.
_MEASURE = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print("", usage.ru_maxrss * 1024, end="", file=sys.stderr)
sys.exit(os.waitstatus_to_exitcode(status))
"""
# Imports the slow libraries, though none of tightfit nor the Hub's, which reads the environment as it is imported.
# Then it forks for each line, and the child leaves the loop to become the command.
_FORK = """
import gc, json, os, runpy, signal, sys
import httpcore2, httpx2, jinja2.sandbox, numpy, psutil, tokenizers, typer
warm = typer.Typer(add_completion=False)
warm.command()(lambda option="": None)
warm([], standalone_mode=False)
gc.freeze()
while line := sys.stdin.readline():
    if not (child := os.fork()):
        break
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
else:
    sys.exit()
sys.argv[1:], env, folder, cores, streams = json.loads(line)
os.environ.clear(), os.environ.update(env), os.chdir(folder), os.sched_setaffinity(0, cores), signal.alarm(300)
for number, path in enumerate(streams):
    os.dup2(os.open(path, os.O_RDWR), number)
runpy.run_module("tightfit", run_name="__main__")
"""
_idle_parents = []
TIGHTFIT = [sys.executable, "-m", "tightfit"]


class Ran(NamedTuple):
    status: int
    out: str
    err: str
    peak: int | None

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def refusal(self):
        """The one line of a clean failure, after any that tell of a cluster's start."""
        err = re.sub(r"\A(Cluster: .*\n)+", "", self.err)
        assert self.status == 1 and err.startswith("tightfit: ") and err.count("\n") == 1, self.err
        return err


def tightfit(*arguments, stdin=b"", env=None, timeout=300):
    command = [sys.executable, "-S", "-c", _MEASURE, *TIGHTFIT, *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, env=env, timeout=timeout)
    err, _, peak = done.stderr.decode().rpartition(" ")
    return Ran(done.returncode, done.stdout.decode(), err, int(peak))


def forked(*arguments, env=None):
    """`tightfit` in half the time, from a process that has imported the libraries. So it has no peak, and is not for
    tests of memory or of imports."""
    try:
        parent = _idle_parents.pop()
    except IndexError:
        parent = subprocess.Popen([sys.executable, "-c", _FORK], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        atexit.register(parent.communicate)
    with tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("in", "out", "err")]
        for stream in streams:
            stream.touch()
        inherited = dict(os.environ if env is None else env), os.getcwd(), [*os.sched_getaffinity(0)]
        request = [*map(str, arguments)], *inherited, [*map(str, streams)]
        parent.stdin.write(json.dumps(request).encode() + b"\n")
        parent.stdin.flush()
        status = int(parent.stdout.readline())
        _idle_parents.append(parent)
        return Ran(status, streams[1].read_bytes().decode(), streams[2].read_bytes().decode(), None)
