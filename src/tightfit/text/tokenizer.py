"""The tokenizer, which converts between text and token ids and keeps a user's text from becoming special tokens.

A rendered chat prompt mixes the template's special tokens with users' text, which may spell the same strings. So
users' text is escaped before the template sees it: `Tokenizer.escape` puts a Unicode noncharacter between the
characters of each special token. `Tokenizer.encode_rendered` removes those again, and encodes what they protected as
ordinary text.
"""

import re
from array import array
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from itertools import accumulate
from typing import NamedTuple, Protocol

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.errors import TightfitError
from tightfit.text.gguf.settings import has_tokenizer
from tightfit.text.special_tokens import WHITE_SPACE, compile_trie_regex
from tightfit.text.tokenizer_files import find_config, find_vocabulary

_ESTIMATE_WINDOW_CHARS = 4096

# Both are noncharacters, which Unicode keeps for a program's own use.
_ESCAPE = "\ufdd0"
_LITERAL = "\ufdd1"  # follows an _ESCAPE that was in the user's own text
_SURROGATE = re.compile("[\ud800-\udfff]")  # UTF-8 has none

_BRACKETED_TOKEN = re.compile(r"<\S+>|\[\S+]")  # such as <think> or [INST]
_PIPED_TOKEN = re.compile(r"<[|\uff5c]\S+[|\uff5c]>|\uff5c\w+\uff5c")  # such as <|user|>, or DeepSeek's full-width bars


class TokenizerBackend(Protocol):
    """A vocabulary in one format: tokenizer.json, tiktoken.model, or a GGUF file's metadata."""

    special_tokens: Mapping[str, int]
    """The tokens that only a chat template may write."""
    added_tokens: Mapping[str, int]
    """The special tokens, and the tokens that were added to the vocabulary without being flagged as special."""
    hidden_ids: Set[int]
    """The tokens that `decode` leaves out."""
    named_tokens: Mapping[str, str]
    """The text of `bos_token` and the like, if the format has them and tokenizer_config.json is not needed."""
    resident_bytes: int
    """The memory that the loaded vocabulary holds."""
    parsing_bytes: int
    """The peak memory that parsing the file took."""

    def token_to_id(self, token: str) -> int | None: ...

    def make_special(self, tokens: Collection[str]) -> None:
        """Turns some added tokens into special tokens. They are still decoded as before."""

    def enable_gil_release(self) -> None:
        """Releases the GIL from now on while a long text is encoded, so that other threads can run."""

    def encode(self, text: str, *, add_special_tokens: bool, parse_special: bool) -> Sequence[int]:
        """Encodes `text`. Apart from the ids, that takes a bounded amount of memory.

        `add_special_tokens` adds the tokens that the model expects around a text, such as BOS.
        Without `parse_special`, special tokens that are spelled out in `text` are encoded as ordinary text.
        """

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of `ids`, without the tokens in `hidden_ids`."""

    def token_bytes(self, id: int) -> bytes:
        """Returns a token's bytes in the middle of a text, which may be part of a character, or b"" if it has none."""


class _SpecialTokenEffects(NamedTuple):
    """How a special token changes the encoding of the text next to it."""

    lstrip: bool = False
    """The token absorbs the white space before it."""
    rstrip: bool = False
    """The token absorbs the white space after it."""
    starts_new_text: bool = True
    """What follows is encoded like the start of a text, which SentencePiece prefixes with a space."""


