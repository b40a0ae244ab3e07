"""A long text is encoded in windows, and gets the ids that it would get whole."""

import random

import pytest
import tiny
from sentencepiece_tokenizers import sentencepiece
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors, trainers

from tightfit import TightfitError
from tightfit.text.pre_tokenizers import PRE_TOKENIZERS
from tightfit.text.windowed_encoding import encode_in_windows

RUNS = [" ", "\n", " \n", "\t", "-", "a", "A", "ab", "1", "好", "😀"]
ALPHABETS = ["0123456789", "ACGT", "好的是中文", "ab ", " \n\t"]


def awkward_text(seed):
    """Prose and special tokens, between runs without a word break that are up to a window and a half long."""
    rng, prose, text = random.Random(seed), tiny.LICENCE.read_text(), ""
    while len(text) < 9000:
        length = rng.choice([1, 3, 50, 700, 6000])
        start = rng.randrange(len(prose))
        text += rng.choice(
            [
                prose[start : start + length],
                rng.choice(RUNS) * length,
                "".join(rng.choices(rng.choice(ALPHABETS), k=length)),
                rng.choice(["<s>", "<|end|>", "<|user|>" + " " * min(length, 700) + "a"]),
            ]
        )
    return text


def byte_level(name):
    """A vocabulary with merges inside every kind of run, which puts a token at each end of a text."""
    tokenizer = Tokenizer(models.BPE())
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in PRE_TOKENIZERS[name].patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
    corpus = "".join(map(awkward_text, range(100, 115)))
    trainer = trainers.BpeTrainer(
        vocab_size=1000,
        special_tokens=["<s>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator((corpus[start : start + 40] for start in range(0, len(corpus), 40)), trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A <|end|>", None, [("<s>", 0), ("<|end|>", 1)])
    return tokenizer


@pytest.mark.parametrize("style", ["gpt-2", "llama3", "gpt-4o", "first", "legacy"])
def test_windows_give_the_ids_of_the_whole_text(style):
    tokenizer = byte_level(style) if style in PRE_TOKENIZERS else sentencepiece(style)

    def encode_window(window):
        assert len(window) < 8500
        return tokenizer.encode(window).ids

    texts = [awkward_text(seed) for seed in range(8)]
    texts += ["a\n" + " " * 9000 + ending for ending in ("b", "\nb", "<|end|>", "")]
    texts += ["好" * length + "<|end|><|user|> a" for length in range(4088, 4097)]
    for text in texts:
        assert encode_in_windows(text, encode_window).tolist() == tokenizer.encode(text).ids


def test_a_run_that_no_two_windows_agree_on_is_refused():
    with pytest.raises(TightfitError, match="a run of more than 4,096 characters"):
        encode_in_windows("a" * 5000, lambda window: [len(window)])
