"""Commands on a machine that lacks something: a home folder, address space, standard error or a temporary folder."""

import os
import resource
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import tiny
from commands import TIGHTFIT, Ran
from serving import serving

from tightfit import TightfitError
from tightfit.platform import folders

pytestmark = pytest.mark.usefixtures("own_cores")

RUN = ("Hi", "--max-tokens", 3, "--ignore-eos", "--json")
NO_HOME = """
import os, pwd
for name in ("HOME", "HF_HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"):
    os.environ.pop(name, None)
os.environ["HF_HUB_OFFLINE"] = "1"
pwd.getpwuid = {}.__getitem__
"""
INTERRUPT = """
import signal, sys, weakref

def press():
    signal.raise_signal(signal.SIGINT)

def as_another_error():
    try:
        press()
    except KeyboardInterrupt as error:
        raise ImportError("initialization failed") from error

def in_a_finalizer():
    held = set()
    watcher = weakref.ref(held, lambda _: press())
    del held

class Finder:
    def find_spec(name, *_):
        if name == {module!r}:
            {how}()

sys.meta_path.insert(0, Finder)
"""


def after(prelude, *arguments, **options):
    """Runs a command in a process that has first run `prelude`."""
    code = f"{prelude}\nfrom tightfit.cli.main import main\nmain()"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120, **options)
    return Ran(done.returncode, done.stdout, done.stderr, None)


def limited(kind, size):
    return f"import resource; resource.setrlimit(resource.{kind}, ({size}, {size}))"


@pytest.mark.parametrize(("family", "options"), [("mixtral", ()), ("llama", ("--kv", "auto:kl=10"))])
def test_a_folder_runs_without_a_home(family, options, checkpoints, tmp_path):
    assert len(after(NO_HOME, "run", checkpoints(family), *RUN, *options, cwd=tmp_path).json["token_ids"]) == 3
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (("cluster", "init"), "TIGHTFIT_CLUSTER_SECRET"),
        (("plan", "org/tiny"), "HF_HOME"),
        (("cache", "list"), "HF_HOME"),
    ],
    ids=str,
)
def test_what_needs_a_home_says_which_variable_to_set(arguments, remedy, tmp_path):
    message = after(NO_HOME, *arguments, cwd=tmp_path).refusal
    assert "no home folder" in message and remedy in message and not os.listdir(tmp_path)


@pytest.mark.parametrize("megabytes", [30, 100])
def test_too_little_address_space_to_start(llama, megabytes):
    assert f"`ulimit -v {megabytes * 1024}`" in after(limited("RLIMIT_AS", megabytes << 20), "run", llama, *RUN).refusal


def test_too_little_address_space_for_threads(llama):
    prelude = f"import threading; threading.stack_size(1 << 30)\n{limited('RLIMIT_AS', 1 << 30)}"
    assert "`ulimit -v 1048576`" in after(prelude, "run", llama, *RUN).refusal


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full", "2>&- <&-"])
def test_the_work_is_done_without_standard_error(llama, redirection):
    def output(redirection, *options):
        command = [*TIGHTFIT, "run", llama, "Hi", "--max-tokens", "3", "--seed", "0", *options]
        done = subprocess.run(["sh", "-c", f'"$@" {redirection}', "sh", *command], capture_output=True)
        return done.returncode, done.stdout

    assert output(redirection) == (0, output("")[1])
    assert output(redirection, "--memory", "1MB") == (1, b"")


@pytest.mark.parametrize(
    ("module", "how"), [("typer", "press"), ("numpy", "as_another_error"), ("typer", "in_a_finalizer")]
)
def test_ctrl_c_during_imports_is_quiet(llama, module, how):
    ran = after(INTERRUPT.format(module=module, how=how), "run", llama, *RUN)
    assert (ran.status, ran.out, ran.err.strip()) == (130, "", "")


def test_the_temporary_folder_is_never_in_memory(monkeypatch, tmp_path):
    def mount(**filesystems):
        table = [SimpleNamespace(mountpoint=path, fstype=kind) for path, kind in {"/": "ext4", **filesystems}.items()]
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: table)

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    mount()
    assert folders.temporary_folder() == tmp_path
    mount(**{str(tmp_path.parent): "tmpfs"})
    assert folders.temporary_folder() == Path("/var/tmp")
    monkeypatch.delenv("TMPDIR")
    assert folders.temporary_folder() == Path("/var/tmp")
    mount(**{"/var/tmp": "tmpfs"})
    assert folders.temporary_folder() == Path("/tmp")
    mount(**{"/": "tmpfs"})
    with pytest.raises(TightfitError, match=r"held in memory.*Set TMPDIR"):
        folders.TemporaryFile()
    with folders.temporary_directory() as directory:
        assert os.path.isdir(directory)


def test_a_temporary_file_that_cannot_fit_is_refused_at_once():
    with pytest.raises(TightfitError, match=r"The temporary folder .* free, and 900.00TB is needed"):
        folders.TemporaryFile(900 * 10**12)


@pytest.mark.parametrize(
    "arguments",
    [("eval", "--text", tiny.LICENCE, "--chunk-tokens", 64), ("bench", "--contexts", 64)],
    ids=lambda a: a[0],
)
def test_a_full_temporary_folder_is_named(llama, arguments, monkeypatch):
    monkeypatch.delenv("TMPDIR", raising=False)
    message = after(limited("RLIMIT_FSIZE", 1000), arguments[0], llama, *arguments[1:]).refusal
    assert "Cannot write to the temporary folder /var/tmp" in message


def test_the_server_names_a_full_temporary_folder_and_goes_on(llama, monkeypatch):
    monkeypatch.delenv("TMPDIR", raising=False)
    with serving(llama) as server:
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 150, "ignore_eos": True}
        body |= {"model": server.name, "logprobs": True, "top_logprobs": 20}
        answer = server.http.post("/v1/chat/completions", json=body).json()
        assert len(answer["choices"][0]["logprobs"]["content"]) == 150
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (10_000, 10_000))
        failed = server.http.post("/v1/chat/completions", json=body)
        assert failed.status_code == 500 and "temporary folder /var/tmp" in failed.json()["error"]["message"]
        assert server.chat(max_tokens=1).choices
