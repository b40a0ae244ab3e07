"""Exports a sequence's state as parts, which are streams of bytes, and imports it again.

A part of pages holds one position's page of every layer that has it. It says nothing of where the pages lay, so it
serves any budget, and it stays the same while the sequence grows, until one of its pages is encoded or dropped.

A snapshot, which is the whole of a state that cannot be truncated, begins with two more parts:

    tables      JSON: each layer's block table, with the form of each page in place of its number
    floats      the recurrent state, and each layer's shared basis
"""

import json
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from tightfit import ops
from tightfit.kv.block_table import BlockTable
from tightfit.kv.cache_shape import PageShape
from tightfit.kv.page_pool import PagePool
from tightfit.kv.paged_cache import PagedKVCache
from tightfit.kv.recurrent_state import RecurrentStates
from tightfit.ops import PAGE_TOKENS

_FLOATS_PER_PIECE = 1 << 16
_FLOAT_BYTES = 4
_UNEXPORTED_FIELDS = ("pages", "shared_basis", "native", "native_version")
_TABLE_FIELDS = [each.name for each in fields(BlockTable) if each.name not in _UNEXPORTED_FIELDS]


class ExportedPart(NamedTuple):
    """A part of a sequence's state. Its bytes are produced a piece at a time, and only if they are needed."""

    size: int
    pieces: Callable[[], Iterable[bytes | memoryview]]


class PartReader(Protocol):
    """The bytes of one part, from front to back."""

    remaining: int

    def read(self, size: int) -> bytearray:
        """Returns exactly `size` bytes, or raises."""


