"""Times GPTQ on SmolLM2-135M beside llm-compressor, and prints the KL of each result from the original.

Both get the same tokens, 4 bits in symmetric groups of 32, a damping of 0.01, and an unquantized head. Each is
timed as a whole process. llm-compressor has a Python of its own, and gets float32: bf16 is slow on most CPUs.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.support.commands import TIGHTFIT, run_tightfit
from benchmarks.support.models import CHUNK_TOKENS, SMOLLM2_135M, download, read_chunks

COMPRESS = """
import json, sys, torch
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

source, out = sys.argv[1:]
chunks = json.load(sys.stdin)
scheme = preset_name_to_scheme("W4A16", ["Linear"])
scheme.weights.group_size = 32
model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
oneshot(
    model=model,
    recipe=GPTQModifier(config_groups={"all": scheme}, ignore=["lm_head"]),
    dataset=Dataset.from_dict({"input_ids": chunks, "attention_mask": [[1] * len(ids) for ids in chunks]}),
    num_calibration_samples=len(chunks),
    max_seq_length=len(chunks[0]),
)
model.save_pretrained(out)
AutoTokenizer.from_pretrained(source).save_pretrained(out)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("text", type=Path, help="to measure KL on")
    parser.add_argument("--llm-compressor", metavar="PYTHON", required=True, help="a Python that has it")
    parser.add_argument("--tokens", type=int, default=32768)
    args = parser.parse_args()

    source = download(SMOLLM2_135M)
    chunks = read_chunks(args.calibration, source, args.tokens // CHUNK_TOKENS)
    tokens = CHUNK_TOKENS * len(chunks)
    options = ["--head-bits", "16", "--calibration", args.calibration, "--calibration-tokens", str(tokens)]
    commands = {
        "tightfit": [*TIGHTFIT, "quantize", *options],
        "llm-compressor": [args.llm_compressor, "-c", COMPRESS],
    }
    print("| | Seconds | KL |\n|---|--:|--:|")
    for tool, command in commands.items():
        with tempfile.TemporaryDirectory() as work:
            out = Path(work, "out")
            start = time.perf_counter()
            subprocess.run([*command, source, out], input=json.dumps(chunks).encode(), check=True, stdout=sys.stderr)
            seconds = time.perf_counter() - start
            scores = run_tightfit("eval", out, "--against", source, "--text", args.text, "--json").json
        print(f"| {tool} | {seconds:.0f} | {scores['kl']:.4f} |", flush=True)


if __name__ == "__main__":
    main()
