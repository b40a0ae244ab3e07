"""What quantizing cost, layer by layer."""

from dataclasses import dataclass
from statistics import fmean, median_low
from typing import NamedTuple

from tightfit.jobs.quantize.targets import Target

_ERRORS = ("error", "rounding_error", "compensated_error")


class Errors(NamedTuple):
    """tr(X H X'), for X the weights, their errors, those of plain rounding, and those left by the adapter."""

    signal: float
    error: float
    rounding: float
    compensated: float


class Solved(NamedTuple):
    """A matrix that has been written."""

    target: Target
    errors: Errors
    tokens: int | None
    """Those of its Hessian, if it had one."""


@dataclass(frozen=True)
class LayerReport:
    """Errors are relative to the signal, and are means over the layer's `matrices`."""

    layer: int | str
    error: float
    rounding_error: float
    compensated_error: float
    least_expert_tokens: int | None
    median_expert_tokens: int | None
    fallbacks: int
    """Experts that had too few tokens for GPTQ."""
    seconds: float
    matrices: dict[str, dict[str, float]]
    """For each: its `bits`, and the three errors."""


class LayerTally:
    def __init__(self) -> None:
        self._units: dict[str, tuple[int, list[Errors]]] = {}
        self._experts: dict[int, tuple[int, bool]] = {}

    def add(self, unit: str, bits: int, errors: Errors) -> None:
        self._units.setdefault(unit, (bits, []))[1].append(errors)

    def count(self, expert: int, tokens: int, fell_back: bool) -> None:
        self._experts[expert] = tokens, fell_back

    def report(self, layer: int | str, seconds: float) -> LayerReport | None:
        """None if nothing in the layer was quantized."""
        matrices: dict[str, dict[str, float]] = {}
        for unit, (bits, parts) in self._units.items():
            signal, *errors = map(sum, zip(*parts, strict=True))
            relative = (error / signal if signal else 0.0 for error in errors)
            matrices[unit] = {"bits": bits, **dict(zip(_ERRORS, relative, strict=True))}
        if not matrices:
            return None
        error, rounding, compensated = (fmean(each[name] for each in matrices.values()) for name in _ERRORS)
        tokens = [tokens for tokens, _ in self._experts.values()]
        least, median = (min(tokens), median_low(tokens)) if tokens else (None, None)
        fallbacks = sum(fell_back for _, fell_back in self._experts.values())
        return LayerReport(layer, error, rounding, compensated, least, median, fallbacks, round(seconds, 2), matrices)


@dataclass(frozen=True)
class Report:
    method: str
    source_bytes: int
    output_bytes: int
    """Of every safetensors file that was written."""
    adapter_bytes: int
    calibration_tokens: int
    layers: list[LayerReport]
    notes: list[str]
