"""The handle through which a block uses its weights. A block never holds a matrix, so any matrix can be on disk."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tightfit import ops
from tightfit.memory.expert_cache import ExpertSource
from tightfit.memory.weight_chunks import WeightChunk
from tightfit.memory.weight_map import WeightMap
from tightfit.memory.weight_streamer import WeightStreamer

LinearOutput = NDArray[np.float32] | ops.Activation
Attend = Callable[[ops.Activation], ops.Activation]


class LayerWeights(Protocol):
    """The operations that one block can do with its weights, which go by the names in its `BlockNeeds`."""

    def state(self, name: str) -> int:
        """Returns the index by which the KV cache, or else the recurrent states, know one of the layer's states."""

    def vector(self, name: str) -> ops.Activation:
        """Returns a small tensor, such as a norm's weight, as one row of float32."""

    def linear(self, name: str, x: ops.Activation, into: LinearOutput | None = None) -> ops.Activation:
        """Returns `x @ weight.T`, plus any bias. With `into`, the result is written to that array or view."""

    def grouped_linear(self, name: str, x: ops.Activation, *, groups: int) -> ops.Activation:
        """Multiplies each of `groups` equal runs of columns by its own rows of one `unsplittable` matrix."""

    def latent(
        self, name: str, shape: ops.MlaOp, queries: ops.Activation, latents: ops.Activation, attend: Attend
    ) -> ops.Activation:
        """Runs latent attention with its up-projection absorbed, so that `attend` works on the latents themselves.

        The key half of the weight is folded into the queries before `attend`, and the value half is applied to its
        output. The weight is either one matrix with both halves of each head, or one matrix for each half.
        """

    def experts(self, x: ops.Activation, routing: ops.Routing, gate: ops.Gate) -> ops.Activation:
        """Returns, for each token, the weighted sum of the outputs of the experts that it is routed to."""


class StoredWeights:
    """The `LayerWeights` that a `WeightStore` hands out, backed by its weight streamer and its expert source."""

    def __init__(
        self,
        weight_map: WeightMap,
        index: int,
        *,
        chunks: Mapping[str, Sequence[WeightChunk]],
        vectors: Mapping[str, ops.Activation],
        streamer: WeightStreamer,
        expert_source: ExpertSource,
    ) -> None:
        """`index` is the block's number in `weight_map`. `chunks` has the weight chunks of each of its linears."""
        self._state_indices = weight_map.needs.state_indices(index)
        self._index = index
        self._chunks = chunks
        self._vectors = vectors
        self._streamer = streamer
        self._expert_source = expert_source
        self._stored_experts = weight_map.experts.get(index)
        self._latent_terms = weight_map.latent_terms[index]
        self._output_widths = {
            name: sum(weight.rows for weight in weights) for name, weights in weight_map.linears[index].items()
        }
        self._expert_bank: ops.ExpertBank | None = None

    def forget_experts(self) -> None:
        """Drops what it has remembered of its experts' slots. Call it when they cease or begin to be all resident."""
        self._expert_bank = None

    def state(self, name: str) -> int:
        return self._state_indices[name]

    def vector(self, name: str) -> ops.Activation:
        return self._vectors[name]

    def linear(self, name: str, x: ops.Activation, into: LinearOutput | None = None) -> ops.Activation:
        return ops.linear(x, self._output_widths[name], self._parts(name), into)

    def grouped_linear(self, name: str, x: ops.Activation, *, groups: int) -> ops.Activation:
        slices = (weight_slice for (part,) in self._parts(name) for weight_slice in part)
        out = ops.grouped_linear(x, groups, self._output_widths[name], next(slices))
        next(slices, None)  # frees the slice's space in the ring
        return out

    def latent(
        self, name: str, shape: ops.MlaOp, queries: ops.Activation, latents: ops.Activation, attend: Attend
    ) -> ops.Activation:
        # A streamed slice is valid only until the next is taken, so the value half is taken after attention.
        slices = (weight_slice for (part,) in self._parts(name) for weight_slice in part)
        is_one_matrix = len(self._chunks[name]) == 1
        key_half = next(slices)
        absorbed = shape.absorb_queries(queries, latents, key_half, is_one_matrix)
        for term in self._latent_terms:
            shape.add_key_term(absorbed, queries, slices, lora_rank=term.a.rows, scale=term.scale)
        attended = attend(absorbed)
        value_half = key_half if is_one_matrix else next(slices)
        out = shape.project_values(attended, value_half, is_one_matrix)
        for term in self._latent_terms:
            shape.add_value_term(out, attended, slices, lora_rank=term.a.rows, scale=term.scale)
        next(slices, None)  # frees the last slice's space in the ring
        return out

    def experts(
        self,
        x: ops.Activation,
        routing: ops.Routing,
        gate: ops.Gate,
        watch: Callable[[list[int], ops.Activation], None] | None = None,
    ) -> ops.Activation:
        """Runs the routed experts: in one fused call if that is possible, and otherwise in waves.

        `watch` is called with each wave's experts and the input of their down matrices.
        """
        assert self._stored_experts
        intermediate_size = self._stored_experts.needs.intermediate_size
        interleaved = self._stored_experts.interleaved
        max_rows = ops.MoeOp.max_wave_rows(x.tokens, routing.top_k)
        fits_one_wave = max_rows == x.tokens * routing.top_k
        if fits_one_wave and not watch:
            if self._expert_bank is None:
                fused_moe = self._expert_source.fused_moe(self._index, x.backend, gate, interleaved)
                self._expert_bank = ops.ExpertBank(fused_moe, intermediate_size, projections=gate.projections)
            if out := self._expert_bank(x, routing):
                return out

        moe = ops.MoeOp(x, routing, intermediate_size, gate, interleaved)
        for wave in self._expert_source.waves(self._index, routing.loads, max_rows):
            intermediate = moe.up(wave.experts, wave.rows, wave.gate_up)
            if watch:
                watch(wave.experts, intermediate)
            moe.down(intermediate, wave.down)
        return moe.combine()

    def _parts(self, name: str) -> ops.Parts:
        return self._streamer.linear_parts(self._chunks[name])
