"""Compares our token ids with llama.cpp's on a text in mixed scripts, and prints a Markdown table.

Each GGUF file that is named is compared, and then a vocabulary for each pre-tokenizer. That vocabulary is trained on
the text without splitting it, so a word boundary in another place changes the ids.

llama.cpp approximates three pre-tokenizers. Each of those is compared a second time with its approximation in the place
of our pattern, which shows whether anything else differs.
"""

import argparse
import json
import random
import subprocess
import tempfile
import time
import unicodedata
from itertools import accumulate
from pathlib import Path
from unittest.mock import patch

import tokenizers

from tests.support.gguf_files import write_gguf
from tightfit.checkpoint.gguf.model_files import GgufModel
from tightfit.checkpoint.source import LocalFolder
from tightfit.text.gguf.backend import GgufTokenizer
from tightfit.text.pre_tokenizers import PRE_TOKENIZERS

SCRIPTS = {
    "English": "a-z a-z a-z A-Z",
    "Latin": "a-z a-z \u00c0-\u017f \u1ea0-\u1ef9 \u0300-\u0308",
    "Greek": "\u0386-\u03ce",
    "Cyrillic": "\u0430-\u044f \u0401-\u045f",
    "Hebrew": "\u05b0-\u05ea",
    "Arabic": "\u0621-\u0652 \u0660-\u0669",
    "Devanagari": "\u0901-\u094d",
    "Tamil": "\u0b82-\u0bcd",
    "Thai": "\u0e01-\u0e4e",
    "Japanese": "\u3041-\u30fe \u4e00-\u4eff \u3001-\u3011",
    "Chinese": "\u4e00-\u9fff \uff01-\uff1f",
    "Korean": "\uac00-\ud7a3",
    "emoji": "\U0001f600-\U0001f64f \u200d-\u200d \ufe0f-\ufe0f",
    "numbers": "0-9 0-9 \u00b2-\u00be \u2160-\u216b",
    "code": "!-~",
}
SEPARATORS = [
    *" " * 24,
    "",
    "",
    ", ",
    ". ",
    "'s ",
    "'LL ",
    "/",
    "\n",
    "\n\n",
    "\r\n",
    "\t",
    "   ",
    " \n ",
    *"\xa0\u3000",
]
WORDS_PER_SCRIPT = 1000
TRAINED_TOKENS = 8000
TRAINING_CHARS = 40

# llama.cpp knows the case of ASCII letters only. For Kimi it knows none, and takes marks for punctuation.
UPPER = r"[[\p{L}\p{M}]--[a-z]]"
LOWER = r"[[\p{L}\p{M}]--[A-Z]]"
HAN = r"[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002ebef\U0002f800-\U0002fa1f]"
PREFIX = r"[^\r\n\p{L}\p{N}]?"
CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
CASED_WORD = f"(?:{PREFIX}{UPPER}*{LOWER}+|{PREFIX}{UPPER}+{LOWER}*)"
APPROXIMATIONS = {
    "gpt-4o": rf"{CASED_WORD}{CONTRACTION}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}",
    "tekken": rf"{CASED_WORD}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}",
    "kimi-k2": rf"{HAN}+|{PREFIX}[\p{{L}}--{HAN}]+{CONTRACTION}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}",
}


def mixed_text(size: int) -> str:
    """Returns about `size` bytes of made-up sentences, each in one script, with every kind of white space."""
    rng = random.Random(0)
    lexicons = [made_up_words(ranges, rng) for ranges in SCRIPTS.values()]
    frequencies = list(accumulate(1 / rank for rank in range(1, WORDS_PER_SCRIPT + 1)))
    sentences = []
    while size > 0:
        words = rng.choices(rng.choice(lexicons), cum_weights=frequencies, k=rng.randint(1, 12))
        sentences.append("".join(word + rng.choice(SEPARATORS) for word in words))
        size -= len(sentences[-1].encode())
    return "".join(sentences)


def made_up_words(ranges: str, rng: random.Random) -> list[str]:
    alphabets = []
    for first, _, last in ranges.split(" "):
        chars = map(chr, range(ord(first), ord(last) + 1))
        alphabets.append([char for char in chars if unicodedata.category(char) != "Cn"])
    lengths = [rng.randint(1, 9) for _ in range(WORDS_PER_SCRIPT)]
    return ["".join(rng.choice(rng.choice(alphabets)) for _ in range(length)) for length in lengths]


