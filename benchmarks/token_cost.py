"""Plans and runs a stand-in that benchmarks.standin has written, and prints a token's cost at each budget.

A token's cost is the difference between a long answer and a short one, so it leaves out the prompt and the first fill
of the memory.
"""

import argparse
import json
from pathlib import Path

from benchmarks.support.commands import run_tightfit

SHORT_ANSWER_TOKENS = 2
REQUEST = ["Hi", "--raw", "--temperature", 0, "--ignore-eos"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--budgets", nargs="+", default=["2GB", "8GB"])
    parser.add_argument("--tokens", type=int, default=6)
    args = parser.parse_args()

    index = json.loads((args.folder / "model.safetensors.index.json").read_text())
    touched_bytes = index["metadata"]["touched_size"]
    print(f"A token touches {touched_bytes / 1e9:.2f} GB.\n")
    print("| Budget | `plan` takes | Planned for a token | Read for a token | Of what it touches | Seconds | Peak |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for budget in args.budgets:
        flags = ["--memory", budget, "--json"]
        plan = run_tightfit("plan", args.folder, *flags)
        short = run_tightfit("run", args.folder, *REQUEST, *flags, "--max-tokens", SHORT_ANSWER_TOKENS)
        long = run_tightfit("run", args.folder, *REQUEST, *flags, "--max-tokens", SHORT_ANSWER_TOKENS + args.tokens)
        read_bytes = (long.json["stats"]["bytes_read"] - short.json["stats"]["bytes_read"]) / args.tokens
        cells = [
            budget,
            f"{plan.seconds:.1f} s",
            f"{plan.json['read_bytes_per_token'] / 1e9:.2f} GB",
            f"{read_bytes / 1e9:.2f} GB",
            f"{read_bytes / touched_bytes:.2f}",
            f"{1 / long.json['stats']['decode_tokens_per_s']:.1f}",
            f"{long.peak_bytes / 1e6:,.0f} MB",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
