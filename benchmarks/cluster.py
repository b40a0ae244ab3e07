"""Prints decode speed on local workers, beside one process without a limit and one with a single worker's budget."""

import argparse

from benchmarks.support.commands import run_tightfit

REQUEST = ["Why is the sky blue?", "--context", 512, "--max-tokens", 48, "--temperature", 0, "--ignore-eos", "--json"]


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
    best = dict.fromkeys(settings, 0.0)
    answers = set()
    for _ in range(args.rounds):
        for name, flags in settings.items():
            completion = run_tightfit("run", args.model, *REQUEST, *flags).json
            best[name] = max(best[name], completion["stats"]["decode_tokens_per_s"])
            answers.add(completion["text"])
    for name, speed in best.items():
        print(f"{name}: {speed:.2f} tokens a second; the cluster has {best['cluster'] / speed:.2f} times that")
    print(f"the same answer: {len(answers) == 1}")


if __name__ == "__main__":
    main()
