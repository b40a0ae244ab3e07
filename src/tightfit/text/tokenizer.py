"""Text to token ids and back, with users' text kept apart from control tokens."""

import os
import re
from array import array
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from itertools import accumulate, groupby
from typing import NamedTuple, Protocol

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.errors import TightfitError
from tightfit.text.tokenizer_files import find_config, find_vocabulary

_WINDOW = 4096
# Noncharacters, which Unicode keeps for a program's own use. The second says that a shield was in the text itself.
_SHIELD, _LITERAL = "\ufdd0", "\ufdd1"
_SHIELDS = re.compile(f"{_SHIELD}(?!{_LITERAL})|(?<={_SHIELD}){_LITERAL}")
_MARK, _BARRED = re.compile(r"<\S+>|\[\S+]"), re.compile(r"<[|\uff5c]\S+[|\uff5c]>")
_MOST_FORKS = 32
# Unicode's White_Space, which tokenizers strips. Python's own set also has four separators.
_WHITE_SPACE = "".join(char for char in map(chr, range(0x3001)) if char.isspace() and not "\x1c" <= char <= "\x1f")


class Vocabulary(Protocol):
    """A tokenizer's file, as its library reads it."""

    special_tokens: Mapping[str, int]
    """The tokens that only a chat template may write."""
    added_tokens: Mapping[str, int]
    """Those, and the tokens that were added to the vocabulary without being called special."""
    hidden_ids: Set[int]
    """What `decode` leaves out."""
    own_bytes: int
    parsing_bytes: int
    """The memory that it holds, and that reading it took at most."""

    def id_of(self, token: str) -> int | None: ...

    def reserve(self, tokens: Collection[str]) -> None:
        """Makes controls of some added tokens. They are decoded as before."""

    def yield_to_threads(self) -> None:
        """From now on, other threads run while a long text is encoded."""

    def encode(self, text: str, *, start: bool, controls: bool) -> list[int]:
        """`start` adds what the model expects around a text. Without `controls`, those are encoded as text."""

    def decode(self, ids: Sequence[int]) -> str:
        """Leaves out control tokens, but for those that divide an answer."""

    def token_bytes(self, id: int) -> bytes:
        """What a token stands for inside a text, be it part of a character. Empty for an id that it lacks."""


