"""The chat at a terminal: its commands, its files, its history and its saved conversations."""

import json
import os
import pty
import select
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny
from commands import TIGHTFIT, forked
from hypothesis import given, settings
from hypothesis import strategies as st

import tightfit
from tightfit import TightfitError
from tightfit.cli.chat.conversation import Conversation
from tightfit.cli.chat.line_input import InputHistory, complete_path
from tightfit.cli.chat.saved_chats import SavedChat, list_chats
from tightfit.cli.prompt_input import read_attachments

SHORT = ("--max-tokens", 4, "--ignore-eos", "--seed", 1)


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    return tmp_path / "data/tightfit"


def at_terminal(*arguments, keys=()):
    """Runs a command in a pseudo-terminal, types each of `keys` at a prompt, and returns all that it wrote."""
    keyboard, terminal = pty.openpty()
    command = [*TIGHTFIT, *map(str, arguments)]
    waiting = list(keys)
    shown = b""
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        try:
            while select.select([keyboard], [], [], 60)[0]:
                shown += os.read(keyboard, 1 << 16)
                if waiting and shown.endswith((b"> ", b"... ")):
                    os.write(keyboard, waiting.pop(0).encode() + b"\r")
            process.kill()
        except OSError:  # the command has ended
            pass
    os.close(keyboard)
    assert process.returncode == 0, shown
    return shown.decode()


def stored(name, role="user"):
    _, *messages = map(json.loads, SavedChat(name).path.read_bytes().splitlines())
    return [message["content"] for message in messages if message["role"] == role]


def turn(question, answer="a"):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def test_a_chat_is_saved_resumed_and_recalled(checkpoints, data, tmp_path):
    (tmp_path / "my notes.txt").write_bytes(b"\xef\xbb\xbfa\r\nb\r\n")
    keys = ["one", "/frobnicate now", "/sav\t work", f"/file '{tmp_path}/my notes.txt'", "/etc/hosts?", '"""/two']
    keys += ['  lines"""', "/save ../out", "/file missing", " secret", "/system Be brief.", "/clear", "unsaved", "/bye"]
    shown = at_terminal("run", checkpoints("llama"), *SHORT, keys=keys)
    assert "There is no command /frobnicate" in shown and "cannot name a" in shown and "missing cannot be read" in shown
    assert stored("work") == ["one", "my notes.txt:\n```\na\nb\n```\n\n/etc/hosts?", "/two\n  lines", "secret"]
    assert stored("work", "system") == ["Be brief."] and len(stored("work", "assistant")) == 4
    assert "secret" not in (data / "history.json").read_text()
    assert all(path.stat().st_mode & 0o077 == 0 for path in [data, *data.rglob("*")])

    two_lines_up = "\x1b[A\x1b[A"
    keys = [two_lines_up, "/help", "/save copy", "/save work", "/delete work", "/load work", "/chats", "/exit"]
    shown = at_terminal("run", checkpoints("llama"), *SHORT, "--chat", "work", keys=keys)
    assert "Going on with work" in shown and "> secret" in shown and "/load NAME" in shown
    assert "named work already" in shown and "No conversation is saved as work" in shown
    assert [chat.name for chat in list_chats()] == ["copy"] and stored("copy")[-2:] == ["secret", "unsaved"]


def test_without_history_or_a_name_nothing_is_stored(checkpoints, data):
    shown = at_terminal("run", checkpoints("llama"), *SHORT, "--no-history", keys=["one", "/forget", "/exit"])
    assert not data.exists() and "is kept in" not in shown


def test_a_chat_says_where_its_input_is_kept_and_can_forget_it(checkpoints, data):
    InputHistory.of_user().add("earlier")
    shown = at_terminal("run", checkpoints("llama"), *SHORT, keys=["/chats", "/forget", "\x1b[A", "/exit"])
    assert f"What you type is kept in {data / 'history.json'}" in shown.partition("> ")[0]
    assert InputHistory.of_user().entries() == ["/exit"]


def test_chats_that_write_at_once_lose_nothing(monkeypatch):
    """Each write opens the lock anew, so threads contend for it as processes do."""
    monkeypatch.setattr(os, "fsync", lambda _: time.sleep(0.001))  # lets the others in, however slow the disk is
    typed = [[f"{chat} {number}" for number in range(15)] for chat in "abc"]

    def chat(messages):
        history = InputHistory.of_user()
        for message in messages:
            history.add(message)
            SavedChat("shared").append(turn(message), model="m")

    with ThreadPoolExecutor(len(typed)) as pool:
        list(pool.map(chat, typed))
    for kept in (InputHistory.of_user().entries(), stored("shared")):
        assert [[entry for entry in kept if entry[0] == chat] for chat in "abc"] == typed


def test_single_prompts_go_on_with_a_conversation_as_python_would(checkpoints, tmp_path):
    (tmp_path / "a.md").write_text("```x```")
    run = ("run", checkpoints("llama"), *SHORT, "--json", "--chat", "c")
    first = forked(*run, "--file", tmp_path / "a.md", "--system", "S").json
    second = forked(*run, "two").json
    messages = [{"role": "system", "content": "S"}, *turn("a.md:\n````\n```x```\n````", first["text"]), turn("two")[0]]
    with tightfit.load(checkpoints("llama")) as model:
        expected = model.chat(messages, max_tokens=4, ignore_eos=True, seed=1)
    assert (second["token_ids"], second["stats"]["prompt_tokens"]) == (expected.token_ids, expected.stats.prompt_tokens)