def train_vocabulary(text: str) -> dict[str, object]:
    """Returns the GGUF metadata of a byte-level BPE vocabulary whose tokens span word boundaries."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=TRAINED_TOKENS, initial_alphabet=alphabet, special_tokens=["<|bos|>"], show_progress=False
    )
    pieces = (text[start : start + TRAINING_CHARS] for start in range(0, len(text), TRAINING_CHARS))
    tokenizer.train_from_iterator(pieces, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.tokens": sorted(model["vocab"], key=model["vocab"].get),
        "tokenizer.ggml.token_type": [3] + [1] * (len(model["vocab"]) - 1),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in model["merges"]],
        "tokenizer.ggml.bos_token_id": 0,
    }


def peer_ids(peer: Path, file: Path, text_file: Path) -> list[int]:
    command = [peer, "--model", file, "--file", text_file, "--ids", "--no-escape", "--log-disable"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def differing_stretches(tokenizer: GgufTokenizer, ours: list[int], theirs: list[int]) -> list[str]:
    """Returns the text of each stretch that the two encode differently, aligned by the tokens' bytes."""

    def placed(ids: list[int]) -> list[tuple[int, int]]:
        return list(zip(ids, accumulate(len(tokenizer.token_bytes(id)) for id in ids), strict=True))

    shared = set(placed(theirs))
    stretches = [b""]
    for id, end in placed(ours):
        if (id, end) not in shared:
            stretches[-1] += tokenizer.token_bytes(id)
        elif stretches[-1]:
            stretches.append(b"")
    return [stretch.decode(errors="replace") for stretch in stretches if stretch]


def compare(name: str, file: Path, text: str, theirs: list[int]) -> None:
    """Prints a row of the table. The times are CPU time."""
    start = time.process_time()
    tokenizer = GgufTokenizer(GgufModel(LocalFolder(file.parent), file.name))
    loaded = time.process_time()
    ours = list(tokenizer.encode(text, add_special_tokens=True, parse_special=True))
    encoded = time.process_time()
    verdict = "equal"
    if ours != theirs:
        stretches = differing_stretches(tokenizer, ours, theirs)
        verdict = f"{len(stretches):,} places differ, such as {stretches[:3]!r:.100}"
    print(f"| {name} | {len(ours):,} | {verdict} | {loaded - start:.2f} | {encoded - loaded:.2f} |", flush=True)


def compare_pre_tokenizers(peer: Path, names: list[str], text: str, text_file: Path) -> None:
    metadata = train_vocabulary(text)
    for name in names:
        file = write_gguf(text_file.with_suffix(".gguf"), "llama", {**metadata, "tokenizer.ggml.pre": name}, {})
        theirs = peer_ids(peer, file, text_file)
        compare(name, file, text, theirs)
        for approximated, pattern in APPROXIMATIONS.items():
            if PRE_TOKENIZERS[name] == PRE_TOKENIZERS[approximated]:
                with patch.dict(PRE_TOKENIZERS, {name: PRE_TOKENIZERS[name]._replace(patterns=(pattern,))}):
                    compare(f"{name}, as llama.cpp approximates it", file, text, theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="llama.cpp's llama-tokenize")
    parser.add_argument("files", type=Path, nargs="*", help="GGUF models or vocabularies")
    parser.add_argument("--text", type=Path, help="a UTF-8 file, in the place of the made-up text")
    parser.add_argument("--bytes", type=int, default=1_000_000, help="the size of the made-up text")
    parser.add_argument("--pre", nargs="*", default=list(PRE_TOKENIZERS), help="the pre-tokenizers; all by default")
    arguments = parser.parse_args()
    text = arguments.text.read_bytes().decode() if arguments.text else mixed_text(arguments.bytes)
    text = text.rstrip("\n")  # llama-tokenize drops a file's last newline

    print("| Vocabulary | Tokens | Against llama.cpp | Load, s | Encode, s |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        text_file = Path(folder, "text.txt")
        text_file.write_bytes(text.encode())
        for file in arguments.files:
            compare(file.name, file, text, peer_ids(arguments.peer, file, text_file))
        if arguments.pre:
            compare_pre_tokenizers(arguments.peer, arguments.pre, text, text_file)


if __name__ == "__main__":
    main()
