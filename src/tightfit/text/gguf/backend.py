"""The tokenizer backend for the vocabulary in a GGUF file."""

import unicodedata
from array import array
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from functools import partial

from tightfit.checkpoint.config import Config
from tightfit.checkpoint.gguf.model_files import GgufModel
from tightfit.errors import CheckpointError
from tightfit.sizes import MB
from tightfit.text.gguf.encoders import ByteLevelBpe, Encoder, SentencePiece
from tightfit.text.gguf.settings import TOKENIZER_MODEL, id_of_role
from tightfit.text.gguf.vocabulary import TokenType
from tightfit.text.special_tokens import WHITE_SPACE, compile_trie_regex, find_hidden_ids
from tightfit.text.windowed_encoding import encode_in_windows

_ENCODERS: dict[str, Callable[[GgufModel], Encoder]] = {
    "gpt2": ByteLevelBpe,
    "llama": SentencePiece,
    "gemma4": SentencePiece,
}
_UNSUPPORTED_FLAGS = (
    "tokenizer.ggml.normalizer.lowercase",
    "tokenizer.ggml.normalizer.strip_accents",
    "tokenizer.ggml.remove_extra_whitespaces",
)
# The name that a chat template has for a token, and the role by which the metadata gives its id.
_NAMED_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_PHI3_TOKENS_THAT_KEEP_SPACE = ("<unk>", "<s>", "<|endoftext|>")

_MAX_CACHED_WORDS = 8192
_MAX_CACHED_WORD_CHARS = 16
_FIXED_BYTES = 6 * MB  # the regex library and the cached words
_READ_BUFFER_BYTES = 4 * MB


