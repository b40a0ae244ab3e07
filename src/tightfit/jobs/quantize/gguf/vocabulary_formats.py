"""Translates a tokenizer.json, tiktoken.model or tekken.json into GGUF's tokens, merges and settings.

GGUF has two kinds of tokenizer that we write. Byte-level BPE has merges, and the name of a pattern that llama.cpp
knows. SentencePiece's BPE has a score for each token, and no pattern.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.checkpoint.config import parse_object, read_text
from tightfit.jobs.quantize.gguf.header import Metadata, MetadataValue, PackedStrings
from tightfit.jobs.quantize.gguf.vocabulary_probe import probe_texts
from tightfit.text.byte_level import BYTE_TO_CHAR, spelled_bytes
from tightfit.text.gguf.encoders import METASPACE, WordSplitter
from tightfit.text.gguf.vocabulary import TokenType
from tightfit.text.pre_tokenizers import PRE_TOKENIZERS

# Tokenizers leave some markers unflagged, and llama.cpp would let a user's text produce them.
_MARKER = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused\d*>|<pad>|<mask>")
# llama.cpp hides control tokens from its parsers of an answer, and these are what Gemma 4's parser looks for.
_VISIBLE_MARKERS = frozenset(
    {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>'}
)
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
_KNOWN_NORMALIZERS = ("NFC", "Prepend", "Replace")


class UndescribableTokenizerError(Exception):
    """GGUF cannot describe a tokenizer. The message is the reason, as a clause."""


class TokenTable(NamedTuple):
    """A tokenizer's vocabulary, in GGUF's terms."""

    metadata: Metadata
    added_tokens: dict[str, int]
    """The control and user-defined tokens."""
    strips_after_tokens: bool = False
    """Whether it is SentencePiece's, and added tokens absorb the white space after them."""


def translate_vocabulary(path: Path, checkpoint: Checkpoint, *, vocab_size: int, architecture: str) -> TokenTable:
    """Reads a file that its own library has loaded before, so that it is known to be well formed."""
    if path.name != "tokenizer.json":
        return _from_ranks(path, checkpoint, vocab_size=vocab_size)
    tokenizer = parse_object(read_text(path), str(path))
    _refuse_foreign_steps(tokenizer)
    if any(step["type"] == "ByteLevel" for step in _steps(tokenizer, "pre_tokenizer")):
        return _from_byte_level(tokenizer, vocab_size=vocab_size)
    return _from_sentencepiece(tokenizer, vocab_size=vocab_size, keeps_merges=architecture == "gemma4")


def filler_token(id: int) -> str:
    """Returns the text for a row of the embedding that has no token. llama.cpp needs each text to be unique."""
    return f"[PAD{id}]"


class _TokenList:
    """A token and its type for each row of the embedding."""

    def __init__(self, ordinary: Iterable[tuple[str, int]], *, vocab_size: int) -> None:
        self._texts: list[str | None] = [None] * vocab_size
        self.types = np.full(vocab_size, TokenType.UNUSED, np.int32)
        self._added: dict[str, int] = {}
        self._without_row: set[int] = set()
        for text, id in ordinary:
            if id < vocab_size:
                self._texts[id] = text
                self.types[id] = TokenType.NORMAL
            else:
                self._without_row.add(id)

    def add(self, text: str, id: int, token_type: TokenType) -> None:
        """Sets an added token. One beyond the embedding is left out, as Gemma 3's token for images must be."""
        self._without_row.discard(id)
        if id < len(self._texts):
            self._texts[id] = text
            self.types[id] = token_type
            self._added[text] = id

    def table(self, model: str, settings: Metadata) -> TokenTable:
        """`settings` has keys without their prefix, `tokenizer.ggml.`."""
        if self._without_row:
            raise UndescribableTokenizerError(
                f"it has ids up to {max(self._without_row):,}, and the model has only {len(self._texts):,} tokens"
            )
        texts = [text or filler_token(id) for id, text in enumerate(self._texts)]
        if len(set(texts)) < len(texts):
            raise UndescribableTokenizerError("two of its tokens have the same text")
        metadata = {
            "model": MetadataValue("string", model),
            "tokens": _packed(texts),
            "token_type": MetadataValue("int32", self.types),
            "clean_spaces": MetadataValue("bool", False),  # or llama.cpp removes the space before punctuation
            **settings,
        }
        return TokenTable({f"tokenizer.ggml.{key}": value for key, value in metadata.items()}, self._added)


def _added_type(text: str, *, is_special: bool) -> TokenType:
    if text not in _VISIBLE_MARKERS and (is_special or _MARKER.fullmatch(text)):
        return TokenType.CONTROL
    return TokenType.USER_DEFINED


