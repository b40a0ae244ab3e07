"""Decode speed on local workers, beside one process without a limit and one with a single worker's budget."""

import argparse
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests/support"))
import commands


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--memory", default="700MB")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    settings = {
        "unlimited": [],
        "cluster": ["--memory", args.memory, "--cluster", f"local:{args.workers}"],
        "one budget": ["--memory", args.memory],
    }
    asked = "Why is the sky blue?", "--context", 512, "--max-tokens", 48, "--temperature", 0, "--ignore-eos", "--json"
    best, answers = dict.fromkeys(settings, 0.0), set()
    for _ in range(args.rounds):
        for name, flags in settings.items():
            ran = commands.tightfit("run", args.model, *asked, *flags).json
            best[name] = max(best[name], ran["stats"]["decode_tokens_per_s"])
            answers.add(ran["text"])
    for name, speed in best.items():
        print(f"{name}: {speed:.2f} tokens a second; the cluster has {best['cluster'] / speed:.2f} times that")
    print(f"the same answer: {len(answers) == 1}")


if __name__ == "__main__":
    main()
