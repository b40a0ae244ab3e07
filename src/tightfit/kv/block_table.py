"""The block table, which lists the pages that one sequence has in one layer."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tightfit import ops
from tightfit.kv.eviction import pages_for
from tightfit.kv.quantizers import Floats


class BlockTableEntry(NamedTuple):
    """One page of a sequence. `encoded` and `slot` together say where it is in the layer's `PagePool`."""

    encoded: bool
    slot: int
    shift: int = 0
    """The position that RoPE rotated its keys to, minus its position in the cache. Evicting earlier pages raises it."""
    escaped: bool = False
    """Whether it stays exact because its codec fitted it badly."""
    salience: float = 0.0
    """Its score under the `salient` policy, which evicts the lowest first."""


@dataclass(slots=True)
class BlockTable:
    """One sequence's pages in one layer, oldest first."""

    sink_pages: int = 1
    """The leading pages that are never evicted."""
    pages: list[BlockTableEntry] = field(default_factory=list)
    length: int = 0
    """The tokens in the cache. With `--kv-limit`, the sequence itself may be longer."""
    may_share_last_page: bool = False
    """Whether another sequence may have the last page too, in which case it is copied before it is written."""
    shared_basis: Floats | None = None
    """The basis of all its encoded keys, for `basis=shared`."""
    fitted_pages: int = 0
    """How many pages have been encoded so far, including those evicted since."""
    error_sums: tuple[float, ...] = (0.0, 0.0)
    """The total squared error of those pages, for keys and for values."""
    native: ops.Pages | None = None
    """The table in the form that the kernels read. A change to `pages` clears it, and `PagePool` rebuilds it."""
    encoded_pages: int = 0
    escaped_pages: int = 0
    """Both are counted whenever `native` is rebuilt."""

    def truncate(self, length: int) -> None:
        """Drops every token from `length` on. The cache must be exact."""
        del self.pages[pages_for(length) :]
        self.length = length
        self.may_share_last_page = True
        self.native = None

    def fork(self) -> "BlockTable":
        """Returns a table that shares all of this one's pages."""
        self.may_share_last_page = True
        return replace(self, pages=list(self.pages))
