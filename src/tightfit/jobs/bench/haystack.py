"""Builds needle-in-a-haystack tests: a text with numbers hidden in it, and the questions that ask for them."""

import os
import random
from array import array
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from tightfit.errors import TightfitError
from tightfit.text import sample_text, text_splitter
from tightfit.text.tokenizer import Tokenizer

_NEEDLE_NAMES = ("lighthouse", "orchard", "violin", "glacier", "harbour")
_MAX_NEEDLE_SHARE = 0.75  # of the prompt's tokens


class Needle(NamedTuple):
    """A sentence that is hidden in the prompt, split where its number begins."""

    depth: int
    """Its position, in percent from the prompt's start."""
    question: list[int]
    answer: list[int]
    """The number and the full stop after it."""


class Haystack(NamedTuple):
    """One test: a prompt with needles in it, and the text that follows the prompt."""

    prompt: "array[int]"
    continuation: list[int]
    """The tokens with which the text continues. They are fed one at a time, to measure decoding."""
    needles: list[Needle]

    @property
    def tokens(self) -> int:
        """The number of tokens that the whole test feeds to the model."""
        needle_tokens = sum(len(needle.question) + len(needle.answer) for needle in self.needles)
        return len(self.prompt) + len(self.continuation) + needle_tokens


def read(path: Path | None, tokenizer: Tokenizer, tokens: int) -> "array[int]":
    """Returns the first `tokens` token ids of a text file, or of the built-in sample text if `path` is None."""

    def encode(pieces: Iterable[str]) -> "array[int]":
        token_ids = chain.from_iterable(map(tokenizer.encode_ordinary, pieces))
        return array("i", islice(token_ids, tokens))

    if path is None:
        return encode(sample_text.pieces())
    with text_splitter.open_text(path) as file:
        ids = encode(text_splitter.read_pieces(file))
    if len(ids) < tokens:
        raise TightfitError(f"{path} has {len(ids):,} tokens, and these contexts and repeats need {tokens:,}.")
    return ids


def build(
    text: "array[int]", tokenizer: Tokenizer, prompt_tokens: int, continuation_tokens: int, seed: int
) -> Haystack:
    """Builds a test from `text`, with as many evenly spaced needles as three quarters of the prompt hold."""
    sentences = _needle_sentences(tokenizer, max_tokens=_MAX_NEEDLE_SHARE * prompt_tokens, seed=seed)
    start_token = text_splitter.start_token_id(tokenizer)
    opening = [] if start_token is None else [start_token]
    needle_tokens = sum(len(question) + len(answer) for question, answer in sentences)
    filler_tokens = prompt_tokens - len(opening) - needle_tokens

    prompt = text[:filler_tokens].tolist()
    needles = []
    for index in reversed(range(len(sentences))):  # the deepest first, so that no insertion shifts the next one
        question, answer = sentences[index]
        depth = round(100 * (index + 0.5) / len(sentences))
        position = filler_tokens * depth // 100
        prompt[position:position] = question + answer
        needles.append(Needle(depth, question, answer))
    continuation = text[filler_tokens : filler_tokens + continuation_tokens].tolist()
    return Haystack(array("i", opening + prompt), continuation, needles)


def _needle_sentences(tokenizer: Tokenizer, *, max_tokens: float, seed: int) -> list[tuple[list[int], list[int]]]:
    """Returns random sentences that together fit in `max_tokens`, each as its question's and its answer's tokens."""
    rng = random.Random(seed)
    sentences = []
    total_tokens = 0
    for name in rng.sample(_NEEDLE_NAMES, len(_NEEDLE_NAMES)):
        question = f" The secret number of the {name} is"
        number = rng.randrange(10_000, 100_000)
        question_ids = tokenizer.encode_ordinary(question)
        sentence_ids = tokenizer.encode_ordinary(f"{question} {number}.")
        if total_tokens + len(sentence_ids) <= max_tokens:
            split = len(os.path.commonprefix([question_ids, sentence_ids]))
            sentences.append((sentence_ids[:split], sentence_ids[split:]))
            total_tokens += len(sentence_ids)
    return sentences