def test_only_a_terminal_gets_markdown_and_it_gets_no_escape_from_the_model(checkpoints):
    with tightfit.load(checkpoints("llama")) as model:
        tokenizer = model._engine.planner.prompts.tokenizer
        ids = {tokenizer.token_bytes(token): token for token in range(256)}

    def answer(character):
        return "run", checkpoints("llama"), "Hi", *SHORT, "--logit-bias", json.dumps({ids[character]: 100})

    assert forked(*answer(b"-")).out == "----\n"
    assert "────" in at_terminal(*answer(b"-")) and "----" in at_terminal(*answer(b"-"), "--plain")
    assert "\x1b\x1b" in forked(*answer(b"\x1b")).out and "\x1b\x1b" not in at_terminal(*answer(b"\x1b"))


@pytest.mark.slow
def test_a_chat_at_a_terminal_keeps_the_smallest_budget(tmp_path):
    model = tiny.save(tmp_path / "model", "llama", hidden_size=512, intermediate_size=2048)
    minimum = forked("plan", model, "--json").json["minimum_bytes"]
    shown = at_terminal("run", model, *SHORT, "--json", "--memory", minimum, keys=["/save a", "one", "two", "/exit"])
    answers = [json.loads(line[line.index("{") :]) for line in shown.splitlines() if "peak_memory_bytes" in line]
    assert len(answers) == 2 and answers[-1]["stats"]["peak_memory_bytes"] <= minimum
    assert "answer 4" in at_terminal("run", model, "Hi", *SHORT, "--memory", minimum)


def test_turns_that_left_the_context_are_still_saved():
    conversation = Conversation(model="m", system="S")
    for question in "ab":
        conversation.add_turn(turn(question))
    conversation.drop_oldest(2)
    conversation.save_as(SavedChat("long"))
    conversation.drop_oldest(2)
    conversation.add_turn(turn("c"))
    assert stored("long") == ["a", "b", "c"] and conversation.messages == [
        {"role": "system", "content": "S"},
        *turn("c"),
    ]


def test_only_the_end_of_a_long_conversation_is_read():
    saved = SavedChat("long")
    saved.append([{"role": "system", "content": "S"}, *turn("x" * 5000), *turn("y" * 300), *turn("z")], model="m")
    assert saved.resume(max_bytes=1000) == ("S", [*turn("y" * 300), *turn("z")], False)
    assert saved.resume(max_bytes=400) == ("S", turn("z"), False)
    assert saved.resume(max_bytes=9000).is_whole


def test_a_failed_write_loses_nothing_and_is_made_up_for(monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    conversation = Conversation(model="m", system=None)
    conversation.resume(SavedChat("c"), context=100)
    conversation.add_turn(turn("one"))
    with monkeypatch.context() as patched, pytest.raises(TightfitError, match=r"Cannot save .* No space"):
        patched.setattr(os, "fsync", fail)
        conversation.add_turn(turn("two"))
    assert stored("c") == ["one"]
    SavedChat("c").append(turn("from another terminal"), model="m")
    conversation.add_turn(turn("three"))
    assert stored("c") == ["one", "from another terminal", "two", "three"]


def test_a_conversation_survives_an_editor_and_a_damaged_one_is_left_alone():
    saved = SavedChat("c")
    saved.append(turn("one"), model="m")
    clean = saved.path.read_bytes()
    saved.path.write_bytes(b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n\r\n").rstrip())
    saved.append(turn("two"), model="m")
    assert saved.resume(max_bytes=1000).messages == [*turn("one"), *turn("two")]

    damaged = {"has format 2": clean.replace(b": 1", b": 2"), "Line 4 of": clean + b"{", "no version": b"[" * 9999}
    for message, content in damaged.items():
        saved.path.write_bytes(content)
        with pytest.raises(TightfitError, match=message):
            Conversation(model="m", system=None).resume(saved, context=100)
        assert saved.path.read_bytes() == content and len(list_chats()) == 1


@settings(max_examples=20)
@given(st.lists(st.text() | st.just("\udcff\u2028\r\n"), min_size=2, max_size=2))
def test_any_text_is_saved_as_it_is(texts):
    saved = SavedChat("any")
    saved.append(turn(*texts), model="m")
    assert saved.resume(max_bytes=10**6).messages[-2:] == turn(*texts)


def test_the_history_is_bounded_and_a_later_format_is_left_alone(tmp_path, capsys):
    path = tmp_path / "history.json"
    path.write_text(json.dumps({"version": 1, "entries": [str(number) for number in range(500)]}))
    for entry in ("a\nb", "7", "x" * 5000):
        InputHistory(path).add(entry)
    entries = InputHistory(path).entries()
    assert (len(entries), entries[0], entries[-2:], entries.count("7")) == (500, "1", ["a\nb", "7"], 1)

    path.write_text(json.dumps({"version": 1, "entries": [f"{number:4000}" for number in range(32)]}))
    InputHistory(path).add("y" * 4000)
    entries = InputHistory(path).entries()
    assert path.stat().st_size <= 128 * 1024 and (int(entries[0]), entries[-1]) == (1, "y" * 4000)

    path.write_text('{"version": 2}')
    InputHistory(path).add("a")
    assert path.read_text() == '{"version": 2}' and "No history is kept" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\x89PNG", "not UTF-8"), (b"a\0b\0", "not UTF-8"), (b"\n", "is empty"), (b"x" * 1300, "too long.*100 tokens")],
)
def test_a_file_that_cannot_be_sent(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(TightfitError, match=message):
        read_attachments([str(tmp_path / "file")], context=100)


def test_paths_are_completed_as_they_were_spelled(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path(tmp_path, "notes [1]").mkdir()
    assert complete_path("~/notes [") == ["~/notes [1]/"]
