"""Text to token ids and back, with users' text kept apart from control tokens."""

import re
from collections.abc import Mapping, Sequence
from typing import Protocol

from tightfit.base.errors import TightfitError
from tightfit.checkpoint import Checkpoint

_WINDOW = 4096
# Noncharacters, which Unicode keeps for a program's own use. The second says that a shield was in the text itself.
_SHIELD, _LITERAL = "\ufdd0", "\ufdd1"
_SHIELDS = re.compile(f"{_SHIELD}(?!{_LITERAL})|(?<={_SHIELD}){_LITERAL}")


class Vocabulary(Protocol):
    """A tokenizer's file, as its library reads it."""

    controls: Mapping[str, int]
    """The tokens that only a chat template may write."""
    own_bytes: int
    parsing_bytes: int
    """The memory that it holds, and that reading it took at most."""

    def id_of(self, token: str) -> int | None: ...

    def encode(self, text: str, *, start: bool, controls: bool) -> list[int]:
        """`start` adds what the model expects around a text. Without `controls`, those are encoded as text."""

    def decode(self, ids: Sequence[int]) -> str:
        """Leaves out control tokens, but for those that divide an answer."""

    def token_bytes(self, id: int) -> bytes:
        """What a token stands for inside a text, be it part of a character. Empty for an id that it lacks."""


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary, checkpoint: Checkpoint) -> None:
        self._vocabulary, self._controls, self.decode = vocabulary, vocabulary.controls, vocabulary.decode
        self.token_bytes = vocabulary.token_bytes
        self.own_bytes, self.parsing_bytes = vocabulary.own_bytes, vocabulary.parsing_bytes
        self.config = checkpoint.optional_config("tokenizer_config.json")
        settings = {**checkpoint.optional_config("special_tokens_map.json").values, **self.config.values}
        self.named_tokens: dict[str, str] = {}
        """`bos_token`, `eos_token` and the like."""
        for key, value in settings.items():
            text = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(text, str):
                self.named_tokens[key] = text
        longest_first = sorted(self._controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    @classmethod
    def find(cls, checkpoint: Checkpoint) -> "Tokenizer | None":
        """Each library is imported only if its file is there."""
        if path := checkpoint.file("tokenizer.json"):
            from tightfit.text.tokenizer_json import TokenizerJson

            return cls(TokenizerJson(path), checkpoint)
        if path := checkpoint.file("tiktoken.model"):
            from tightfit.text.tiktoken_model import TiktokenModel

            return cls(TiktokenModel(path, checkpoint), checkpoint)
        return None

    @property
    def stop_ids(self) -> set[int]:
        id = self._vocabulary.id_of(self.named_tokens.get("eos_token", ""))
        return set() if id is None else {id}

    def estimate(self, text: str, limit: int) -> int:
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
        """A plain prompt, with whatever tokens the model expects at its start."""
        return self._encode(text, start=True)

    def encode_plain(self, text: str) -> list[int]:
        """Text and nothing else: no token is added, and none is a control token."""
        return self._encode(text, controls=False)

    def boundary(self, text: str, place: int) -> int:
        """`place`, or else the start of the control token or the shielded character that it would cut."""
        reach = max(map(len, self._controls), default=0)
        spans = (match.span() for match in self._control.finditer(text, max(0, place - reach), place + reach))
        return next((start for start, end in spans if start < place < end), place - (text[place - 1] == _SHIELD))

    def shield(self, text: str) -> str:
        """Marks the control tokens in a user's text, so that `encode_rendered` keeps them as text."""
        return self._control.sub(lambda match: _SHIELD.join(match[0]), text.replace(_SHIELD, _SHIELD + _LITERAL))

    def encode_rendered(self, text: str) -> list[int]:
        """A chat template's output, which holds its own control tokens."""
        if _SHIELD not in text:
            return self._encode(text)
        ids: list[int] = []
        for index, part in enumerate(self._control.split(text)):
            ids += [self._controls[part]] if index % 2 else self._encode(_SHIELDS.sub("", part), controls=False)
        return ids

    def _encode(self, text: str, start: bool = False, controls: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise TightfitError("The prompt is not valid UTF-8 text.") from error
        return self._vocabulary.encode(text, start=start, controls=controls)
