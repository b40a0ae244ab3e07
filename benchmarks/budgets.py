"""Decode speed against the memory that is left on the machine, beside llama.cpp and beside what `plan` expects."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import psutil
from matplotlib.figure import Figure
from speed import HERE, MODELS, OUTSIDE_BYTES, prepare, prose, trial

LEFT_GB = {"granite": (0.6, 1.1, 2.0, 3.2), "SmolLM2-1.7B": (0.6, 2.0, 3.0, 4.0)}
TOKENS = {"granite": 24, "SmolLM2-1.7B": 6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=HERE.parent / "LICENSE")
    parser.add_argument("--work", type=Path, default=HERE.parent / "build/models")
    parser.add_argument("--plot", type=Path, default=HERE.parent / "docs/budgets.png")
    args, threads = parser.parse_args(), psutil.cpu_count(logical=False)
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    print("| Model | Left, GB | tightfit | `plan` expects | llama.cpp |\n|---|--:|--:|--:|--:|")
    for name, axes in zip(MODELS, figure.subplots(1, 2), strict=True):
        models = prepare(name, args.work)["bf16"]
        prompts, speeds = [prose(models["tightfit"], args.text, 16)], {engine: [] for engine in models}
        for left in (int(1e9 * each) for each in LEFT_GB[name]):
            flags = "--memory", str(left - OUTSIDE_BYTES), "--context", "64", "--json"
            plan = subprocess.check_output([sys.executable, "-m", "tightfit", "plan", models["tightfit"], *flags])
            for engine, model in models.items():
                speeds[engine].append(
                    trial(engine, model, prompts, left, threads=threads, tokens=TOKENS[name])["decode"]
                )
            found = speeds["tightfit"][-1], json.loads(plan)["tokens_per_s"], speeds["llama.cpp"][-1]
            print(f"| {name} | {left / 1e9} | {' | '.join(f'{each:.3g}' for each in found)} |", flush=True)
        for engine, measured in speeds.items():
            axes.plot(LEFT_GB[name], measured, "o-", label=engine)
        axes.set(title=f"{name}, bf16", xlabel="Memory left, GB", ylabel="Tokens a second", xlim=0, ylim=0)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(args.plot, dpi=100)


if __name__ == "__main__":
    main()