def _packed(texts: Iterable[str]) -> MetadataValue:
    return MetadataValue("string", PackedStrings(text.encode() for text in texts))


# Byte-level BPE


def _from_byte_level(tokenizer: Mapping[str, Any], *, vocab_size: int) -> TokenTable:
    import tokenizers

    if any(step.get("add_prefix_space") for step in _steps(tokenizer, "pre_tokenizer")):
        raise UndescribableTokenizerError("it is byte-level BPE that puts a space before a text (add_prefix_space)")
    model = tokenizer["model"]
    tokens = _TokenList(model["vocab"].items(), vocab_size=vocab_size)
    for added in tokenizer.get("added_tokens", []):
        tokens.add(added["content"], added["id"], _added_type(added["content"], is_special=added["special"]))

    without_tokens = {"pre_tokenizer": tokenizer["pre_tokenizer"], "model": {"type": "BPE", "vocab": {}, "merges": []}}
    pre_tokenizer = tokenizers.Tokenizer.from_str(json.dumps(without_tokens)).pre_tokenizer

    def split(text: str) -> list[str]:
        return [spelled_bytes(word).decode(errors="replace") for word, _ in pre_tokenizer.pre_tokenize_str(text)]

    settings = {"merges": _packed(map(" ".join, _merge_pairs(model))), **_normalization(tokenizer)}
    return _byte_level_table(tokens, settings, split=split, ignores_merges=model.get("ignore_merges", False))


def _from_ranks(path: Path, checkpoint: Checkpoint, *, vocab_size: int) -> TokenTable:
    from tightfit.text.tiktoken_model import read_ranked_vocabulary

    vocabulary = read_ranked_vocabulary(path, checkpoint)
    tokens = _TokenList(((_spell(token), id) for token, id in vocabulary.ranks.items()), vocab_size=vocab_size)
    for text, id in vocabulary.added_tokens.items():
        tokens.add(text, id, _added_type(text, is_special=text in vocabulary.special_tokens))

    def split(text: str) -> list[str]:
        try:
            return [word[0] for word in regex.finditer(vocabulary.pattern, text, regex.VERSION1)]
        except regex.error as error:
            raise UndescribableTokenizerError(f"its pattern is not one that llama.cpp knows ({error})") from error

    settings = {"merges": _packed(_merges_of_ranks(vocabulary.ranks))}
    return _byte_level_table(tokens, settings, split=split, ignores_merges=True)


def _merges_of_ranks(ranks: Mapping[bytes, int]) -> Iterator[str]:
    """Yields every way to make each token from two, since tiktoken merges any pair that makes a token."""
    for token in sorted(ranks, key=ranks.__getitem__):
        for cut in range(1, len(token)):
            left, right = token[:cut], token[cut:]
            if left in ranks and right in ranks:
                yield f"{_spell(left)} {_spell(right)}"


def _spell(token: bytes) -> str:
    return token.decode("latin-1").translate(BYTE_TO_CHAR)


def _byte_level_table(
    tokens: _TokenList, settings: Metadata, *, split: Callable[[str], list[str]], ignores_merges: bool
) -> TokenTable:
    names = _pre_tokenizers_like(split)
    if not names:
        raise UndescribableTokenizerError(
            "it splits text into words by a pattern of its own, and a GGUF file can only name a pattern that both "
            "llama.cpp and tightfit have built in"
        )
    # Every version of llama.cpp agrees on what llama-bpe implies. Only recent ones ignore merges for glm4.
    name = max(names, key=lambda name: (PRE_TOKENIZERS[name].ignore_merges == ignores_merges, name == "llama-bpe"))
    return tokens.table("gpt2", {"pre": MetadataValue("string", name), **settings})


def _pre_tokenizers_like(split: Callable[[str], list[str]]) -> list[str]:
    """Returns the names of those that split the probe as `split` does. A pattern has too many spellings to compare."""
    expected = {text: split(text) for text in probe_texts()}

    def agrees(patterns: Sequence[str]) -> bool:
        splitter = WordSplitter(patterns)
        return all(list(splitter.split(text)) == words for text, words in expected.items())

    agreeing = set(filter(agrees, {pre_tokenizer.patterns for pre_tokenizer in PRE_TOKENIZERS.values()}))
    return [name for name, pre_tokenizer in PRE_TOKENIZERS.items() if pre_tokenizer.patterns in agreeing]


# SentencePiece's BPE


