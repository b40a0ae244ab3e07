"""Holds an answer to a grammar."""

import numpy as np
from numpy.typing import NDArray

from tightfit.base.sizes import MB


class Guide:
    def mask(self, logits: NDArray[np.float32]) -> None: ...

    def take(self, id: int) -> None: ...


def grammar_bytes(vocabulary: int, at_once: int) -> int:
    return 20 * MB + 400 * vocabulary + at_once * MB
