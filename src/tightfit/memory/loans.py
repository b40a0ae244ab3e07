"""Loans: memory that is used outside the arena for a while, and that holds weights or KV pages the rest of the time."""

import threading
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
    """Lends up to a plan's `loanable_bytes` at once. Any thread may use it."""

    def __init__(self, loanable_bytes: int) -> None:
        self.loanable_bytes = loanable_bytes
        self.borrowed_bytes = 0
        self._changed = threading.Condition()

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
            if size > loan.size:
                self._changed.wait_for(lambda: self.borrowed_bytes - loan.size + size <= self.loanable_bytes)
            self.borrowed_bytes += size - loan.size
            loan.size = size
            self._changed.notify_all()
