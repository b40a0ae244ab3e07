"""Writes the model card of a quantized checkpoint: where it came from, what was done, and under which licence.

A card gets published. So it names no local path, and nothing of the calibration text but its length. It has no date
either, so that the same job gives the same bytes.
"""

import re
import shutil
from collections import Counter
from dataclasses import fields
from json import dumps
from math import prod
from pathlib import Path

from tightfit.jobs.quantize.output_layout import OutputLayout
from tightfit.jobs.quantize.recipe import Recipe
from tightfit.jobs.quantize.report import QuantizationReport
from tightfit.sizes import MB, format_size

CARD_FILE = "README.md"
SOURCE_CARD_FILE = "README.source.md"

_MAX_METADATA_CHARACTERS = MB
_METADATA = re.compile(r"\s*---[ \t]*\n(.*?\n)---[ \t]*(?:\n|$)", re.DOTALL)
# A key of the YAML's top level, with the lines that continue it. Other keys, such as scores, are not true of a copy.
_KEPT_ENTRY = re.compile(
    r"^[\"']?(?:license\w*|extra_gated_\w+|language|pipeline_tag)[\"']? *:.*\n(?:(?:[ \t#-].*)?\n)*",
    re.MULTILINE | re.IGNORECASE,
)
_LICENCE_FILE = re.compile(r"(licen[cs]e|notice|copying|use_policy)[\w.-]*", re.IGNORECASE)
_METHODS = {"gptq": "GPTQ", "rtn": "Round to nearest"}
_ROLES = {
    "layer": "The layers' matrices",
    "expert": "Routed experts",
    "head": "The output head",
    "embedding": "The embedding",
    "tied": "The embedding, which is also the output head",
}


def write_model_card(folder: Path, layout: OutputLayout, report: QuantizationReport) -> None:
    """Writes the card into a folder that has the source's side files. The source's own card is kept beside it."""
    card = folder / CARD_FILE
    kept_metadata = ""
    has_source_card = layout.source.source.size(CARD_FILE) is not None
    if has_source_card:
        shutil.move(card, folder / SOURCE_CARD_FILE)
        kept_metadata = _read_kept_metadata(folder / SOURCE_CARD_FILE)
    sections = [
        _metadata(layout, kept_metadata),
        _introduction(layout),
        f"## What was done\n\n{_summary_table(layout, report)}\n\n{_precision_table(layout)}",
        *layout.notes,
        _usage(layout),
        _licence(folder, has_source_card=has_source_card),
    ]
    card.write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def _read_kept_metadata(source_card: Path) -> str:
    """Returns the entries of a card's metadata that stay true, as they are written."""
    with source_card.open(encoding="utf-8-sig", errors="replace") as file:
        metadata = _METADATA.match(file.read(_MAX_METADATA_CHARACTERS))
    return "".join(_KEPT_ENTRY.findall(metadata[1])) if metadata else ""


def _hub_id(layout: OutputLayout) -> str | None:
    source = layout.source.source
    return source.name if source.commit else None


def _metadata(layout: OutputLayout, kept: str) -> str:
    lines = ["---", *kept.splitlines()]
    if repo := _hub_id(layout):
        lines += [f"base_model: {dumps(repo)}", "base_model_relation: quantized"]
    tags = ["tightfit", layout.recipe.format]
    return "\n".join([*lines, f"tags: {dumps(tags)}", "---"])


def _introduction(layout: OutputLayout) -> str:
    from importlib.metadata import version

    source = layout.source.source
    made_by = f"quantized with tightfit {version('tightfit')}"
    if repo := _hub_id(layout):
        link = f"[{repo}](https://huggingface.co/{repo})"
        return f"# {repo.rpartition('/')[2]}, quantized\n\nThis is {link} at commit `{source.commit}`, {made_by}."
    return f"# A quantized model\n\nThis is a copy of a local checkpoint, {made_by}."


def _summary_table(layout: OutputLayout, report: QuantizationReport) -> str:
    recipe = layout.recipe
    tokens = report.calibration_tokens
    rows = {
        "Method": _METHODS[report.method],
        "Format": recipe.format,
        "Size of the weights": f"{format_size(report.output_bytes)}, from {format_size(report.source_bytes)}",
        "Calibration": f"{tokens:,} tokens, in chunks of up to {recipe.chunk_tokens:,}" if tokens else "None",
    }
    if report.adapter_bytes:
        size = format_size(report.adapter_bytes)
        rows["Adapter"] = f"A LoRA of rank {recipe.rank} ({size}) makes up for a part of the error"
    if fallbacks := sum(layer.fallbacks for layer in report.layers):
        rows["Experts that were rounded"] = f"{fallbacks:,}, which had too few calibration tokens"
    return "\n".join(["| | |", "|---|---|", *(f"| {name} | {value} |" for name, value in rows.items())])


def _precision_table(layout: OutputLayout) -> str:
    counts: Counter[str] = Counter()
    for module in layout.selection.modules:
        grid = module.grid
        counts[f"{_ROLES[module.role]} | {grid.bits} | {grid.group}"] += prod(module.shape)
    rows = [f"| {kind} | {count:,} |" for kind, count in counts.most_common()]
    table = "\n".join(["| Part | Bits | Group size | Weights |", "|---|--:|--:|--:|", *rows])
    return f"{table}\n\nAll other tensors are as they were."


def _usage(layout: OutputLayout) -> str:
    source = _hub_id(layout) or "SOURCE"
    command = ["tightfit quantize", source, "MODEL", *_flags(layout.recipe)]
    if layout.source.source.subfolder:
        command.append("--subfolder PATH")
    return (
        f"It was made with:\n\n```sh\n{' '.join(command)}\n```\n\n"
        "## Quality\n\n"
        "Quantizing loses some accuracy, so the source's scores do not hold for this copy. To measure the loss on a "
        f"text of your own:\n\n```sh\ntightfit eval MODEL --against {source} --text FILE\n```"
    )


def _flags(recipe: Recipe) -> list[str]:
    """Returns the flags that differ from their defaults."""
    flags = []
    for option in fields(recipe):
        value = getattr(recipe, option.name)
        flag = f"--{option.name.replace('_', '-')}"
        if value is True:
            flags.append(flag)
        elif value != option.default:
            flags.append(f"{flag} {'FILE' if isinstance(value, Path) else value}")
    return flags


def _licence(folder: Path, *, has_source_card: bool) -> str:
    names = sorted(path.name for path in folder.iterdir() if _LICENCE_FILE.fullmatch(path.name))
    if has_source_card:
        names.append(SOURCE_CARD_FILE)
    text = "## Licence\n\nThe source's licence and terms of use apply to this copy."
    if not names:
        return f"{text} The source came with no licence file and no model card."
    return f"{text} These files of the source's are unchanged: {', '.join(f'[{name}]({name})' for name in names)}."
