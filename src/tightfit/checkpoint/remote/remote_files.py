"""Reads remote shards through the disk cache, and fetches from the Hub what the cache lacks."""

import mmap
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from tightfit.checkpoint.remote.disk_cache import DiskCache
from tightfit.checkpoint.remote.range_client import RangeClient
from tightfit.platform.files import CACHE_BLOCK_BYTES, Extent, LocalFiles, ReadPriority


class _EdgeBlock:
    """A block of which a read needs only a part. The read of the neighbouring range may need the rest."""

    def __init__(self) -> None:
        self.buffer = memoryview(mmap.mmap(-1, CACHE_BLOCK_BYTES, mmap.MAP_PRIVATE))  # aligned for direct I/O
        self.settled = threading.Event()
        """Set when the read that fills the buffer has ended, in whatever way."""
        self.is_filled = False
        self.is_cached = False


class CachedRanges:
    """A read-through cache of byte ranges: a `DiskCache` in front of a `RangeClient`."""

    def __init__(self, ranges: RangeClient, cache: DiskCache) -> None:
        self._client = ranges
        self.cache = cache
        self._edges_in_flight: dict[tuple[str, int], _EdgeBlock] = {}  # by file and block
        self._lock = threading.Lock()

    def read(
        self, file: str, offset: int, into: memoryview, always: bool, cancelled: Callable[[], bool] = lambda: False
    ) -> bool:
        """Fills `into` from a file, and returns whether the cache now has all of those bytes.

        `always` says that every token uses them. The cache works in whole blocks. Those that lie inside the range are
        read straight into `into`. A partial block at either end goes through a buffer of its own, which reads that run
        at the same time share, so that it is fetched once.
        """
        stop = offset + len(into)
        buffers: dict[int, memoryview] = {}  # of the consecutive blocks that this read fills
        edges: dict[int, _EdgeBlock] = {}
        all_cached = True
        is_filled = False
        try:
            for block in range(offset // CACHE_BLOCK_BYTES, -(-stop // CACHE_BLOCK_BYTES)):
                block_start = block * CACHE_BLOCK_BYTES
                if offset <= block_start <= stop - CACHE_BLOCK_BYTES:
                    buffers[block] = into[block_start - offset :][:CACHE_BLOCK_BYTES]
                    continue
                own_edge = _EdgeBlock()
                with self._lock:
                    edges[block] = self._edges_in_flight.setdefault((file, block), own_edge)
                    if edges[block] is own_edge:
                        buffers[block] = own_edge.buffer
            if buffers:
                all_cached = self._fill(file, min(buffers), list(buffers.values()), always, cancelled)
            is_filled = not cancelled()
        finally:
            # A read settles its own edges before it waits for any other's, so two never wait for each other.
            for block in edges.keys() & buffers.keys():
                with self._lock:
                    del self._edges_in_flight[file, block]
                edges[block].is_filled = is_filled
                edges[block].is_cached = all_cached
                edges[block].settled.set()

        for block, edge in edges.items():
            edge.settled.wait()
            if block not in buffers and not edge.is_filled:  # the other read failed
                edge = _EdgeBlock()
                edge.is_cached = self._fill(file, block, [edge.buffer], always, cancelled)
            all_cached &= edge.is_cached
            block_start = block * CACHE_BLOCK_BYTES
            start = max(block_start, offset)
            data = edge.buffer[start - block_start : stop - block_start]
            into[start - offset :][: len(data)] = data
        return all_cached

    def _fill(
        self, file: str, first_block: int, blocks: list[memoryview], always: bool, cancelled: Callable[[], bool]
    ) -> bool:
        """Fills consecutive blocks from the cache or else from the Hub, and returns whether the cache now has all."""
        all_cached = True
        for gap in self.cache.load(file, first_block, blocks, always=always):
            first_missing = first_block + gap.start
            missing = blocks[gap.start : gap.stop]
            self._client.fetch(file, first_missing * CACHE_BLOCK_BYTES, missing, cancelled)
            all_cached &= self.cache.store(
                file, first_missing, missing, always=always, is_intact=lambda: not cancelled()
            )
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
