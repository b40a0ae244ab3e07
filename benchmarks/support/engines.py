"""Prepares one model for both tightfit and llama.cpp, and times either engine in a process of its own."""

import json
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

from benchmarks.support.ballast import occupy_memory
from benchmarks.support.commands import TIGHTFIT
from benchmarks.support.models import GRANITE, SMOLLM2_1_7B, download
from benchmarks.support.timed_run import Speeds, TimedRun

MODELS = {"granite": GRANITE, "SmolLM2-1.7B": SMOLLM2_1_7B}
OUTSIDE_BYTES = 123_741_824
"""Of the machine's free memory, what tightfit's budget leaves to the interpreter and the benchmark."""


def prepare_checkpoints(name: str, work: Path) -> dict[str, dict[str, Path]]:
    """Returns a model's checkpoints, by precision and then by engine. It writes those that `work` lacks."""
    source = download(MODELS[name])
    work.mkdir(parents=True, exist_ok=True)
    int4 = work / f"{name}-int4"
    gguf_bf16 = work / f"{name}-BF16.gguf"
    gguf_q4 = work / f"{name}-Q4_0.gguf"
    if not int4.exists():
        subprocess.run([*TIGHTFIT, "quantize", source, int4], check=True, stdout=sys.stderr)
    if not gguf_q4.exists():
        from benchmarks.support.llama_cpp_peer import convert_to_gguf

        convert_to_gguf(source, bf16=gguf_bf16, q4=gguf_q4)
    return {"int4": {"tightfit": int4, "llama.cpp": gguf_q4}, "bf16": {"tightfit": source, "llama.cpp": gguf_bf16}}


def measure(run: TimedRun, *, free_bytes: int | None, python: str = sys.executable) -> Speeds:
    """Times a run. With `free_bytes`, the machine has only that much memory left, and tightfit a budget to match."""
    model = Path(run.model)
    files = list(model.glob("*.safetensors")) if model.is_dir() else [model]
    if free_bytes:
        run = run._replace(memory=free_bytes - OUTSIDE_BYTES)
    command = [python, "-m", "benchmarks.support.timed_run", json.dumps(run._asdict())]
    with occupy_memory(free_bytes, uncached=files) if free_bytes else nullcontext():
        return Speeds(**json.loads(subprocess.check_output(command)))
