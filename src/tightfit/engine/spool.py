"""Buffers for an answer that is kept until it is whole. They move to a temporary file once they are long."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from io import BytesIO
from typing import BinaryIO

from tightfit.platform.folders import TemporaryFile
from tightfit.sizes import KIB

_READ_BYTES = 4 * KIB


class ByteSpool:
    """Bytes that are only ever appended to."""

    def __init__(self, max_bytes_in_memory: int) -> None:
        self.size = 0
        self._max_bytes_in_memory = max_bytes_in_memory
        self._file: BinaryIO = BytesIO()

    def write(self, data: bytes) -> None:
        self._file.seek(self.size)
        self.size += self._file.write(data)
        if isinstance(self._file, BytesIO) and self.size > self._max_bytes_in_memory:
            in_memory = self._file.getvalue()
            self._file = TemporaryFile()
            self._file.write(in_memory)

    def read_blocks(self, block_bytes: int, *, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """Yields the bytes from `start` up to `end`, or to the last that was written."""
        end = self.size if end is None else end
        while start < end:
            self._file.seek(start)
            yield self._file.read(min(block_bytes, end - start))
            start += block_bytes

    def close(self) -> None:
        self._file.close()


@dataclass(frozen=True, slots=True)
class SpooledText:
    """One of several texts that share a spool, and so need only one file. In JSON, it becomes a string."""

    spool: ByteSpool
    start: int
    end: int
    prefix: str = ""
    is_json: bool = False
    """Whether the text is a JSON value already, which is to be written as it is."""

    def read_pieces(self) -> Iterator[str]:
        yield self.prefix
        yield from codecs.iterdecode(self.spool.read_blocks(_READ_BYTES, start=self.start, end=self.end), "utf-8")


class TextSpool:
    """A text that is read in pieces. In JSON, it becomes one string."""

    def __init__(self, max_bytes_in_memory: int) -> None:
        self._bytes = ByteSpool(max_bytes_in_memory)
        self.prefix = ""
        """What comes before the text that was written."""

    def __bool__(self) -> bool:
        return bool(self.prefix or self._bytes.size)

    def write(self, text: str) -> None:
        self._bytes.write(text.encode())

    def read(self) -> str:
        return "".join(self.read_pieces())

    def read_pieces(self) -> Iterator[str]:
        yield self.prefix
        yield from codecs.iterdecode(self._bytes.read_blocks(_READ_BYTES), "utf-8")

    def close(self) -> None:
        self._bytes.close()
