"""The prompt cache's files: their format, the cap, and what kills, other processes and a full disk leave behind."""

import errno
import os
import random
import signal
import stat
import subprocess
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tightfit.kv.sequence_export import ExportedPart
from tightfit.platform.private_files import locked_file
from tightfit.runtime.prompt_cache import entry_file
from tightfit.runtime.prompt_cache import store as store_module
from tightfit.runtime.prompt_cache.entry_file import UnusableEntryError
from tightfit.runtime.prompt_cache.store import BUFFER_BYTES, PromptStore, clear_prompts, list_prompts

FILE_BYTES = 8192  # of a payload of 5,000 bytes
WRITER = """
import random, sys
from pathlib import Path
from tightfit.kv.sequence_export import ExportedPart
from tightfit.runtime.prompt_cache.store import PromptStore

store = PromptStore(Path(sys.argv[1]), "model", cap_bytes=2_000_000)
print(flush=True)
while True:
    name = bytes([random.randrange(40)]) * 20
    store.save({name: ExportedPart(200_000, lambda: [name * 1000] * 10)}, in_part=True)
"""


def name_of(number):
    return bytes([number]) * 20


def entries(*numbers):
    return {name_of(number): ExportedPart(5000, lambda number=number: [name_of(number) * 250]) for number in numbers}


def read(store, name):
    with store.open(name) as reader:
        return bytes(reader.read(reader.remaining))


def stored(store):
    return [number for number in range(256) if name_of(number) in store]


def path_of(root, number):
    (path,) = root.glob(f"*/{name_of(number).hex()}")
    return path


@pytest.fixture
def root(tmp_path):
    return tmp_path / "prompts"


@pytest.fixture
def store(root):
    return PromptStore(root, "org/model", cap_bytes=6 * FILE_BYTES)


@given(st.lists(st.sampled_from([0, 1, 4031, 4032, 4033, BUFFER_BYTES - 48]), max_size=3), st.integers(0))
def test_a_payload_comes_back_however_it_is_divided(tmp_path_factory, sizes, seed):
    store = PromptStore(tmp_path_factory.getbasetemp() / "divided", "model", cap_bytes=10**8)
    pieces = [(random.Random(seed).randbytes(251) * (size // 251 + 1))[:size] for size in sizes]
    store.remove(name_of(1))
    store.save({name_of(1): ExportedPart(sum(sizes), lambda: pieces)}, in_part=True)
    with store.open(name_of(1)) as reader:
        assert b"".join(reader.read(size) for size in reversed(sizes)) == b"".join(pieces)


@given(st.one_of(st.integers(0, 60), st.integers(0, FILE_BYTES - 1), st.integers(-20, -1)), st.booleans())
def test_any_changed_byte_and_any_cut_is_found_and_the_entry_is_removed(tmp_path_factory, offset, cut):
    root = tmp_path_factory.getbasetemp() / "damaged"
    store = PromptStore(root, "model", cap_bytes=10**6)
    store.save(entries(1), in_part=True)
    data = bytearray(path_of(root, 1).read_bytes())
    data[offset] ^= 1
    path_of(root, 1).write_bytes(data[:offset] if cut else data)
    with pytest.raises(UnusableEntryError):
        read(store, name_of(1))
    assert stored(store) == []


def test_an_entry_under_another_name_or_of_another_version_is_refused(store, root, monkeypatch):
    store.save(entries(1, 2), in_part=True)
    path_of(root, 2).write_bytes(path_of(root, 1).read_bytes())
    with pytest.raises(UnusableEntryError, match="another entry"):
        read(store, name_of(2))
    monkeypatch.setattr(entry_file, "VERSION", entry_file.VERSION + 1)
    with pytest.raises(UnusableEntryError, match="another format"):
        read(store, name_of(1))


def test_the_folders_and_files_are_private_whatever_the_umask(store, root):
    root.mkdir(mode=0o755)
    umask = os.umask(0)
    try:
        store.save(entries(1), in_part=True)
    finally:
        os.umask(umask)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in (root, *root.rglob("*"))}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_the_oldest_prompt_loses_its_last_pages_first_whatever_its_model(store, root):
    other = PromptStore(root, "/models/other", cap_bytes=6 * FILE_BYTES)
    store.save(entries(1, 2), in_part=True)
    other.save(entries(3, 4, 5, 6), in_part=True)
    store.save(entries(1, 2, 7), in_part=True)
    assert (stored(store), stored(other)) == ([1, 2, 7], [3, 4])
    assert [(each.model, each.bytes // FILE_BYTES) for each in list_prompts(root)] == [
        ("org/model", 3),
        ("/models/other", 2),
    ]

    PromptStore(root, "third", cap_bytes=2 * FILE_BYTES).trim()
    assert (stored(store), stored(other)) == ([1, 2], [])
    assert (clear_prompts(root, ["third"]), clear_prompts(root), list_prompts(root)) == (0, 2 * FILE_BYTES, [])


def test_what_is_larger_than_the_cap_is_kept_in_part_or_evicts_nothing(store):
    store.save(entries(*range(10)), in_part=True)
    store.save(entries(*range(10, 20)), in_part=False)
    assert stored(store) == [0, 1, 2, 3, 4, 5]


def test_a_disk_that_fills_during_a_write_leaves_no_part_of_it(store, root, monkeypatch):
    def write_half(descriptor, data):
        write(descriptor, data[:4096])
        raise OSError(errno.ENOSPC, "No space left on device")

    store.save(entries(1), in_part=True)
    write = os.write
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "write", write_half)
        store.save(entries(1, 2), in_part=True)
    assert {path.name for path in root.rglob("*") if path.is_file()} == {"lock", name_of(1).hex()}
    store.save(entries(1, 2), in_part=True)
    assert read(store, name_of(2)) == name_of(2) * 250


def test_a_process_that_keeps_the_lock_holds_up_no_reader_and_a_writer_only_for_a_while(store, root, monkeypatch):
    monkeypatch.setattr(store_module, "_LOCK_TIMEOUT_SECONDS", 0.01)
    store.save(entries(1), in_part=True)
    with locked_file(root / "lock", timeout_seconds=1):
        assert read(store, name_of(1)) == name_of(1) * 250
        with pytest.raises(TimeoutError):
            store.save(entries(2), in_part=True)


def test_two_writers_that_are_stopped_or_killed_at_any_moment_leave_whole_entries_under_the_cap(root):
    store = PromptStore(root, "model", cap_bytes=2_000_000)
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, root], stdout=subprocess.PIPE) for _ in range(2)]
    seen = set()

    def check():
        assert sum(path.stat().st_size for path in root.rglob("*") if path.is_file()) <= 2_000_000
        for number in stored(store):
            assert read(store, name_of(number)) == name_of(number) * 10_000
            seen.add(number)

    try:
        for writer in writers:
            writer.stdout.readline()
        for _ in range(30):  # a stopped process shows what a kill at that moment would leave
            time.sleep(0.01)
            for writer in writers:
                writer.send_signal(signal.SIGSTOP)
                assert os.WIFSTOPPED(os.waitpid(writer.pid, os.WUNTRACED)[1])
            check()
            for writer in writers:
                writer.send_signal(signal.SIGCONT)
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
    check()
    (root / "partial").write_bytes(b"left by a kill")
    store.save(entries(99), in_part=True)
    assert seen and name_of(99) in store and not (root / "partial").exists()
