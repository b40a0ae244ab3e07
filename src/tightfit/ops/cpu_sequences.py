"""The CPU back end's operations through which tokens see other tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tightfit.ops._native import (
    Coding,
    CpuAttentionOptions,
    CpuEntryPages,
    Entries,
    Heads,
    Machine,
    Pages,
    Rows,
    States,
)
from tightfit.ops.backend import Backend
from tightfit.ops.cpu_rowwise import native_or_none
from tightfit.ops.operands import (
    Activation,
    Array,
    AttentionOptions,
    EntryAttentionBatch,
    IndexBatch,
    RecurrentShape,
    Span,
    SpilledRange,
    StateSpan,
)


def _native_options(options: AttentionOptions | None) -> CpuAttentionOptions | None:
    if options is None:
        return None
    groups, ratio, tail = options.selection or (None, 1, False)
    return CpuAttentionOptions(
        mask=options.mask,
        selection=native_or_none(groups),
        ratio=ratio,
        tail=tail,
        prior=native_or_none(options.prior),
        stores=options.stores,
        attends=options.attends,
    )


class CpuSequenceOperations(Backend):
    """The part of `CpuBackend` that has its attention, indexers and recurrent layers."""

    machine: Machine

    def pages(
        self, heads: Heads, exact: Array, encoded: Array, keys: Coding, values: Coding, table: NDArray[np.int32]
    ) -> Pages:
        return Pages(heads, exact, encoded, keys, values, table)

    def attend(
        self,
        qkv: Activation,
        spans: Sequence[Span],
        sinks: Activation | None,
        out: Activation,
        options: AttentionOptions | None,
    ) -> None:
        if options and options.mask is not None:
            self.replayable = False  # a mask names its positions, which a replay would not shift
        self.machine.attention(
            qkv.native, qkv.phases, spans, out.native, native_or_none(sinks), _native_options(options)
        )

    def attend_all(
        self,
        queries: Activation,
        keys: Activation,
        values: Activation,
        *,
        heads: int,
        scale: float,
        lengths: Sequence[int],
        out: Activation,
    ) -> None:
        self.replayable = False
        self.machine.attend_all(queries.native, keys.native, values.native, heads, scale, lengths, out.native)

    def attend_in_range(
        self,
        qkv: Activation,
        span: Span,
        pages: SpilledRange,
        sinks: Activation | None,
        out: Activation,
        options: AttentionOptions | None,
    ) -> None:
        self.replayable = False
        self.machine.attention_in_range(
            qkv.native,
            qkv.phases,
            span,
            first_page=pages.first_page,
            offsets=pages.offsets,
            window=pages.window,
            carried=Rows(pages.carried),
            out=out.native,
            sinks=native_or_none(sinks),
            options=_native_options(options),
        )

    def entry_pages(self, entries: Entries, pool: Array, slots: NDArray[np.int32]) -> CpuEntryPages:
        return CpuEntryPages(entries, pool, slots)

    def index_entries(self, batch: IndexBatch, spans: Sequence[Span], pages: SpilledRange | None) -> None:
        self.machine.index_entries(
            queries=batch.queries.native,
            keys=batch.keys.native,
            head_weights=native_or_none(batch.head_weights),
            work=batch.work.native,
            out=batch.out.native,
            spans=spans,
            pages=self._uncaptured_range(pages),
        )

    def attend_entries(self, batch: EntryAttentionBatch, spans: Sequence[Span], pages: SpilledRange | None) -> None:
        self.machine.attend_entries(
            queries=batch.queries.native,
            keys=batch.keys.native,
            scale=batch.scale,
            sinks=native_or_none(batch.sinks),
            selection=native_or_none(batch.selection),
            out=batch.out.native,
            spans=spans,
            pages=self._uncaptured_range(pages),
        )

    def encode_evenly(self, pages: Pages, page: int, keys: bool, records: NDArray[np.uint8]) -> float:
        return self.machine.encode_evenly(pages, page, keys, records)

    def states(self, pool: Array, spans: Sequence[StateSpan]) -> tuple[Array, Sequence[StateSpan]]:
        return pool, spans

    def recur(
        self,
        x: Activation,
        shape: RecurrentShape,
        vectors: Sequence[Activation],
        states: Any,
        layer: int,
        out: Activation,
    ) -> None:
        native_vectors = [vector.native for vector in vectors]
        self.machine.recur(shape, x.native, native_vectors, States(*states), layer, out.native)

    def _uncaptured_range(self, pages: SpilledRange | None) -> tuple[int, NDArray[np.int64], NDArray[np.uint8]] | None:
        """Returns a range as the kernels on entries take it. A step that reads one cannot be replayed."""
        if pages is None:
            return None
        self.replayable = False
        return pages.first_page, pages.offsets, pages.window
