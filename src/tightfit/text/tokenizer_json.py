"""A checkpoint's tokenizer.json."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import tokenizers

from tightfit.base.errors import CheckpointError
from tightfit.checkpoint.config import read_text

# Resident bytes, a little above what tokenizers 0.23 takes.
_PER_ENTRY, _PER_PARSED_STRING, _PER_PARSED_BYTE = 560, 280, 2
# gpt-oss reasons in one channel and answers in another. Without their marks, the two would run together.
_CHANNEL_MARKS = ("<|channel|>", "<|message|>", "<|start|>", "<|end|>")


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
        self.controls: Mapping[str, int] = {token.content: id for id, token in added.items() if token.special}
        # Counting the added tokens too would copy the whole vocabulary.
        self.own_bytes = _PER_ENTRY * int(backend.get_vocab_size(with_added_tokens=False))
        self.parsing_bytes = _PER_PARSED_STRING * data.count(b'"') // 2 + _PER_PARSED_BYTE * len(data)
        shown = _CHANNEL_MARKS if _CHANNEL_MARKS[0] in self.controls else ()
        self._silent = {id for text, id in self.controls.items() if text not in shown}

    def id_of(self, token: str) -> int | None:
        id: int | None = self._backend.token_to_id(token)
        return id

    def encode(self, text: str, *, start: bool, controls: bool) -> list[int]:
        self._backend.encode_special_tokens = not controls
        return list(self._backend.encode(text, add_special_tokens=start).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode([id for id in ids if id not in self._silent], skip_special_tokens=False))

    def token_bytes(self, id: int) -> bytes:
        return str(self._backend.decode([id], skip_special_tokens=False)).encode()
