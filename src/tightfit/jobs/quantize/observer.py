"""The observer that collects the inputs of a branch's linears, as forward hooks do in other GPTQ implementations."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tightfit import ops
from tightfit.jobs.quantize.source_matrices import EXPERTS_DOWN, EXPERTS_GATE_UP
from tightfit.kv.paged_cache import BatchKVCache
from tightfit.kv.recurrent_state import BatchStates, Recurrence
from tightfit.layers.interfaces import ForwardContext
from tightfit.memory.layer_needs import BlockNeeds
from tightfit.memory.layer_weights import Attend, LinearOutput, StoredWeights
from tightfit.ops.linalg import Floats, blocks

_HEAD_LINEAR = "head"
_HOST_BLOCK_TOKENS = 128


class ObservedInput(NamedTuple):
    """The input of a linear, or of one expert, for some tokens of a batch."""

    x: ops.Activation
    tokens: NDArray[np.int32]
    """Their numbers among all the calibration tokens, in rising order."""
    rows: Sequence[int] | None = None
    """Their rows in `x`, unless they are all its rows."""
    weights: Sequence[float] | None = None
    """Their routing weights. An expert's error reaches the output times those."""

    def host_blocks(self, columns: int) -> Iterator[tuple[slice, Floats]]:
        """Yields a few of `tokens` at a time, with copies of their first `columns` inputs. Rows must be consecutive."""
        first_row = self.rows[0] if self.rows else 0
        for block in blocks(len(self.tokens), _HOST_BLOCK_TOKENS):
            rows = ops.rows(self.x, slice(first_row + block.start, first_row + block.stop))
            yield block, np.ascontiguousarray(ops.export(rows)[:, :columns])


class InputSink(Protocol):
    """Something that takes a linear's input, such as its Hessian."""

    def add(self, observed: ObservedInput) -> None: ...


InputSinks = Mapping[tuple[str, int | None], InputSink]
"""By a name in the branch's linears, or EXPERTS_GATE_UP or EXPERTS_DOWN, and by expert.

The expert is None for a dense linear. (EXPERTS_GATE_UP, None) takes every token, wherever it is routed.
"""


class InputObserver:
    """A `LayerWeights` for one batch, which hands the inputs of some linears to their sinks.

    The branch runs to its end as in any forward pass. But from the linear `stop_at` on, whose weights have not been
    written yet, no matrix is read or multiplied, and no attention or recurrence is computed. Those operations return
    placeholders. Only elementwise operations still run, on those, so the batch's final hidden states mean nothing.

    Args:
        needs: Those of the branch that is run.
        first_token: The number of the batch's first token among all the calibration tokens.
    """

    def __init__(
        self,
        weights: StoredWeights,
        context: ForwardContext,
        *,
        needs: BlockNeeds,
        sinks: InputSinks,
        first_token: int,
        stop_at: str | None,
    ) -> None:
        self._weights = weights
        self._context = context
        self._needs = needs
        self._sinks = sinks
        self._first_token = first_token
        self._stop_at = stop_at
        self._skipping = False

    def state(self, name: str) -> int:
        return self._weights.state(name)

    def vector(self, name: str) -> ops.Activation:
        return self._weights.vector(name)

    def linear(self, name: str, x: ops.Activation, into: LinearOutput | None = None) -> ops.Activation:
        self._observe(name, x)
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
        self._observe(name, latents)
        if self._skipping:
            return ops.empty(queries, shape.output_width)
        return self._weights.latent(name, shape, queries, latents, attend)

    def experts(self, x: ops.Activation, routing: ops.Routing, gate: ops.Gate) -> ops.Activation:
        """Observes the routed experts' inputs. If the pass stops anywhere, `x` stands in for their output.

        No linear of the branch that is observed takes that output, not even the shared expert's.
        """
        if not self._skipping:
            for expert, _ in self._observed_loads(EXPERTS_GATE_UP, routing):
                rows, routing_weights = routing.choices(expert)
                self._sinks[EXPERTS_GATE_UP, expert].add(ObservedInput(x, self._tokens_of(rows), rows, routing_weights))
        self._observe(EXPERTS_GATE_UP, x)

        def observe_wave(experts: list[int], intermediate: ops.Activation) -> None:
            first = 0  # the rows are sorted by expert, and then by token
            for expert in experts:
                batch_rows, routing_weights = routing.choices(expert)
                rows = range(first, first + len(batch_rows))
                if sink := self._sinks.get((EXPERTS_DOWN, expert)):
                    sink.add(ObservedInput(intermediate, self._tokens_of(batch_rows), rows, routing_weights))
                first = rows.stop

        if self._stop_at is None:
            return self._weights.experts(x, routing, gate, observe_wave)
        if self._stop_at == EXPERTS_DOWN:
            routing.loads = self._observed_loads(EXPERTS_DOWN, routing)  # the other experts need not run
            self._weights.experts(x, routing, gate, observe_wave)
            self._skip_the_rest()
        return x

    def _observe(self, linear: str, x: ops.Activation) -> None:
        if sink := self._sinks.get((linear, None)):
            sink.add(ObservedInput(x, self._tokens_of(range(x.tokens))))
        if linear == self._stop_at:
            self._skip_the_rest()

    def _tokens_of(self, rows: Sequence[int]) -> NDArray[np.int32]:
        return np.array(rows, np.int32) + self._first_token

    def _observed_loads(self, linear: str, routing: ops.Routing) -> list[tuple[int, int]]:
        return [(expert, tokens) for expert, tokens in routing.loads if (linear, expert) in self._sinks]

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
