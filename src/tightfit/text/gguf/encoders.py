"""The two kinds of vocabulary that a GGUF file may have: byte-level BPE, and SentencePiece."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import regex

from tightfit.checkpoint.config import Config
from tightfit.checkpoint.gguf.model_files import GgufModel
from tightfit.errors import CheckpointError, TightfitError
from tightfit.text.byte_level import BYTE_TO_CHAR, spelled_bytes
from tightfit.text.gguf.merges import MergeRanks, ScoreRanks, merge_symbols
from tightfit.text.gguf.settings import TOKENIZER_MODEL
from tightfit.text.gguf.vocabulary import TokenType, Vocabulary, read_strings
from tightfit.text.pre_tokenizers import PRE_TOKENIZERS

_MERGES = "tokenizer.ggml.merges"
_PRE = "tokenizer.ggml.pre"
_ADD_SPACE_PREFIX = "tokenizer.ggml.add_space_prefix"
_PREPEND_SCHEME = "tokenizer.ggml.metaspace.prepend_scheme"
_LLAMA3_TOKENS = {"<|start_header_id|>": 128006, "<|eot_id|>": 128009}

_BYTE_SYMBOLS = [char.encode() for char in BYTE_TO_CHAR]
METASPACE = "\u2581"  # SentencePiece's spelling of a space
_BYTE_TOKEN = re.compile(b"<0x([0-9A-Fa-f]{2})>")


class Encoder(Protocol):
    """Converts between tokens and ordinary text, which holds no added token."""

    vocabulary: Vocabulary
    default_ids: dict[str, int]
    """The ids of tokens such as `bos`, where the file does not say."""
    add_bos: bool
    """Whether a text begins with BOS, where the file does not say."""
    adds_space_prefix: bool
    resolved_settings: dict[str, str | bool]
    """The settings that ollama's files leave out or misstate, as they are used, by key."""
    resident_bytes: int
    """What it holds beside the vocabulary."""
    loading_bytes: int
    """What it took for a while beside that."""

    def split(self, text: str, *, at_start: bool) -> Iterable[str]:
        """Splits a text into words, which no token spans. Unless it is `at_start`, it follows an added token."""

    def encode_word(self, word: str) -> list[int]: ...

    def token_bytes(self, id: int) -> bytes: ...


class WordSplitter:
    """Splits a text into words by a pre-tokenizer's patterns."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._patterns = [regex.compile(f"({pattern})", regex.VERSION1) for pattern in patterns]

    def split(self, text: str) -> Iterable[str]:
        words: Iterable[str] = [text]
        for pattern in self._patterns:
            words = _split_each(words, pattern)
        return words


class ByteLevelBpe:
    """The `Encoder` for the tokenizer model `gpt2`."""

    def __init__(self, gguf: GgufModel) -> None:
        metadata = gguf.metadata
        self.vocabulary = Vocabulary(gguf)
        pre_name = _find_pre_tokenizer(metadata, self.vocabulary)
        pre_tokenizer = PRE_TOKENIZERS[pre_name]
        self.resolved_settings: dict[str, str | bool] = {_PRE: pre_name}
        metadata.require(**{_ADD_SPACE_PREFIX: False, _PREPEND_SCHEME: "never"})
        self._splitter = WordSplitter(pre_tokenizer.patterns)
        self._ignore_merges = pre_tokenizer.ignore_merges
        self.default_ids: dict[str, int] = {}
        self.add_bos = pre_tokenizer.add_bos
        self.adds_space_prefix = False

        self._ranks, self.resident_bytes, self.loading_bytes = _ranks_from_merges(gguf, self.vocabulary)

    def split(self, text: str, *, at_start: bool) -> Iterable[str]:
        return self._splitter.split(text)

    def encode_word(self, word: str) -> list[int]:
        ids = self.vocabulary.ordinary_ids
        symbols = [_BYTE_SYMBOLS[byte] for byte in word.encode()]
        if self._ignore_merges and (whole := b"".join(symbols)) in ids:
            return [ids[whole]]
        # Some vocabularies lack a few control characters, which their original tokenizers drop too.
        return [ids[symbol] for symbol in merge_symbols(symbols, self._ranks) if symbol in ids]

    def token_bytes(self, id: int) -> bytes:
        if self.vocabulary.types[id] == TokenType.USER_DEFINED:
            return self.vocabulary.tokens[id]
        return spelled_bytes(self.vocabulary.text(id))


class SentencePiece:
    """The `Encoder` for the tokenizer models `llama` and `gemma4`: BPE on characters, which falls back on bytes.

    The first ranks a pair by the score of the token that it makes, and the second has a list of merges.
    """

    def __init__(self, gguf: GgufModel) -> None:
        metadata = gguf.metadata
        self._prepend_scheme = metadata.text(_PREPEND_SCHEME, "")
        if self._prepend_scheme not in ("", "always", "first", "never"):
            raise metadata.unsupported(_PREPEND_SCHEME, "It should be always, first or never.")
        self.default_ids = {"unknown": 0, "bos": 1, "eos": 2}
        self.add_bos = True
        has_merges = metadata.text(TOKENIZER_MODEL) == "gemma4"
        is_gemma = has_merges or metadata.text("general.architecture", "") == "gemma3"  # ollama leaves the flag out
        self.adds_space_prefix = metadata.flag(_ADD_SPACE_PREFIX, not is_gemma) and self._prepend_scheme != "never"
        self.resolved_settings: dict[str, str | bool] = {_ADD_SPACE_PREFIX: self.adds_space_prefix}

        self.vocabulary = vocabulary = Vocabulary(gguf)
        read_ranks = _ranks_from_merges if has_merges else _ranks_from_scores
        self._ranks, self.resident_bytes, self.loading_bytes = read_ranks(gguf, vocabulary)
        self._byte_ids = {
            int(match[1], 16): id for id, match in enumerate(map(_BYTE_TOKEN.fullmatch, vocabulary.tokens)) if match
        }
        self._id_bytes = {id: bytes([byte]) for byte, id in self._byte_ids.items()}
        self._word_start = _compile_word_start(vocabulary)

    def split(self, text: str, *, at_start: bool) -> Iterable[str]:
        text = text.replace(" ", METASPACE)
        if self._needs_space_prefix(text, at_start=at_start):
            text = METASPACE + text
        return self._word_start.split(text)

    def encode_word(self, word: str) -> list[int]:
        ordinary_ids = self.vocabulary.ordinary_ids
        ids = []
        for symbol in merge_symbols([char.encode() for char in word], self._ranks):
            if symbol in ordinary_ids:
                ids.append(ordinary_ids[symbol])
            elif self._byte_ids.keys() >= set(symbol):
                ids += [self._byte_ids[byte] for byte in symbol]
            else:
                raise TightfitError(f"The model's vocabulary has no token for the character {symbol.decode()!r}.")
        return ids

    def token_bytes(self, id: int) -> bytes:
        return self._id_bytes.get(id) or self.vocabulary.tokens[id].replace(METASPACE.encode(), b" ")

    def _needs_space_prefix(self, text: str, *, at_start: bool) -> bool:
        """A file has a prepend scheme only if its original has one, which never doubles a leading space."""
        if not self.adds_space_prefix:
            return False
        if not self._prepend_scheme:
            return True
        return not text.startswith(METASPACE) and (at_start or self._prepend_scheme == "always")


class _LoadedRanks(NamedTuple):
    """The order of a vocabulary's merges, with the memory that it holds and that loading it took."""

    ranks: MergeRanks | ScoreRanks
    resident_bytes: int
    loading_bytes: int


