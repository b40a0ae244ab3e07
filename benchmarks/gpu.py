"""`--device cuda` beside the CPU, transformers and accelerate, on random checkpoints. It needs no network.

It writes 25 GB to --work, and accelerate's trial needs 65 GB of memory. Each run has a process of its own.
"""

import argparse
import os
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).parent
DENSE, SPARSE = "Qwen3-8B", "Qwen3-30B-A3B"
PROMPT_TOKENS, DECODE_TOKENS, COMPARED_TOKENS = 512, 256, 64


def ids(count: int, seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(150000, size=count).tolist()


def alone(work: Callable[..., Any], *arguments: Any) -> tuple[Any, int]:
    """With the most of the card that it took, as nvidia-smi saw it."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=50"]
    with subprocess.Popen(query, stdout=subprocess.PIPE) as watcher:
        try:
            before = int(watcher.stdout.readline())
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                result = pool.submit(work, *arguments).result()
        finally:
            watcher.terminate()
        return result, (max(map(int, watcher.stdout.read().split())) - before) << 20


def shape(name: str, args: argparse.Namespace) -> dict:
    from shaped import SHAPES

    return SHAPES[name] | ({"num_hidden_layers": args.layers} if args.layers else {})


def checkpoint(name: str, args: argparse.Namespace) -> Path:
    from shaped import write

    if name == "layer":
        return write(args.work / name, shape(SPARSE, args) | {"num_hidden_layers": 1, "vocab_size": 256}, int4=False)
    folder = f"{name}-{args.layers}-layers" if args.layers else name
    return write(args.work / folder, shape(name, args), int4=True)


def compared_logits(model: Any, sampled: list[int]) -> np.ndarray:
    """Of a prompt's tokens, and then of sampled ones."""
    from tightfit.runtime.batch import Batch, Segment

    prompt = model.logits(ids(COMPARED_TOKENS, 2))
    steps = (Batch([Segment(-1, at, 1)], [True], [id], logits_for=[0]) for at, id in enumerate(sampled))
    return np.concatenate([prompt, *(model._engine.runner.submit(step).result().logits for step in steps)])


def ours(folder: Path, options: dict[str, Any], timed: bool = True) -> tuple[Any, np.ndarray]:
    """The first answer compiles the kernels and fills the caches."""
    import tightfit

    with tightfit.load(folder, context=1024, **options) as model:
        for seed, tokens in enumerate([16, DECODE_TOKENS] * timed):
            answer = model.generate(ids(PROMPT_TOKENS, seed), max_tokens=tokens + 1, temperature=1, ignore_eos=True)
        return answer.stats if timed else None, compared_logits(model, ids(COMPARED_TOKENS // 4, 3))


def theirs(name: str, args: argparse.Namespace, tokens: int, limit: str | None) -> float:
    """transformers in bf16, in tokens a second. With a `limit`, accelerate offloads the other layers to RAM."""
    import accelerate
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**shape(name, args))
    with torch.device("meta" if limit else "cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    if limit:
        noise = torch.randn(1 << 17).mul(0.02).bfloat16()
        for tensor in (*model.to_empty(device="cpu").parameters(), *model.buffers()):
            rows = tensor.data.view(-1, np.gcd(tensor.numel(), len(noise)))
            rows[:] = noise[: rows.shape[1]]
        places = accelerate.infer_auto_device_map(model, {0: limit, "cpu": "1000GB"}, list(model._no_split_modules))
        model = accelerate.dispatch_model(model, places)
    times = []
    model.register_forward_hook(lambda *_: times.append((torch.cuda.synchronize(), time.perf_counter())[1]))
    prompt = torch.tensor([ids(PROMPT_TOKENS, 0)], device="cuda")
    model.generate(prompt, min_new_tokens=tokens + 2, max_new_tokens=tokens + 2, do_sample=False)
    return 1 / float(np.median(np.diff(times[1:])))


def decoding(name: str, args: argparse.Namespace, limit: str | None, their_tokens: int) -> None:
    folder = alone(checkpoint, name, args)[0]
    os.sync()
    (stats, logits), peak = alone(ours, folder, {"device": "cuda", "gpu_memory": limit})
    print(f"{name} in int4, --gpu-memory {limit}: {stats}\n  the card's peak: {peak / 1e6:.0f} MB", flush=True)
    (_, expected), _ = alone(ours, folder, {}, False)
    p, q = (each - np.logaddexp.reduce(each.astype(float), 1, keepdims=True) for each in (expected, logits))
    kl = np.split((np.exp(p) * (p - q)).sum(1), [COMPARED_TOKENS])
    print(f"  KL from the CPU: {kl[0].mean():.5f} in prefill, {kl[1].mean():.5f} in decode", flush=True)
    if limit:
        (resident, same), _ = alone(ours, folder, {"device": "cuda"})
        print(f"  without a limit: {resident}\n  the same bits: {np.array_equal(logits, same)}", flush=True)
    speed, peak = alone(theirs, name, args, their_tokens, limit)
    print(f"  {'accelerate' if limit else 'transformers'}: {speed:.3g} tokens a second, and {peak / 1e6:.0f} MB")
    print(f"  ratio {stats.decode_tokens_per_s / speed:.1f}", flush=True)


def quantized(source: Path, together: int, limit: str) -> tuple[Any, int]:
    """The layer's report, and the host's peak."""
    from tempfile import TemporaryDirectory

    from tightfit import ops
    from tightfit.config import EngineConfig
    from tightfit.engine.loader import Hardware
    from tightfit.jobs.quantize import stacks
    from tightfit.jobs.quantize.job import Quantization
    from tightfit.jobs.quantize.recipe import Recipe
    from tightfit.memory.budget import Budget
    from tightfit.platform import process

    stacks._MOST_TOGETHER = together
    with TemporaryDirectory(dir=source.parent) as folder:
        text, budget = Path(folder, "text.txt"), Budget(None, whole_process=True)
        text.write_bytes(np.random.default_rng(0).integers(33, 127, 40000, np.uint8).tobytes())
        recipe, gpu = Recipe(calibration=text, min_expert_tokens=0), ops.open_gpu("cuda", limit)
        report = Quantization(
            EngineConfig(model=source), Hardware(budget, gpu), out=Path(folder, "out"), recipe=recipe
        ).run()
    return report.layers[0], process.peak_resident_bytes()


def gptq(args: argparse.Namespace) -> None:
    """A whole layer: its passes over 32,768 tokens, its attention, its experts, and writing them."""
    source, seconds = alone(checkpoint, "layer", args)[0], []
    for together in (128, 1):
        (layer, host), peak = alone(quantized, source, together, args.gptq_memory)
        seconds.append(layer.seconds)
        print(f"GPTQ, up to {together} at once: {layer.seconds} s, with an error of {layer.error:.5f}")
        print(f"  the card's peak: {peak / 1e6:.0f} MB, and the host's: {host / 1e6:.0f} MB", flush=True)
    print(f"  ratio {seconds[1] / seconds[0]:.1f}")


def main() -> None:
    trials = {
        "resident": lambda args: decoding(DENSE, args, None, 64),
        "offloaded": lambda args: decoding(SPARSE, args, args.gpu_memory, 1),
        "gptq": gptq,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=trials, default=list(trials))
    parser.add_argument("--work", type=Path, default=HERE.parent / "build/shaped")
    parser.add_argument("--gpu-memory", default="8GB", help="for the offloaded model")
    parser.add_argument("--gptq-memory", default="16GB")
    parser.add_argument("--layers", type=int, help="fewer than the models have, for a quick look")
    args = parser.parse_args()
    print(subprocess.check_output(["nvidia-smi", "--id=0", "--query-gpu=name", "--format=csv,noheader"], text=True))
    for name in args.only:
        trials[name](args)


if __name__ == "__main__":
    main()
