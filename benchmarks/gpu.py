"""Compares `--device cuda` with the CPU, transformers and accelerate, on random checkpoints. It needs no network.

It writes 25 GB to --work, and accelerate's trial needs 65 GB of memory. Each run has a process of its own, and imports
torch or tightfit only there, so that this process takes none of the GPU's memory.
"""

import argparse
import os
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from benchmarks.support.paths import RANDOM_MODELS
from benchmarks.support.shapes import model_config

if TYPE_CHECKING:
    from tightfit import Model, Stats
    from tightfit.jobs.quantize.report import LayerReport

T = TypeVar("T")
Logits = NDArray[np.float32]

DENSE_MODEL = "Qwen3-8B"
MOE_MODEL = "Qwen3-30B-A3B"
CONTEXT = 1024
PROMPT_TOKENS = 512
DECODE_TOKENS = 256
COMPARED_PREFILL_TOKENS = 64
COMPARED_DECODE_TOKENS = 16


def random_ids(count: int, *, seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(150000, size=count).tolist()


def run_in_process(work: Callable[..., T], *arguments: Any, **options: Any) -> tuple[T, int]:
    """Calls `work` in a new process. Returns its result, and its peak bytes of GPU memory as nvidia-smi saw them."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=50"]
    with subprocess.Popen(query, stdout=subprocess.PIPE) as monitor:
        assert monitor.stdout
        try:
            before_mib = int(monitor.stdout.readline())
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                result = pool.submit(work, *arguments, **options).result()
        finally:
            monitor.terminate()
        peak_mib = max(map(int, monitor.stdout.read().split()))
    return result, (peak_mib - before_mib) << 20


def write_int4_model(name: str, args: argparse.Namespace) -> Path:
    from benchmarks.support.random_checkpoints import write_checkpoint

    folder = f"{name}-{args.layers}-layers" if args.layers else name
    return write_checkpoint(args.work / folder, model_config(name, args.layers), int4=True)


def write_float_layer(args: argparse.Namespace) -> Path:
    """Writes one layer of the MoE in bf16, with almost no vocabulary."""
    from benchmarks.support.random_checkpoints import write_checkpoint

    return write_checkpoint(args.work / "layer", model_config(MOE_MODEL, layers=1) | {"vocab_size": 256}, int4=False)


def compared_logits(model: "Model") -> Logits:
    """Returns the logits of fixed tokens: first of some in prefill, and then of others in decode."""
    from tightfit.runtime.batch import Batch, Segment

    logits = [model.logits(random_ids(COMPARED_PREFILL_TOKENS, seed=2))]
    for position, token in enumerate(random_ids(COMPARED_DECODE_TOKENS, seed=3)):
        segment = Segment(sequence=-1, position=position, tokens=1)  # a number that the scheduler never uses
        result = model._engine.runner.submit(Batch([segment], [True], [token], logits_for=[0])).result()
        assert result.logits is not None
        logits.append(result.logits)
    return np.concatenate(logits)


def run_on_cpu(folder: Path) -> Logits:
    import tightfit

    with tightfit.load(folder, context=CONTEXT) as model:
        return compared_logits(model)


def run_on_gpu(folder: Path, gpu_memory: str | None) -> tuple["Stats", Logits]:
    """Returns the statistics of a second answer. The first compiles the kernels and fills the caches."""
    import tightfit

    with tightfit.load(folder, context=CONTEXT, device="cuda", gpu_memory=gpu_memory) as model:
        generate = partial(model.generate, temperature=1, ignore_eos=True)
        generate(random_ids(PROMPT_TOKENS, seed=0), max_tokens=17)
        answer = generate(random_ids(PROMPT_TOKENS, seed=1), max_tokens=DECODE_TOKENS + 1)
        return answer.stats, compared_logits(model)


def transformers_speed(name: str, *, layers: int | None, tokens: int, gpu_memory: str | None) -> float:
    """Returns transformers' decode tokens a second in bf16. accelerate offloads what passes `gpu_memory` to RAM."""
    import accelerate
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**model_config(name, layers))
    with torch.device("meta" if gpu_memory else "cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    if gpu_memory:
        noise = torch.randn(1 << 17).mul(0.02).bfloat16()  # repeated, which is far quicker than drawing every weight
        model.to_empty(device="cpu")
        for tensor in (*model.parameters(), *model.buffers()):
            rows = tensor.data.view(-1, np.gcd(tensor.numel(), len(noise)))
            rows[:] = noise[: rows.shape[1]]
        limits = {0: gpu_memory, "cpu": "1000GB"}
        device_map = accelerate.infer_auto_device_map(model, limits, list(model._no_split_modules))
        model = accelerate.dispatch_model(model, device_map)

    step_ends = []

    def record_step_end(*_: object) -> None:
        torch.cuda.synchronize()
        step_ends.append(time.perf_counter())

    model.register_forward_hook(record_step_end)
    prompt = torch.tensor([random_ids(PROMPT_TOKENS, seed=0)], device="cuda")
    model.generate(prompt, min_new_tokens=tokens + 2, max_new_tokens=tokens + 2, do_sample=False)
    return 1 / float(np.median(np.diff(step_ends[1:])))


def kl_by_token(reference: Logits, other: Logits) -> NDArray[np.float64]:
    def logprobs(logits: Logits) -> NDArray[np.float64]:
        wide = logits.astype(np.float64)
        return wide - np.logaddexp.reduce(wide, axis=1, keepdims=True)

    return (np.exp(logprobs(reference)) * (logprobs(reference) - logprobs(other))).sum(axis=1)


def compare_decoding(name: str, args: argparse.Namespace, *, gpu_memory: str | None, their_tokens: int) -> None:
    """Prints speed, GPU memory and the KL from the CPU, and then the speed of transformers over `their_tokens`."""
    folder, _ = run_in_process(write_int4_model, name, args)
    os.sync()
    (stats, logits), peak = run_in_process(run_on_gpu, folder, gpu_memory)
    print(f"{name} in int4, --gpu-memory {gpu_memory}: {stats}\n  the GPU's peak: {peak / 1e6:.0f} MB", flush=True)

    cpu_logits, _ = run_in_process(run_on_cpu, folder)
    prefill_kl, decode_kl = np.split(kl_by_token(cpu_logits, logits), [COMPARED_PREFILL_TOKENS])
    print(f"  KL from the CPU: {prefill_kl.mean():.5f} in prefill, {decode_kl.mean():.5f} in decode", flush=True)
    if gpu_memory:
        (resident_stats, resident_logits), _ = run_in_process(run_on_gpu, folder, gpu_memory=None)
        print(f"  without a limit: {resident_stats}")
        print(f"  the same bits: {np.array_equal(logits, resident_logits)}", flush=True)

    speed, peak = run_in_process(
        transformers_speed, name, layers=args.layers, tokens=their_tokens, gpu_memory=gpu_memory
    )
    print(f"  {'accelerate' if gpu_memory else 'transformers'}: {speed:.3g} tokens a second, and {peak / 1e6:.0f} MB")
    print(f"  ratio {stats.decode_tokens_per_s / speed:.1f}", flush=True)


def quantize_layer(source: Path, *, max_stack: int, gpu_memory: str) -> tuple["LayerReport", int]:
    """Runs GPTQ on up to `max_stack` experts at once. Returns the layer's report, and the host's peak bytes."""
    from tightfit import ops
    from tightfit.config import EngineConfig
    from tightfit.engine.loader import Hardware
    from tightfit.jobs.quantize import gpu_solver
    from tightfit.jobs.quantize.job import QuantizeJob
    from tightfit.jobs.quantize.recipe import Recipe
    from tightfit.memory.budget import Budget
    from tightfit.platform import process

    gpu_solver._MAX_EXPERTS_PER_BATCH = min(gpu_solver._MAX_EXPERTS_PER_BATCH, max_stack)
    with TemporaryDirectory(dir=source.parent) as folder:
        text = Path(folder, "text.txt")
        text.write_bytes(np.random.default_rng(0).integers(ord("!"), ord("~") + 1, 40000, np.uint8).tobytes())
        hardware = Hardware(Budget(None, whole_process=True), ops.open_gpu("cuda", gpu_memory, whole_process=True))
        recipe = Recipe(calibration=text, min_expert_tokens=0)
        report = QuantizeJob(EngineConfig(model=source), hardware, out=Path(folder, "out"), recipe=recipe).run()
    return report.layers[0], process.peak_resident_bytes()


def compare_gptq(args: argparse.Namespace) -> None:
    """Prints the time of GPTQ on a whole layer: its passes over 32,768 tokens, attention, experts and writing."""
    source, _ = run_in_process(write_float_layer, args)
    seconds = []
    for max_stack in (128, 1):
        (layer, host_peak), gpu_peak = run_in_process(
            quantize_layer, source, max_stack=max_stack, gpu_memory=args.gptq_memory
        )
        seconds.append(layer.seconds)
        print(f"GPTQ, up to {max_stack} at once: {layer.seconds} s, with an error of {layer.error:.5f}")
        print(f"  the GPU's peak: {gpu_peak / 1e6:.0f} MB, and the host's: {host_peak / 1e6:.0f} MB", flush=True)
    print(f"  ratio {seconds[1] / seconds[0]:.1f}")


def main() -> None:
    trials: dict[str, Callable[[argparse.Namespace], None]] = {
        "resident": lambda args: compare_decoding(DENSE_MODEL, args, gpu_memory=None, their_tokens=64),
        "offloaded": lambda args: compare_decoding(MOE_MODEL, args, gpu_memory=args.gpu_memory, their_tokens=1),
        "gptq": compare_gptq,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=trials, default=list(trials))
    parser.add_argument("--work", type=Path, default=RANDOM_MODELS)
    parser.add_argument("--gpu-memory", default="8GB", help="for the offloaded model")
    parser.add_argument("--gptq-memory", default="16GB")
    parser.add_argument("--layers", type=int, help="fewer than the models have, for a quick look")
    args = parser.parse_args()
    print(subprocess.check_output(["nvidia-smi", "--id=0", "--query-gpu=name", "--format=csv,noheader"], text=True))
    for name in args.only:
        trials[name](args)


if __name__ == "__main__":
    main()
