"""Adds chunks of random tokens to the calibration text, so that the result also holds on text that is unlike it.

One text uses a small part of the vocabulary, and leaves some experts nearly idle. GPTQ would move its errors to the
inputs that this text never has, which code or another language may well have. Random tokens have all of them a little.
"""

from collections.abc import Sequence

import numpy as np

from tightfit.jobs.quantize.calibration import Chunk

TEXT_CHUNKS_FOR_EACH = 6
_ZIPF_OFFSET = 200


def with_noise_chunks(chunks: Sequence[Chunk], *, vocab_size: int, start_id: int | None) -> list[Chunk]:
    """Returns the chunks with random ones spread evenly among them. Masked prompts get none."""
    random = np.random.default_rng(0)
    mixed = []
    for number, chunk in enumerate(chunks):
        if number % TEXT_CHUNKS_FOR_EACH == TEXT_CHUNKS_FOR_EACH // 2 and not chunk.masked_prompt:
            # Tokenizers number common tokens first, so this is roughly Zipf's law.
            logs = random.uniform(np.log(_ZIPF_OFFSET), np.log(_ZIPF_OFFSET + vocab_size), len(chunk))
            ids = (np.exp(logs) - _ZIPF_OFFSET).clip(0, vocab_size - 1).astype(np.int32)
            if start_id is not None:
                ids[0] = start_id
            mixed.append(Chunk(ids))
        mixed.append(chunk)
    return mixed
