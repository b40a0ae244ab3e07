"""Decodes token ids of OpenAI's cl100k_base, in which some of its clients send the texts that they want embedded.

The vocabulary is tiktoken's own file. Its tables here take 3 MB, since they hold no object for each token.
"""

import hashlib
import logging
import os
import tempfile
from array import array
from base64 import b64decode
from collections.abc import Sequence
from contextlib import suppress
from io import BytesIO
from itertools import pairwise
from pathlib import Path

import numpy as np

from tightfit.errors import TightfitError
from tightfit.sizes import MB

_URL = "https://openaipublic.blob.core.windows.net/encodings/cl100k_base.tiktoken"
_SHA256 = "223921b76ee99bde995b7ff738513eef100fb51d18c93597a113bcffe865b2a7"
_MAX_FILE_BYTES = 2 * MB
_TIMEOUT_SECONDS = 10
_TOKENS = 100_256
_CONTINUATION_IDS = range(94, 124)  # single bytes that cannot begin a character
_CONTRACTION_BYTES = 3  # such as 'll, after which a new piece begins even though letters follow

_log = logging.getLogger("tightfit")


class Cl100kVocabulary:
    """Each token's bytes, and each one's id by a hash of its bytes."""

    def __init__(self, file: bytes) -> None:
        """`file` has a line for each token, in the order of their ids: its bytes in base64, and its id."""
        self._bytes = bytearray()
        self._starts = array("I", [0])
        hashes = array("q")
        for line in BytesIO(file):
            token = b64decode(line.split()[0])
            self._bytes += token
            self._starts.append(len(self._bytes))
            hashes.append(hash(token))
        self._ids_by_hash = np.argsort(hashes)
        self._sorted_hashes = np.take(hashes, self._ids_by_hash)

    def count_bytes(self, ids: Sequence[int]) -> int:
        """Returns the size of the text of `ids`, without building it. An id that does not exist counts as 0."""
        ids = [token_id for token_id in ids if 0 <= token_id < len(self._ids_by_hash)]
        return sum(self._starts[token_id + 1] - self._starts[token_id] for token_id in ids)

    def decode(self, ids: Sequence[int]) -> str | None:
        """Returns the text of `ids`, or None if they are not what cl100k_base makes of any text."""
        if not all(0 <= token_id < len(self._ids_by_hash) for token_id in ids):
            return None
        data = bytearray()
        previous = b""
        for token_id in ids:
            token = bytes(self._bytes[self._starts[token_id] : self._starts[token_id + 1]])
            continues_word = previous[-1:].isalpha() and token[:1].isalpha() and b"'" not in data[-_CONTRACTION_BYTES:]
            if continues_word and self._merge(previous + token) != [previous, token]:
                return None
            data += token
            previous = token
        try:
            return data.decode()
        except UnicodeDecodeError:
            return None

    def _merge(self, word: bytes) -> list[bytes]:
        """Returns the tokens that byte-pair encoding makes of a word. Of each two in a row, it makes those two."""
        parts = [word[index : index + 1] for index in range(len(word))]
        while len(parts) > 1:
            hashes = [hash(left + right) for left, right in pairwise(parts)]
            places = self._sorted_hashes.searchsorted(hashes).clip(max=len(self._sorted_hashes) - 1)
            known = np.flatnonzero(self._sorted_hashes[places] == hashes)
            if not len(known):
                break
            first = known[self._ids_by_hash[places[known]].argmin()]
            parts[first : first + 2] = [parts[first] + parts[first + 1]]
        return parts


def load_vocabulary() -> Cl100kVocabulary:
    """Reads the file from tiktoken's cache, where a client on this machine has put it, or else downloads it."""
    folder = os.environ.get("TIKTOKEN_CACHE_DIR") or os.environ.get("DATA_GYM_CACHE_DIR")
    path = Path(folder or Path(tempfile.gettempdir(), "data-gym-cache"), hashlib.sha1(_URL.encode()).hexdigest())
    with suppress(OSError), path.open("rb") as cached:
        if _is_intact(file := cached.read(_MAX_FILE_BYTES)):
            return Cl100kVocabulary(file)
    return Cl100kVocabulary(_download())


def cannot_be_cl100k(ids: Sequence[int]) -> bool:
    """Returns whether `ids` are surely no text in cl100k_base, as far as that can be told without its vocabulary."""
    return ids[0] in _CONTINUATION_IDS or min(ids) < 0 or max(ids) >= _TOKENS


def _is_intact(file: bytes) -> bool:
    return hashlib.sha256(file).hexdigest() == _SHA256


def _download() -> bytes:
    from http.client import HTTPException
    from urllib.request import urlopen

    reason = "HF_HUB_OFFLINE is set"
    if os.environ.get("HF_HUB_OFFLINE", "").lower() not in ("1", "true", "yes", "on"):
        _log.info("A client sent OpenAI's token ids. Downloading their vocabulary from %s", _URL)
        try:
            with urlopen(_URL, timeout=_TIMEOUT_SECONDS) as response:
                file: bytes = response.read(_MAX_FILE_BYTES)
            if _is_intact(file):
                return file
            reason = "its checksum is wrong"
        except (OSError, HTTPException) as error:
            reason = str(error)
    raise TightfitError(f"The vocabulary of cl100k_base is not in tiktoken's cache, and was not downloaded: {reason}.")
