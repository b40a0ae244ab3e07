"""The format of one file of the prompt cache. It is written and read through a small buffer, with direct I/O.

    header      a magic string, the format's version, the payload's size, and the entry's name
    payload
    padding     zeros, so that the file is a whole number of blocks
    checksum    XXH3 of all that comes before it

The name covers the model and the prefix, so a file that was copied under another name is found out like a damaged one.
"""

import os
import struct
from collections.abc import Iterable
from typing import TYPE_CHECKING

import xxhash

from tightfit.platform.arena import ALIGNMENT
from tightfit.sizes import round_up

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

VERSION = 1
NAME_BYTES = 20
_MAGIC = b"tightfit prompt\n"
_HEADER = struct.Struct(f"<{len(_MAGIC)}sIQ{NAME_BYTES}s")
_CHECKSUM_BYTES = 16


class UnusableEntryError(Exception):
    """An entry is missing, unreadable, damaged or foreign."""


def file_bytes(payload_bytes: int) -> int:
    """Returns the size of the file that holds a payload of this size."""
    return round_up(_HEADER.size + payload_bytes + _CHECKSUM_BYTES, ALIGNMENT)


def write_entry(
    descriptor: int, buffer: memoryview, *, name: bytes, size: int, pieces: Iterable["ReadableBuffer"]
) -> None:
    """Writes an entry whose `pieces` add up to `size` bytes. `buffer` must be aligned for direct I/O."""
    checksum = xxhash.xxh3_128()
    filled = 0

    def flush() -> None:
        nonlocal filled
        written = 0
        while written < filled:
            written += os.write(descriptor, buffer[written:filled])
        filled = 0

    def append(piece: "ReadableBuffer") -> None:
        nonlocal filled
        rest = memoryview(piece).cast("B")
        checksum.update(rest)
        while rest:
            count = min(len(rest), len(buffer) - filled)
            buffer[filled : filled + count] = rest[:count]
            filled += count
            rest = rest[count:]
            if filled == len(buffer):
                flush()

    append(_HEADER.pack(_MAGIC, VERSION, size, name))
    for piece in pieces:
        append(piece)
    append(bytes(_padding_bytes(size)))
    append(checksum.digest())
    flush()


class EntryReader:
    """Reads an entry's payload from front to back. The read that reaches its end also verifies the checksum.

    So nothing that was read may be trusted until `remaining` is 0.
    """

    def __init__(self, descriptor: int, buffer: memoryview, *, name: bytes) -> None:
        """`buffer` must be aligned for direct I/O, and is this reader's until it is done."""
        self._descriptor = descriptor
        self._buffer = buffer
        self._unread = buffer[:0]
        self._checksum = xxhash.xxh3_128()

        magic, version, size, stored_name = _HEADER.unpack(self._take(_HEADER.size))
        if (magic, version, stored_name) != (_MAGIC, VERSION, name):
            raise UnusableEntryError("it is another entry, or of another format")
        if os.fstat(descriptor).st_size != file_bytes(size):
            raise UnusableEntryError("it has the wrong size")
        self._size: int = size
        self.remaining: int = size
        """The bytes of the payload that have not been read."""
        if not size:
            self._verify()

    def read(self, size: int) -> bytearray:
        """Returns the payload's next `size` bytes."""
        if size > self.remaining:
            raise UnusableEntryError("it is too short")
        data = self._take(size)
        self.remaining -= size
        if size and not self.remaining:
            self._verify()
        return data

    def _verify(self) -> None:
        self._take(_padding_bytes(self._size))
        expected = self._checksum.digest()
        if self._take(_CHECKSUM_BYTES) != expected:
            raise UnusableEntryError("its checksum is wrong")

    def _take(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not self._unread:
                self._unread = self._buffer[: os.readv(self._descriptor, [self._buffer])]
                if not self._unread:
                    raise UnusableEntryError("it was cut short")
            count = size - len(data)
            data += self._unread[:count]
            self._unread = self._unread[count:]
        self._checksum.update(data)
        return data


def _padding_bytes(payload_bytes: int) -> int:
    return file_bytes(payload_bytes) - _HEADER.size - payload_bytes - _CHECKSUM_BYTES
