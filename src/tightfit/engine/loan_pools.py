"""Loans for callers on an event loop, who wait for memory without blocking it."""

import asyncio
import gc
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Self

from tightfit.engine.request_memory import STANDING_BYTES
from tightfit.memory.loans import MemoryLoans
from tightfit.platform import process
from tightfit.sizes import MB

_ADVANCE_BYTES = 8 * MB  # borrowed beyond the need, or a burst of requests would get in one at each step
_REPAYMENT_SECONDS = 0.5  # by then the borrower's objects are gone, and the next request may have taken the memory


class AsyncLoans:
    """Keeps one loan as large as all its pools' borrowers need. Only a thread of its own ever waits for the arena."""

    def __init__(self, loans: MemoryLoans) -> None:
        self._loan = loans.borrow(0)
        self.capacity = 0
        """That of all its pools."""
        self._used_bytes = 0
        self._thread = ThreadPoolExecutor(1, "loans")
        self._repayment: asyncio.TimerHandle | None = None

    async def take(self, size: int) -> None:
        """Returns once `size` more bytes may be used. They count as taken even if it fails or is cancelled."""
        self._used_bytes += size
        if self._used_bytes > STANDING_BYTES:
            await asyncio.wrap_future(self._thread.submit(self._grow))

    def give_back(self, size: int) -> None:
        was_borrowing = self._used_bytes > STANDING_BYTES
        self._used_bytes -= size
        if was_borrowing and self._repayment is None:
            self._repayment = asyncio.get_running_loop().call_later(_REPAYMENT_SECONDS, self._repay)

    def close(self) -> None:
        if self._repayment:
            self._repayment.cancel()
        self._thread.shutdown(cancel_futures=True)

    def _repay(self) -> None:
        self._repayment = None
        self._thread.submit(self._shrink)

    # The rest runs on the loans' thread.

    def _grow(self) -> None:
        if self._used_bytes - STANDING_BYTES > self._loan.size:
            self._loan.resize(self._size_with_advance())

    def _shrink(self) -> None:
        size = self._size_with_advance()
        if size < self._loan.size:
            gc.collect()  # a refused request's body is held by its exception's frames
            process.return_freed_memory()
            self._loan.resize(size)

    def _size_with_advance(self) -> int:
        needed_bytes = self._used_bytes - STANDING_BYTES
        return min(self.capacity, needed_bytes + _ADVANCE_BYTES) if needed_bytes > 0 else 0


class LoanPool:
    """One reserve, of `capacity` bytes. Its borrowers are served in order of arrival.

    A borrower may hold one pool's loan while it waits for another's, as long as all take the pools in the same order.
    """

    def __init__(self, loans: AsyncLoans, capacity: int) -> None:
        self.capacity = 0
        self._loans = loans
        self._free_bytes = 0
        self._add_capacity(capacity)
        self._turn = asyncio.Lock()
        self._freed = asyncio.Event()

    @property
    def has_waiters(self) -> bool:
        """Whether a borrower waits for another to give its loan back."""
        return self._turn.locked()

    @contextmanager
    def enlarged(self, size: int) -> Iterator[None]:
        """Gives the pool `size` more bytes for the length of the block, from a reserve that is idle meanwhile."""
        self._add_capacity(size)
        try:
            yield
        finally:
            self._add_capacity(-size)

    async def borrow(self, size: int) -> "PoolLoan":
        """Waits until the pool has `size` bytes free, and the arena has given them up."""
        if size > self.capacity:
            raise ValueError(f"a loan of {size:,} bytes is more than the pool's {self.capacity:,}")
        loan = PoolLoan(self, size)
        if not size:
            return loan
        async with self._turn:
            while size > self._free_bytes:
                self._freed.clear()
                await self._freed.wait()
            self._free_bytes -= size
        try:
            await self._loans.take(size)
        except BaseException:
            loan.release()
            raise
        return loan

    def give_back(self, size: int) -> None:
        self._free_bytes += size
        self._freed.set()
        self._loans.give_back(size)

    def _add_capacity(self, size: int) -> None:
        self.capacity += size
        self._loans.capacity += size
        self._free_bytes += size


class PoolLoan:
    """Bytes that were borrowed from a `LoanPool`. It is also a context manager."""

    def __init__(self, pool: LoanPool, size: int) -> None:
        self.size = size
        self._pool = pool

    def shrink_to(self, size: int) -> None:
        if size < self.size:
            self._pool.give_back(self.size - size)
            self.size = size

    def release(self) -> None:
        self.shrink_to(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()
