"""Choosing experts, and running them."""

from collections.abc import Sequence
from functools import cached_property

from tightfit.ops import _native
from tightfit.ops.backend import Activation, ExpertChoices, FusedMoe, Parts, activation_bytes
from tightfit.ops.matmul import matmul_bytes
from tightfit.ops.rowwise import gate
from tightfit.platform.arena import Region


class Routing:
    """The experts that each token goes to, by its `logits` [tokens, experts]. `bias` counts for the choice only."""

    def __init__(self, router: _native.Router, logits: Activation, bias: Activation | None = None) -> None:
        self.routed, self.top_k, self._backend = (router, logits, bias), router.top, logits.backend

    @cached_property
    def chosen(self) -> ExpertChoices:
        return self._backend.route(*self.routed)

    @cached_property
    def loads(self) -> list[tuple[int, int]]:
        """(expert, its number of tokens), for each expert that has any."""
        return self.chosen.loads()

    def choices(self, expert: int) -> tuple[list[int], list[float]]:
        """An expert's tokens, and the weight of each."""
        return self.chosen.choices(expert)

    def ranked(self) -> list[int]:
        """The experts that have tokens, by their weights' sum."""
        return sorted((expert for expert, _ in self.loads), key=lambda expert: -sum(self.choices(expert)[1]))


class ExpertBank:
    """Runs all of a layer's experts in one call of the back end, for a batch of a single wave."""

    def __init__(self, fused: FusedMoe | None, width: int) -> None:
        self._fused, self._width = fused, width

    def __call__(self, x: Activation, routing: Routing) -> Activation | None:
        """None if the back end has no such call for these tokens."""
        backend, rows, phases = x.backend, x.tokens * routing.top_k, x.phases
        if not (self._fused and self._fused.suits(phases)):
            return None
        choices, both = backend.new(rows, x.width, phases), backend.new(rows, 2 * self._width, phases)
        scratch, backend.top = Region(backend.top, backend.limit), choices.end
        out = backend.new(x.tokens, x.width, phases)  # over `both`, which is dead by the time that it is written
        self._fused(routing.routed, x, both, choices, scratch, out)
        return out


class MoeOp:
    """One layer's experts at work. They run in waves, in any order, and are added up in order of rank."""

    def __init__(self, x: Activation, routing: Routing, width: int, how: _native.Gate, interleaved: bool) -> None:
        self._x, self._routing, self._width, self._how, self._interleaved = x, routing.chosen, width, how, interleaved
        self._choices = x.backend.new(x.tokens * routing.top_k, x.width, x.phases)

    @staticmethod
    def wave_rows(tokens: int, top: int) -> int:
        """The most (token, expert) pairs in a wave: room for any one expert, and few enough to stay in the cache."""
        return min(tokens * top, max(tokens, 256))

    @classmethod
    def scratch_bytes(cls, tokens: int, top: int, hidden: int, width: int, after: int = 0) -> int:
        """`after` is what the caller pushes on top of the total."""
        wave = matmul_bytes(cls.wave_rows(tokens, top), max(hidden, width), 2 * width)
        return activation_bytes(tokens * top, hidden) + max(wave, activation_bytes(tokens, hidden) + after)

    def up(self, experts: Sequence[int], rows: int, gate_up: Parts) -> Activation:
        """A wave's first half. Returns the input of its `down` matrices: [rows, width], by expert and then token."""
        inward, self._outward = self._routing.wave(experts)
        both = self._x.backend.new(rows, 2 * self._width, self._x.phases)
        both.backend.matmul(self._x, inward, gate_up, both)
        return gate(both, self._how, self._interleaved)

    def down(self, inner: Activation, down: Parts) -> None:
        inner.backend.matmul(inner, self._outward, down, self._choices)
        inner.backend.top = self._choices.end

    def total(self) -> Activation:
        x = self._x
        out = x.backend.new(x.tokens, x.width, x.phases)
        x.backend.combine(self._routing, self._choices, out)
        return out
