"""`tightfit run` with a prompt on standard input, in its argument, or in both."""

import json
import os
import shlex
import socket
import subprocess
import sys

import pytest
from commands import TIGHTFIT, forked, tightfit

SHORT = ("--max-tokens", "4", "--seed", "3", "--raw", "--json", "--threads", "1")
# Prints the prompt, and goes on once its parent has closed the descriptor in argv[1].
SHOW = """
import os, sys
from tightfit.cli.prompt_input import reading_prompt
with reading_prompt("When?") as prompt:
    print(repr(prompt), flush=True)
    if sys.argv[1:]:
        os.read(int(sys.argv[1]), 1)
"""
LINUX = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who holds a pipe")


def test_the_pipe_and_the_argument_are_both_used(llama):
    expected = forked("run", llama, "At 9.\n\nWhen?", *SHORT).json
    piped = tightfit("run", llama, "When?", *SHORT, stdin=b"\xef\xbb\xbfAt 9.\r\n\r\n").json
    assert (piped["token_ids"], piped["stats"]["prompt_tokens"]) == (expected["token_ids"], 12)


def test_a_slow_command_in_a_pipeline_is_waited_for(tmp_path):
    log = tmp_path / "log"
    slow = f"until grep -qs Waiting {shlex.quote(str(log))}; do sleep 0.1; done; echo At 9."
    pipeline = f"({slow}) | {shlex.join([sys.executable, '-c', SHOW])} 2>{shlex.quote(str(log))}"
    assert subprocess.check_output(pipeline, shell=True, text=True, timeout=60) == "'At 9.\\n\\nWhen?'\n"


@LINUX
def test_a_pipe_that_the_parent_left_open_is_not_waited_for(llama):
    with subprocess.Popen(
        [*TIGHTFIT, "run", llama, "When?", *SHORT], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as run:
        assert run.wait(timeout=60) == 0
        assert json.load(run.stdout)["stats"]["prompt_tokens"] == 5


@LINUX
def test_text_that_comes_too_late_on_a_parents_socket_is_an_error():
    (ours, theirs), (gate, release) = socket.socketpair(), os.pipe()
    streams = {"stdin": theirs, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with ours, theirs, subprocess.Popen([sys.executable, "-c", SHOW, str(gate)], pass_fds=[gate], **streams) as run:
        first = run.stdout.readline()
        ours.sendall(b"At 9.")
        os.close(release)
        os.close(gate)
        assert first == b"'When?'\n" and b"arrived too late" in run.stderr.read()


def test_a_closed_standard_input_leaves_the_argument():
    command = f"{shlex.join([sys.executable, '-c', SHOW])} <&-"
    assert subprocess.check_output(command, shell=True, text=True, timeout=60) == "'When?'\n"
