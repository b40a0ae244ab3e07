"""Compares tightfit's logits with those of the tests' oracle, which is transformers in float32."""

from pathlib import Path

import numpy as np

import tightfit
from benchmarks.support.models import CHUNK_TOKENS
from tests.support import tiny


def mean_kl(reference: Path, checkpoint: Path, chunks: list[list[int]]) -> float:
    """Returns the mean KL divergence, in nats, of tightfit on `checkpoint` from transformers on `reference`.

    Each chunk runs from an empty context, and its second half is scored.
    """
    oracle = tiny.oracle(reference)
    scores = []
    with tightfit.load(checkpoint, context=CHUNK_TOKENS) as model:
        for ids in chunks:
            kl = tiny.kl(tiny.oracle_logits(oracle, ids), model.logits(ids))
            scores.append(kl[CHUNK_TOKENS // 2 :])
    return float(np.mean(scores))
