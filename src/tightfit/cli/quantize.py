"""`tightfit quantize`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from tightfit.cli.options import Flags, Json
from tightfit.cli.progress import progress_bar
from tightfit.config import EngineConfig
from tightfit.sizes import format_size, parse_size

_ENGINE_FLAGS = ("revision", "subfolder", "memory", "disk", "threads", "device", "gpu_memory")


def quantize(
    config: Annotated[EngineConfig, Flags(only=_ENGINE_FLAGS)],
    out: Annotated[Path, Argument(metavar="OUT", help="A new folder for the result.")],
    method: Annotated[
        Literal["rtn", "gptq"] | None,
        Option(help="rtn rounds, and needs no data. gptq does far less damage.  [default: gptq with --calibration]"),
    ] = None,
    calibration: Annotated[
        Path | None, Option(metavar="FILE", help="Sample text: plain, or JSONL of texts or chat messages.")
    ] = None,
    calibration_tokens: Annotated[int, Option(metavar="N", help="The most tokens to take from its start.")] = 32768,
    chunk_tokens: Annotated[int, Option(metavar="N", help="The most calibration tokens in one context.")] = 512,
    bits: Annotated[int, Option(metavar="4|8", help="Bits for each weight of the layers.")] = 4,
    size: Annotated[
        str | None, Option("--size", metavar="SIZE", help="Fill this size, with 8 bits where they help most.")
    ] = None,
    rank: Annotated[int, Option(metavar="R", help="Make up for the error with a LoRA adapter of this rank.")] = 0,
    group_size: Annotated[
        int | None, Option(metavar="N", help="Weights that share a scale: a multiple of 32.  [default: 32]")
    ] = None,
    asymmetric: Annotated[bool, Option("--asymmetric", help="Give each group a zero point too.")] = False,
    head_bits: Annotated[
        int | None, Option(metavar="4|8|16", help="Bits for the head. 16 leaves it as it is.  [default: 8]")
    ] = None,
    embedding_bits: Annotated[
        int | None, Option(metavar="4|8|16", help="Bits for the embedding.  [default: 16, or the head's if tied]")
    ] = None,
    only: Annotated[Literal["experts"] | None, Option(help="Leave all but the routed experts as they are.")] = None,
    format: Annotated[
        Literal["compressed-tensors", "mlx", "stacked-int4"], Option(help="How the result is stored.")
    ] = "compressed-tensors",
    damp: Annotated[float, Option(metavar="D", help="Added to each Hessian's diagonal, times its mean.")] = 0.01,
    min_expert_tokens: Annotated[int, Option(metavar="N", help="An expert with fewer tokens is rounded.")] = 512,
    json: Json = False,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw each layer's error, as PNG, SVG or PDF.")] = None,
) -> None:
    """Write a smaller copy of a model. A stopped job resumes when it is run again."""
    from dataclasses import asdict
    from json import dumps

    from tightfit.cli import layer_report, plots
    from tightfit.engine.loader import open_hardware
    from tightfit.jobs.quantize.job import Quantization
    from tightfit.jobs.quantize.recipe import Recipe

    recipe = Recipe(
        method=method,
        format=format,
        bits=bits,
        group_size=group_size,
        asymmetric=asymmetric,
        head_bits=head_bits,
        embedding_bits=embedding_bits,
        only=only,
        size=None if size is None else parse_size(size),
        rank=rank,
        calibration=calibration,
        calibration_tokens=calibration_tokens,
        chunk_tokens=chunk_tokens,
        damp=damp,
        min_expert_tokens=min_expert_tokens,
    )
    if plot:
        plots.check(plot, made_later=out)
    with open_hardware(config, whole_process=True) as hardware:
        job = Quantization(config, hardware, out=out, recipe=recipe, bytes_afterwards=plots.BYTES if plot else 0)
    if job.workspace.saved:
        print("Resuming after the last finished layer.", file=sys.stderr)
    job.download()
    try:
        report = job.run(progress_bar)
    except (KeyboardInterrupt, SystemExit):
        if job.workspace.resumable:
            print(f"Stopped. Run the same command to go on, or remove {job.workspace.folder}.", file=sys.stderr)
        raise

    for note in report.notes:
        print(f"Note: {note}", file=sys.stderr)
    if json:
        print(dumps(asdict(report)))
    else:
        if calibration:
            print(layer_report.table(report))
        written, source, adapter = map(format_size, (report.output_bytes, report.source_bytes, report.adapter_bytes))
        print(f"Wrote {out}: {written} of weights, from {source}." + f" The adapter is {adapter} of that." * bool(rank))
    if plot:
        layer_report.plot(report, plot)
