"""The eviction policy of the expert caches: least frequently used, with counts that decay over time.

LRU would not do. A model visits its layers in a cycle, and in a cycle the entry that was used least recently is exactly
the one that is needed next.
"""

import numpy as np
from numpy.typing import NDArray

# A slot's priority is its key's count, or one of these. The slot with the lowest is reused first.
_EMPTY = -1.0
_HELD = np.inf

_MAX_GAIN = 1e100  # far below the largest float64


class DecayedCache:
    """Decides which keys have the slots of a cache. It holds no data itself, and keys and slots are numbers from 0.

    A key's count outlives its slot, so a popular key that was evicted is still popular when it returns. A slot that is
    held cannot be evicted, which protects data that is being read or used.
    """

    def __init__(self, counts: NDArray[np.float64], slots: int, half_life: float) -> None:
        """`counts` has the initial count of each key. `half_life` is in whatever unit of time `advance` is given."""
        self.slot_of: dict[int, int] = {}
        """By key."""
        self._key_in: list[int | None] = [None] * slots
        """By slot."""
        self._priorities = np.full(slots, _EMPTY)
        self._counts = counts
        self._half_life = half_life
        self._gain = 1.0
        """What a use counts for now. Raising this decays every older use, without a pass over the counts."""

    def advance(self, time: float) -> None:
        """Lets time pass, which decays every count."""
        self._gain *= 2 ** (time / self._half_life)
        if self._gain > _MAX_GAIN:
            self._counts /= self._gain
            self._priorities[self._priorities > 0] /= self._gain
            self._gain = 1.0

    def use(self, key: int, amount: float) -> None:
        """Adds `amount` to a key's count. If the key has a slot, that slot is held until `release`."""
        self._counts[key] += amount * self._gain
        if key in self.slot_of:
            self._priorities[self.slot_of[key]] = _HELD

    def claim(self, key: int, first_slot: int = 0) -> int | None:
        """Gives a key a slot, and holds it until `release`. Returns None if all that it could take are held.

        Of the slots from `first_slot` on, it is the one with the lowest priority, and the first among equals.
        """
        slot = first_slot + int(self._priorities[first_slot:].argmin())
        if self._priorities[slot] == _HELD:
            return None
        self.evict(slot, hold=True)
        self._key_in[slot] = key
        self.slot_of[key] = slot
        return slot

    def release(self, key: int) -> None:
        """Lets a key's slot be evicted again."""
        self._priorities[self.slot_of[key]] = self._counts[key]

    def most_used_missing(self, keys: range) -> list[int]:
        """Returns those of `keys` that have been used and have no slot, the one with the highest count first."""
        counts = self._counts[keys.start : keys.stop]
        ranked = (keys[index] for index in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)])
        return [key for key in ranked if key not in self.slot_of]

    def evict(self, slot: int, *, hold: bool) -> None:
        """Evicts a slot's key. With `hold`, no key can claim the slot until it is evicted again without."""
        key = self._key_in[slot]
        self._key_in[slot] = None
        if key is not None:
            self.slot_of.pop(key, None)
        self._priorities[slot] = _HELD if hold else _EMPTY