class GgufTokenizer:
    """The `TokenizerBackend` for a GGUF file. Its control tokens are special, and its user-defined ones are added."""

    def __init__(self, gguf: GgufModel) -> None:
        metadata = gguf.metadata
        model = metadata.text(TOKENIZER_MODEL)
        if model not in _ENCODERS:
            raise metadata.unsupported(TOKENIZER_MODEL, "Only gpt2 (byte-level BPE), llama and gemma4 are.")
        metadata.require(**dict.fromkeys(_UNSUPPORTED_FLAGS, False))
        self._normalizes = metadata.flag("tokenizer.ggml.normalizer.nfc")
        self._encoder = encoder = _ENCODERS[model](gguf)
        self._vocabulary = vocabulary = encoder.vocabulary
        self.resolved_settings = encoder.resolved_settings
        self._word_ids: dict[str, list[int]] = {}

        special_ids = set(vocabulary.special_ids)
        self.added_tokens: Mapping[str, int] = vocabulary.added_tokens
        self.special_tokens: Mapping[str, int] = {
            text: id for text, id in self.added_tokens.items() if id in special_ids
        }
        self.hidden_ids: Set[int] = find_hidden_ids(self.special_tokens)
        self._added_token_regex = compile_trie_regex(self.added_tokens)
        self._plain_token_regex = compile_trie_regex(self.added_tokens.keys() - self.special_tokens.keys())
        self.rstrip_tokens: Set[str] = set()
        if model == "llama" and _is_phi3(metadata):
            self.rstrip_tokens = self.added_tokens.keys() - _PHI3_TOKENS_THAT_KEEP_SPACE

        self._prefix_ids = self._ids_to_add(gguf, "bos", default=encoder.add_bos)
        self._suffix_ids = self._ids_to_add(gguf, "eos", default=False)
        role_ids = {name: self._id_of_role(gguf, role) for name, role in _NAMED_ROLES.items()}
        self.named_tokens: Mapping[str, str] = {
            name: vocabulary.text(id) for name, id in role_ids.items() if id is not None
        }

        self.resident_bytes = _FIXED_BYTES + vocabulary.resident_bytes + encoder.resident_bytes
        self.parsing_bytes = self.resident_bytes + encoder.loading_bytes + _READ_BUFFER_BYTES

    def token_to_id(self, token: str) -> int | None:
        if token in self.added_tokens:
            return self.added_tokens[token]
        return self._vocabulary.ordinary_ids.get(token.encode(errors="replace")) if token else None

    def make_special(self, tokens: Collection[str]) -> None:
        self.special_tokens = {**self.special_tokens, **{text: self.added_tokens[text] for text in tokens}}
        self._plain_token_regex = compile_trie_regex(self.added_tokens.keys() - self.special_tokens.keys())
        for text in tokens:
            self._vocabulary.ordinary_ids.pop(text.encode(), None)  # or merges could still spell it
        self._word_ids.clear()

    def enable_gil_release(self) -> None:
        """Does nothing, since the interpreter switches threads while Python code runs."""

    def encode(self, text: str, *, add_special_tokens: bool, parse_special: bool) -> Sequence[int]:
        ids = encode_in_windows(text, partial(self._encode_window, parse_special=parse_special))
        if add_special_tokens:
            ids[:0] = array("i", self._prefix_ids)
            ids.extend(self._suffix_ids)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        data = b"".join(self.token_bytes(id) for id in ids if id not in self.hidden_ids)
        if self._encoder.adds_space_prefix:
            data = data.removeprefix(b" ")
        return data.decode(errors="replace")

    def token_bytes(self, id: int) -> bytes:
        vocabulary = self._vocabulary
        if not 0 <= id < len(vocabulary.tokens):
            return b""
        token_type = vocabulary.types[id]
        if token_type == TokenType.UNUSED:  # the converter's filler, up to the size of the embedding table
            return b""
        if token_type in (TokenType.CONTROL, TokenType.UNKNOWN):
            return vocabulary.tokens[id]
        return self._encoder.token_bytes(id)

    def _encode_window(self, text: str, *, parse_special: bool) -> list[int]:
        ids: list[int] = []
        parts = (self._added_token_regex if parse_special else self._plain_token_regex).split(text)
        for index, part in enumerate(parts):
            if index % 2:  # `split` puts the matches at the odd indices
                ids.append(self.added_tokens[part])
            elif index and parts[index - 1] in self.rstrip_tokens:
                ids += self._encode_ordinary(part.lstrip(WHITE_SPACE), at_start=False)
            else:
                ids += self._encode_ordinary(part, at_start=index == 0)
        return ids

    def _encode_ordinary(self, text: str, *, at_start: bool) -> list[int]:
        if not text:
            return []
        if self._normalizes:
            text = unicodedata.normalize("NFC", text)
        ids: list[int] = []
        for word in self._encoder.split(text, at_start=at_start):
            ids += self._word_ids.get(word) or self._encode_new_word(word)
        return ids

    def _encode_new_word(self, word: str) -> list[int]:
        ids = self._encoder.encode_word(word)
        if len(word) <= _MAX_CACHED_WORD_CHARS and len(ids) <= _MAX_CACHED_WORD_CHARS:
            if len(self._word_ids) >= _MAX_CACHED_WORDS:
                self._word_ids.clear()
            self._word_ids[word] = ids
        return ids

    def _id_of_role(self, gguf: GgufModel, role: str) -> int | None:
        id = id_of_role(gguf, role)
        if id is None:
            id = self._encoder.default_ids.get(role)
        return id if id is not None and id < len(self._vocabulary.tokens) else None

    def _ids_to_add(self, gguf: GgufModel, role: str, *, default: bool) -> list[int]:
        """Returns the id of `bos` or `eos` if the model expects that token around a text, and otherwise nothing."""
        if not gguf.metadata.flag(f"tokenizer.ggml.add_{role}_token", default):
            return []
        id = self._id_of_role(gguf, role)
        if id is None:
            raise CheckpointError(
                f"{gguf.name} adds {role.upper()} to each text, but has no tokenizer.ggml.{role}_token_id."
            )
        return [id]


def _is_phi3(metadata: Config) -> bool:
    """Returns whether the vocabulary is Phi-3's, whose added tokens absorb the white space after them."""
    names = f"{metadata.text('general.architecture', '')} {metadata.text('general.name', '')}".lower()
    return "phi3" in names or "phi-3" in names