def _from_sentencepiece(tokenizer: Mapping[str, Any], *, vocab_size: int, keeps_merges: bool) -> TokenTable:
    """With `keeps_merges`, it has Gemma 4's form, which has a list of merges in place of scores."""
    model = tokenizer["model"]
    ids = model["vocab"]
    if not model.get("byte_fallback") or not all(token in ids for token in _BYTE_TOKENS):
        raise UndescribableTokenizerError("it is not byte-level, and has no token for each byte to fall back on")
    tokens = _TokenList(ids.items(), vocab_size=vocab_size)
    for added in tokenizer.get("added_tokens", []):
        text = added["content"]
        if text == model.get("unk_token"):
            tokens.add(text, added["id"], TokenType.UNKNOWN)
        elif added["special"] or METASPACE not in text or text not in ids:  # Gemma's runs of spaces come from merges
            tokens.add(text, added["id"], _added_type(text, is_special=added["special"]))
    tokens.types[[ids[token] for token in _BYTE_TOKENS if ids[token] < vocab_size]] = TokenType.BYTE

    settings = _space_prefix(tokenizer) | _normalization(tokenizer)
    if keeps_merges:
        return tokens.table("gemma4", {"merges": _packed(map(" ".join, _merge_pairs(model))), **settings})
    scores = MetadataValue("float32", _scores_of_merges(model, vocab_size=vocab_size))
    table = tokens.table("llama", {"pre": MetadataValue("string", "default"), "scores": scores, **settings})
    return table._replace(strips_after_tokens=any(added["rstrip"] for added in tokenizer.get("added_tokens", [])))


def _scores_of_merges(model: Mapping[str, Any], *, vocab_size: int) -> NDArray[np.float32]:
    """Scores each token by the first merge that makes it. SentencePiece makes the token with the highest score."""
    lowest = -len(model["merges"])
    scores = np.full(vocab_size, lowest, np.float32)
    for rank, (left, right) in enumerate(_merge_pairs(model)):
        id = model["vocab"][left + right]
        if id < vocab_size and scores[id] == lowest:
            scores[id] = -rank
    return scores


def _space_prefix(tokenizer: Mapping[str, Any]) -> Metadata:
    """Says where a space is put before a text. Older files do that in the normalizer, and newer ones in Metaspace."""
    for step in _steps(tokenizer, "pre_tokenizer"):
        if step["type"] == "Metaspace":
            scheme = step.get("prepend_scheme", "always") if step.get("add_prefix_space", True) else "never"
            return {
                "add_space_prefix": MetadataValue("bool", scheme != "never"),
                "metaspace.prepend_scheme": MetadataValue("string", scheme),
            }
    prepends = any(step["type"] == "Prepend" for step in _steps(tokenizer, "normalizer"))
    return {"add_space_prefix": MetadataValue("bool", prepends)}


# The parts of a tokenizer.json


def _refuse_foreign_steps(tokenizer: Mapping[str, Any]) -> None:
    """Refuses by name what GGUF has no key for. Any other difference shows when ids are compared."""
    model = tokenizer["model"]
    if "merges" not in model:
        raise UndescribableTokenizerError(f"its model is {model.get('type', 'of another kind')}, and not BPE")
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            raise UndescribableTokenizerError(f"its BPE model has a {key}")
    for step in _steps(tokenizer, "normalizer"):
        if step["type"] not in _KNOWN_NORMALIZERS:
            raise UndescribableTokenizerError(f"it normalizes text with {step['type']}")
        if step["type"] == "Replace" and (step["pattern"], step["content"]) != ({"String": " "}, METASPACE):
            raise UndescribableTokenizerError(f"its normalizer replaces {step['pattern']!r:.60}")


def _normalization(tokenizer: Mapping[str, Any]) -> Metadata:
    if any(step["type"] == "NFC" for step in _steps(tokenizer, "normalizer")):
        return {"normalizer.nfc": MetadataValue("bool", True)}
    return {}


def _steps(parent: Mapping[str, Any], key: str) -> Iterator[Mapping[str, Any]]:
    """Yields the steps of the `normalizer` or the `pre_tokenizer`, which may be nested in sequences."""
    step = parent.get(key)
    if step and step["type"] == "Sequence":
        for inner in step.get("normalizers") or step.get("pretokenizers") or []:
            yield from _steps({key: inner}, key)
    elif step:
        yield step


def _merge_pairs(model: Mapping[str, Any]) -> Iterator[Sequence[str]]:
    """Yields the two tokens of each merge. Older files have them in one string, with a space between them."""
    for merge in model["merges"]:
        if not isinstance(merge, str):
            yield merge
        elif not merge.startswith("#version"):
            yield merge.split(" ")
