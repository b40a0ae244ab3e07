"""Formats each layer's quantization error as a table, and draws it as a plot."""

from collections import defaultdict
from pathlib import Path

from tightfit.cli import plot_file
from tightfit.jobs.quantize.report import LayerReport, QuantizationReport
from tightfit.jobs.quantize.source_matrices import EXPERTS_DOWN, EXPERTS_GATE_UP


def format_errors(report: QuantizationReport) -> str:
    """Returns a table with a row for each layer. With mixed precision, a last column says how it was mixed."""
    is_moe = any(layer.least_expert_tokens is not None for layer in report.layers)
    error_fields = _error_fields(report)
    rows = [_cells(layer, error_fields, is_moe=is_moe) for layer in report.layers]
    mix_heading, mixes = _describe_mix(report)

    lines = ["  ".join([*(rows[0] if rows else ()), mix_heading])]
    for row, mix in zip(rows, mixes, strict=True):
        lines.append("  ".join([*(f"{value:>{len(label)}}" for label, value in row.items()), mix]))
    return "\n".join(line.rstrip() for line in lines)


def _describe_mix(report: QuantizationReport) -> tuple[str, list[str]]:
    """Returns a heading and a cell for each layer: a GGUF's types, or else the matrices that alone have 8 bits."""
    matrices = [matrix for layer in _decoder_layers(report) for matrix in layer.matrices.values()]
    if any("type" in matrix for matrix in matrices):
        return "Types", [_list_types(layer) for layer in report.layers]
    if len({matrix["bits"] for matrix in matrices}) < 2:
        return "", [""] * len(report.layers)
    promoted = [[unit for unit, matrix in layer.matrices.items() if matrix["bits"] == 8] for layer in report.layers]
    return "Given 8 bits", [" ".join(map(_short_name, units)) for units in promoted]


def _list_types(layer: LayerReport) -> str:
    names_by_type = defaultdict[str, list[str]](list)
    for unit, matrix in layer.matrices.items():
        prefix = "experts." if unit.endswith((EXPERTS_GATE_UP, EXPERTS_DOWN)) else ""  # a shared one has a `down` too
        names_by_type[matrix["type"]].append(prefix + _short_name(unit).removesuffix("_proj"))
    return "; ".join(f"{type}: {' '.join(names)}" for type, names in names_by_type.items())


def _short_name(unit: str) -> str:
    return unit.rpartition(".")[2]


def plot_errors(report: QuantizationReport, path: Path) -> None:
    layers = _decoder_layers(report)
    with plot_file.drawing(path) as (axes,):
        for label, field in _error_fields(report).items():
            axes.plot([layer.layer for layer in layers], [getattr(layer, field) for layer in layers], "o-", label=label)
        axes.set(xlabel="Layer", ylabel="Squared error, relative to the signal", ylim=(0, None))
        axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        axes.legend()


def _decoder_layers(report: QuantizationReport) -> list[LayerReport]:
    return [layer for layer in report.layers if layer.layer != "head"]


def _cells(layer: LayerReport, error_fields: dict[str, str], *, is_moe: bool) -> dict[str, object]:
    """Returns one layer's row, by the columns' headings."""
    cells: dict[str, object] = {"Layer": layer.layer}
    for label, field in error_fields.items():
        cells[label] = f"{getattr(layer, field):.5f}"
    if is_moe:
        cells["Least tokens"] = layer.least_expert_tokens
        cells["Median"] = layer.median_expert_tokens
        cells["Fell back"] = None if layer.least_expert_tokens is None else layer.fallbacks
    cells["Seconds"] = f"{layer.seconds:.1f}"
    return {label: "" if value is None else value for label, value in cells.items()}


def _error_fields(report: QuantizationReport) -> dict[str, str]:
    """Returns the fields of `LayerReport` that hold distinct errors in this report, by their labels."""
    fields = {"Rounding error": "rounding_error"}
    if report.method == "gptq":
        fields["GPTQ error"] = "error"
    if report.adapter_bytes:
        fields["With adapter"] = "compensated_error"
    return fields
