"""Prints the peak memory of `run` and of `serve` for a short answer, in a given budget and in their smallest ones."""

import argparse

from benchmarks.support.commands import run_tightfit
from benchmarks.support.server_process import start_server
from tightfit.sizes import parse_size

PROMPT = "Why is the sky blue?"
ANSWER_TOKENS = 8


def peak_of_run(model: str, budget: int) -> int:
    return run_tightfit("run", model, PROMPT, "--max-tokens", ANSWER_TOKENS, "--memory", budget).peak_bytes


def peak_of_serve(model: str, budget: int) -> int:
    with start_server(model, ["--memory", str(budget)]) as server:
        server.chat([{"role": "user", "content": PROMPT}], max_tokens=ANSWER_TOKENS)
        return server.peak_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--memory", type=parse_size, default="500MB")
    args = parser.parse_args()

    print(f"| Model | Command | Peak in {args.memory / 1e6:.0f} MB | Share | Smallest budget | Peak |")
    print("|---|---|--:|--:|--:|--:|")
    for model in args.models:
        for command, measure in (("run", peak_of_run), ("serve", peak_of_serve)):
            peak = measure(model, args.memory)
            minimum = run_tightfit("plan", model, "--for", command, "--json").json["minimum_bytes"]
            cells = [
                model,
                f"`{command}`",
                f"{peak / 1e6:.0f} MB",
                f"{peak / args.memory:.1%}",
                f"{minimum / 1e6:.0f} MB",
                f"{measure(model, minimum) / 1e6:.0f} MB",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
