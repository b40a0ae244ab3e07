"""Loans: memory that is used outside the arena for a while, and that holds weights or KV pages the rest of the time."""

import threading
from collections.abc import Callable
from typing import Self


class Loan:
    """Bytes that the borrower may use outside the arena, until it releases them. It is also a context manager."""

    def __init__(self, loans: "MemoryLoans") -> None:
        self.size = 0
        self._loans = loans

    def resize(self, size: int) -> None:
        """Changes the loan's size. Growing blocks as `MemoryLoans.borrow` does, and shrinking never blocks."""
        self._loans.resize(self, size)

    def release(self) -> None:
        """Ends the loan, whose memory must have been freed. It never blocks, and a second call does nothing."""
        self.resize(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class MemoryLoans:
    """Lends up to a plan's `loanable_bytes` at once. Any thread may use it.

    The lender is an arena, while one is attached. Otherwise the memory is free already: the model is not loaded, or
    the plan has set the loans aside, as it does with a GPU or a cluster.
    """

    def __init__(self, loanable_bytes: int) -> None:
        self.loanable_bytes = loanable_bytes
        self.borrowed_bytes = 0
        self._changed = threading.Condition()
        self._make_room: Callable[[], None] | None = None
        self._covered_bytes = 0
        """What the lender has given back to the system. Loans within that need not wait for it."""

    def borrow(self, size: int) -> Loan:
        """Returns a loan, once the arena has given `size` bytes back to the system.

        That may take until the end of the batch that is running. If the loans would add up to more than
        `loanable_bytes`, it also waits for others to be released. Borrowers that keep to their reserves never do.
        """
        loan = Loan(self)
        loan.resize(size)
        return loan

    def resize(self, loan: Loan, size: int) -> None:
        if size > self.loanable_bytes:
            raise ValueError(f"a loan of {size:,} bytes is more than the {self.loanable_bytes:,} that were reserved")
        with self._changed:
            earlier_size = loan.size
            if size > earlier_size:
                self._changed.wait_for(lambda: self.borrowed_bytes - loan.size + size <= self.loanable_bytes)
            self.borrowed_bytes += size - loan.size
            loan.size = size
            self._changed.notify_all()
            is_covered = size <= earlier_size or self.borrowed_bytes <= self._covered_bytes
            make_room = self._make_room
        if make_room and not is_covered:
            try:
                make_room()
            except BaseException:
                self.resize(loan, earlier_size)
                raise

    # For the lender

    def attach(self, make_room: Callable[[], None]) -> None:
        """From now on, a loan that is not covered calls `make_room`, which returns once `borrowed_bytes` are."""
        with self._changed:
            self._make_room = make_room
            self._covered_bytes = 0

    def detach(self) -> None:
        with self._changed:
            self._make_room = None

    def set_covered(self, size: int) -> None:
        """Says how much the lender has given back. It must lower this before it reads `borrowed_bytes` to take any."""
        with self._changed:
            self._covered_bytes = size
