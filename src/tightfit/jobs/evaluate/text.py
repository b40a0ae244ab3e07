"""A text file as equal chunks of tokens, read only as far as they need."""

from array import array
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tightfit.errors import TightfitError
from tightfit.text import corpus
from tightfit.text.tokenizer import Tokenizer


def read_chunks(path: Path, tokenizer: Tokenizer, length: int, most: int) -> NDArray[np.int32]:
    """[chunks, length]. If the model expects a token at the start of a text, it takes each chunk's first place."""
    ids = array("i")
    with corpus.opened(path) as file:
        for piece in corpus.pieces(file):
            ids.extend(tokenizer.encode_plain(piece))
            if len(ids) >= most * length:
                break
    if not (count := min(most, len(ids) // length)):
        raise TightfitError(
            f"{path} has {len(ids):,} tokens, and one chunk takes {length:,}. "
            "Use a longer text, or a smaller --chunk-tokens."
        )
    chunks = np.array(ids[: count * length], np.int32).reshape(count, length)
    if (opening := corpus.opening_token(tokenizer)) is not None:
        chunks[:, 0] = opening
    return chunks
