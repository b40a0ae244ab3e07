"""Prints and plots decode speed against the machine's free memory, beside llama.cpp and what `plan` expects."""

import argparse
from pathlib import Path

import psutil

from benchmarks.support.commands import run_tightfit
from benchmarks.support.engines import MODELS, OUTSIDE_BYTES, measure, prepare_checkpoints
from benchmarks.support.models import download, read_prompt
from benchmarks.support.paths import CONVERTED_MODELS, DEFAULT_TEXT, ROOT
from benchmarks.support.timed_run import TimedRun

FREE_GB = {"granite": (0.6, 1.1, 2.0, 3.2), "SmolLM2-1.7B": (0.6, 2.0, 3.0, 4.0)}
DECODE_TOKENS = {"granite": 24, "SmolLM2-1.7B": 6}


def measure_model(name: str, args: argparse.Namespace) -> dict[str, list[float]]:
    """Prints a row for each amount of free memory, and returns each engine's decode speeds."""
    checkpoints = {"tightfit": download(MODELS[name])} if args.quick else prepare_checkpoints(name, args.work)["bf16"]
    prompts = [read_prompt(args.text, checkpoints["tightfit"], tokens=16)]
    threads = psutil.cpu_count(logical=False) or 1
    speeds: dict[str, list[float]] = {engine: [] for engine in checkpoints}
    for free_gb in FREE_GB[name]:
        free_bytes = int(1e9 * free_gb)
        budget = free_bytes - OUTSIDE_BYTES
        plan = run_tightfit("plan", checkpoints["tightfit"], "--memory", budget, "--context", 64, "--json").json
        for engine, checkpoint in checkpoints.items():
            run = TimedRun(engine, str(checkpoint), prompts, DECODE_TOKENS[name], threads=threads, memory=budget)
            speeds[engine].append(measure(run, free_bytes=None if args.quick else free_bytes).decode)
        expected = plan["tokens_per_s"]
        cells = [f"{by_budget[-1]:.3g}" for by_budget in speeds.values()]
        cells += [f"{expected:.3g}", f"{expected / speeds['tightfit'][-1] - 1:+.0%}"]
        print(f"| {name} | {free_gb} | {' | '.join(cells)} |", flush=True)
    return speeds


def plot(speeds_by_model: dict[str, dict[str, list[float]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for name, axes in zip(MODELS, figure.subplots(1, len(MODELS)), strict=True):
        for engine, speeds in speeds_by_model[name].items():
            axes.plot(FREE_GB[name], speeds, "o-", label=engine)
        axes.set(title=f"{name}, bf16", xlabel="Memory left, GB", ylabel="Tokens a second", xlim=0, ylim=0)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=DEFAULT_TEXT)
    parser.add_argument("--work", type=Path, default=CONVERTED_MODELS)
    parser.add_argument("--plot", type=Path, default=ROOT / "docs/budgets.png")
    parser.add_argument("--quick", action="store_true", help="only tightfit and `plan`: no peer, ballast or plot")
    args = parser.parse_args()

    engines = ["tightfit"] if args.quick else ["tightfit", "llama.cpp"]
    columns = ["Left, GB", *engines, "`plan` expects", "Error"]
    print(f"| Model | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    speeds_by_model = {name: measure_model(name, args) for name in MODELS}
    if not args.quick:
        plot(speeds_by_model, args.plot)


if __name__ == "__main__":
    main()
