"""Keeps the inputs of the unquantized model's linears on disk, for one branch at a time."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tightfit.jobs.quantize.observer import ObservedInput
from tightfit.ops.linalg import Floats


class RecordedInput:
    """An `InputSink` that appends one linear's input, or one expert's, to a file."""

    def __init__(self, path: Path, columns: int) -> None:
        self.columns = columns
        self._path = path
        self._tokens = np.zeros(0, np.int32)
        """The number of each row's token, in rising order."""

    def add(self, observed: ObservedInput) -> None:
        with self._path.open("ab") as file:
            for _, inputs in observed.host_blocks(self.columns):
                file.write(inputs.data)
        self._tokens = np.concatenate([self._tokens, observed.tokens])

    def subtract(self, tokens: NDArray[np.int32], inputs: Floats) -> Floats:
        """Returns the recorded inputs of `tokens`, minus `inputs`.

        The original model may not have routed a token to this expert. Its difference is then 0.
        """
        differences = np.zeros_like(inputs)
        rows = np.searchsorted(self._tokens, tokens)
        found = np.flatnonzero(rows < np.searchsorted(self._tokens, tokens, side="right"))
        runs = np.split(found, np.flatnonzero(np.diff(rows[found] // len(tokens))) + 1) if len(found) else []
        for run in runs:  # each lies within as many rows of the file as there are tokens
            first, last = rows[run[[0, -1]]].tolist()
            count = (last - first + 1) * self.columns
            recorded = np.fromfile(self._path, np.float32, count, offset=4 * self.columns * first)
            with np.errstate(invalid="ignore"):  # the Hessian reports inputs that are not finite
                differences[run] = recorded.reshape(-1, self.columns)[rows[run] - first] - inputs[run]
        return differences


def start_recordings(
    folder: Path, columns: Mapping[tuple[str, int | None], int]
) -> dict[tuple[str, int | None], RecordedInput]:
    """Empties `folder`, and returns a recording in it for each (linear, expert), which has so many `columns`."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return {key: RecordedInput(folder / str(number), width) for number, (key, width) in enumerate(columns.items())}
