"""Prints the size of each quantized copy of a model, and its mean KL divergence from the original on several texts.

llama.cpp runs the GGUF files, which needs llama-cpp-python, and tightfit runs the safetensors folders. Each text is cut
into chunks of 512 tokens, each run from an empty context, and the second half of each is scored. The standard errors
treat tokens as independent. The original runs once, in tightfit with float32 activations, and its logits are kept in
--cache: 25 MB a chunk for a vocabulary of 49,152.
"""

import argparse
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import NDArray

import tightfit
from benchmarks.support.models import CHUNK_TOKENS, FIRST_SCORED, ORIGINALS, download, read_chunks
from benchmarks.support.paths import REFERENCE_LOGITS
from benchmarks.support.reference_logits import ReferenceLogits, kl_by_token
from tightfit.sizes import MB


@contextmanager
def open_copy(path: Path, *, threads: int) -> Iterator[Callable[[list[int]], NDArray[np.float32]]]:
    """Loads a copy, and gives a function that returns its logits on a chunk's second half."""
    if path.is_dir():
        with tightfit.load(path, context=CHUNK_TOKENS, threads=threads) as model:
            yield lambda ids: model.logits(ids)[FIRST_SCORED:]
    else:
        from benchmarks.support.llama_cpp_peer import LlamaCpp

        with closing(LlamaCpp(path, context=CHUNK_TOKENS, threads=threads)) as peer:
            yield lambda ids: peer.logits(ids, FIRST_SCORED)


def size_bytes(path: Path) -> int:
    """Returns the size of a folder's weights, or of a GGUF file with its other splits."""
    if path.is_dir():
        files = list(path.rglob("*.safetensors"))
    elif split := re.fullmatch(r"(.*)-00001-of-(\d{5})\.gguf", path.name):
        name, count = split.groups()
        files = [path.with_name(f"{name}-{number:05}-of-{count}.gguf") for number in range(1, int(count) + 1)]
    else:
        files = [path]
    return sum(file.stat().st_size for file in files)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=ORIGINALS, help="the original")
    parser.add_argument("copies", nargs="*", type=Path, help="GGUF files or safetensors folders that were made from it")
    parser.add_argument("--text", type=Path, action="append", required=True, help="may be repeated")
    parser.add_argument("--chunks", type=int, default=8, help="from the start of each text")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--cache", type=Path, default=REFERENCE_LOGITS)
    args = parser.parse_args()

    sizes = [size_bytes(path) for path in args.copies]  # a missing file is found before any work
    original = download(ORIGINALS[args.model])
    texts = [read_chunks(text, original, args.chunks) for text in args.text]
    for text, chunks in zip(args.text, texts, strict=True):
        if len(chunks) < args.chunks:
            parser.error(f"{text} has only {len(chunks)} chunks")
    references = ReferenceLogits(original, args.cache)
    references.compute([ids for chunks in texts for ids in chunks], threads=args.threads)

    print(f"| File | MB | {' | '.join(text.stem for text in args.text)} | Mean |")
    print("|---|" + "--:|" * (len(texts) + 2))
    for path, size in zip(args.copies, sizes, strict=True):
        with open_copy(path, threads=args.threads) as logits:
            scores = [np.concatenate([kl_by_token(references[ids], logits(ids)) for ids in chunks]) for chunks in texts]
        scores.append(np.concatenate(scores))
        cells = [f"{kl.mean():.4f} ± {kl.std() / np.sqrt(len(kl)):.4f}" for kl in scores]
        print(f"| {path.name} | {size / MB:.1f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
