"""Compares our outputs with an oracle's."""

import numpy as np
import tiny

from tightfit.checkpoint.config import Config
from tightfit.models.registry import build_decoder


def assert_close(reference, ours, folder):
    """Asserts that our logits are the oracle's, for the checkpoint in `folder`."""
    assert_tokens_close(reference, ours, folder)
    assert tiny.kl(reference, ours).mean() < 2e-4


def assert_tokens_close(reference, ours, folder):
    """Asserts that each token's outputs are within 1% of the reference's standard deviation.

    A dense model must meet that on every token. An MoE may miss it on 5% of them, since our KV cache is float16, which
    can tip a near tie in a router toward another expert.
    """
    errors = np.abs(reference - ours).max(axis=1) / reference.std()
    is_moe = build_decoder(Config.read(folder / "config.json")).is_moe
    error = np.quantile(errors, 0.95) if is_moe else errors.max()
    assert error < 0.01
