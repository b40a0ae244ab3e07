"""Plans and runs Kimi K2, or the stand-in that benchmarks.standin writes, and prints a token's cost at each budget.

A token's cost is the difference between a long answer and a short one, so it leaves out the prompt and the first fill
of the memory.
"""

import argparse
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

    print("| Budget | `plan` takes | Planned for a token | Read for a token | Seconds a token | Peak |")
    print("|---|--:|--:|--:|--:|--:|")
    for budget in args.budgets:
        flags = ["--memory", budget, "--context", 512, "--json"]
        plan = run_tightfit("plan", args.folder, *flags)
        short = run_tightfit("run", args.folder, *REQUEST, *flags, "--max-tokens", SHORT_ANSWER_TOKENS)
        long = run_tightfit("run", args.folder, *REQUEST, *flags, "--max-tokens", SHORT_ANSWER_TOKENS + args.tokens)
        read_bytes = (long.json["stats"]["bytes_read"] - short.json["stats"]["bytes_read"]) / args.tokens
        cells = [
            budget,
            f"{plan.seconds:.1f} s",
            f"{plan.json['read_bytes_per_token'] / 1e9:.1f} GB",
            f"{read_bytes / 1e9:.1f} GB",
            f"{1 / long.json['stats']['decode_tokens_per_s']:.1f}",
            f"{long.peak_bytes / 1e6:,.0f} MB",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
