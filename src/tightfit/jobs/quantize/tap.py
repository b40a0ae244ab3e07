"""Weights that show what one of them takes in."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from tightfit import ops
from tightfit.jobs.quantize.passes import Seen
from tightfit.jobs.quantize.targets import DOWN, GATE_UP
from tightfit.memory.layer_weights import Attend, StoredWeights
from tightfit.ops.linalg import Floats


class Sums(Protocol):
    """A Hessian, on the host or on a card."""

    def add(
        self, x: ops.Activation, rows: Sequence[int] | None = None, weights: Sequence[float] | None = None
    ) -> None: ...


class Tap:
    """`LayerWeights` that add the input of `linear` to its Hessians, by expert, and then end the batch."""

    def __init__(self, linear: str, hessians: Mapping[int | None, Sums], weights: StoredWeights) -> None:
        self._linear, self._hessians, self._weights = linear, hessians, weights
        self.state_index = weights.state_index

    def vector(self, name: str) -> ops.Activation:
        return self._weights.vector(name)

    def linear(self, name: str, x: ops.Activation, into: Floats | None = None) -> ops.Activation:
        self._see(name, x)
        return self._weights.linear(name, x, into)

    def latent(
        self, name: str, shape: ops.MlaOp, queries: ops.Activation, latents: ops.Activation, attend: Attend
    ) -> ops.Activation:
        self._see(name, latents)
        return self._weights.latent(name, shape, queries, latents, attend)

    def experts(self, x: ops.Activation, routing: ops.Routing, gate: ops.Gate) -> ops.Activation:
        if self._linear not in (GATE_UP, DOWN):
            return x  # what is wanted is in the shared expert, whose input does not depend on these

        def watch(experts: list[int], inner: ops.Activation) -> None:
            first = 0
            for expert in experts:
                tokens, weights = routing.choices(expert)
                self._hessians[expert].add(inner, range(first, first + len(tokens)), weights)
                first += len(tokens)

        routing.loads = [load for load in routing.loads if load[0] in self._hessians]
        if self._linear == DOWN:
            self._weights.experts(x, routing, gate, watch)
        else:
            for expert, _ in routing.loads:
                self._hessians[expert].add(x, *routing.choices(expert))
        raise Seen

    def _see(self, name: str, x: ops.Activation) -> None:
        if name == self._linear:
            self._hessians[None].add(x)
            raise Seen
