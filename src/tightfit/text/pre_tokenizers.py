"""The regexes that split a text into words before byte-level BPE, for the files that name one and do not state it.

These are the patterns that the models were trained with. llama.cpp approximates three of them: gpt-4o, tekken and
kimi-k2.
"""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    """How a family of vocabularies splits a text, and what else its name implies."""

    patterns: tuple[str, ...]
    """Each splits the words that the one before it left. Text between two matches is a word too."""
    ignore_merges: bool = False
    """A word that is a token is taken whole, even if the merges do not lead to it."""
    add_bos: bool = False
    """Whether a text begins with BOS, where the file does not say."""


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_PUNCTUATION = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_PUNCTUATION_OR_PATH = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}"
_LOWER = r"\p{Ll}\p{Lm}\p{Lo}\p{M}"


def _any_of(*alternatives: str) -> str:
    return "|".join(alternatives)


def _cased_words(*, suffix: str = "", within: str = "") -> str:
    """Matches a word up to its next capital. `within` is a class of characters, to which the letters are limited."""
    limit = f"&&{within}" if within else ""
    upper = f"[{_UPPER}{limit}]"
    lower = f"[{_LOWER}{limit}]"
    return _any_of(f"{_WORD_PREFIX}{upper}*{lower}+{suffix}", f"{_WORD_PREFIX}{upper}+{lower}*{suffix}")


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _any_of(_CONTRACTION, _WORD_PREFIX + r"\p{L}+", _THREE_DIGITS, _PUNCTUATION, _SPACES)
_QWEN2 = _any_of(_CONTRACTION, _WORD_PREFIX + r"\p{L}+", _DIGIT, _PUNCTUATION, _SPACES)
_QWEN35 = _any_of(_CONTRACTION, _WORD_PREFIX + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES)
_GPT4O = _any_of(_cased_words(suffix=f"{_CONTRACTION}?"), _THREE_DIGITS, _PUNCTUATION_OR_PATH, _SPACES)
_TEKKEN = _any_of(_cased_words(), _DIGIT, _PUNCTUATION_OR_PATH, _SPACES)
_HAN_AND_KANA = r"[\u4e00-\u9fa5\u3040-\u30ff]+"
_DEEPSEEK_V3 = _any_of(
    r"[!-/:-@\[-`{-~][A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", r" ?[\p{P}\p{S}]+[\r\n]*", _SPACES
)
KIMI_PATTERN = _any_of(
    r"\p{Han}+", _cased_words(suffix=f"{_CONTRACTION}?", within=r"[^\p{Han}]"), _THREE_DIGITS, _PUNCTUATION, _SPACES
)
"""gpt-4o's pattern, except that runs of Han characters are split off first and are not letters."""

_NAMES = {
    PreTokenizer((_GPT2,)): ("gpt-2", "olmo", "mpt", "phi-2", "gigachat", "a.x-4.0", "mellum", "trillion"),
    PreTokenizer((_DIGIT, _GPT2)): ("smollm", "refact", "starcoder", "command-r", "minerva-7b"),
    PreTokenizer((_LLAMA3,)): ("dbrx", "smaug-bpe", "chatglm-bpe"),
    PreTokenizer((_LLAMA3,), ignore_merges=True): ("glm4", "glm5"),
    PreTokenizer((_LLAMA3,), ignore_merges=True, add_bos=True): (
        "llama-bpe",
        "llama3",
        "llama-v3",
        "falcon3",
        "midm-2.0",
    ),
    PreTokenizer((_QWEN2,)): ("qwen2", "deepseek-r1-qwen", "kormo", "f2llmv2", "megrez", "stablelm2"),
    PreTokenizer((_QWEN35,)): ("qwen35",),
    PreTokenizer((_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_V3)): ("deepseek-v3", "joyai-llm"),
    PreTokenizer((_GPT4O,)): ("gpt-4o", "llama4", "kanana2", "minimax-m2"),
    PreTokenizer((_TEKKEN,), ignore_merges=True, add_bos=True): ("tekken", "pixtral"),
    PreTokenizer((KIMI_PATTERN,)): ("kimi-k2",),
}
PRE_TOKENIZERS = {name: pre_tokenizer for pre_tokenizer, names in _NAMES.items() for name in names}
"""By llama.cpp's name for each, which a GGUF file has as `tokenizer.ggml.pre`."""
