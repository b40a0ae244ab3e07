"""A model's needs, matched to a checkpoint's tensors and measured. Building one checks every tensor."""

from collections.abc import Iterator
from copy import copy
from typing import NamedTuple

from tightfit import ops
from tightfit.errors import CheckpointError
from tightfit.formats import lora
from tightfit.formats.resolver import WeightResolver
from tightfit.formats.unused_tensors import refuse_unused
from tightfit.formats.weight import Weight
from tightfit.kv.cache_shape import attention_bytes
from tightfit.memory import weight_chunks
from tightfit.memory.expert_layouts import StoredExperts, find
from tightfit.memory.needs import Linear, MatrixSpec, ModelNeeds


class StoredVector(NamedTuple):
    weight: Weight
    addend: float


class WeightMap:
    """Blocks are numbered through the layers, then the head."""

    def __init__(self, needs: ModelNeeds, formats: WeightResolver) -> None:
        self.needs, self.formats = needs, formats
        self.embedding = self._embedding(needs.embedding) if needs.embedding else None
        self.linears = [
            {name: found for name, parts in block.linears.items() if (found := self._linear(parts))}
            for block in needs.blocks
        ]
        self.vectors = [
            {
                name: StoredVector(formats.vector(tensor, shape), plus_one and not formats.has_added_ones)
                for name, (tensor, shape, plus_one) in block.vectors.items()
            }
            for block in needs.blocks
        ]
        self.head = next(iter(self._linear((needs.head_rows,))), None) if needs.head and needs.head_rows else None
        self.experts = {
            n: StoredExperts(block.experts, formats) for n, block in enumerate(needs.layers) if block.experts
        }
        self._measure()
        if needs.embedding and needs.head:  # so it is of the whole model
            self._check_adapters()
            self._check_tensors()

    def for_layers(self, layers: range) -> "WeightMap":
        """Of the whole model's catalog, that of some layers. It looks nothing up again."""
        other, whole = copy(self), self.needs
        first, last = layers.start == 0, layers.stop == len(whole.layers)
        blocks = slice(layers.start, None if last else layers.stop)
        ends = (whole.head, whole.head_rows) if last else (None, None)
        other.needs = ModelNeeds(whole.width, whole.embedding if first else None, whole.layers[blocks], *ends)
        other.embedding, other.head = self.embedding if first else None, self.head if last else None
        other.linears, other.vectors = self.linears[blocks], self.vectors[blocks]
        other.experts = {n - layers.start: each for n, each in self.experts.items() if n in layers}
        other._measure()
        return other

    def _measure(self) -> None:
        needs = self.needs
        self.has_head = bool(needs.head and self.linears[-1])
        last = (weight.tables["data"] for weights in self.linears[-1].values() for weight in weights)
        self.tied = self.embedding is not None and self.embedding.tables["data"] in last
        self.expert_count = sum(experts.count for experts in self.experts.values())
        self.experts_per_token = sum(experts.needs.top_k for experts in self.experts.values())
        self.sparsity = max(1, self.expert_count // max(1, self.experts_per_token))

        kinds = [kind for experts in self.experts.values() for kind in experts.kinds]
        self.expert_bytes = sum(weight.size * count for weights, count in kinds for weight in weights)
        self.slot_bytes = max((weight_chunks.room_anywhere(weights) for weights, _ in kinds), default=0)
        self.dense_bytes = sum(weight.size for weight in self.dense_weights())
        self.largest_matrix = max(weight.size for weight in self.dense_weights())

        every = [*self.dense_weights(), *(weight for weights, _ in kinds for weight in weights)]
        self.largest_row = max(map(weight_chunks.row_bytes, every))
        self.largest_whole = max((weight_chunks.room_anywhere([weight]) for weight in every if weight.whole), default=0)
        self.slack = max(map(weight_chunks.slack, every))
        every += [weight for weight in (self.embedding, self.head) if weight]
        self.workshop_bytes = max(map(weight_chunks.workshop_bytes, every))
        self.types = {weight.type for weight in every}
        adapting = max((ops.adapter_bytes(weight.columns) for weight in every if weight.adapters), default=0)
        self.thread_bytes = adapting + max(map(attention_bytes, needs.heads), default=0)
        """What each thread takes outside the arena."""

    def _check_tensors(self) -> None:
        """Refuses a checkpoint with a tensor that would go unused."""
        weights = [*self.dense_weights(), *self.all_vectors(), *filter(None, (self.embedding, self.head))]
        weights += [weight for experts in self.experts.values() for kind, _ in experts.kinds for weight in kind]
        refuse_unused(
            self.formats,
            layers=len(self.needs.layers),
            used={table.name for weight in weights for table in weight.tables.values()},
            skipped=[prefix for experts in self.experts.values() for prefix in experts.repeated_prefixes()],
        )

    def _check_adapters(self) -> None:
        """Refuses an adapter with a module that would go unused."""
        for adapter in self.formats.checkpoint.adapters:
            linears = [parts for block in self.needs.blocks for parts in block.linears.values()]
            linears += (each.matrices(expert) for each in self.experts.values() for expert in range(each.count))
            linears += [(self.needs.head_rows,)] if self.needs.head_rows else []
            if unused := adapter.pairs.keys() - {matrix.module for parts in linears for matrix in parts}:
                raise lora.stranger(adapter, min(unused))

    def stored_weights(self, parts: Linear) -> Linear:
        """The matrices that the checkpoint has for these. One that is missing and needed stays, to be reported."""
        found: list[MatrixSpec] = []
        for matrix in parts:
            if self.formats.has(matrix.module):
                found.append(matrix)
            elif any(self.formats.has(other.module) for other in matrix.fallback):
                found += matrix.fallback
            elif not matrix.optional:
                found.append(matrix)
        return tuple(found)

    def dense_weights(self) -> Iterator[Weight]:
        """The matrices that every token uses."""
        return (weight for block in self.linears for weights in block.values() for weight in weights)

    def all_vectors(self) -> list[Weight]:
        return [vector.weight for block in self.vectors for vector in block.values()]

    def scratch_bytes(self, tokens: int) -> int:
        """Activations for a batch: the hidden states, and the hungriest branch."""
        branches = (branch for block in self.needs.blocks for branch in block.scratch)
        return ops.activation_bytes(tokens, self.needs.width) + max(branch(tokens) for branch in branches)

    def _linear(self, parts: Linear) -> list[Weight]:
        weights = []
        for name, matrix in ((asked.module, found) for asked in parts for found in self.stored_weights((asked,))):
            weight = find(self.formats, matrix, name)
            if matrix.stack and (weight.packed or any(table.span > 1 for table in weight.tables.values())):
                raise CheckpointError(
                    f"{weight.tables['data'].name} is a stack in a format that is not supported there."
                )
            weights.append(weight.in_stack(0, matrix.stack) if matrix.stack else weight)
        return weights

    def _embedding(self, matrix: MatrixSpec) -> Weight:
        (weight,) = self._linear((matrix,))
        if weight.whole:
            raise CheckpointError(f"{weight.tables['data'].name} is stored by input, which an embedding cannot be.")
        return weight
