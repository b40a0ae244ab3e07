"""Formats each layer's quantization error as a table, and draws it as a plot."""

from pathlib import Path

from tightfit.cli import plot_file
from tightfit.jobs.quantize.report import LayerReport, QuantizationReport


def format_errors(report: QuantizationReport) -> str:
    """Returns a table with a row for each layer. With mixed precision, a last column names the 8-bit matrices."""
    is_moe = any(layer.least_expert_tokens is not None for layer in report.layers)
    bit_widths = {matrix["bits"] for layer in _decoder_layers(report) for matrix in layer.matrices.values()}
    is_mixed = len(bit_widths) > 1
    error_fields = _error_fields(report)
    rows = [_cells(layer, error_fields, is_moe=is_moe) for layer in report.layers]

    heading = "  ".join(rows[0]) if rows else ""
    if is_mixed:
        heading += "  Given 8 bits"
    lines = [heading]
    for layer, row in zip(report.layers, rows, strict=True):
        line = "  ".join(f"{value:>{len(label)}}" for label, value in row.items())
        if is_mixed:
            names = [name.rpartition(".")[2] for name, matrix in layer.matrices.items() if matrix["bits"] == 8]
            line += "  " + " ".join(names)
        lines.append(line.rstrip())
    return "\n".join(lines)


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
