"""The handle through which a block uses its weights. A block never holds a matrix, so any of them can be on disk."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tightfit import ops
from tightfit.memory.expert_cache import ExpertSource
from tightfit.memory.weight_chunks import WeightChunk
from tightfit.memory.weight_map import WeightMap
from tightfit.memory.weight_streamer import WeightStreamer

Attend = Callable[[ops.Activation], ops.Activation]


class LayerWeights(Protocol):
    """One block's weights, by the names that its needs gave them."""

    state_index: int

    def vector(self, name: str) -> ops.Activation: ...

    def linear(self, name: str, x: ops.Activation, into: NDArray[np.float32] | None = None) -> ops.Activation:
        """x @ weight.T, plus any bias."""

    def latent(
        self, name: str, shape: ops.MlaOp, queries: ops.Activation, latents: ops.Activation, attend: Attend
    ) -> ops.Activation:
        """Lets `attend` work on latents: the key half of a weight goes into the queries, and the value half after.

        The weight is one matrix that has both halves for each head, or a matrix for each half.
        """

    def experts(self, x: ops.Activation, routing: ops.Routing, gate: ops.Gate) -> ops.Activation:
        """Each token's weighted sum of its experts' outputs."""


class StoredWeights:
    """The `LayerWeights` that a store hands out."""

    def __init__(
        self,
        weight_map: WeightMap,
        index: int,
        pieces: Mapping[str, Sequence[WeightChunk]],
        vectors: Mapping[str, ops.Activation],
        dense: WeightStreamer,
        experts: ExpertSource,
    ) -> None:
        """`index` is its number among the blocks of its stage."""
        self.state_index = weight_map.needs.state_index(index)
        self._index, self._pieces, self._vectors, self._dense, self._experts = index, pieces, vectors, dense, experts
        self._widths = {name: sum(weight.rows for weight in parts) for name, parts in weight_map.linears[index].items()}
        self._stored = weight_map.experts.get(index)
        self._resident: dict[str, ops.Parts] = {}
        self._bank: ops.ExpertBank | None = None

    def keep(self) -> None:
        """Reads the linears now, for good. Each must have a home that is never lent."""
        list(self._dense.parts([piece for pieces in self._pieces.values() for piece in pieces]))
        # Only pieces that have been read come as one part, which is one product.
        self._resident = {name: list(self._dense.parts(pieces)) for name, pieces in self._pieces.items()}

    def vector(self, name: str) -> ops.Activation:
        return self._vectors[name]

    def linear(self, name: str, x: ops.Activation, into: NDArray[np.float32] | None = None) -> ops.Activation:
        return ops.linear(x, self._widths[name], self._parts(name), into)

    def latent(
        self, name: str, shape: ops.MlaOp, queries: ops.Activation, latents: ops.Activation, attend: Attend
    ) -> ops.Activation:
        slices = (slice for (part,) in self._parts(name) for slice in part)
        joined, keys = len(self._pieces[name]) == 1, next(slices)
        mixed = attend(shape.fold(queries, latents, keys, joined))
        out = shape.unfold(mixed, keys if joined else next(slices), joined)
        next(slices, None)  # lets go of the last
        return out

    def experts(
        self,
        x: ops.Activation,
        routing: ops.Routing,
        gate: ops.Gate,
        watch: Callable[[list[int], ops.Activation], None] | None = None,
    ) -> ops.Activation:
        """`watch` is shown each wave's experts, and what their `down` matrices take in."""
        assert self._stored
        shape = self._stored.needs.width, gate, self._stored.interleaved
        most_rows = ops.MoeOp.wave_rows(x.tokens, routing.top_k)
        if most_rows == x.tokens * routing.top_k and not watch:
            if not self._bank:
                fused = self._experts.bank(self._index, x.backend, gate, self._stored.interleaved)
                self._bank = ops.ExpertBank(fused, self._stored.needs.width)
            if out := self._bank(x, routing):
                return out
        mixture = ops.MoeOp(x, routing, *shape)
        for wave in self._experts.waves(self._index, routing.loads, most_rows):
            inner = mixture.up(wave.experts, wave.rows, wave.gate_up)
            if watch:
                watch(wave.experts, inner)
            mixture.down(inner, wave.down)
        return mixture.total()

    def _parts(self, name: str) -> ops.Parts:
        return self._resident.get(name) or self._dense.parts(self._pieces[name])
