"""Decides which keys keep the slots of a cache: those with the highest decayed count of uses.

A model visits its layers in a cycle, and under a cycle "least recently used" evicts exactly what is needed next.
"""

import numpy as np
from numpy.typing import NDArray

_EMPTY, _HELD = -1.0, np.inf


class DecayedCache:
    """Keys and slots are numbers from 0. A key's count outlives its slot, so a favourite returns as one."""

    def __init__(self, counts: NDArray[np.float64], slots: int, half_life: float) -> None:
        """`counts` are those that the keys begin with."""
        self.slot_of: dict[int, int] = {}
        self._half_life = half_life
        self._counts = counts
        self._gain = 1.0  # new uses weigh more and more, in place of every old count shrinking
        self._owners: list[int | None] = [None] * slots
        self._ranks = np.full(slots, _EMPTY)

    def advance(self, time: float) -> None:
        self._gain *= 2 ** (time / self._half_life)
        if self._gain > 1e100:
            self._counts /= self._gain
            self._ranks[self._ranks > 0] /= self._gain
            self._gain = 1.0

    def use(self, key: int, amount: float) -> None:
        """Counts a use. If the key has a slot, it is held until `release`."""
        self._counts[key] += amount * self._gain
        if key in self.slot_of:
            self._ranks[self.slot_of[key]] = _HELD

    def claim(self, key: int) -> int | None:
        """Gives the key the least valuable slot, held until `release`. None if all are held."""
        slot = int(self._ranks.argmin())
        if self._ranks[slot] == _HELD:
            return None
        self.empty(slot, hold=True)
        self._owners[slot], self.slot_of[key] = key, slot
        return slot

    def release(self, key: int) -> None:
        self._ranks[self.slot_of[key]] = self._counts[key]

    def empty(self, slot: int, *, hold: bool) -> None:
        """Evicts the slot's key. With `hold`, no other gets the slot until it is emptied again."""
        owner, self._owners[slot] = self._owners[slot], None
        if owner is not None:
            self.slot_of.pop(owner, None)
        self._ranks[slot] = _HELD if hold else _EMPTY
