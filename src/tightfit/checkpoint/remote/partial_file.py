"""A download in progress, in a form that another process can continue.

The file is divided into pieces, each of which is filled from its start. After the file's own bytes comes a trailer
of little-endian 32-bit integers: the format's version, and then the bytes of each piece that are safely on disk. The
trailer is cut off when the file is whole, so a file of exactly the final size is complete.
"""

import os
import struct
from contextlib import suppress
from pathlib import Path

from tightfit.sizes import MIB

_VERSION = 1  # which also fixes how a file is divided
_SMALLEST_PIECE, _LARGEST_PIECE = MIB, 64 * MIB
_USUAL_PIECES = 16


class PartialFile:
    def __init__(self, path: Path, size: int) -> None:
        """Reads what an earlier process recorded, and changes nothing on disk."""
        self.path, self.size = path, size
        piece_size = min(max(-(-size // _USUAL_PIECES), _SMALLEST_PIECE), _LARGEST_PIECE)
        self.pieces = [range(start, min(start + piece_size, size)) for start in range(0, size, piece_size)]
        self._trailer = struct.Struct(f"<{1 + len(self.pieces)}I")
        self.filled = self._recorded()
        """The bytes that have been written to each piece."""

    @property
    def missing_bytes(self) -> int:
        return self.size - sum(self.filled)

    @property
    def leading_bytes(self) -> int:
        """The length of the file's start that has no gap."""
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

    def _recorded(self) -> list[int]:
        """A file that is absent, or whose trailer is damaged or of another version, counts as empty."""
        lengths = [len(piece) for piece in self.pieces]
        with suppress(OSError, struct.error), self.path.open("rb") as file:
            if os.fstat(file.fileno()).st_size == self.size:
                return lengths
            file.seek(self.size)
            version, *filled = self._trailer.unpack(file.read(self._trailer.size + 1))
            if version == _VERSION and all(count <= length for count, length in zip(filled, lengths, strict=True)):
                return filled
        return [0] * len(lengths)
