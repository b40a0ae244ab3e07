"""The matrices that every token uses: pin what fits, and stream the rest with reads ahead of compute."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from tightfit import ops
from tightfit.errors import TightfitError
from tightfit.memory.weight_chunks import WeightChunk
from tightfit.memory.weight_source import PrefetchRing, WeightSource
from tightfit.platform.arena import Region
from tightfit.platform.files import ReadPriority


def pin(pieces: Sequence[WeightChunk], region: Region) -> None:
    """Gives homes to as many pieces as fit, spread evenly, so that the disk works while pinned ones are multiplied."""
    total, passed, top = sum(piece.size for piece in pieces), 0, region.start
    for piece in pieces:
        passed += piece.size
        if top + piece.size <= region.start + region.size * passed // total:
            piece.address, top = top, top + piece.size


class WeightStreamer:
    """Pieces in the cycle of their use. A pinned piece is read like any other the first time, but to its home."""

    def __init__(
        self, weight_source: WeightSource, pieces: Sequence[WeightChunk], pinned: Region, ring: Region
    ) -> None:
        pin(pieces, pinned)
        self._pieces = pieces
        self._positions = {piece: position for position, piece in enumerate(pieces)}
        self._ring = PrefetchRing(weight_source, ring, ReadPriority.AHEAD)
        self._next = 0
        self._lent_below = 0

    def parts(self, pieces: Sequence[WeightChunk]) -> Iterator[list[list[ops.Slice]]]:
        """A linear's slices, as they are ready. Each batch is valid until the next is taken."""
        ready: list[ops.Slice] = []
        for piece in pieces:
            if piece.loaded is None:
                self._seek(piece)
                if ready:
                    yield [ready]
                    ready = []
                (slice,) = self._ring.queue[0][1].wait()
                at_home = self._home(piece) is not None
                if at_home:
                    piece.loaded = slice
                else:
                    yield [[slice]]
                self._ring.pop(at_home=at_home)
                self._read_ahead()
            if piece.loaded is not None:
                ready.append(piece.loaded)
        if ready:
            yield [ready]

    def lend(self, limit: int) -> None:
        """Keeps out of the arena below `limit`. Pieces whose homes are there stream until a later call frees them."""
        homes = (piece.address for piece in self._pieces if piece.address is not None)
        if any((home < limit) != (home < self._lent_below) for home in homes):
            self.restart()
        self._lent_below = limit
        for piece in self._pieces:
            if self._home(piece) is None:
                piece.loaded = None

    @property
    def failed(self) -> bool:
        """Whether a read ahead has, perhaps long ago."""
        return any(loading.failed for _, loading in self._ring.queue)

    def restart(self) -> None:
        """Forgets what was read ahead, but for what has safely reached its home."""
        queued = list(self._ring.queue)
        self._ring.clear()
        for piece, loading in queued:
            if self._home(piece) is not None:
                with suppress(TightfitError):  # it will be read again, and fail then
                    (piece.loaded,) = loading.wait()

    def _home(self, piece: WeightChunk) -> int | None:
        return piece.address if piece.address is not None and piece.address >= self._lent_below else None

    def _seek(self, piece: WeightChunk) -> None:
        """Puts the piece first in the queue. It already is, unless something was skipped, as the head can be."""
        if not self._ring.queue or self._ring.queue[0][0] is not piece:
            self.restart()
            piece.loaded, self._next = None, self._positions[piece]
            self._read_ahead()

    def _read_ahead(self) -> None:
        queue = self._ring.queue
        for _ in self._pieces:
            piece = self._pieces[self._next]
            if queue and queue[0][0] is piece:
                return
            if piece.loaded is None and not self._ring.offer(piece, self._home(piece), recurring=True):
                return
            self._next = (self._next + 1) % len(self._pieces)
