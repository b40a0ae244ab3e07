"""Tokenizes a text file into chunks of equal length, and reads no more of the file than they need."""

from array import array
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from tightfit.errors import TightfitError
from tightfit.text import text_splitter
from tightfit.text.tokenizer import Tokenizer


def read_chunks(path: Path, tokenizer: Tokenizer, chunk_tokens: int, max_chunks: int) -> NDArray[np.int32]:
    """Returns token ids [chunks, chunk_tokens]. If the model has a start token, it replaces each chunk's first."""
    ids = array("i")
    with text_splitter.open_text(path) as file:
        for piece in text_splitter.read_pieces(file):
            ids.extend(tokenizer.encode_ordinary(piece))
            if len(ids) >= max_chunks * chunk_tokens:
                break
    chunk_count = min(max_chunks, len(ids) // chunk_tokens)
    if not chunk_count:
        raise TightfitError(
            f"{path} has {len(ids):,} tokens, and one chunk takes {chunk_tokens:,}. "
            "Use a longer text, or a smaller --chunk-tokens."
        )
    chunks = np.array(ids[: chunk_count * chunk_tokens], np.int32).reshape(chunk_count, chunk_tokens)
    start_token = text_splitter.start_token_id(tokenizer)
    if start_token is not None:
        chunks[:, 0] = start_token
    return chunks


def digest_tokens(ids: NDArray[np.int32], tokenizer: Tokenizer) -> int:
    """Returns a hash of the bytes that each of `ids` stands for. It is the same in two tokenizers of one vocabulary."""
    digest = xxhash.xxh3_128()
    for token_id in np.unique(ids):
        digest.update(tokenizer.token_bytes(int(token_id)) + b"\xff")
    return digest.intdigest()
