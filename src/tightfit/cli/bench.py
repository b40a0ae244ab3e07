"""`tightfit bench`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tightfit.cli.options import (
    Adapter,
    Device,
    Disk,
    GpuMemory,
    Json,
    KvBands,
    KvWindow,
    Memory,
    Revision,
    Subfolder,
    Threads,
)
from tightfit.cli.progress import progress_bar
from tightfit.errors import TightfitError

_CONTEXTS, _PHASE_CONTEXTS = "128,512,2048", "1000,4000,16000,64000,128000"


def bench(
    model: Annotated[str | None, Argument(metavar="MODEL", help="A checkpoint's folder, or its Hub id.")] = None,
    contexts: Annotated[
        str | None, Option(metavar="N,N,...", help=f"Prompts' lengths.  [default: {_CONTEXTS}]")
    ] = None,
    kv: Annotated[
        list[str] | None, Option(metavar="CODEC", help="A codec to compare with the exact cache. May be repeated.")
    ] = None,
    kv_policy: Annotated[list[str] | None, Option(metavar="NAME", help="A policy to compare. May be repeated.")] = None,
    kv_limit: Annotated[int | None, Option(metavar="TOKENS", help="The policies' limit.  [default: 512]")] = None,
    kv_window: KvWindow = None,
    kv_bands: KvBands = None,
    text: Annotated[Path | None, Option(metavar="FILE", help="Plain text.  [default: Python's reference]")] = None,
    repeats: Annotated[int, Option(metavar="N", help="Stretches of the text to take the mean over.")] = 1,
    phase: Annotated[
        bool, Option("--phase", help="Profile a layer of phase attention instead. It needs no MODEL.")
    ] = False,
    json: Json = False,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw the results, as PNG, SVG or PDF.")] = None,
    memory: Memory = None,
    device: Device = None,
    gpu_memory: GpuMemory = None,
    disk: Disk = None,
    adapter: Adapter = None,
    threads: Threads = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
) -> None:
    """Compare KV caches: memory, speed, KL and recall."""
    from dataclasses import asdict
    from json import dumps

    from tightfit.api.blueprint import Blueprint
    from tightfit.cli import bench_report, plots
    from tightfit.jobs.bench import layouts
    from tightfit.jobs.bench.job import Bench, caches, parse_contexts
    from tightfit.jobs.bench.phase import profile_phase
    from tightfit.memory.budget import Budget
    from tightfit.ops import open_gpu

    budget, afterwards = Budget(memory, whole_process=True), bool(plot) * plots.BYTES
    lengths = parse_contexts((_PHASE_CONTEXTS if phase else _CONTEXTS) if contexts is None else contexts)
    if plot:
        plots.check(plot)
    gpu = open_gpu(device, gpu_memory, whole_process=True)
    if phase and gpu:
        raise TightfitError("--phase profiles the CPU's memory. Leave out --device.")
    if phase:
        rows, layout = profile_phase(lengths, budget, threads, afterwards), layouts.PHASE
    elif model is None:
        raise TightfitError("Name a MODEL to measure, or use --phase.")
    else:
        asked = caches(kv or [], kv_policy or [], kv_limit, kv_window, kv_bands, bool(gpu))
        blueprint = Blueprint(
            model, budget, threads, revision, subfolder, None, disk, adapter, progress=progress_bar, gpu=gpu
        )
        job = Bench(blueprint, lengths, asked, text, repeats, afterwards)
        blueprint.checkpoint.download()
        with progress_bar("Measuring", job.steps) as advance:
            rows, layout = list(map(asdict, job.run(advance))), layouts.CACHES
    print(dumps({"results": rows}) if json else bench_report.table(rows, layout))
    if plot:
        bench_report.plot(rows, layout, plot)
