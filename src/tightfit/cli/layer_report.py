"""What quantizing cost each layer, as a table and as a plot."""

from pathlib import Path

from tightfit.cli import plots
from tightfit.jobs.quantize.report import LayerReport, Report


def table(report: Report) -> str:
    routed = any(layer.least_expert_tokens is not None for layer in report.layers)
    mixed = (
        len({each["bits"] for layer in report.layers if layer.layer != "head" for each in layer.matrices.values()}) > 1
    )
    errors = _errors(report)

    def cells(layer: LayerReport) -> dict[str, object]:
        found: dict[str, object] = {"Layer": layer.layer}
        found |= {label: f"{getattr(layer, field):.5f}" for label, field in errors.items()}
        if routed:
            found |= {"Least tokens": layer.least_expert_tokens, "Median": layer.median_expert_tokens}
            found["Fell back"] = None if layer.least_expert_tokens is None else layer.fallbacks
        found["Seconds"] = f"{layer.seconds:.1f}"
        return {label: "" if value is None else value for label, value in found.items()}

    def wide(layer: LayerReport) -> str:
        return " ".join(name.rpartition(".")[2] for name, each in layer.matrices.items() if mixed and each["bits"] == 8)

    rows = [cells(layer) for layer in report.layers]
    lines = ["  ".join(f"{value:>{len(label)}}" for label, value in row.items()) for row in rows]
    heading = "  ".join(rows[0] if rows else ()) + "  Given 8 bits" * mixed
    return "\n".join(
        [heading, *(f"{line}  {wide(layer)}".rstrip() for line, layer in zip(lines, report.layers, strict=True))]
    )


def plot(report: Report, path: Path) -> None:
    layers = [layer for layer in report.layers if layer.layer != "head"]
    with plots.drawing(path) as (axes,):
        for label, field in _errors(report).items():
            axes.plot([layer.layer for layer in layers], [getattr(layer, field) for layer in layers], "o-", label=label)
        axes.set(xlabel="Layer", ylabel="Squared error, relative to the signal", ylim=(0, None))
        axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        axes.legend()


def _errors(report: Report) -> dict[str, str]:
    """The fields that differ, by their labels."""
    fields = {"Rounding error": "rounding_error"}
    fields |= {"GPTQ error": "error"} if report.method == "gptq" else {}
    return fields | ({"With adapter": "compensated_error"} if report.adapter_bytes else {})
