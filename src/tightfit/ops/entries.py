"""The operations on a layer's second cache, which has one entry for each group of tokens.

Both are `PagedOp`s, over the pages that `Backend.entry_pages` describes. Both take `keys` [tokens, dim], of which the
last row of each group is stored as that group's entry. A token sees only the groups that are complete with it.
"""

from collections.abc import Sequence

from tightfit.ops._native import Entries, index_work_floats
from tightfit.ops.operands import Activation, EntryAttentionBatch, IndexBatch, Span, SpilledRange, activation_bytes
from tightfit.ops.rowwise import empty


class IndexerOp:
    """Chooses the `top` groups that each token attends to. It overwrites `queries` [tokens, heads, dim].

    An entry's score is the sum over heads of weight * relu(query . entry). `out` has the numbers of the best groups in
    ascending order, padded with -1. Ties go to the lower number.
    """

    def __init__(
        self, queries: Activation, keys: Activation, head_weights: Activation | None, entries: Entries, top: int
    ) -> None:
        if keys.width != entries.dim:
            raise ValueError("the keys do not fit the entries")
        self.out = empty(queries, top)
        self._batch = IndexBatch(queries, keys, head_weights, work=empty(queries, index_work_floats(top)), out=self.out)

    @staticmethod
    def scratch_bytes(tokens: int, top: int) -> int:
        """Returns all that it pushes, `out` included."""
        return activation_bytes(tokens, top) + activation_bytes(tokens, index_work_floats(top))

    def add(self, spans: Sequence[Span]) -> None:
        self.out.backend.index_entries(self._batch, spans, None)

    def add_range(self, span: Span, pages: SpilledRange) -> None:
        self.out.backend.index_entries(self._batch, [span], pages)


class EntryAttentionOp:
    """Attends to the entries, each of which is a key and a value: to all, or to an indexer's `selection`.

    `out` [tokens, heads * (dim + 2)] has unfinished softmaxes, which an `AttentionOp` takes as its `prior`.
    """

    def __init__(
        self,
        queries: Activation,
        keys: Activation,
        entries: Entries,
        *,
        scale: float,
        sinks: Activation | None = None,
        selection: Activation | None = None,
    ) -> None:
        self.out = empty(queries, queries.width // entries.dim * (entries.dim + 2))
        self._batch = EntryAttentionBatch(queries, keys, scale, sinks, selection, self.out)

    def add(self, spans: Sequence[Span]) -> None:
        self.out.backend.attend_entries(self._batch, spans, None)

    def add_range(self, span: Span, pages: SpilledRange) -> None:
        self.out.backend.attend_entries(self._batch, [span], pages)
