"""`tightfit bench`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tightfit.cli.options import Flags, Json
from tightfit.cli.progress import progress_bar
from tightfit.config import EngineConfig
from tightfit.errors import TightfitError

_CONTEXTS, _PHASE_CONTEXTS = "128,512,2048", "1000,4000,16000,64000,128000"
_ENGINE_FLAGS = Flags(
    exclude=("kv", "kv_policy", "context", "draft", "generation_config", "cluster"),
    help={"kv_limit": "The policies' limit.  [default: 512]"},
    model="optional",
)


def bench(
    config: Annotated[EngineConfig, _ENGINE_FLAGS],
    contexts: Annotated[
        str | None, Option(metavar="N,N,...", help=f"Prompts' lengths.  [default: {_CONTEXTS}]")
    ] = None,
    kv: Annotated[
        list[str] | None, Option(metavar="CODEC", help="A codec to compare with the exact cache. May be repeated.")
    ] = None,
    kv_policy: Annotated[list[str] | None, Option(metavar="NAME", help="A policy to compare. May be repeated.")] = None,
    text: Annotated[Path | None, Option(metavar="FILE", help="Plain text.  [default: Python's reference]")] = None,
    repeats: Annotated[int, Option(metavar="N", help="Stretches of the text to take the mean over.")] = 1,
    phase: Annotated[
        bool, Option("--phase", help="Profile a layer of phase attention instead. It needs no MODEL.")
    ] = False,
    json: Json = False,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw the results, as PNG, SVG or PDF.")] = None,
) -> None:
    """Compare KV caches: memory, speed, KL and recall."""
    from dataclasses import asdict
    from json import dumps

    from tightfit.cli import bench_report, plots
    from tightfit.engine.loader import create_planner, open_hardware
    from tightfit.integrations.phase_benchmark import profile_phase
    from tightfit.jobs.bench import layouts
    from tightfit.jobs.bench.job import Bench, caches, parse_contexts

    bytes_afterwards = plots.BYTES if plot else 0
    lengths = parse_contexts((_PHASE_CONTEXTS if phase else _CONTEXTS) if contexts is None else contexts)
    if plot:
        plots.check(plot)
    with open_hardware(config, whole_process=True) as hardware:
        if phase and hardware.gpu:
            raise TightfitError("--phase profiles the CPU's memory. Leave out --device.")
        if phase:
            rows = profile_phase(lengths, hardware.budget, config.threads, bytes_afterwards)
            layout = layouts.PHASE
        elif not config.model:
            raise TightfitError("Name a MODEL to measure, or use --phase.")
        else:
            compared = caches(kv or [], kv_policy or [], limits=config, on_gpu=hardware.gpu is not None)
            planner = create_planner(config.with_exact_kv(), hardware)
            job = Bench(planner, lengths, compared, text, repeats, bytes_afterwards, progress=progress_bar)
            planner.spec.checkpoint.download()
            with progress_bar("Measuring", job.steps) as advance:
                rows = [asdict(row) for row in job.run(advance)]
            layout = layouts.CACHES
    print(dumps({"results": rows}) if json else bench_report.table(rows, layout))
    if plot:
        bench_report.plot(rows, layout, plot)