class Tokenizer:
    """A checkpoint's tokenizer: a `TokenizerBackend`, together with the settings in tokenizer_config.json."""

    def __init__(self, backend: TokenizerBackend, checkpoint: Checkpoint) -> None:
        self._backend = backend
        # These are documented in `TokenizerBackend`.
        self.special_tokens = backend.special_tokens
        self.added_tokens = backend.added_tokens
        self.hidden_ids = backend.hidden_ids
        self.resident_bytes = backend.resident_bytes
        self.parsing_bytes = backend.parsing_bytes
        self.token_to_id = backend.token_to_id
        self.token_bytes = backend.token_bytes
        self.enable_gil_release = backend.enable_gil_release

        self.path = find_vocabulary(checkpoint)
        self.config = find_config(checkpoint, "tokenizer_config.json")
        special_tokens_map = find_config(checkpoint, "special_tokens_map.json")
        self.named_tokens = _named_tokens({**backend.named_tokens, **special_tokens_map.values, **self.config.values})
        """The text of `bos_token`, `eos_token` and the like."""

        self._special_token_regex = compile_trie_regex(self.special_tokens)
        self._effects = {"": _SpecialTokenEffects()}
        self._bos_id = backend.token_to_id(self.named_tokens.get("bos_token", ""))
        self._add_bos = self.config.flag("add_bos_token") if "add_bos_token" in self.config else None
        self._may_add_eos = self.config.flag("add_eos_token", True)

    @classmethod
    def find(cls, checkpoint: Checkpoint) -> "Tokenizer | None":
        """Loads the checkpoint's tokenizer, or returns None if it has none. Only the library it needs is imported."""
        path = find_vocabulary(checkpoint)
        if path is None:
            if checkpoint.gguf is None or not has_tokenizer(checkpoint.gguf):
                return None
            from tightfit.text.gguf.backend import GgufTokenizer

            return cls(GgufTokenizer(checkpoint.gguf), checkpoint)
        if path.name == "tokenizer.json":
            from tightfit.text.tokenizer_json import TokenizerJson

            return cls(TokenizerJson(path), checkpoint)
        from tightfit.text.tiktoken_model import TiktokenModel

        return cls(TiktokenModel(path, checkpoint), checkpoint)

    @property
    def stop_ids(self) -> set[int]:
        """A new set that holds the id of `eos_token`, if there is one."""
        eos_id = self._backend.token_to_id(self.named_tokens.get("eos_token", ""))
        return set() if eos_id is None else {eos_id}

    def make_markers_special(self, template_text: str) -> None:
        """Treats added tokens that are really markers as special tokens, so that a user's text cannot produce them.

        Tokenizers do not flag every marker as special: DeepSeek's roles are not, nor is Qwen's `<tool_call>`. A token
        counts as a marker if it looks like `<|this|>`, or if it is in brackets and occurs in `template_text`.
        """
        markers = []
        for token in self.added_tokens.keys() - self.special_tokens.keys():
            if _PIPED_TOKEN.fullmatch(token) or (_BRACKETED_TOKEN.fullmatch(token) and token in template_text):
                markers.append(token)
        if markers:
            self._backend.make_special(markers)
            self.special_tokens = self._backend.special_tokens
            self._special_token_regex = compile_trie_regex(self.special_tokens)

    def estimate_tokens(self, text: str, limit: int) -> int:
        """Counts the tokens in `text`, give or take a few for each window, and stops once the count is past `limit`.

        The ids of a text can take many times its size in memory, so text of unknown length is counted first.
        """
        count = 0
        for start in range(0, len(text), _ESTIMATE_WINDOW_CHARS):
            count += len(self._encode(text[start : start + _ESTIMATE_WINDOW_CHARS]))
            if count > limit:
                break
        return count

    def encode(self, text: str) -> list[int]:
        """Encodes a raw prompt, with whatever tokens the model expects at its start.

        tokenizer_config.json's `add_bos_token`, and its `add_eos_token` if false, overrule tokenizer.json.
        """
        return self.encode_to_array(text, rendered=False).tolist()

    def encode_rendered(self, text: str) -> list[int]:
        """Encodes a chat template's output. Its own special tokens are recognized, and the escaped ones stay text."""
        return self.encode_to_array(text, rendered=True).tolist()

    def encode_to_array(self, text: str, *, rendered: bool) -> "array[int]":
        """Returns the ids of `encode`, or of `encode_rendered`, in a tenth of the memory of a list."""
        return self._encode_rendered(text) if rendered else self._encode_raw(text)

    def encode_text(self, text: str, *, add_special_tokens: bool, parse_special: bool) -> "array[int]":
        """Like `encode`, but the start token, and recognizing special tokens in the text, can each be turned off."""
        if add_special_tokens:
            return self._encode_raw(text, parse_special=parse_special)
        return self._encode(text, parse_special=parse_special)

    def encode_ordinary(self, text: str) -> list[int]:
        """Encodes `text` as ordinary text: no token is added, and no special token is recognized."""
        return self._encode(text, parse_special=False).tolist()

    def encode_continuation(self, text: str, *, parse_special: bool = False) -> list[int]:
        """Encodes `text` as the continuation of a longer text, so without the space that SentencePiece puts first.

        With `parse_special`, special tokens that are spelled out in the text are recognized.
        """
        return self._encode_continuation(text, parse_special=parse_special).tolist()

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of `ids`. Special tokens are left out, except for the markers that divide an answer."""
        visible = [id for id in ids if id not in self.hidden_ids]
        if not visible:
            return ""
        data = self.first_token_bytes(visible[0]) + b"".join(map(self.token_bytes, visible[1:]))
        return data.decode(errors="replace")

    def first_token_bytes(self, id: int) -> bytes:
        """Returns a token's bytes at the start of a text, where SentencePiece's leading space is no part of it."""
        data = self.token_bytes(id)
        if data.startswith(b" ") and not self._backend.decode([id]).startswith(" "):
            return data[1:]
        return data

    def escape(self, text: str) -> str:
        """Escapes the special tokens in a user's text, so that `encode_rendered` keeps them as text."""
        text = text.replace(_ESCAPE, _ESCAPE + _LITERAL)
        return self._special_token_regex.sub(lambda token: _ESCAPE.join(token[0]), text)

    def count_escapes(self, text: str) -> int:
        """Returns the most characters that `escape` adds to a text."""
        return text.count(_ESCAPE) + sum(len(token[0]) for token in self._special_token_regex.finditer(text))

    def unescape(self, text: str, markers: Iterable[str]) -> str:
        """Undoes `escape` for those of `markers` that are special tokens which `decode` shows."""
        for marker in markers:
            if marker in self.special_tokens and self.special_tokens[marker] not in self.hidden_ids:
                text = text.replace(_ESCAPE.join(marker), marker)
        return text

    def count_stable_tokens(self, ids: Sequence[int], text: str, offset: int) -> int:
        """Counts the leading `ids` of a rendered `text` that stay the same whatever follows `offset`. It errs low.

        Tokens are aligned with the text by their bytes other than white space, which tokenizers add and drop.
        A normalizer can make the text longer or shorter, so the bytes are counted from both ends.
        """
        token_sizes = {id: _count_non_space(self.token_bytes(id)) for id in set(ids)}
        token_ends = array("q", accumulate(token_sizes[id] for id in ids))
        bytes_before = _count_non_space(_remove_escapes(text[:offset]).encode())
        bytes_after = _count_non_space(_remove_escapes(text[offset:]).encode())
        prefix_bytes = min(bytes_before, token_ends[-1] - bytes_after)

        # The token that reaches the offset could merge with what follows it, unless it is a special token.
        last = bisect_left(token_ends, prefix_bytes)
        ends_at_offset = prefix_bytes > 0 and token_ends[last] == prefix_bytes
        if ends_at_offset and ids[last] in self.special_tokens.values():
            return last + 1
        return last

    def _encode_raw(self, text: str, *, parse_special: bool = True) -> "array[int]":
        ids = self._encode(text, add_special_tokens=True, parse_special=parse_special)
        if not self._may_add_eos and self._backend_adds_eos():
            ids.pop()
        if self._add_bos is None or self._bos_id is None:
            return ids
        if self._add_bos and self._bos_id not in ids[:1]:
            ids.insert(0, self._bos_id)
        elif not self._add_bos and self._backend_adds_bos():
            del ids[0]
        return ids

    def _encode_rendered(self, text: str) -> "array[int]":
        if _ESCAPE not in text:
            return self._encode(text)
        # The library cannot treat only some special tokens as text, so it gets each run of text between them alone.
        parts = self._special_token_regex.split(text)
        runs = parts[0::2]
        special_tokens = ["", *parts[1::2], ""]
        ids = array("i")
        for index, run in enumerate(runs):
            token_before = special_tokens[index]
            token_after = special_tokens[index + 1]
            ids += self._encode_between(token_before, _remove_escapes(run), token_after)
            if token_after:
                ids.append(self.special_tokens[token_after])
        return ids

    def _encode_continuation(self, text: str, *, parse_special: bool) -> "array[int]":
        prefix = self._encode(_ESCAPE)  # no vocabulary merges a noncharacter with what follows it
        ids = self._encode(_ESCAPE + text, parse_special=parse_special)
        if ids[: len(prefix)] == prefix:
            return ids[len(prefix) :]
        return self._encode(text, parse_special=parse_special)

    def _backend_adds_bos(self) -> bool:
        return self._bos_id in self._encode("", add_special_tokens=True)[:1]

    def _backend_adds_eos(self) -> bool:
        added = self._encode("", add_special_tokens=True)
        return bool(added) and added[-1] in self.stop_ids and added[-1] != self._bos_id

    def _encode_between(self, token_before: str, text: str, token_after: str) -> "array[int]":
        """Encodes ordinary text as the library would between two special tokens. "" stands for an end of the prompt."""
        effects_before = self._effects_of(token_before)
        if effects_before.rstrip:
            text = text.lstrip(WHITE_SPACE)
        if self._effects_of(token_after).lstrip:
            text = text.rstrip(WHITE_SPACE)
        if effects_before.starts_new_text:
            return self._encode(text, parse_special=False)
        return self._encode_continuation(text, parse_special=False)

    def _effects_of(self, token: str) -> _SpecialTokenEffects:
        """Probes a special token's effects, since its flags, the normalizer and the pre-tokenizer all have a say."""
        if token not in self._effects:
            alone = self._encode(token)
            self._effects[token] = _SpecialTokenEffects(
                lstrip=self._encode(f"\n{token}") == alone,
                rstrip=self._encode(f"{token}\n") == alone,
                starts_new_text=self._encode(f"{token}a") == alone + self._encode("a"),
            )
        return self._effects[token]

    def _encode(self, text: str, *, add_special_tokens: bool = False, parse_special: bool = True) -> "array[int]":
        if not text.isascii() and _SURROGATE.search(text):
            raise TightfitError("The prompt is not valid UTF-8 text.")
        return array(
            "i", self._backend.encode(text, add_special_tokens=add_special_tokens, parse_special=parse_special)
        )


def _named_tokens(settings: Mapping[str, object]) -> dict[str, str]:
    """Collects the settings that end in `_token`. Each is a string, or an object with the string as its `content`."""
    tokens = {}
    for key, value in settings.items():
        text = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(text, str):
            tokens[key] = text
    return tokens


def _remove_escapes(text: str) -> str:
    return _ESCAPE.join(part.replace(_ESCAPE, "") for part in text.split(_ESCAPE + _LITERAL))


def _count_non_space(data: bytes) -> int:
    return len(data.translate(None, delete=b" \t\r\n"))
