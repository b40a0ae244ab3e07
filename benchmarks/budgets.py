"""Prints and plots decode speed against the machine's free memory, beside llama.cpp and what `plan` expects."""

import argparse
from pathlib import Path

import psutil
from matplotlib.figure import Figure

from benchmarks.support.commands import run_tightfit
from benchmarks.support.engines import MODELS, OUTSIDE_BYTES, measure, prepare_checkpoints
from benchmarks.support.models import read_prompt
from benchmarks.support.paths import CONVERTED_MODELS, DEFAULT_TEXT, ROOT
from benchmarks.support.timed_run import TimedRun

FREE_GB = {"granite": (0.6, 1.1, 2.0, 3.2), "SmolLM2-1.7B": (0.6, 2.0, 3.0, 4.0)}
DECODE_TOKENS = {"granite": 24, "SmolLM2-1.7B": 6}


def measure_model(name: str, args: argparse.Namespace) -> dict[str, list[float]]:
    """Prints a row for each amount of free memory, and returns each engine's decode speeds."""
    checkpoints = prepare_checkpoints(name, args.work)["bf16"]
    prompts = [read_prompt(args.text, checkpoints["tightfit"], tokens=16)]
    threads = psutil.cpu_count(logical=False) or 1
    speeds: dict[str, list[float]] = {engine: [] for engine in checkpoints}
    for free_gb in FREE_GB[name]:
        free_bytes = int(1e9 * free_gb)
        budget = free_bytes - OUTSIDE_BYTES
        plan = run_tightfit("plan", checkpoints["tightfit"], "--memory", budget, "--context", 64, "--json").json
        for engine, checkpoint in checkpoints.items():
            run = TimedRun(engine, str(checkpoint), prompts, decode_tokens=DECODE_TOKENS[name], threads=threads)
            speeds[engine].append(measure(run, free_bytes=free_bytes).decode)
        cells = [f"{speed:.3g}" for speed in (speeds["tightfit"][-1], plan["tokens_per_s"], speeds["llama.cpp"][-1])]
        print(f"| {name} | {free_gb} | {' | '.join(cells)} |", flush=True)
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=DEFAULT_TEXT)
    parser.add_argument("--work", type=Path, default=CONVERTED_MODELS)
    parser.add_argument("--plot", type=Path, default=ROOT / "docs/budgets.png")
    args = parser.parse_args()

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    print("| Model | Left, GB | tightfit | `plan` expects | llama.cpp |\n|---|--:|--:|--:|--:|")
    for name, axes in zip(MODELS, figure.subplots(1, len(MODELS)), strict=True):
        for engine, speeds in measure_model(name, args).items():
            axes.plot(FREE_GB[name], speeds, "o-", label=engine)
        axes.set(title=f"{name}, bf16", xlabel="Memory left, GB", ylabel="Tokens a second", xlim=0, ylim=0)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(args.plot, dpi=100)


if __name__ == "__main__":
    main()
