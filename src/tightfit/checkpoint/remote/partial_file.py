"""The on-disk format of an unfinished download, which another process can resume.

The file is divided into pieces, each of which is filled from its start. After the file's own bytes comes a trailer
of little-endian 32-bit integers: the format's version, and then the bytes of each piece that are safely on disk. The
trailer is cut off when the file is whole, so a file of exactly the final size is complete.
"""

import os
import struct
from contextlib import suppress
from pathlib import Path

from tightfit.sizes import MIB

_VERSION = 1  # the version also fixes how a file is divided, so changing the sizes below needs a new one
_MIN_PIECE_BYTES = MIB
_MAX_PIECE_BYTES = 64 * MIB
_TARGET_PIECES = 16


class PartialFile:
    """An unfinished download of `size` bytes, and how much of each piece it has."""

    def __init__(self, path: Path, size: int) -> None:
        """Reads what an earlier process recorded, and changes nothing on disk."""
        self.path = path
        self.size = size
        piece_size = -(-size // _TARGET_PIECES)
        piece_size = min(max(piece_size, _MIN_PIECE_BYTES), _MAX_PIECE_BYTES)
        self.pieces = [range(start, min(start + piece_size, size)) for start in range(0, size, piece_size)]
        self._trailer = struct.Struct(f"<{1 + len(self.pieces)}I")
        self.filled = self._read_trailer()
        """The bytes that have been written to each piece."""

    @property
    def missing_bytes(self) -> int:
        return self.size - sum(self.filled)

    @property
    def leading_bytes(self) -> int:
        """The bytes that have been written from the file's start up to the first gap."""
        for piece, filled in zip(self.pieces, self.filled, strict=True):
            if filled < len(piece):
                return piece.start + filled
        return self.size

    def save(self) -> None:
        """Records the progress so far, and creates the file if there is none."""
        trailer = self._trailer.pack(_VERSION, *self.filled)
        with open(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666), "wb") as file:
            os.fsync(file.fileno())  # first, so that even after a power cut the trailer counts no byte that was lost
            file.seek(self.size)
            file.write(trailer)
            file.truncate()

    def finish(self, destination: Path) -> None:
        """Cuts the trailer off, and moves the file to `destination`."""
        with self.path.open("r+b") as file:
            os.fsync(file.fileno())
            file.truncate(self.size)
            os.fsync(file.fileno())
        self.path.replace(destination)

    def _read_trailer(self) -> list[int]:
        """Returns the bytes that each piece has on disk.

        A file that is absent, or whose trailer is damaged or of another version, counts as empty.
        """
        lengths = [len(piece) for piece in self.pieces]
        with suppress(OSError, struct.error), self.path.open("rb") as file:
            if os.fstat(file.fileno()).st_size == self.size:
                return lengths
            file.seek(self.size)
            # Asking for one byte more makes a trailer that is too long fail to unpack.
            version, *filled = self._trailer.unpack(file.read(self._trailer.size + 1))
            if version == _VERSION and all(count <= length for count, length in zip(filled, lengths, strict=True)):
                return filled
        return [0] * len(lengths)
