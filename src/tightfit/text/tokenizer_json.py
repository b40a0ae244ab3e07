"""The tokenizer backend for tokenizer.json, which uses Hugging Face's tokenizers library."""

import os
import re
from collections.abc import Collection, Mapping, Sequence, Set
from functools import partial
from pathlib import Path

import tokenizers

from tightfit.checkpoint.config import read_text
from tightfit.errors import CheckpointError
from tightfit.text.byte_level import spelled_bytes
from tightfit.text.special_tokens import find_hidden_ids
from tightfit.text.windowed_encoding import encode_in_windows

# Resident memory, a little above what tokenizers 0.23 takes.
_BYTES_PER_VOCAB_ENTRY = 320
_BYTES_PER_STRING = 30  # of the file's, most of which are the merges
_PARSING_BYTES_PER_STRING = 280
_PARSING_BYTES_PER_FILE_BYTE = 2
_UNIGRAM_TRIE_BYTES_PER_ENTRY = 880
_UNIGRAM_PARSING_BYTES_PER_ENTRY = 960

_MAX_CHARS_WITH_GIL = 512  # a text of this length is encoded in a few milliseconds
_ID_LIMIT = 2**32  # the library takes ids as uint32
_BYTE_FALLBACK_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")


class TokenizerJson:
    """The `TokenizerBackend` for a tokenizer.json file."""

    def __init__(self, path: Path) -> None:
        data = read_text(path).encode()
        try:
            tokenizer = tokenizers.Tokenizer.from_buffer(data)
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(f"{path} is not a valid tokenizer: {error}.") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        self._releases_gil = False

        added = tokenizer.get_added_tokens_decoder()
        self.added_tokens: Mapping[str, int] = {token.content: id for id, token in added.items()}
        self.special_tokens: Mapping[str, int] = {token.content: id for id, token in added.items() if token.special}
        self.hidden_ids: Set[int] = find_hidden_ids(self.special_tokens)
        self.named_tokens: Mapping[str, str] = {}

        # Counting the added tokens too would copy the whole vocabulary.
        vocab_size = int(tokenizer.get_vocab_size(with_added_tokens=False))
        strings = data.count(b'"') // 2
        self.resident_bytes = _BYTES_PER_VOCAB_ENTRY * vocab_size + _BYTES_PER_STRING * strings
        self.parsing_bytes = _PARSING_BYTES_PER_STRING * strings + _PARSING_BYTES_PER_FILE_BYTE * len(data)
        if isinstance(tokenizer.model, tokenizers.models.Unigram):
            self.resident_bytes += _UNIGRAM_TRIE_BYTES_PER_ENTRY * vocab_size
            self.parsing_bytes += _UNIGRAM_PARSING_BYTES_PER_ENTRY * vocab_size

        decoder_json = tokenizer.decoder.__getstate__() if tokenizer.decoder else b""
        self._is_byte_level = b'"ByteLevel"' in decoder_json
        self._has_byte_fallback = b'"ByteFallback"' in decoder_json

    def token_to_id(self, token: str) -> int | None:
        id: int | None = self._tokenizer.token_to_id(token)
        return id

    def make_special(self, tokens: Collection[str]) -> None:
        ids = {text: self.added_tokens[text] for text in tokens}
        added = self._tokenizer.get_added_tokens_decoder()
        entries = [added[id] for id in ids.values()]
        for entry in entries:
            entry.special = True
        self._tokenizer.add_special_tokens(entries)
        self.special_tokens = {**self.special_tokens, **ids}

    def enable_gil_release(self) -> None:
        """Switches long texts to the library's batch call, which is the only one that releases the GIL."""
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # or that call starts a thread for each core
        self._releases_gil = True

    def encode(self, text: str, *, add_special_tokens: bool, parse_special: bool) -> Sequence[int]:
        self._tokenizer.encode_special_tokens = not parse_special
        return encode_in_windows(text, partial(self._encode_window, add_special_tokens=add_special_tokens))

    def decode(self, ids: Sequence[int]) -> str:
        return self._decode_all([id for id in ids if id not in self.hidden_ids])

    def token_bytes(self, id: int) -> bytes:
        token: str | None = self._tokenizer.id_to_token(id) if 0 <= id < _ID_LIMIT else None
        if not token:
            return b""
        if token in self.special_tokens:
            return token.encode()
        if self._is_byte_level:
            return token.encode() if token in self.added_tokens else spelled_bytes(token)
        if self._has_byte_fallback and (byte := _BYTE_FALLBACK_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        # The decoder strips the leading space of the first token, so decode the token twice and keep the second.
        first_length = len(self._decode_all([id]))
        return self._decode_all([id, id])[first_length:].encode()

    def _encode_window(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if self._releases_gil and len(text) > _MAX_CHARS_WITH_GIL:
            return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def _decode_all(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))
