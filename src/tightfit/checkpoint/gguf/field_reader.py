"""`FieldReader`, which reads the numbers and strings of a GGUF header in order, through a small window."""

import struct
from collections.abc import Iterator

from tightfit.checkpoint.source import CheckpointSource
from tightfit.errors import CheckpointError
from tightfit.sizes import KIB, MB, MIB, format_size

MAX_HEADER_BYTES = 100 * MB

_FIRST_READ_BYTES = 64 * KIB
_MAX_READ_BYTES = MIB
_MAX_ITEM_BYTES = MIB
_LENGTH = struct.Struct("<Q")


class FieldReader:
    """A cursor in a file's header. It fetches no byte twice, and holds little more than one read's bytes.

    Each read is twice as long as the last, up to a limit, so a short header and a long one both take few requests.
    """

    def __init__(
        self, source: CheckpointSource, file: str, *, location: str, start: int = 0, stop: int | None = None
    ) -> None:
        """`location` names the file in errors. Nothing is fetched beyond `stop`, which defaults to the file's end."""
        self.location = location
        self.file_size = source.size(file) or 0
        self._source = source
        self._file = file
        self._stop = self.file_size if stop is None else stop
        self._window = b""
        self._window_start = start
        self._cursor = 0  # in the window
        self._read_bytes = _FIRST_READ_BYTES

    @property
    def position(self) -> int:
        return self._window_start + self._cursor

    def damaged(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.location} is damaged: {cause}. Download it again.")

    def peek(self, size: int) -> bytes:
        """Returns the next bytes without moving on. There are fewer at the file's end."""
        self._fill(min(size, self._stop - self.position))
        return self._window[self._cursor : self._cursor + size]

    def read(self, size: int) -> bytes:
        self._fill(size)
        self._cursor += size
        return self._window[self._cursor - size : self._cursor]

    def skip(self, size: int) -> None:
        """Moves on, without fetching the bytes in between."""
        self._require(size)
        self._cursor += size
        if self._cursor > len(self._window):
            self._window_start = self.position
            self._window = b""
            self._cursor = 0

    def uint32(self) -> int:
        return int.from_bytes(self.read(4), "little")

    def uint64(self) -> int:
        return int.from_bytes(self.read(8), "little")

    def string(self, what: str, max_bytes: int) -> bytes:
        """Reads a string, which is stored as its length and then its bytes. `what` names it in an error."""
        size = self.uint64()
        if size > max_bytes:
            raise self.damaged(f"it claims {size:,} bytes for {what}")
        return self.read(size)

    def strings(self, count: int, key: str) -> Iterator[bytes]:
        """Yields the `count` strings of the array `key`.

        A vocabulary and its merges are 750,000 strings, so those that lie inside the window get a loop without calls.
        """
        unpack_length = _LENGTH.unpack_from
        while count:
            yield self.string(f"an item of {key}", _MAX_ITEM_BYTES)
            count -= 1
            window = self._window
            window_size = len(window)
            cursor = self._cursor
            while count and cursor + 8 <= window_size:
                start = cursor + 8
                stop = start + unpack_length(window, cursor)[0]
                if stop > window_size:
                    break
                yield window[start:stop]
                cursor = stop
                count -= 1
            self._cursor = cursor

    def _require(self, size: int) -> None:
        """Raises unless the header can have `size` more bytes."""
        stop = self.position + size
        if stop > MAX_HEADER_BYTES:
            raise self.damaged(f"it claims a header of more than {format_size(MAX_HEADER_BYTES)}")
        if stop > self._stop:
            raise self._truncated()

    def _truncated(self) -> CheckpointError:
        return CheckpointError(f"{self.location} is truncated: it ends inside its header. Download it again.")

    def _fill(self, size: int) -> None:
        """Makes the window hold the next `size` bytes."""
        missing = self._cursor + size - len(self._window)
        if missing <= 0:
            return
        self._require(size)
        offset = self._window_start + len(self._window)
        wanted = min(max(missing, self._read_bytes), self._stop - offset)
        self._read_bytes = min(2 * self._read_bytes, _MAX_READ_BYTES)
        unread = self._window[self._cursor :]
        self._window_start = self.position
        self._cursor = 0
        self._window = unread + self._source.read_range(self._file, offset, wanted)
        if len(self._window) < size:
            raise self._truncated()
