"""The CPU back end's operations that treat each token alone."""

import numpy as np

from tightfit.ops._native import (
    Gate,
    Machine,
    Rows,
)
from tightfit.ops.backend import Backend
from tightfit.ops.operands import Activation


def native_or_none(x: Activation | None) -> Rows | None:
    """Returns an optional activation as the kernels take it."""
    return x.native if x else None


class CpuRowOperations(Backend):
    """The part of `CpuBackend` that has its norms, sums, products, activations and residual streams."""

    machine: Machine

    def copy_rows(self, y: Activation, x: Activation) -> None:
        self.machine.copy(y.native, x.native)

    def multiply(self, y: Activation, x: Activation) -> None:
        self.machine.multiply(y.native, x.native)

    def add(self, y: Activation, x: Activation, scale: float) -> None:
        self.machine.add(y.native, x.native, scale)

    def add_gated(self, y: Activation, x: Activation, gate: Activation) -> None:
        self.machine.add_gated(y.native, x.native, gate.native)

    def scale(self, x: Activation, factor: float) -> None:
        self.machine.scale(x.native, factor)

    def clip(self, x: Activation, limit: float) -> None:
        self.replayable = False
        np.clip(x.array, -limit, limit, out=x.array)

    def soft_cap(self, x: Activation, cap: float) -> None:
        self.machine.soft_cap(x.native, cap)

    def softmax(self, x: Activation) -> None:
        self.machine.softmax(x.native)

    def rms_norm(
        self, x: Activation, weight: Activation | None, eps: float, *, size: int, stride: int, out: Activation
    ) -> None:
        self.machine.rms_norm(x.native, native_or_none(weight), eps, stride, out.native, size)

    def layer_norm(
        self, x: Activation, weight: Activation, bias: Activation | None, eps: float, out: Activation
    ) -> None:
        self.machine.layer_norm(x.native, weight.native, native_or_none(bias), eps, out.native)

    def gate(self, x: Activation, how: Gate, interleaved: bool) -> None:
        self.machine.gate(how, interleaved, x.native)

    def sum_streams(self, x: Activation, weights: Activation | None, scale: float, out: Activation) -> None:
        self.machine.sum_streams(x.native, native_or_none(weights), scale, out.native)

    def dot_streams(self, a: Activation, b: Activation, scale: float, out: Activation) -> None:
        self.machine.dot_streams(a.native, b.native, scale, out.native)

    def add_to_streams(self, y: Activation, x: Activation, weights: Activation, mixing: Activation | None) -> None:
        self.machine.add_to_streams(y.native, x.native, weights.native, native_or_none(mixing))

    def hyper_weights(
        self, x: Activation, base: Activation, scales: Activation, streams: int, iterations: int, eps: float
    ) -> None:
        self.machine.hyper_weights(x.native, base.native, scales.native, streams, iterations, eps)
