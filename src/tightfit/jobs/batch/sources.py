"""Reads a batch's records from JSONL, from a table or from a folder of texts. Each can be read any number of times."""

import os
import sqlite3
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from tightfit.errors import TightfitError
from tightfit.jobs.records.csv_table import CsvTable
from tightfit.jobs.records.input_columns import columns_to_keep
from tightfit.jobs.records.job_identity import contents_digest
from tightfit.jobs.records.journal import file_version, records_changed_error
from tightfit.jobs.records.line_reader import (
    MAX_RECORD_CHARS,
    TOO_LONG_MESSAGE,
    TextLine,
    normalize_name,
    parse_json,
    read_nonblank_lines,
)

TEXT_COLUMN = "text"
"""The name that a template has for a file's contents, and for a line of JSONL that is only a string."""


class SourceRecord(NamedTuple):
    """One record, before anything is made of its columns."""

    id: Any
    """Its own id, or else its number among the records, from 1."""
    line: int | None
    """None for a file in a folder."""
    columns: Mapping[str, Any]
    kept_columns: Mapping[str, Any]
    """Those that its row of the output keeps."""
    chars: int = 0
    """The number of characters that were parsed."""
    error: str | None = None
    """Why it cannot be read."""

    @property
    def location(self) -> str:
        return f"{self.id!r:.200}" if self.line is None else f"Line {self.line:,}"


class RecordSource(ABC):
    """The records at a path."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._version = file_version(path)

    @abstractmethod
    def __iter__(self) -> Iterator[SourceRecord]: ...

    def digest(self) -> str:
        """Returns a hash of the records, and of how they are read."""
        return f"{contents_digest(self.path)} {type(self).__name__}"

    def require_unchanged(self) -> None:
        if file_version(self.path) != self._version:
            raise records_changed_error(self.path)


class JsonlSource(RecordSource):
    """A file with a JSON object on each line. A bare string or list stands for an object with one key."""

    def __init__(self, path: Path, *, id_name: str, bare_text_key: str) -> None:
        super().__init__(path)
        self._id_name = id_name
        self._bare_text_key = bare_text_key

    def __iter__(self) -> Iterator[SourceRecord]:
        for number, line in enumerate(read_nonblank_lines(self.path), start=1):
            yield self._read(line, number)

    def _read(self, line: TextLine, number: int) -> SourceRecord:
        chars = 0 if line.is_too_long else len(line.text)
        try:
            columns = self._as_object(parse_json(line))
            columns_to_keep(columns, id_name="")  # which also checks the id's nesting
        except TightfitError as error:
            return SourceRecord(number, line.number, columns={}, kept_columns={}, chars=chars, error=str(error))
        ids = [value for key, value in columns.items() if normalize_name(key) == self._id_name]
        return SourceRecord(
            id=ids[0] if ids else number,
            line=line.number,
            columns=columns,
            kept_columns=columns_to_keep(columns, id_name=self._id_name),
            chars=chars,
            error=f"It has the key {self._id_name!r:.60} twice." if len(ids) > 1 else None,
        )

    def _as_object(self, value: Any) -> dict[str, Any]:
        if isinstance(value, str):
            return {self._bare_text_key: value}
        if isinstance(value, list):
            return {"messages": value}
        if not isinstance(value, dict):
            raise TightfitError('It must be an object, such as {"prompt": "Hello"}.')
        return value


class TableSource(RecordSource):
    """A CSV or TSV file with a header."""

    def __init__(self, path: Path, *, id_name: str, required: Sequence[str]) -> None:
        super().__init__(path)
        self.table = CsvTable(path, required=required, likely=["id", "prompt", TEXT_COLUMN])
        self._id_name = id_name

    def __iter__(self) -> Iterator[SourceRecord]:
        id_index = self.table.indices.get(self._id_name)
        for number, row in enumerate(self.table.rows(), start=1):
            columns = self.table.columns(row)
            message = None
            try:
                self.table.check_row(row)
            except TightfitError as error:
                message = str(error)
            yield SourceRecord(
                id=number if id_index is None else row.cell(id_index) or number,
                line=row.line,
                columns=columns,
                kept_columns=columns_to_keep(columns, id_name=self._id_name),
                chars=row.width + sum(map(len, row.cells)) + sum(map(len, columns)),
                error=message,
            )


class FolderSource(RecordSource):
    """The files in a folder and below it, in the order of their paths. Hidden files and folders are left out."""

    def __init__(self, path: Path, *, excluding: Path) -> None:
        """The listing is sorted in a temporary database, so that it takes no more memory for more files."""
        super().__init__(path)
        self._listing = sqlite3.connect("")
        weakref.finalize(self, self._listing.close)
        self._listing.execute("CREATE TABLE files (name BLOB PRIMARY KEY, version TEXT) WITHOUT ROWID")
        excluded = os.path.realpath(excluding)
        files = (file for file in _walk(path) if os.path.realpath(file) != excluded)
        rows = ((os.fsencode(file.relative_to(path)), str(file_version(file))) for file in files)
        try:
            self._listing.executemany("INSERT INTO files VALUES (?, ?)", rows)
        except OSError as error:
            raise TightfitError(f"Cannot read {error.filename}: {error.strerror}.") from error

    def __iter__(self) -> Iterator[SourceRecord]:
        for encoded_name, version in self._listing.execute("SELECT name, version FROM files ORDER BY name"):
            name = os.fsdecode(encoded_name)
            try:
                text = _read_text(self.path / name)
                columns = {"id": name, TEXT_COLUMN: text}
                record = SourceRecord(name, line=None, columns=columns, kept_columns={}, chars=len(text))
            except TightfitError as error:
                record = SourceRecord(name, line=None, columns={}, kept_columns={}, error=str(error))
            if str(file_version(self.path / name)) != version:
                raise records_changed_error(self.path / name)
            yield record

    def digest(self) -> str:
        contents = xxhash.xxh3_128()
        for record in self:
            contents.update(ascii((record.id, record.columns.get(TEXT_COLUMN))).encode())
        return contents.hexdigest()

    def require_unchanged(self) -> None:
        """Does nothing, since each file is checked whenever it is read."""


def _walk(folder: Path) -> Iterator[Path]:
    """Yields the regular files that are not hidden. It follows links to files, and none to folders."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from _walk(Path(entry.path))
            elif entry.is_file():
                yield Path(entry.path)


def _read_text(path: Path) -> str:
    not_text = TightfitError("It is not UTF-8 text. Save the file as UTF-8.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_RECORD_CHARS + 1)
    except UnicodeDecodeError:
        raise not_text from None
    except OSError as error:
        raise TightfitError(f"It cannot be read: {error.strerror}.") from None
    if "\0" in text:
        raise not_text
    if len(text) > MAX_RECORD_CHARS:
        raise TightfitError(TOO_LONG_MESSAGE)
    return text.strip()
