"""`tightfit quantize`: writes a quantized copy of a model, and reports each layer's error."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from tightfit.cli.options import Flags, Json
from tightfit.cli.progress import progress_bar
from tightfit.config import EngineConfig
from tightfit.errors import TightfitError
from tightfit.sizes import format_size, parse_size

_ENGINE_FLAGS = ("revision", "subfolder", "memory", "disk", "threads", "device", "gpu_memory")


def quantize(
    config: Annotated[EngineConfig, Flags(only=_ENGINE_FLAGS)],
    out: Annotated[
        Path,
        Argument(metavar="OUT", help="Write this new GGUF file, if the name ends in .gguf, or else this new folder."),
    ],
    type: Annotated[
        str | None,
        Option(
            "--type",
            metavar="NAME",
            help="Mix a GGUF's types as llama.cpp does for this name, such as Q8_0 or IQ4_XS."
            "  [default: the one in OUT's name, or Q4_K_M]",
        ),
    ] = None,
    method: Annotated[
        Literal["rtn", "gptq"] | None,
        Option(
            help="Choose rtn, which rounds to nearest and needs no data, or gptq, which loses far less accuracy."
            "  [default: gptq with --calibration]"
        ),
    ] = None,
    calibration: Annotated[
        str | None,
        Option(
            metavar="FILE|self",
            help="Calibrate on this file: plain text, or JSONL of texts, chats or decisions. "
            "With self, the model writes its own.",
        ),
    ] = None,
    calibration_tokens: Annotated[
        int, Option(metavar="N", help="Take at most this many tokens from the calibration file, or write so many.")
    ] = 32768,
    chunk_tokens: Annotated[
        int, Option(metavar="N", help="Put at most this many calibration tokens in one context.")
    ] = 512,
    bits: Annotated[
        int | None, Option(metavar="4|8", help="Store each weight of the layers in this many bits.  [default: 4]")
    ] = None,
    size: Annotated[
        str | None,
        Option(
            "--size", metavar="SIZE", help="Fill this size, by giving more bits to the matrices where they help most."
        ),
    ] = None,
    rank: Annotated[int, Option(metavar="R", help="Make up for the error with a LoRA adapter of this rank.")] = 0,
    group_size: Annotated[
        int | None,
        Option(metavar="N", help="Let this many weights share a scale. It must be a multiple of 32.  [default: 32]"),
    ] = None,
    asymmetric: Annotated[bool, Option("--asymmetric", help="Give each group a zero point too.")] = False,
    head_bits: Annotated[
        int | None,
        Option(metavar="4|8|16", help="Store the head in this many bits. With 16, it is left as it is.  [default: 8]"),
    ] = None,
    embedding_bits: Annotated[
        int | None,
        Option(metavar="4|8|16", help="Store the embedding in this many bits.  [default: 16, or the head's if tied]"),
    ] = None,
    only: Annotated[
        Literal["experts"] | None, Option(help="Quantize only the routed experts, and leave the rest as it is.")
    ] = None,
    format: Annotated[
        Literal["compressed-tensors", "mlx", "stacked-int4"] | None,
        Option(help="Store a folder's weights in this format.  [default: compressed-tensors]"),
    ] = None,
    damp: Annotated[
        float, Option(metavar="D", help="Add this fraction of its mean to each Hessian's diagonal.")
    ] = 0.01,
    min_expert_tokens: Annotated[
        int, Option(metavar="N", help="Use rtn for an expert that gets fewer calibration tokens than this.")
    ] = 512,
    json: Json = False,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw each layer's error into this PNG, SVG or PDF file.")
    ] = None,
) -> None:
    """Write a smaller copy of a model. A stopped job resumes when it is run again."""
    from dataclasses import asdict
    from json import dumps

    from tightfit.cli import plot_file, quantize_report
    from tightfit.engine.loader import open_hardware
    from tightfit.jobs.quantize.job import QuantizeJob
    from tightfit.jobs.quantize.recipe import GGUF, SELF, Recipe

    is_gguf = out.suffix.lower() == ".gguf"
    if is_gguf and format:
        raise TightfitError(f"--format {format} is written as a folder. Leave it out, or take .gguf off OUT's name.")
    calibration_source: Path | Literal["self"] | None = None
    if calibration is not None:
        calibration_source = SELF if calibration.lower() == SELF else Path(calibration)
    recipe = Recipe(
        method=method,
        format=GGUF if is_gguf else format or Recipe.format,
        type=type,
        bits=bits,
        group_size=group_size,
        asymmetric=asymmetric,
        head_bits=head_bits,
        embedding_bits=embedding_bits,
        only=only,
        size=None if size is None else parse_size(size),
        rank=rank,
        calibration=calibration_source,
        calibration_tokens=calibration_tokens,
        chunk_tokens=chunk_tokens,
        damp=damp,
        min_expert_tokens=min_expert_tokens,
    )
    if plot:
        plot_file.check_path(plot, future_folder=None if is_gguf else out)
    plot_bytes = plot_file.DRAWING_BYTES if plot else 0
    with open_hardware(config, whole_process=True) as hardware:
        job = QuantizeJob(config, hardware, out=out, recipe=recipe, bytes_afterwards=plot_bytes)
    if job.workspace.saved:
        print("Resuming where the job stopped.", file=sys.stderr)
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
            print(quantize_report.format_errors(report))
        written = str(out)
        if is_gguf and len(report.weight_files) > 1:
            written = f"{out.with_name(report.weight_files[0])} and its other splits"
        sizes = f"{format_size(report.output_bytes)} of weights, from {format_size(report.source_bytes)}"
        line = f"Wrote {written}: {sizes}."
        if rank:
            line += f" The adapter is {format_size(report.adapter_bytes)} of that."
        print(line)
    if plot:
        quantize_report.plot_errors(report, plot)
