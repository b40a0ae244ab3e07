"""Conversations that the user has given a name. Of one that has none, only the input history is stored.

Each is `chats/NAME.jsonl` in the user's data folder. Its first line is `{"version": 1, "model": ...}`, and every other
line is a message in OpenAI's shape. The last system message is the one that counts, wherever it stands.
"""

import json
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tightfit.errors import TightfitError
from tightfit.platform.folders import data_folder
from tightfit.platform.private_files import replacing_private_file
from tightfit.sizes import KIB
from tightfit.text.chat_template import Message

VERSION = 1
_SUFFIX = ".jsonl"
_NAME = re.compile(r"\w[\w .-]{0,59}")
_MAX_HEADER_BYTES = 16 * KIB
_BLOCK_BYTES = 64 * KIB
_ROLES = ("system", "user", "assistant")


class ResumedChat(NamedTuple):
    """The end of a saved conversation."""

    system: str | None
    messages: list[Message]
    """The latest turns, without the system message."""
    is_whole: bool
    """Whether those are all the turns that the file has."""


class ChatSummary(NamedTuple):
    """What a list of conversations shows of one."""

    name: str
    model: str
    modified: float


def encode_messages(messages: Iterable[Message]) -> Iterator[bytes]:
    """Yields each message's line. A lone surrogate, as from a terminal that is not UTF-8, becomes its JSON escape."""
    for message in messages:
        yield json.dumps(message, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def chats_folder() -> Path:
    folder = data_folder()
    if folder is None:
        raise TightfitError("There is no home folder to keep conversations in. Set XDG_DATA_HOME to a folder for them.")
    return folder / "chats"


def list_chats() -> list[ChatSummary]:
    """Lists the saved conversations, the latest first."""
    paths = (path for path in chats_folder().glob(f"*{_SUFFIX}") if _NAME.fullmatch(path.stem))
    return sorted((SavedChat(path.stem).summary() for path in paths), key=lambda chat: -chat.modified)


class SavedChat:
    """The file of one conversation, which need not exist yet."""

    def __init__(self, name: str) -> None:
        if not _NAME.fullmatch(name):
            raise TightfitError(
                f"{name!r:.80} cannot name a conversation. Use up to 60 letters, digits, spaces, dots and dashes, "
                "and begin with a letter or a digit."
            )
        self.name = name
        self.path = chats_folder() / f"{name}{_SUFFIX}"

    def exists(self) -> bool:
        return os.path.exists(self.path)

    def summary(self) -> ChatSummary:
        try:
            with self._reading() as (header, _):
                model = str(header.get("model"))
        except TightfitError:
            model = "(cannot be read)"
        return ChatSummary(name=self.name, model=model, modified=self.path.lstat().st_mtime)

    def resume(self, *, max_bytes: int) -> ResumedChat:
        """Reads the latest turns that have at most `max_bytes` of text together. The file may be of any length."""
        system = None
        is_whole = True
        kept: deque[tuple[Message, int]] = deque()
        kept_bytes = 0
        with self._reading() as (_, file):
            for number, line in enumerate(_read_lines(file, max_bytes=max_bytes), start=2):
                if line is None:  # no conversation that fits can reach back past this message
                    is_whole = False
                    kept.clear()
                    kept_bytes = 0
                    continue
                if not line.strip():
                    continue
                message = self._parse_message(line, number)
                if message["role"] == "system":
                    system = message["content"] or None
                    continue
                kept.append((message, len(line)))
                kept_bytes += len(line)
                while kept and (kept_bytes > max_bytes or kept[0][0]["role"] != "user"):
                    is_whole = False
                    _, dropped_bytes = kept.popleft()
                    kept_bytes -= dropped_bytes
        return ResumedChat(system=system, messages=[message for message, _ in kept], is_whole=is_whole)

    def read_blocks(self) -> Iterator[bytes]:
        """Yields the messages' lines in blocks. The last ends with a line break, which an editor may have left out."""
        last_block = b"\n"
        with self._reading() as (_, file):
            while block := file.read(_BLOCK_BYTES):
                last_block = block
                yield block
        if not last_block.endswith(b"\n"):
            yield b"\n"

    def create(self, lines: Iterable[bytes], *, model: str) -> None:
        """Writes a new conversation, from `encode_messages`. It never replaces another."""
        with self._replacing() as new_file:
            if self.exists():
                raise TightfitError(
                    f"There is a conversation named {self.name} already. Choose another name, or /delete that one."
                )
            new_file.write(_header_line(model))
            new_file.writelines(lines)

    def append(self, messages: Sequence[Message], *, model: str) -> None:
        """Adds messages after whatever the file holds by now, so two terminals lose none of each other's turns."""
        with self._replacing() as new_file:
            new_file.write(_header_line(model))
            if self.exists():
                new_file.writelines(self.read_blocks())
            new_file.writelines(encode_messages(messages))

    def delete(self) -> None:
        with self._explaining("delete"):
            self.path.unlink()

    @contextmanager
    def _reading(self) -> Iterator[tuple[dict[str, Any], BinaryIO]]:
        """Yields the header, and the file at its first message."""
        with self._explaining("read"), self.path.open("rb") as file:
            line = file.readline(_MAX_HEADER_BYTES)
            while line.isspace():
                line = file.readline(_MAX_HEADER_BYTES)
            header = _parse_object(line)
            if "version" not in header:
                raise TightfitError(f"{self.path} is not a saved conversation in UTF-8: it begins with no version.")
            if header["version"] != VERSION:
                raise TightfitError(
                    f"{self.path} has format {header['version']!r:.20}, and this tightfit reads format {VERSION}. "
                    "Upgrade tightfit."
                )
            yield header, file

    @contextmanager
    def _replacing(self) -> Iterator[BinaryIO]:
        with self._explaining("save"), replacing_private_file(self.path) as file:
            yield file

    @contextmanager
    def _explaining(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TightfitError(f"Cannot {action} the conversation {self.path}: {error.strerror}.") from error

    def _parse_message(self, line: bytes, number: int) -> Message:
        message = _parse_object(line)
        if message.get("role") not in _ROLES or not isinstance(message.get("content"), str):
            raise TightfitError(f"Line {number:,} of {self.path} is not a message with a role and a content.")
        return message


def _header_line(model: str) -> bytes:
    return json.dumps({"version": VERSION, "model": model}).encode() + b"\n"


def _parse_object(line: bytes) -> dict[str, Any]:
    """Returns the JSON object on a line, or an empty one if there is none."""
    try:
        value = json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _read_lines(file: BinaryIO, *, max_bytes: int) -> Iterator[bytes | None]:
    """Yields each line, or None in place of one that is longer than `max_bytes`."""
    while line := file.readline(max_bytes + 1):
        if len(line) <= max_bytes:
            yield line
            continue
        while line and not line.endswith(b"\n"):
            line = file.readline(max_bytes)
        yield None
