"""How often each of a model's experts was used in earlier runs, so that a new expert cache starts with good counts.

The file holds little-endian float32 numbers: a version, and then each expert's share of the tokens. It is only ever a
hint. A file that is damaged or of another version is ignored, and so is a failure to write one.
"""

import os
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np
import xxhash
from numpy.typing import NDArray

from tightfit.memory.weight_map import WeightMap
from tightfit.platform.folders import cache_folder

_VERSION = 1
_STORED_TOKENS = 1024  # all earlier runs together count for as much as this many new tokens


class ExpertStats:
    """Each expert's use count, which starts from the model's file if there is one. The caller adds to it."""

    def __init__(self, weight_map: WeightMap) -> None:
        self.uses = np.zeros(weight_map.expert_count)
        """By the expert's number among all the model's experts."""
        self.tokens = 0.0
        """The tokens over which the uses were counted."""
        self._path = _stats_path(weight_map)
        stored_shares = self._read_shares()
        if stored_shares is not None:
            self.uses += stored_shares * _STORED_TOKENS
            self.tokens = _STORED_TOKENS

    @property
    def shares(self) -> NDArray[np.float64]:
        """The share of the tokens that used each expert."""
        return np.minimum(1, self.uses / max(1, self.tokens))

    def save(self) -> None:
        """Replaces the file atomically."""
        if self._path is None:
            return
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with NamedTemporaryFile(dir=self._path.parent, delete=False) as file:
                file.write(np.append(_VERSION, self.shares).astype("<f4").tobytes())
            os.replace(file.name, self._path)

    def _read_shares(self) -> NDArray[np.float32] | None:
        """Returns the shares in the file, or None if there is no valid file."""
        if self._path is None:
            return None
        expected_length = 1 + len(self.uses)
        try:
            stored = np.fromfile(self._path, "<f4", count=expected_length + 1)  # one more shows a file that is too long
        except OSError:
            return None
        if len(stored) != expected_length or stored[0] != _VERSION:
            return None
        shares = stored[1:]
        return shares if ((shares >= 0) & (shares <= 1)).all() else None


def _stats_path(weight_map: WeightMap) -> Path | None:
    """Returns the file for this model and these layers, or None if there is no cache folder."""
    source = weight_map.formats.checkpoint.source
    modules = [experts.needs.module for experts in weight_map.experts.values()]
    key = xxhash.xxh3_128_hexdigest(repr((source.name, source.subfolder, modules)).encode())
    folder = cache_folder()
    return folder / "experts" / key if folder else None