class _Neighbours(NamedTuple):
    """How a control token changes the encoding of the text beside it."""

    lstrip: bool = False
    rstrip: bool = False
    """It takes up the white space before it, or after it."""
    restarts: bool = True
    """What follows is encoded like the start of a text, which SentencePiece marks with a space."""


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary, checkpoint: Checkpoint) -> None:
        self._vocabulary, self.special_tokens, self.added_tokens = (
            vocabulary,
            vocabulary.special_tokens,
            vocabulary.added_tokens,
        )
        self.token_bytes, self.hidden_ids = vocabulary.token_bytes, vocabulary.hidden_ids
        self.yield_to_threads = vocabulary.yield_to_threads
        self.own_bytes, self.parsing_bytes = vocabulary.own_bytes, vocabulary.parsing_bytes
        self.path = find_vocabulary(checkpoint)
        self.config = find_config(checkpoint, "tokenizer_config.json")
        settings = {**find_config(checkpoint, "special_tokens_map.json").values, **self.config.values}
        self.named_tokens: dict[str, str] = {}
        """`bos_token`, `eos_token` and the like."""
        for key, value in settings.items():
            text = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(text, str):
                self.named_tokens[key] = text
        self._control = any_of(self.special_tokens)
        self._neighbours: dict[str, _Neighbours] = {"": _Neighbours()}
        self._bos_id = vocabulary.id_of(self.named_tokens.get("bos_token", ""))
        self._add_bos = self.config.flag("add_bos_token") if "add_bos_token" in self.config else None
        self._may_add_eos = self.config.flag("add_eos_token", True)

    @classmethod
    def find(cls, checkpoint: Checkpoint) -> "Tokenizer | None":
        """Each library is imported only if its file is there."""
        path = find_vocabulary(checkpoint)
        if path is None:
            return None
        if path.name == "tokenizer.json":
            from tightfit.text.tokenizer_json import TokenizerJson

            return cls(TokenizerJson(path), checkpoint)
        from tightfit.text.tiktoken_model import TiktokenModel

        return cls(TiktokenModel(path, checkpoint), checkpoint)

    @property
    def stop_ids(self) -> set[int]:
        id = self._vocabulary.id_of(self.named_tokens.get("eos_token", ""))
        return set() if id is None else {id}

    def reserve(self, wording: str) -> None:
        """Tokenizers do not call every mark special: DeepSeek's roles are not, nor is Qwen's `<tool_call>`.

        Added tokens that look like marks, and that `wording` uses, become controls too.
        """
        plain = self.added_tokens.keys() - self.special_tokens.keys()
        if marks := [text for text in plain if _BARRED.fullmatch(text) or (_MARK.fullmatch(text) and text in wording)]:
            self._vocabulary.reserve(marks)
            self.special_tokens = self._vocabulary.special_tokens
            self._control = any_of(self.special_tokens)

    def estimate_tokens(self, text: str, limit: int) -> int:
        """Tokens in `text`, give or take a few for each window; counting stops once it is past `limit`.

        Encoding takes over a hundred times a text's size, so text of unknown length is counted in windows first.
        """
        count = 0
        for start in range(0, len(text), _WINDOW):
            count += len(self._encode(text[start : start + _WINDOW]))
            if count > limit:
                break
        return count

    def encode(self, text: str) -> list[int]:
        """Encodes a plain prompt, with whatever tokens the model expects at its start.

        tokenizer_config.json's `add_bos_token`, and its `add_eos_token` if false, overrule tokenizer.json.
        """
        ids = self._encode(text, start=True)
        if not self._may_add_eos and self.stop_ids.intersection(self._encode("", start=True)[-1:]) - {self._bos_id}:
            ids.pop()
        if self._add_bos is None or self._bos_id is None:
            return ids
        if self._add_bos:
            return ids if ids[:1] == [self._bos_id] else [self._bos_id, *ids]
        return ids[1:] if self._encode("", start=True)[:1] == [self._bos_id] else ids

    def encode_inner(self, text: str, *, controls: bool = False) -> list[int]:
        """Encodes a text as it stands inside a longer one, so without the space that SentencePiece puts first."""
        lead = self._encode(_SHIELD)  # no vocabulary merges a noncharacter with what follows it
        ids = self._encode(_SHIELD + text, controls=controls)
        return ids[len(lead) :] if ids[: len(lead)] == lead else self._encode(text, controls=controls)

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of `ids`, without control tokens but for those that divide an answer."""
        shown = [id for id in ids if id not in self.hidden_ids]
        data = b"".join([*map(self.first_token_bytes, shown[:1]), *map(self.token_bytes, shown[1:])])
        return data.decode(errors="replace")

    def first_token_bytes(self, id: int) -> bytes:
        """Returns a token's bytes at the start of a text, where SentencePiece's leading space is no part of it."""
        data = self.token_bytes(id)
        return data[1:] if data.startswith(b" ") and not self._vocabulary.decode([id]).startswith(" ") else data

    def encode_plain(self, text: str) -> list[int]:
        """Text and nothing else: no token is added, and none is a control token."""
        return self._encode(text, controls=False)

    def boundary(self, text: str, place: int) -> int:
        """`place`, or else the start of the control token or the shielded character that it would cut."""
        reach = max(map(len, self.special_tokens), default=0)
        spans = (match.span() for match in self._control.finditer(text, max(0, place - reach), place + reach))
        return next((start for start, end in spans if start < place < end), place - (text[place - 1] == _SHIELD))

    def escape(self, text: str) -> str:
        """Marks the control tokens in a user's text, so that `encode_rendered` keeps them as text."""
        return self._control.sub(lambda match: _SHIELD.join(match[0]), text.replace(_SHIELD, _SHIELD + _LITERAL))

    def unescape(self, text: str, marks: Iterable[str]) -> str:
        """Lets some marks be tokens after all, if they are of the kind that `decode` shows."""
        for mark in marks:
            if mark in self.special_tokens and self.special_tokens[mark] not in self.hidden_ids:
                text = text.replace(_SHIELD.join(mark), mark)
        return text

    def position(self, ids: Sequence[int], text: str, place: int) -> int:
        """How many of a rendered text's `ids` would be the same whatever followed `place`. It errs low.

        Bytes are counted, and not white space, which tokenizers add and drop. One that normalizes can make the text
        longer or shorter, so the count is made from both ends.
        """
        sizes = {id: _solid(self.token_bytes(id)) for id in set(ids)}
        ends = array("q", accumulate(map(sizes.__getitem__, ids)))
        before, after = (_solid(_SHIELDS.sub("", part).encode()) for part in (text[:place], text[place:]))
        shared = min(before, ends[-1] - after)
        last = bisect_left(ends, shared)
        return last + (ends[last] == shared > 0 and ids[last] in self.special_tokens.values())

    def encode_rendered(self, text: str) -> list[int]:
        """A chat template's output, which holds its own control tokens."""
        if _SHIELD not in text:
            return self._encode(text)
        # The library cannot treat only some control tokens as text, so the text between the real ones goes to it alone.
        parts = ["", *self._control.split(text), ""]
        ids: list[int] = []
        for before, between, after in zip(parts[:-1:2], parts[1::2], parts[2::2], strict=True):
            ids += self._encode_between(before, _SHIELDS.sub("", between), after)
            if after:
                ids.append(self.special_tokens[after])
        return ids

    def _encode_between(self, before: str, text: str, after: str) -> list[int]:
        """Encodes plain text as the library would between these control tokens. An empty one is the text's end."""
        if self._neighbours_of(before).rstrip:
            text = text.lstrip(_WHITE_SPACE)
        if self._neighbours_of(after).lstrip:
            text = text.rstrip(_WHITE_SPACE)
        return self.encode_plain(text) if self._neighbours_of(before).restarts else self.encode_inner(text)

    def _neighbours_of(self, control: str) -> _Neighbours:
        """Finds out by trying, since the token's flags, the normalizer and the pre-tokenizer all have a say."""
        if control not in self._neighbours:
            alone = self._encode(control)
            self._neighbours[control] = _Neighbours(
                lstrip=self._encode(f"\n{control}") == alone,
                rstrip=self._encode(f"{control}\n") == alone,
                restarts=self._encode(f"{control}a") == alone + self._encode("a"),
            )
        return self._neighbours[control]

    def _encode(self, text: str, start: bool = False, controls: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise TightfitError("The prompt is not valid UTF-8 text.") from error
        return self._vocabulary.encode(text, start=start, controls=controls)


def any_of(words: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest, as a group. It is a trie: a flat list of thousands would be tried whole at every `<`."""

    def branches(tails: list[str], forks: int) -> str:
        stem = os.path.commonprefix(tails)
        rests = [tail[len(stem) :] for tail in tails]
        if len(rests) == 1 or forks == _MOST_FORKS:
            return f"{re.escape(stem)}(?:{'|'.join(map(re.escape, rests))})"
        groups = (list(group) for _, group in groupby(rests, key=lambda rest: rest[:1]))
        return f"{re.escape(stem)}(?:{'|'.join(branches(group, forks + 1) for group in groups)})"

    ordered = sorted(set(words), reverse=True)  # which puts a word after those that it begins
    return re.compile(f"({branches(ordered, 0) if ordered else '(?!)'})")


def _solid(data: bytes) -> int:
    return len(data.translate(None, b" \t\r\n"))
