"""Compares embeddings with those of sentence-transformers, in cosine and in speed. Run it with nothing else running.

It needs `pip install sentence-transformers`.
"""

import argparse
import time
from collections.abc import Callable
from itertools import cycle, islice

import numpy as np
import psutil
from numpy.typing import NDArray

import tightfit
from tightfit.text import sample_text

MODELS = ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2", "FacebookAI/xlm-roberta-base"]
WORDS = {"queries, one a call": (4, 12), "sentences": (8, 32), "passages": (60, 110)}
"""The fewest and the most words in a text, for each workload."""
OTHER_TEXTS = ["", "Ünïcödé, 中文, हिन्दी and 😀", " two  spaces\tand\na line ", "[SEP] <pad> </s> <mask> stay tokens"]

Embed = Callable[[list[str]], NDArray[np.float32]]


def sample_texts(fewest: int, most: int, *, total_words: int) -> list[str]:
    """Returns texts of prose, whose lengths are spread evenly and in no order."""
    words = (word for piece in sample_text.pieces() for word in piece.split() if word.rstrip(".,").isalpha())
    lengths = cycle(np.random.default_rng(0).permutation(range(fewest, most + 1)).tolist())
    return [" ".join(islice(words, next(lengths))) for _ in range(2 * total_words // (fewest + most))]


def timed(embed: Embed, calls: list[list[str]]) -> tuple[float, NDArray[np.float32]]:
    start = time.perf_counter()
    vectors = [embed(texts) for texts in calls]
    return time.perf_counter() - start, np.concatenate(vectors)


def least_cosine(one: NDArray[np.float32], other: NDArray[np.float32]) -> float:
    lengths = np.linalg.norm(one.astype(float), axis=1) * np.linalg.norm(other.astype(float), axis=1)
    return float(((one.astype(float) * other).sum(axis=1) / lengths).min())


def compare(name: str, *, threads: int, rounds: int, total_words: int) -> None:
    """Prints a row for each workload. The two run alternately, and each keeps its best round."""
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    peer = SentenceTransformer(name, device="cpu")
    with tightfit.load(name, threads=threads) as model:
        other_cosine = least_cosine(model.embed(OTHER_TEXTS), peer.encode(OTHER_TEXTS))  # which also warms both up
        for workload, (fewest, most) in WORDS.items():
            is_single = workload.endswith("one a call")
            texts = sample_texts(fewest, most, total_words=total_words // 8 if is_single else total_words)
            calls = [[text] for text in texts] if is_single else [texts]
            our_seconds = their_seconds = float("inf")
            for _ in range(rounds):
                seconds, ours = timed(model.embed, calls)
                our_seconds = min(our_seconds, seconds)
                seconds, theirs = timed(peer.encode, calls)
                their_seconds = min(their_seconds, seconds)
            speeds = f"{len(texts) / our_seconds:.1f} | {len(texts) / their_seconds:.1f}"
            cosine = min(other_cosine, least_cosine(ours, theirs))
            print(f"| {name} | {workload} | {speeds} | {their_seconds / our_seconds:.2f}x | {cosine:.8f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--words", type=int, default=6000, help="in all the texts of a workload")
    args = parser.parse_args()
    print("| Model | Texts | tightfit, texts/s | sentence-transformers | Ratio | Least cosine |")
    print("|---|---|---|---|---|---|")
    for name in args.models:
        compare(name, threads=args.threads, rounds=args.rounds, total_words=args.words)


if __name__ == "__main__":
    main()
