"""Writes a stand-in for a very large model, as sparse files that take under 1 GB of disk."""

import argparse
from pathlib import Path

from benchmarks.standin import deepseek_v4_flash, glm5, kimi_k2, prism, qwen4_35b
from benchmarks.standin.writer import write_checkpoint

MODELS = {"kimi-k2": kimi_k2, "glm-5": glm5, "deepseek-v4-flash": deepseek_v4_flash, "qwen4-35b-a3b": qwen4_35b}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.standin", description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder, on a filesystem that has sparse files")
    parser.add_argument("--model", choices=[*MODELS, "prism", "prism-int4"], default="kimi-k2")
    args = parser.parse_args()
    if args.folder.exists():
        parser.error(f"{args.folder} exists already")
    if args.model not in MODELS:
        prism.write(args.folder, int4=args.model == "prism-int4")
        return
    model = MODELS[args.model]
    write_checkpoint(args.folder, config=model.CONFIG, shards=model.shards(), vocab_size=model.VOCABULARY)


if __name__ == "__main__":
    main()
