"""Builds, tests and benchmarks the GPU back end on a server that has no network.

The server needs a C++ compiler, CMake, ninja, and these Python packages: scikit-build-core, nanobind, torch,
transformers, accelerate, gguf, pytest, pytest-xdist, hypothesis, psutil, tiktoken, typer and xxhash. Nothing is
installed into its Python. Each step's output goes to the terminal and to a file in --out as it comes, so a run that is
cut off keeps what it found.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TESTS = [
    "tests/ops/test_gpu.py",
    "tests/ops/test_gpu_graphs.py",
    "tests/ops/test_gpu_kernels.py",
    "tests/ops/test_gpu_weight_types.py",
    "tests/ops/test_attention_settings.py",
    "tests/ops/test_entries.py",
    "tests/ops/test_recurrence.py",
    "tests/ops/test_row_operations.py",
]
TRIALS = ["resident", "offloaded", "gptq"]


def run_step(name: str, arguments: Sequence[str | Path], *, out: Path, packages: Path) -> bool:
    """Runs Python with these arguments and the built package, and returns whether it succeeded."""
    began = time.monotonic()
    search_path = os.pathsep.join(filter(None, [str(packages), os.environ.get("PYTHONPATH")]))
    with (
        open(out / f"{name}.log", "w", buffering=1) as log,
        subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": search_path, "PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process,
    ):
        assert process.stdout
        for line in process.stdout:
            print(line, end="", flush=True)
            log.write(line)
    passed = process.returncode == 0
    print(f"== {name} {'passed' if passed else 'FAILED'} in {time.monotonic() - began:.0f} s", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu", help="for the logs")
    parser.add_argument("--work", type=Path, default=ROOT / "build/shaped", help="for 25 GB of random checkpoints")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    packages = ROOT / "build/gpu-packages"

    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    build: list[str | Path] = ["-m", "pip", "install", "--quiet", *offline, "--upgrade", "--target", packages, ROOT]
    if not run_step("build", build, out=args.out, packages=packages):
        sys.exit(1)

    workers = str(min(12, len(os.sched_getaffinity(0))))
    pytest = ["-m", "pytest", "-n", workers, "--dist=worksteal", "--tb=short", "-rfEs"]
    steps = {"tests": [*pytest, "-k", "not compiles", *TESTS]}  # the tests that only compile kernels need no GPU
    for trial in TRIALS:
        steps[trial] = ["-m", "benchmarks.gpu", "--only", trial, "--work", str(args.work.resolve())]
    failed = [name for name, step in steps.items() if not run_step(name, step, out=args.out, packages=packages)]
    if failed:
        sys.exit(f"These steps failed: {', '.join(failed)}. Their logs are in {args.out}.")


if __name__ == "__main__":
    main()
