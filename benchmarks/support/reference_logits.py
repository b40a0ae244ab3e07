"""Keeps an original model's logits on disk, and scores other logits against them. It imports no torch."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import xxhash
from numpy.typing import NDArray

import tightfit
from benchmarks.support.models import CHUNK_TOKENS, FIRST_SCORED
from tightfit.ops.device import instruction_set


class ReferenceLogits:
    """The logits of an original model on the second halves of chunks, with a file for each chunk.

    They are stored in float16 as their distance from the largest, so the likely tokens are the most precise.
    """

    def __init__(self, original: Path, cache: Path) -> None:
        """`original` is a folder in the Hub's cache, whose name is its commit."""
        self._original = original
        self._folder = cache / original.name

    def compute(self, chunks: Sequence[list[int]], *, threads: int) -> None:
        """Runs the original, with float32 activations, on those of the chunks that are not on disk yet."""
        missing = [ids for ids in chunks if not self._path(ids).exists()]
        if not missing:
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        with (
            patch.dict(os.environ, TIGHTFIT_ISA=instruction_set(sensitive=True)),
            tightfit.load(self._original, context=CHUNK_TOKENS, threads=threads) as model,
        ):
            for ids in missing:
                logits = model.logits(ids)[FIRST_SCORED:]
                logits -= logits.max(axis=1, keepdims=True)
                partial = self._path(ids).with_suffix(f".{os.getpid()}.npy")
                np.save(partial, logits.astype(np.float16))
                partial.rename(self._path(ids))

    def __getitem__(self, ids: list[int]) -> NDArray[np.float16]:
        logits: NDArray[np.float16] = np.load(self._path(ids))
        return logits

    def _path(self, ids: list[int]) -> Path:
        return self._folder / f"{xxhash.xxh3_128_hexdigest(np.array(ids, np.int32).tobytes())}.npy"


def kl_by_token(reference: NDArray[np.floating[Any]], logits: NDArray[np.float32]) -> NDArray[np.float64]:
    """Returns the KL divergence of each row of `logits` from that of `reference`, in nats."""
    scores = []
    for reference_row, row in zip(reference, logits, strict=True):  # a row at a time stays in the CPU's cache
        expected = _log_softmax(reference_row.astype(np.float32))
        scores.append((np.exp(expected) * (expected - _log_softmax(row))).sum())
    return np.array(scores, np.float64)


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    shifted: NDArray[np.float32] = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted
