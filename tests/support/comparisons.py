"""Compares our logits with an oracle's."""

import numpy as np
import tiny


def assert_close(reference, ours):
    """A router's near tie may go the other way on a rare token, since the cache is float16."""
    errors = np.abs(reference - ours).max(axis=1) / reference.std()
    assert np.quantile(errors, 0.95) < 0.01
    assert tiny.kl(reference, ours).mean() < 2e-4
