"""Shards that are read from the disk cache or, failing that, from the Hub."""

import mmap
from collections.abc import Callable, Sequence
from pathlib import Path

from tightfit.checkpoint.remote.disk_cache import DiskCache
from tightfit.checkpoint.remote.range_client import RangeClient
from tightfit.platform.files import BLOCK, Extent, LocalFiles, ReadPriority

THREADS = 16


class CachedRanges:
    def __init__(self, ranges: RangeClient, cache: DiskCache) -> None:
        self._ranges, self.cache = ranges, cache

    def read(
        self, file: str, offset: int, into: memoryview, always: bool, cancelled: Callable[[], bool] = lambda: False
    ) -> bool:
        """Fills `into`, and says whether the cache has it now. Blocks that lie wholly inside go straight there."""
        first, stop = offset // BLOCK, offset + len(into)
        blocks, edges = [], []
        for start in range(first * BLOCK, stop, BLOCK):
            if offset <= start <= stop - BLOCK:
                blocks.append(into[start - offset :][:BLOCK])
            else:
                blocks.append(memoryview(mmap.mmap(-1, BLOCK, mmap.MAP_PRIVATE)))  # which is aligned
                edges.append((max(start, offset) - offset, blocks[-1][max(0, offset - start) : stop - start]))
        kept = True
        for gap in self.cache.load(file, first, blocks, always):
            wanted = blocks[gap.start : gap.stop]
            self._ranges.fetch(file, (first + gap.start) * BLOCK, wanted, cancelled)
            kept &= self.cache.store(file, first + gap.start, wanted, always, lambda: not cancelled())
        for place, edge in edges:
            into[place : place + len(edge)] = edge
        return kept


class RemoteFiles:
    """`FileSet`. Those that have a path are in the Hub's own cache, and are used where they lie."""

    threads = THREADS

    def __init__(self, names: Sequence[str], paths: Sequence[Path | None], ranges: CachedRanges) -> None:
        self._names, self._local, self._ranges = names, LocalFiles(paths), ranges
        self._closed = False

    def open(self) -> None:
        self._local.open()

    def read(self, extent: Extent, into: memoryview, priority: ReadPriority) -> None:
        if self._local.paths[extent.file]:
            self._local.read(extent, into, priority)
        else:
            name, always = self._names[extent.file], priority is ReadPriority.AHEAD
            self._ranges.read(name, extent.offset, into[: extent.size], always, lambda: self._closed)

    def close(self) -> None:
        self._closed = True
        self._local.close()
