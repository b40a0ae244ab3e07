"""Plans and runs Kimi K2, or the stand-in that standin.py writes, and prints what a token costs at each budget.

A token's cost is the difference between a long answer and a short one, so it leaves out the prompt and the first fill
of the memory.
"""

import argparse
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests/support"))
from commands import tightfit

SHORT = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--budgets", nargs="+", default=["2GB", "8GB"])
    parser.add_argument("--tokens", type=int, default=6)
    args = parser.parse_args()
    print("| Budget | `plan` takes | Planned for a token | Read for a token | Seconds a token | Peak |")
    print("|---|--:|--:|--:|--:|--:|")
    for budget in args.budgets:
        common = [args.folder, "--memory", budget, "--context", 512, "--json"]
        start = time.perf_counter()
        planned = tightfit("plan", *common).json["read_bytes_per_token"]
        planning = time.perf_counter() - start
        options = ["Hi", "--raw", "--temperature", 0, "--ignore-eos", "--max-tokens"]
        short, long = (tightfit("run", *common, *options, count) for count in (SHORT, SHORT + args.tokens))
        read = (long.json["stats"]["bytes_read"] - short.json["stats"]["bytes_read"]) / args.tokens
        seconds = 1 / long.json["stats"]["decode_tokens_per_s"]
        sizes = f"{planned / 1e9:.1f} GB | {read / 1e9:.1f} GB"
        print(f"| {budget} | {planning:.1f} s | {sizes} | {seconds:.1f} | {long.peak / 1e6:,.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
