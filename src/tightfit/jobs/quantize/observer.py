"""The observer that collects a linear's input for its Hessian, as a forward hook does in other GPTQ implementations."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from tightfit import ops
from tightfit.jobs.quantize.targets import EXPERTS_DOWN, EXPERTS_GATE_UP
from tightfit.kv.paged_cache import BatchKVCache
from tightfit.kv.recurrent_state import BatchStates, Recurrence
from tightfit.layers.interfaces import ForwardContext
from tightfit.memory.layer_needs import BlockNeeds
from tightfit.memory.layer_weights import Attend, LinearOutput, StoredWeights

_HEAD_LINEAR = "head"


class HessianAccumulator(Protocol):
    """A Hessian that tokens can be added to, on the host or on a GPU."""

    def add(self, x: ops.Activation, rows: Sequence[int] | None = None, weights: Sequence[float] | None = None) -> None:
        """Accumulates all the tokens of `x`, or its `rows`, each times its weight."""


class InputObserver:
    """A `LayerWeights` for one batch, which adds the input of one linear to its Hessians and skips the work after it.

    The branch runs to its end as in any forward pass. But from the observed linear on, whose weights have not been
    written yet, no matrix is read or multiplied, and no attention or recurrence is computed. Those operations return
    placeholders. Only elementwise operations still run, on those, so the batch's final hidden states mean nothing.

    Args:
        needs: Those of the branch that is run.
        linear: A name in `needs.linears`, or EXPERTS_GATE_UP or EXPERTS_DOWN.
        hessians: By expert, for the experts to observe. A dense linear has one, under None.
    """

    def __init__(
        self,
        weights: StoredWeights,
        context: ForwardContext,
        *,
        needs: BlockNeeds,
        linear: str,
        hessians: Mapping[int | None, HessianAccumulator],
    ) -> None:
        self._weights = weights
        self._context = context
        self._needs = needs
        self._linear = linear
        self._hessians = hessians
        self._skipping = False

    def state(self, name: str) -> int:
        return self._weights.state(name)

    def vector(self, name: str) -> ops.Activation:
        return self._weights.vector(name)

    def linear(self, name: str, x: ops.Activation, into: LinearOutput | None = None) -> ops.Activation:
        self._observe_dense(name, x)
        if not self._skipping:
            return self._weights.linear(name, x, into)
        if isinstance(into, ops.Activation):
            return into
        if name == _HEAD_LINEAR:
            return x  # the scratch has no space for logits, and nothing looks at their shape
        width = sum(matrix.rows for matrix in self._needs.linears[name])
        return ops.start(x.backend, width, decode=[False] * x.tokens)  # uninitialised, and of the result's shape

    def grouped_linear(self, name: str, x: ops.Activation, *, groups: int) -> ops.Activation:
        """Such a matrix is never quantized, so it is not observed."""
        return self.linear(name, x) if self._skipping else self._weights.grouped_linear(name, x, groups=groups)

    def latent(
        self, name: str, shape: ops.MlaOp, queries: ops.Activation, latents: ops.Activation, attend: Attend
    ) -> ops.Activation:
        self._observe_dense(name, latents)
        if self._skipping:
            return ops.empty(queries, shape.output_width)
        return self._weights.latent(name, shape, queries, latents, attend)

    def experts(self, x: ops.Activation, routing: ops.Routing, gate: ops.Gate) -> ops.Activation:
        """Observes the routed experts' inputs, if those are wanted, and returns `x` as a placeholder.

        No linear of the branch takes the experts' output, not even the shared expert's, so it is never needed.
        """
        if self._linear == EXPERTS_GATE_UP:
            for expert, _ in self._observed_loads(routing):
                tokens, routing_weights = routing.choices(expert)
                self._hessians[expert].add(x, tokens, routing_weights)
            self._skip_the_rest()
        elif self._linear == EXPERTS_DOWN:
            self._observe_experts_down(x, routing, gate)
            self._skip_the_rest()
        return x

    def _observe_dense(self, name: str, x: ops.Activation) -> None:
        if name == self._linear:
            self._hessians[None].add(x)
            self._skip_the_rest()

    def _observe_experts_down(self, x: ops.Activation, routing: ops.Routing, gate: ops.Gate) -> None:
        """Runs only the observed experts, and accumulates the inputs of their down projections."""

        def on_wave(experts: list[int], intermediate: ops.Activation) -> None:
            first = 0  # the rows are sorted by expert, and then by token
            for expert in experts:
                tokens, routing_weights = routing.choices(expert)
                self._hessians[expert].add(intermediate, range(first, first + len(tokens)), routing_weights)
                first += len(tokens)

        routing.loads = self._observed_loads(routing)
        self._weights.experts(x, routing, gate, on_wave)

    def _observed_loads(self, routing: ops.Routing) -> list[tuple[int, int]]:
        return [(expert, tokens) for expert, tokens in routing.loads if expert in self._hessians]

    def _skip_the_rest(self) -> None:
        self._skipping = True
        self._context.kv_cache = _SkippedAttention(*self._context.kv_cache)
        self._context.states = _SkippedRecurrence(pools=(), places=())


class _SkippedAttention(BatchKVCache):
    """A batch's view of the KV cache that returns a placeholder instead of attending."""

    def attend(
        self, state_index: int, qkv: ops.Activation, sinks: ops.Activation | None = None, **options: object
    ) -> ops.Activation:
        return qkv

    def run(self, state_index: int, operation: ops.PagedOp) -> ops.Activation:
        return operation.out


class _SkippedRecurrence(BatchStates):
    """A batch's view of the recurrent states that returns a placeholder instead of running the recurrence."""

    def run_recurrence(self, state_index: int, recurrence: Recurrence) -> ops.Activation:
        return recurrence.out
