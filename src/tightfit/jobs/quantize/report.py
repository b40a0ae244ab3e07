"""The report of a quantization job: its sizes, and the error of each layer.

The fields of `LayerReport` and `QuantizationReport` are the keys of `--json`. The journal stores each
`LayerReport` under the same keys.
"""

from dataclasses import dataclass
from statistics import fmean, median_low
from typing import Any, NamedTuple

from tightfit.jobs.quantize.targets import QuantTarget


class MatrixErrors(NamedTuple):
    """Squared norms of a matrix's output on the calibration tokens. Each is tr(X H X') for some X."""

    signal: float
    """X is the weights."""
    error: float
    """X is the errors of the codes that were written."""
    rounding: float
    """X is the errors that round-to-nearest has."""
    compensated: float
    """X is the errors that remain with the adapter."""


class SolvedMatrix(NamedTuple):
    """A matrix that has been quantized and written."""

    target: QuantTarget
    errors: MatrixErrors
    tokens: int | None
    """The number of tokens in its Hessian, if it had one."""


@dataclass(frozen=True)
class LayerReport:
    """One layer's results. Its errors are relative to the signal, and are means over its `matrices`."""

    layer: int | str
    error: float
    rounding_error: float
    compensated_error: float
    least_expert_tokens: int | None
    median_expert_tokens: int | None
    fallbacks: int
    """The number of experts that had too few tokens for GPTQ, and were rounded."""
    seconds: float
    matrices: dict[str, dict[str, Any]]
    """Each unit's `bits`, its `type` in a GGUF, and its three errors."""


class LayerTally:
    """Collects the results of a layer's matrices into a `LayerReport`."""

    def __init__(self) -> None:
        self._units: dict[str, tuple[dict[str, Any], list[MatrixErrors]]] = {}
        """Each unit's precision, and the errors of its matrices."""
        self._expert_tokens: dict[int, int] = {}
        self._fell_back: dict[int, bool] = {}

    def add_matrix(self, target: QuantTarget, errors: MatrixErrors) -> None:
        _, unit_errors = self._units.setdefault(target.unit, (target.precision, []))
        unit_errors.append(errors)

    def add_expert(self, expert: int, tokens: int, *, fell_back: bool) -> None:
        self._expert_tokens[expert] = tokens
        self._fell_back[expert] = fell_back

    def report(self, layer: int | str, seconds: float) -> LayerReport | None:
        """Returns the report, or None if nothing in the layer was quantized."""
        if not self._units:
            return None
        matrices = {unit: precision | _relative_errors(errors) for unit, (precision, errors) in self._units.items()}

        def mean(key: str) -> float:
            return fmean(matrix[key] for matrix in matrices.values())

        expert_tokens = self._expert_tokens.values()
        return LayerReport(
            layer=layer,
            error=mean("error"),
            rounding_error=mean("rounding_error"),
            compensated_error=mean("compensated_error"),
            least_expert_tokens=min(expert_tokens, default=None),
            median_expert_tokens=median_low(expert_tokens) if expert_tokens else None,
            fallbacks=sum(self._fell_back.values()),
            seconds=round(seconds, 2),
            matrices=matrices,
        )


@dataclass(frozen=True)
class QuantizationReport:
    """The results of a whole quantization job."""

    method: str
    source_bytes: int
    output_bytes: int
    """The size of all the safetensors or GGUF files that were written."""
    weight_files: list[str]
    """The names of the GGUF's splits or of the folder's shards, of which there may be only one."""
    adapter_bytes: int
    calibration_tokens: int
    layers: list[LayerReport]
    notes: list[str]


def _relative_errors(matrices: list[MatrixErrors]) -> dict[str, float]:
    """Returns the summed errors of a unit's matrices, as shares of their summed signal."""
    signal, error, rounding, compensated = map(sum, zip(*matrices, strict=True))
    totals = {"error": error, "rounding_error": rounding, "compensated_error": compensated}
    return {key: total / signal if signal else 0.0 for key, total in totals.items()}