class _HeldPages(NamedTuple):
    """The pages that one layer has of a sequence, from its table's `freed_pages` on."""

    pool: PagePool
    table: BlockTable
    positions: Sequence[int]
    """Where each was in the text, in pages and in ascending order."""
    encoded: str
    """For each, "1" if it is encoded and "0" if it is exact."""

    @classmethod
    def of(cls, pool: PagePool, table: BlockTable, encoded: str) -> "_HeldPages":
        positions: Sequence[int] = range(table.freed_pages, table.freed_pages + len(encoded))
        if table.shifts:
            positions = [index + table.shifts[index] // PAGE_TOKENS for index in positions]
        return cls(pool, table, positions, encoded)


class _LayerPage(NamedTuple):
    """One layer's page in a part."""

    pool: PagePool
    table: BlockTable
    table_index: int
    is_encoded: bool

    @property
    def shape(self) -> PageShape:
        return self.pool.shape.encoded if self.is_encoded else self.pool.shape.exact


class SequenceExporter:
    """Copies sequences out of a KV cache and its recurrent states, and into them. See `Runner.export_sequence`."""

    def __init__(self, backend: ops.Backend, kv: PagedKVCache, states: RecurrentStates) -> None:
        self._backend = backend
        self._kv = kv
        self._states = states

    def export_pages(self, sequence: int, length: int) -> list[ExportedPart]:
        """Returns a part for each page of the first `length` tokens. The cache must be one that can be truncated."""
        exact = "0" * (length // PAGE_TOKENS)
        layers = [_HeldPages.of(pool, pool.block_tables[sequence], exact) for pool in self._kv.pools]
        size = sum(pool.shape.exact.bytes for pool in self._kv.pools)
        return [ExportedPart(size, partial(_read_pages, layers, position)) for position in range(len(exact))]

    def import_pages(self, sequence: int, length: int, parts: Iterable[PartReader]) -> None:
        """Appends pages that `export_pages` gave. The cache must have reserved memory for them."""
        with self._kv.importing(sequence, length) as tables:
            for part in parts:
                for pool, table in zip(self._kv.pools, tables, strict=True):
                    _append_page(part, _LayerPage(pool, table, table_index=len(table.pages), is_encoded=False))
            for table in tables:
                table.length = length
                if len(table.pages) * PAGE_TOKENS != length:
                    raise ValueError(f"{len(table.pages)} pages do not hold exactly {length} tokens")

    def export_snapshot(self, sequence: int) -> list[ExportedPart]:
        """Returns all of a sequence's state."""
        layers = []
        for pool in self._kv.pools:
            table = pool.block_tables[sequence]
            encoded = "".join(str(int(pool.is_encoded(page))) for page in table.held_pages().tolist())
            layers.append(_HeldPages.of(pool, table, encoded))
        tables = json.dumps([_describe_table(layer) for layer in layers]).encode()

        state = self._state_pieces(sequence)
        bases = [layer.table.shared_basis for layer in layers if layer.table.shared_basis is not None]

        def read_floats() -> Iterator[memoryview]:
            for piece in state:
                yield self._backend.read(piece).data
            for basis in bases:
                yield np.ascontiguousarray(basis, np.float32).data

        float_count = sum(map(len, state)) + sum(basis.size for basis in bases)
        parts = [ExportedPart(len(tables), lambda: [tables]), ExportedPart(float_count * _FLOAT_BYTES, read_floats)]
        for position in _positions(layers):
            size = sum(page.shape.bytes for page in _pages_at(layers, position))
            parts.append(ExportedPart(size, partial(_read_pages, layers, position)))
        return parts

    def import_snapshot(self, sequence: int, length: int, parts: Iterable[PartReader]) -> None:
        """Starts a sequence from what `export_snapshot` gave. The cache must have reserved memory for it."""
        parts = iter(parts)
        part = next(parts)
        descriptions = json.loads(part.read(part.remaining))

        part = next(parts)
        for piece in self._state_pieces(sequence):
            self._backend.write(piece, np.frombuffer(part.read(len(piece) * _FLOAT_BYTES), np.float32))

        with self._kv.importing(sequence, length) as tables:
            layers = []
            for pool, table, description in zip(self._kv.pools, tables, descriptions, strict=True):
                _fill_table(table, description, floats=part)
                layers.append(_HeldPages.of(pool, table, description["encoded"]))
            for position, part in zip(_positions(layers), parts, strict=True):
                for page in _pages_at(layers, position):
                    _append_page(part, page)

    def _state_pieces(self, sequence: int) -> list[ops.Array]:
        """Returns views that together are a sequence's recurrent state, each small enough to copy."""
        return [
            floats[start : start + _FLOATS_PER_PIECE]
            for floats in self._states.floats(sequence)
            for start in range(0, len(floats), _FLOATS_PER_PIECE)
        ]


def _describe_table(layer: _HeldPages) -> dict[str, Any]:
    basis = layer.table.shared_basis
    description = {name: getattr(layer.table, name) for name in _TABLE_FIELDS}
    return description | {"encoded": layer.encoded, "basis_shape": None if basis is None else basis.shape}


def _fill_table(table: BlockTable, description: dict[str, Any], *, floats: PartReader) -> None:
    """Gives an empty table all but its pages."""
    for name in _TABLE_FIELDS:
        setattr(table, name, description[name])
    table.error_sums = tuple(table.error_sums)
    table.pages.extend([0] * table.freed_pages)
    if shape := description["basis_shape"]:
        stored = floats.read(int(np.prod(shape)) * _FLOAT_BYTES)
        table.shared_basis = np.frombuffer(stored, np.float32).reshape(shape)


def _positions(layers: Sequence[_HeldPages]) -> list[int]:
    """Returns the positions at which any layer has a page."""
    return sorted(set[int]().union(*(layer.positions for layer in layers)))


def _pages_at(layers: Sequence[_HeldPages], position: int) -> Iterator[_LayerPage]:
    for pool, table, positions, encoded in layers:
        held = bisect_left(positions, position)
        if held < len(positions) and positions[held] == position:
            yield _LayerPage(pool, table, table_index=table.freed_pages + held, is_encoded=encoded[held] == "1")


def _read_pages(layers: Sequence[_HeldPages], position: int) -> Iterator[memoryview]:
    for page in _pages_at(layers, position):
        yield page.pool.read_records(page.table.pages[page.table_index]).view(np.uint8).data


def _append_page(part: PartReader, page: _LayerPage) -> None:
    records = np.frombuffer(part.read(page.shape.bytes), page.shape.dtype)
    page.table.native = None
    page.table.pages.append(page.pool.add_page(records, encoded=page.is_encoded))
