"""The block table, which lists the pages that one sequence has in one layer."""

from array import array
from dataclasses import dataclass, field, replace

import numpy as np

from tightfit import ops
from tightfit.kv.page_store import PageNumbers
from tightfit.kv.quantizers import Floats


@dataclass(slots=True)
class BlockTable:
    """One sequence's pages in one layer, oldest first. A page's index in it is its first position over 64."""

    sink_pages: int = 1
    """The leading pages that are never evicted."""
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    """Their numbers in the `PageStore`."""
    freed_pages: int = 0
    """The leading pages that a sliding window has left behind. Their numbers no longer mean anything."""
    length: int = 0
    """The tokens in the cache. With `--kv-limit`, the sequence itself may be longer."""
    shifts: list[int] = field(default_factory=list)
    """With a limit, for each page: the position that RoPE rotated its keys to, minus its position in the cache."""
    saliences: list[float] = field(default_factory=list)
    """With a limit, for each page: its score under the `salient` policy, which evicts the lowest first."""
    escaped: list[int] = field(default_factory=list)
    """The indices of the pages that stay exact because their codec fitted them badly."""
    shared_basis: Floats | None = None
    """The basis of all its encoded keys, for `basis=shared`."""
    fitted_pages: int = 0
    """How many pages have been encoded so far, including those evicted since."""
    error_sums: tuple[float, ...] = (0.0, 0.0)
    """The total squared error of those pages, for keys and for values."""
    native: ops.Pages | None = None
    """The table in the form that the kernels read. A change to `pages` clears it, and `PagePool` rebuilds it."""
    native_version: int = 0
    """The `PageStore.version` that `native` is valid for."""

    def held_pages(self) -> PageNumbers:
        """Returns the pages from the index `freed_pages` on."""
        return np.array(self.pages[self.freed_pages :], np.int32)

    def copy(self) -> "BlockTable":
        return replace(
            self,
            pages=self.pages[:],
            shifts=list(self.shifts),
            saliences=list(self.saliences),
            escaped=list(self.escaped),
            native=None,
        )
