"""How often a model's experts were used in earlier runs, so that a new cache knows its favourites from the start.

The file is a version and then each expert's share of the tokens, as little-endian float32. It is only ever a hint:
one that is damaged or of another version counts as none, and so does one that cannot be written.
"""

import os
from contextlib import suppress
from tempfile import NamedTemporaryFile

import numpy as np
import xxhash
from numpy.typing import NDArray

from tightfit.memory.weight_map import WeightMap
from tightfit.platform.folders import cache_folder

_VERSION = 1
_WORTH_TOKENS = 1024  # what is remembered counts as so many new ones


class ExpertStats:
    def __init__(self, weight_map: WeightMap) -> None:
        source, modules = (
            weight_map.formats.checkpoint.source,
            [each.needs.module for each in weight_map.experts.values()],
        )
        key = xxhash.xxh3_128_hexdigest(repr((source.name, source.subfolder, modules)).encode())
        folder = cache_folder()
        self._path = folder / "experts" / key if folder else None
        self.uses, self.tokens = np.zeros(weight_map.expert_count), 0.0
        if self._path is None:
            return
        with suppress(OSError):
            stored = np.fromfile(self._path, "<f4", len(self.uses) + 2)
            if len(stored) == len(self.uses) + 1 and stored[0] == _VERSION and ((stored >= 0) & (stored <= 1)).all():
                self.uses += stored[1:] * _WORTH_TOKENS
                self.tokens = _WORTH_TOKENS

    @property
    def shares(self) -> NDArray[np.float64]:
        return np.minimum(1, self.uses / max(1, self.tokens))

    def save(self) -> None:
        if self._path is None:
            return
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with NamedTemporaryFile(dir=self._path.parent, delete=False) as file:
                file.write(np.append(_VERSION, self.shares).astype("<f4").tobytes())
            os.replace(file.name, self._path)
