"""Reads remote shards through the disk cache, and fetches from the Hub what the cache lacks."""

import mmap
from collections.abc import Callable, Sequence
from pathlib import Path

from tightfit.checkpoint.remote.disk_cache import DiskCache
from tightfit.checkpoint.remote.range_client import RangeClient
from tightfit.platform.files import CACHE_BLOCK_BYTES, Extent, LocalFiles, ReadPriority


class CachedRanges:
    """A read-through cache of byte ranges: a `DiskCache` in front of a `RangeClient`."""

    def __init__(self, ranges: RangeClient, cache: DiskCache) -> None:
        self._client = ranges
        self.cache = cache

    def read(
        self, file: str, offset: int, into: memoryview, always: bool, cancelled: Callable[[], bool] = lambda: False
    ) -> bool:
        """Fills `into` from a file, and returns whether the cache now has all of those bytes.

        `always` says that every token uses them. The cache works in whole blocks. Those that lie inside the range are
        read straight into `into`, and a partial block at either end goes through a buffer of its own.
        """
        first_block = offset // CACHE_BLOCK_BYTES
        stop = offset + len(into)
        blocks = []
        edges = []  # for each partial block: an offset in `into`, and the bytes that go there
        for block_start in range(first_block * CACHE_BLOCK_BYTES, stop, CACHE_BLOCK_BYTES):
            if offset <= block_start <= stop - CACHE_BLOCK_BYTES:
                blocks.append(into[block_start - offset :][:CACHE_BLOCK_BYTES])
            else:
                buffer = memoryview(
                    mmap.mmap(-1, CACHE_BLOCK_BYTES, mmap.MAP_PRIVATE)
                )  # a mapping is aligned for direct I/O
                blocks.append(buffer)
                start = max(block_start, offset)
                edges.append((start - offset, buffer[start - block_start : stop - block_start]))

        all_cached = True
        for gap in self.cache.load(file, first_block, blocks, always=always):
            first_missing = first_block + gap.start
            missing = blocks[gap.start : gap.stop]
            self._client.fetch(file, first_missing * CACHE_BLOCK_BYTES, missing, cancelled)
            all_cached &= self.cache.store(
                file, first_missing, missing, always=always, is_intact=lambda: not cancelled()
            )
        for destination, data in edges:
            into[destination : destination + len(data)] = data
        return all_cached


class RemoteFiles:
    """A `FileSet` of shards on the Hub. A shard that has been downloaded whole has a path, and is read from there."""

    threads = 16

    def __init__(self, names: Sequence[str], paths: Sequence[Path | None], ranges: CachedRanges) -> None:
        self._names = names
        self._local = LocalFiles(paths)
        self._ranges = ranges
        self._closed = False

    def open(self) -> None:
        self._local.open()

    def read(self, extent: Extent, into: memoryview, priority: ReadPriority) -> None:
        if self._local.paths[extent.file]:
            self._local.read(extent, into, priority)
            return
        self._ranges.read(
            self._names[extent.file],
            extent.offset,
            into[: extent.size],
            always=priority is ReadPriority.AHEAD,
            cancelled=lambda: self._closed,
        )

    def close(self) -> None:
        self._closed = True
        self._local.close()
