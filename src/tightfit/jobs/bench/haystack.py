"""A text with numbers hidden in it, and the questions that ask for them."""

import os
import random
from array import array
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from tightfit.errors import TightfitError
from tightfit.text import corpus, sample_text
from tightfit.text.tokenizer import Tokenizer

_NAMES = "lighthouse", "orchard", "violin", "glacier", "harbour"


class Needle(NamedTuple):
    depth: int
    """In percent, from the prompt's start."""
    question: list[int]
    answer: list[int]


class Haystack(NamedTuple):
    prompt: "array[int]"
    sequel: list[int]
    """How the text goes on."""
    needles: list[Needle]

    @property
    def tokens(self) -> int:
        return len(self.prompt) + len(self.sequel) + sum(len(each.question + each.answer) for each in self.needles)


def read(path: Path | None, tokenizer: Tokenizer, tokens: int) -> "array[int]":
    def encode(pieces: Iterable[str]) -> "array[int]":
        return array("i", islice(chain.from_iterable(map(tokenizer.encode_plain, pieces)), tokens))

    if path is None:
        return encode(sample_text.pieces())
    with corpus.opened(path) as file:
        ids = encode(corpus.pieces(file))
    if len(ids) < tokens:
        raise TightfitError(f"{path} has {len(ids):,} tokens, and these contexts and repeats need {tokens:,}.")
    return ids


def build(text: "array[int]", tokenizer: Tokenizer, length: int, sequel: int, seed: int) -> Haystack:
    """With as many needles, evenly spaced, as three quarters of the prompt hold."""
    chance, sentences = random.Random(seed), list[tuple[list[int], list[int]]]()
    for name in chance.sample(_NAMES, len(_NAMES)):
        words = f" The secret number of the {name} is"
        asked, whole = map(tokenizer.encode_plain, (words, f"{words} {chance.randrange(10_000, 100_000)}."))
        if sum(len(a + b) for a, b in sentences) + len(whole) <= 0.75 * length:
            shared = len(os.path.commonprefix([asked, whole]))
            sentences.append((whole[:shared], whole[shared:]))
    opening = [] if (token := corpus.opening_token(tokenizer)) is None else [token]
    plain = length - len(opening) - sum(len(a + b) for a, b in sentences)
    prompt, needles = text[:plain].tolist(), []
    for number, (question, answer) in reversed(list(enumerate(sentences))):
        depth = round(100 * (number + 0.5) / len(sentences))
        prompt[plain * depth // 100 : plain * depth // 100] = question + answer
        needles.append(Needle(depth, question, answer))
    return Haystack(array("i", opening + prompt), text[plain : plain + sequel].tolist(), needles)
