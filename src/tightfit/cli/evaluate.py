"""`tightfit eval`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tightfit.cli.options import (
    Adapter,
    Cluster,
    Device,
    Disk,
    GpuMemory,
    Json,
    Kv,
    KvBands,
    KvLimit,
    KvPolicy,
    KvWindow,
    Memory,
    ModelName,
    Revision,
    Subfolder,
    Threads,
)
from tightfit.cli.progress import progress_bar

_LINES = {
    "perplexity": ("Perplexity", "{:.3f}"),
    "reference_perplexity": ("The reference's", "{:.3f}"),
    "kl": ("KL divergence", "{:.5f} nats"),
    "kl_standard_error": ("Its standard error", "{:.5f}"),
    "top1": ("Same top token", "{:.1%}"),
    "cosine": ("Hidden states' cosine", "{:.5f}"),
    "relative_error": ("Their relative error", "{:.5f}"),
}


def evaluate(
    model: ModelName,
    text: Annotated[Path, Option(metavar="FILE", help="Plain text to score.")],
    against: Annotated[
        str | None, Option(metavar="REFERENCE", help="A model to compare with, such as the original.")
    ] = None,
    chunks: Annotated[int, Option(metavar="N", help="The most chunks to take from the text's start.")] = 16,
    chunk_tokens: Annotated[int, Option(metavar="N", help="Tokens in a chunk. Its second half is scored.")] = 512,
    memory: Memory = None,
    device: Device = None,
    gpu_memory: GpuMemory = None,
    disk: Disk = None,
    kv: Kv = None,
    kv_limit: KvLimit = None,
    kv_policy: KvPolicy = None,
    kv_window: KvWindow = None,
    kv_bands: KvBands = None,
    adapter: Adapter = None,
    cluster: Cluster = None,
    json: Json = False,
    threads: Threads = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
) -> None:
    """Measure perplexity, and the distance from another model."""
    from dataclasses import asdict
    from json import dumps

    from tightfit.api.blueprint import Blueprint
    from tightfit.checkpoint.checkpoint import Checkpoint
    from tightfit.checkpoint.source import FREE_DISK
    from tightfit.cluster.connect import connect
    from tightfit.jobs.evaluate.job import Evaluation
    from tightfit.kv.options import KVOptions
    from tightfit.memory.budget import Budget
    from tightfit.ops import open_gpu

    budget, cache = Budget(memory, whole_process=True), KVOptions.parse(kv, kv_limit, kv_policy, kv_window, kv_bands)
    cap = FREE_DISK if cluster and disk is None else disk
    checkpoints = [Checkpoint(model, revision, subfolder, cap, adapter)]
    checkpoints += [] if against is None else [Checkpoint(against, disk=cap)]
    gpu = open_gpu(device, gpu_memory, cluster, whole_process=True)
    with connect(cluster, memory, disk, threads) as cluster_client:
        if cache.auto:
            naming = model, budget, threads, revision, subfolder
            cache = Blueprint(
                *naming, None, disk, adapter, cache, progress_bar, cluster_client=cluster_client, gpu=gpu
            ).kv
        job = Evaluation(checkpoints, text, chunks, chunk_tokens, budget, threads, cache, cluster_client, gpu)
        job.download()
        with progress_bar("Evaluating", job.steps) as advance:
            scores = asdict(job.run(advance))
    if json:
        print(dumps(scores))
        return
    for key, (label, form) in _LINES.items():
        if scores[key] is not None:
            print(f"{label:<23}{form.format(scores[key])}")
    print(f"{'Tokens scored':<23}{scores['tokens']:,}, from {scores['chunks']:,} x {chunk_tokens:,}")
