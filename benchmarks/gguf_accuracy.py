"""Prints the mean KL divergence from the original model of tightfit and of llama.cpp, on the same GGUF files.

The original runs in transformers, in float32. The text is cut into chunks of 512 tokens, each run from an empty
context, and the second half of each is scored. It needs the test packages and llama-cpp-python.
"""

import argparse
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil

import tightfit
from benchmarks.support.llama_cpp_peer import LlamaCpp
from benchmarks.support.models import CHUNK_TOKENS, FIRST_SCORED, ORIGINALS, download, read_chunks
from benchmarks.support.reference_logits import kl_by_token
from tests.support import tiny


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=ORIGINALS, help="the original")
    parser.add_argument("files", nargs="+", type=Path, help="GGUF files that were made from it")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    args = parser.parse_args()

    original = download(ORIGINALS[args.model])
    chunks = read_chunks(args.text, original, args.chunks)
    oracle = tiny.oracle(original)
    references = [tiny.oracle_logits(oracle, ids)[FIRST_SCORED:].copy() for ids in chunks]
    del oracle

    print("| File | KL | llama.cpp | Ratio |\n|---|--:|--:|--:|")
    for file in args.files:
        ours = []
        theirs = []
        with (
            tightfit.load(file, context=CHUNK_TOKENS, threads=args.threads) as model,
            closing(LlamaCpp(file, context=CHUNK_TOKENS, threads=args.threads)) as peer,
        ):
            for ids, reference in zip(chunks, references, strict=True):
                ours.append(kl_by_token(reference, model.logits(ids)[FIRST_SCORED:]))
                theirs.append(kl_by_token(reference, peer.logits(ids, FIRST_SCORED)))
        our_kl = np.mean(ours)
        their_kl = np.mean(theirs)
        print(f"| {file.stem} | {our_kl:.4f} | {their_kl:.4f} | {our_kl / their_kl:.2f} |", flush=True)


if __name__ == "__main__":
    main()
