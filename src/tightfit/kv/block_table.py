"""One sequence's pages in one layer."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tightfit import ops
from tightfit.kv.eviction import pages_for
from tightfit.kv.quantizers import Floats


class BlockTableEntry(NamedTuple):
    encoded: bool
    slot: int
    shift: int = 0
    """The positions that its keys were turned by, beyond their place in the cache."""
    escaped: bool = False
    """Whether it stays exact because its codec fitted it badly."""
    salience: float = 0.0


@dataclass(slots=True)
class BlockTable:
    sink_pages: int = 1
    pages: list[BlockTableEntry] = field(default_factory=list)
    length: int = 0
    """Tokens in the cache, which with a limit are fewer than the sequence's."""
    borrowed: bool = False
    """Whether another sequence may have its last page too."""
    shared: Floats | None = None
    """The keys' basis, for `basis=shared`."""
    fitted: int = 0
    errors: tuple[float, ...] = (0.0, 0.0)
    """The sums, for keys and for values, over the pages that were fitted."""
    native: ops.Pages | None = None
    """Made again whenever the pages change, like the counts that follow."""
    encoded: int = 0
    escaped: int = 0

    def cut(self, length: int) -> None:
        """For a plain cache."""
        del self.pages[pages_for(length) :]
        self.length, self.borrowed, self.native = length, True, None

    def fork(self) -> "BlockTable":
        self.borrowed = True
        return replace(self, pages=list(self.pages))
