"""Prints the mean KL divergence from transformers in float32, for float weights and for int4 ones.

An int4 checkpoint is compared with its own decoded weights, so the figure is the kernels' error and not rounding's.
The text is cut into chunks of 512 tokens, each run from an empty context, and the second half of each is scored.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.support.commands import TIGHTFIT
from benchmarks.support.divergence import mean_kl
from benchmarks.support.models import GRANITE, SMOLLM2_1_7B, SMOLLM2_135M, download, read_chunks
from tests.support import tiny


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--chunks", type=int, default=16)
    args = parser.parse_args()

    print("| Model | bf16 | int4 |\n|---|--:|--:|")
    for repo in (SMOLLM2_135M, SMOLLM2_1_7B, GRANITE):
        source = download(repo)
        chunks = read_chunks(args.text, source, args.chunks)
        with tempfile.TemporaryDirectory() as work:
            int4 = Path(work, "int4")
            subprocess.run([*TIGHTFIT, "quantize", source, int4], check=True, stdout=sys.stderr)
            decoded = tiny.save_decoded(int4, Path(work, "decoded"))
            bf16_kl = mean_kl(source, source, chunks)
            int4_kl = mean_kl(decoded, int4, chunks)
        print(f"| {repo} | {bf16_kl:.5f} | {int4_kl:.4f} |", flush=True)


if __name__ == "__main__":
    main()
