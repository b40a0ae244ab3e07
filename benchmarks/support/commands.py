"""Runs tightfit's command line, and measures it."""

import json
import subprocess
import sys
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

TIGHTFIT = [sys.executable, "-m", "tightfit"]

# A child's peak starts at its parent's size, so a small process stands between the benchmark and the command.
_REPORT_PEAK = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print("", usage.ru_maxrss * 1024, end="", file=sys.stderr)
sys.exit(os.waitstatus_to_exitcode(status))
"""


class CommandResult(NamedTuple):
    """What a command printed, its time from start to exit, and its peak resident size."""

    stdout: str
    seconds: float
    peak_bytes: int

    @property
    def json(self) -> Any:
        return json.loads(self.stdout)


def run_tightfit(*arguments: object, env: Mapping[str, str] | None = None) -> CommandResult:
    """Runs a command to its end. If it fails, the benchmark exits with its message."""
    command = [sys.executable, "-S", "-c", _REPORT_PEAK, *TIGHTFIT, *map(str, arguments)]
    start = time.perf_counter()
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=env)
    seconds = time.perf_counter() - start
    stderr, _, peak_bytes = done.stderr.rpartition(" ")
    if done.returncode:
        raise SystemExit(f"`tightfit {arguments[0]}` failed:\n{stderr}")
    return CommandResult(stdout=done.stdout, seconds=seconds, peak_bytes=int(peak_bytes))
