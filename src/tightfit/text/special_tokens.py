"""What the tokenizer and its backends share about special tokens: how they are found, and which are hidden."""

import os
import re
from collections.abc import Iterable, Mapping
from itertools import groupby

# Unicode's White_Space, which the tokenizers library strips. Python's own set also has four separators.
WHITE_SPACE = "".join(char for char in map(chr, range(0x3001)) if char.isspace() and not "\x1c" <= char <= "\x1f")

_MAX_TRIE_DEPTH = 32
# gpt-oss reasons in one channel and answers in another. If these tokens were hidden, the two would run together.
_CHANNEL_MARKERS = ("<|channel|>", "<|message|>", "<|start|>", "<|end|>")


def find_hidden_ids(special_tokens: Mapping[str, int]) -> set[int]:
    """Returns the special tokens that decoding leaves out."""
    visible = _CHANNEL_MARKERS if "<|channel|>" in special_tokens else ()
    return {id for text, id in special_tokens.items() if text not in visible}


def compile_trie_regex(words: Iterable[str]) -> re.Pattern[str]:
    """Compiles a regex that matches the longest of `words`, and captures it in a group.

    The regex has the shape of a trie, because a flat list of thousands of tokens would be tried whole at every `<`.
    """
    ordered = sorted(set(words), reverse=True)  # a word then comes after the longer words that begin with it
    pattern = _trie_pattern(ordered, depth=0) if ordered else "(?!)"
    return re.compile(f"({pattern})")


def _trie_pattern(words: list[str], depth: int) -> str:
    """Returns the regex for sorted `words`: their common prefix, and then a branch for each next character."""
    prefix = os.path.commonprefix(words)
    suffixes = [word[len(prefix) :] for word in words]
    if len(suffixes) == 1 or depth == _MAX_TRIE_DEPTH:
        branches = [re.escape(suffix) for suffix in suffixes]
    else:
        groups = groupby(suffixes, key=lambda suffix: suffix[:1])
        branches = [_trie_pattern(list(group), depth + 1) for _, group in groups]
    return f"{re.escape(prefix)}(?:{'|'.join(branches)})"
