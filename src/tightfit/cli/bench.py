"""`tightfit bench`: compares KV caches on a model, or profiles phase attention."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tightfit.cli.options import Flags, Json
from tightfit.cli.progress import progress_bar
from tightfit.config import EngineConfig
from tightfit.errors import TightfitError

_KV_CONTEXTS = "128,512,2048"
_PHASE_CONTEXTS = "1000,4000,16000,64000,128000"
_ENGINE_FLAGS = Flags(
    exclude=("kv", "kv_policy", "context", "draft", "sticky_experts", "generation_config", "cluster", "prompt_cache"),
    help={"kv_limit": "Hold the cache of each policy to this many tokens.  [default: 512]"},
    model="optional",
)


def bench(
    config: Annotated[EngineConfig, _ENGINE_FLAGS],
    contexts: Annotated[
        str | None, Option(metavar="N,N,...", help=f"Measure with prompts of these lengths.  [default: {_KV_CONTEXTS}]")
    ] = None,
    kv: Annotated[
        list[str] | None,
        Option(metavar="CODEC", help="Compare this codec with the exact cache. Repeat the flag for several."),
    ] = None,
    kv_policy: Annotated[
        list[str] | None, Option(metavar="NAME", help="Compare this eviction policy too. Repeat the flag for several.")
    ] = None,
    text: Annotated[
        Path | None, Option(metavar="FILE", help="Take the prompts from this text file.  [default: Python's reference]")
    ] = None,
    repeats: Annotated[int, Option(metavar="N", help="Take the mean over this many passages of the text.")] = 1,
    phase: Annotated[
        bool, Option("--phase", help="Profile a layer of phase attention instead. It needs no MODEL.")
    ] = False,
    json: Json = False,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the results into this PNG, SVG or PDF file.")
    ] = None,
) -> None:
    """Compare KV caches by memory, speed, KL divergence and recall."""
    from dataclasses import asdict
    from json import dumps

    from tightfit.cli import bench_report, plot_file
    from tightfit.engine.loader import create_planner, open_hardware
    from tightfit.integrations.phase_attention_job import profile_phase
    from tightfit.jobs.bench import report_layouts
    from tightfit.jobs.bench.context_lengths import parse_contexts
    from tightfit.jobs.bench.job import KVCacheBenchmark, caches_to_compare

    plot_bytes = plot_file.DRAWING_BYTES if plot else 0
    if contexts is None:
        contexts = _PHASE_CONTEXTS if phase else _KV_CONTEXTS
    lengths = parse_contexts(contexts)
    if plot:
        plot_file.check_path(plot)
    with open_hardware(config, whole_process=True) as hardware:
        if phase and hardware.gpu:
            raise TightfitError("--phase profiles the CPU's memory. Leave out --device.")
        if phase:
            rows = profile_phase(lengths, hardware.budget, config.threads, plot_bytes)
            layout = report_layouts.PHASE_LAYOUT
        elif not config.model:
            raise TightfitError("Name a MODEL to measure, or use --phase.")
        else:
            planner = create_planner(config.with_exact_kv(), hardware)
            compared_caches = caches_to_compare(kv or [], kv_policy or [], limits=config, spec=planner.spec)
            job = KVCacheBenchmark(planner, lengths, compared_caches, text, repeats, plot_bytes, progress=progress_bar)
            planner.spec.checkpoint.download()
            with progress_bar("Measuring", job.steps) as advance:
                rows = [asdict(row) for row in job.run(advance)]
            layout = report_layouts.KV_CACHE_LAYOUT
    print(dumps({"results": rows}) if json else bench_report.format_results(rows, layout))
    if plot:
        bench_report.plot_results(rows, layout, plot)