def _ranks_from_merges(gguf: GgufModel, vocabulary: Vocabulary) -> _LoadedRanks:
    try:
        ranks = MergeRanks(read_strings(gguf, _MERGES), vocabulary)
    except ValueError as error:
        raise CheckpointError(f"{gguf.name}: {_MERGES} is damaged: {error}.") from error
    count = gguf.array_length(_MERGES) or 0
    return _LoadedRanks(ranks, MergeRanks.BYTES_PER_MERGE * count, MergeRanks.SORTING_BYTES_PER_MERGE * count)


def _ranks_from_scores(gguf: GgufModel, vocabulary: Vocabulary) -> _LoadedRanks:
    scores = vocabulary.read_numbers("tokenizer.ggml.scores")
    return _LoadedRanks(ScoreRanks(scores, vocabulary), resident_bytes=4 * len(scores), loading_bytes=2 * scores.nbytes)


def _find_pre_tokenizer(metadata: Config, vocabulary: Vocabulary) -> str:
    """Returns the name of the file's pre-tokenizer. None is guessed, since a wrong one gives fluent, worse answers."""
    name = metadata.text(_PRE, "default")
    # ollama's own files of gpt-oss and of the first Llama 3 lack the right name, and it repairs them as it loads them.
    if metadata.text("general.architecture", "") == "gptoss":
        name = "gpt-4o"
    elif name == "default" and _LLAMA3_TOKENS.items() <= vocabulary.added_tokens.items():
        name = "llama-bpe"
    if name == "default":
        raise CheckpointError(
            f"{metadata.name} does not name its pre-tokenizer in {_PRE}, so its text cannot be split as the model "
            "was trained. Use a file from a current version of llama.cpp's converter."
        )
    if name not in PRE_TOKENIZERS:
        raise metadata.unsupported(_PRE, f"The supported pre-tokenizers are: {', '.join(sorted(PRE_TOKENIZERS))}.")
    return name


def _split_each(texts: Iterable[str], pattern: "regex.Pattern[str]") -> Iterator[str]:
    for text in texts:
        yield from filter(None, pattern.split(text))


def _compile_word_start(vocabulary: Vocabulary) -> re.Pattern[str]:
    """Compiles a regex that matches before each space that no token joins to the character in front of it.

    SentencePiece merges over a whole text. Splitting it there gives the same tokens, from words that can be cached.
    """
    metaspace = METASPACE.encode()
    before_space = re.compile(f"(?s).(?={METASPACE})")
    joined = {METASPACE}
    for token in vocabulary.ordinary_ids:
        if token.find(metaspace, 1) > 0:
            joined.update(before_space.findall(token.decode(errors="replace")))
    return re.compile(f"(?<![{re.escape(''.join(sorted(joined)))}])(?={METASPACE})")
