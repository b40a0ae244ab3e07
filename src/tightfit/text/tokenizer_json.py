"""A checkpoint's tokenizer.json."""

import os
import re
from collections.abc import Collection, Mapping, Sequence, Set
from pathlib import Path

import tokenizers

from tightfit.checkpoint.config import read_text
from tightfit.errors import CheckpointError

# Resident bytes, a little above what tokenizers 0.23 takes.
_PER_ENTRY, _PER_PARSED_STRING, _PER_PARSED_BYTE = 560, 280, 2
# gpt-oss reasons in one channel and answers in another. Without their marks, the two would run together.
_CHANNEL_MARKS = ("<|channel|>", "<|message|>", "<|start|>", "<|end|>")
_BRIEF = 512  # characters that are encoded in a few milliseconds
# A byte-level vocabulary spells a printable byte as itself, and the others with the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(code): byte for code, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}), 0x100)
}
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")


class TokenizerJson:
    def __init__(self, path: Path) -> None:
        data = read_text(path).encode()
        try:
            self._backend = backend = tokenizers.Tokenizer.from_buffer(data)
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(f"{path} is not a valid tokenizer: {error}.") from error
        backend.no_truncation()
        backend.no_padding()
        added = backend.get_added_tokens_decoder()
        self.added_tokens: Mapping[str, int] = {token.content: id for id, token in added.items()}
        self.special_tokens: Mapping[str, int] = {token.content: id for id, token in added.items() if token.special}
        # Counting the added tokens too would copy the whole vocabulary.
        self.own_bytes = _PER_ENTRY * int(backend.get_vocab_size(with_added_tokens=False))
        self.parsing_bytes = _PER_PARSED_STRING * data.count(b'"') // 2 + _PER_PARSED_BYTE * len(data)
        shown = _CHANNEL_MARKS if _CHANNEL_MARKS[0] in self.special_tokens else ()
        self.hidden_ids: Set[int] = {id for text, id in self.special_tokens.items() if text not in shown}
        decoder = backend.decoder.__getstate__() if backend.decoder else b""
        self._byte_level, self._byte_fallback = b'"ByteLevel"' in decoder, b'"ByteFallback"' in decoder
        self._yields = False

    def id_of(self, token: str) -> int | None:
        id: int | None = self._backend.token_to_id(token)
        return id

    def reserve(self, tokens: Collection[str]) -> None:
        added = self._backend.get_added_tokens_decoder()
        marks = [added[self.added_tokens[text]] for text in tokens]
        for mark in marks:
            mark.special = True
        self._backend.add_special_tokens(marks)
        self.special_tokens = {**self.special_tokens, **{text: self.added_tokens[text] for text in tokens}}

    def yield_to_threads(self) -> None:
        """Only a batch is encoded without the GIL, and it would start a thread a core unless the process says no."""
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        self._yields = True

    def encode(self, text: str, *, start: bool, controls: bool) -> list[int]:
        self._backend.encode_special_tokens = not controls
        if self._yields and len(text) > _BRIEF:
            return list(self._backend.encode_batch_fast([text], add_special_tokens=start)[0].ids)
        return list(self._backend.encode(text, add_special_tokens=start).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return self._decode([id for id in ids if id not in self.hidden_ids])

    def token_bytes(self, id: int) -> bytes:
        token: str = (self._backend.id_to_token(id) if 0 <= id < 2**32 else None) or ""
        if not token or token in self.special_tokens:
            return token.encode()
        if self._byte_level:
            plain = token in self.added_tokens or not _BYTES.keys() >= set(token)
            return token.encode() if plain else bytes(map(_BYTES.__getitem__, token))
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        return self._decode([id, id])[len(self._decode([id])) :].encode()  # the first loses its leading space

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))
