"""The operations of an MoE layer: routing, and running the experts, either fused or in waves.

A wave is a set of experts that run together as one grouped matmul. A layer takes several waves when its experts do not
all fit in memory at once, or when the batch has many tokens.
"""

from collections.abc import Sequence
from functools import cached_property

from tightfit.ops._native import Gate, Router
from tightfit.ops.backend import ExpertChoices, FusedMoe
from tightfit.ops.matmul import matmul_bytes
from tightfit.ops.operands import Activation, Parts, RouterInputs, activation_bytes
from tightfit.ops.rowwise import gate
from tightfit.platform.arena import Region

_CACHED_WAVE_ROWS = 256  # few enough that a wave's activations stay in the CPU's cache


class Routing:
    """The experts that each token goes to. They are chosen only when asked for, since a fused layer routes itself."""

    def __init__(
        self,
        router: Router,
        logits: Activation,
        bias: Activation | None = None,
        *,
        expert_scales: Activation | None = None,
        experts: Activation | None = None,
    ) -> None:
        """Takes `logits` [tokens, experts]. `RouterInputs` describes the rest."""
        self.router_inputs = RouterInputs(router, logits, bias, expert_scales, experts)
        self.top_k = router.top
        self._backend = logits.backend

    @cached_property
    def chosen(self) -> ExpertChoices:
        return self._backend.route(self.router_inputs)

    @cached_property
    def loads(self) -> list[tuple[int, int]]:
        """The pair (expert, its number of tokens) for each expert that has any."""
        return self.chosen.loads()

    def choices(self, expert: int) -> tuple[list[int], list[float]]:
        """Returns the tokens that go to an expert, and the routing weight of each."""
        return self.chosen.choices(expert)

    def ranked(self) -> list[int]:
        """Returns the experts that have tokens, the one with the largest sum of routing weights first."""

        def total_weight(expert: int) -> float:
            _, weights = self.choices(expert)
            return sum(weights)

        return sorted((expert for expert, _ in self.loads), key=lambda expert: -total_weight(expert))


class ExpertBank:
    """Runs all of a layer's experts in one call of the back end, for a batch that fits a single wave."""

    def __init__(self, fused: FusedMoe | None, width: int, projections: int = 2) -> None:
        """Takes the back end's fused layer, if it has one, the experts' intermediate size, and `Gate.projections`."""
        self._fused = fused
        self._gate_up_width = projections * width

    def __call__(self, x: Activation, routing: Routing) -> Activation | None:
        """Returns the layer's output, or None if the back end has no fused layer for these tokens."""
        phases = x.phases
        if not (self._fused and self._fused.supports(phases)):
            return None
        backend = x.backend
        rows = x.tokens * routing.top_k
        expert_outputs = backend.push(rows, x.width, phases)
        gate_up = backend.push(rows, self._gate_up_width, phases)
        scratch = Region(backend.stack_top, backend.stack_limit)
        # `out` overlaps `gate_up`, which is no longer needed by the time that `out` is written.
        backend.stack_top = expert_outputs.end
        out = backend.push(x.tokens, x.width, phases)
        self._fused(routing.router_inputs, x, gate_up, expert_outputs, scratch, out)
        return out


class MoeOp:
    """One layer's experts for a batch, run in waves: `up` and `down` for each wave, and then `total`.

    The waves may come in any order. Each token's outputs are added in order of rank, so the result is the same.
    """

    def __init__(self, x: Activation, routing: Routing, width: int, how: Gate, interleaved: bool) -> None:
        """Takes the experts' intermediate size as `width`, and their activation function as `how`."""
        self._x = x
        self._chosen = routing.chosen
        self._width = width
        self._gate = how
        self._interleaved = interleaved
        self._expert_outputs = x.backend.push(x.tokens * routing.top_k, x.width, x.phases)

    @staticmethod
    def max_wave_rows(tokens: int, top: int) -> int:
        """Returns the most (token, expert) pairs in a wave. That is always enough for any one expert."""
        return min(tokens * top, max(tokens, _CACHED_WAVE_ROWS))

    @classmethod
    def scratch_bytes(cls, tokens: int, top: int, hidden: int, width: int, after: int = 0, projections: int = 2) -> int:
        """Returns the scratch that the layer needs. `after` is the bytes that the caller pushes above its output."""
        expert_outputs = activation_bytes(tokens * top, hidden)
        during_a_wave = matmul_bytes(cls.max_wave_rows(tokens, top), max(hidden, width), projections * width)
        at_the_end = activation_bytes(tokens, hidden) + after
        return expert_outputs + max(during_a_wave, at_the_end)

    def up(self, experts: Sequence[int], rows: int, gate_up: Parts) -> Activation:
        """Runs a wave's gate and up projections, and their activation.

        Returns the input of its down projections: [rows, width], sorted by expert and then by token.
        """
        x = self._x
        gather, self._scatter = self._chosen.wave(experts)
        projected = x.backend.push(rows, self._gate.projections * self._width, x.phases)
        x.backend.matmul(x, gather, gate_up, projected)
        return gate(projected, self._gate, self._interleaved)

    def down(self, inner: Activation, down: Parts) -> None:
        """Runs the wave's down projections on what `up` returned, and pops the wave's activations."""
        inner.backend.matmul(inner, self._scatter, down, self._expert_outputs)
        inner.backend.stack_top = self._expert_outputs.end

    def combine(self) -> Activation:
        """Returns each token's weighted sum of its experts' outputs."""
        x = self._x
        out = x.backend.push(x.tokens, x.width, x.phases)
        x.backend.combine(self._chosen, self._expert_outputs, out)
        return out
