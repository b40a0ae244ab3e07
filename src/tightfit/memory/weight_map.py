"""The weight map: a model's needs, matched to the tensors of a checkpoint and measured for the planner."""

from collections.abc import Iterator
from copy import copy
from typing import NamedTuple

from tightfit import ops
from tightfit.errors import CheckpointError
from tightfit.formats import lora
from tightfit.formats.resolver import VectorDecoder, WeightResolver
from tightfit.formats.unused_tensors import refuse_unused
from tightfit.formats.weight import Weight, WeightTable
from tightfit.kv.cache_shape import attention_thread_bytes
from tightfit.memory import latent_adapters, weight_chunks
from tightfit.memory.expert_layouts import StoredExperts, find_weight
from tightfit.memory.layer_needs import BlockNeeds, Linear, MatrixSpec, ModelNeeds
from tightfit.memory.row_reader import INTEGER_TYPES
from tightfit.memory.slot_layout import SizeClass, SlotLayout


class StoredVector(NamedTuple):
    """A small tensor in a checkpoint, and the function to apply to it when it is loaded."""

    weight: Weight
    decode: VectorDecoder


class WeightMap:
    """Where each weight of a model, or of a range of its layers, is stored, and how large the weights are.

    Building one reads no weight, but it checks every tensor. Blocks are numbered through the layers, and then the head.
    The dense weights are the matrices that every token uses, which leaves out the experts and the embedding.
    """

    def __init__(self, needs: ModelNeeds, formats: WeightResolver, *, is_part: bool = False) -> None:
        """`is_part` says that the checkpoint has other layers too, though `needs` has an embedding and a head."""
        self.needs = needs
        self.formats = formats
        self.embedding = self._find_embedding(needs.embedding) if needs.embedding else None
        self.tables = {name: self._find_table(matrix) for name, matrix in needs.tables.items()}
        """The parts of each of the embedding's other tables."""
        self.latent_terms = [latent_adapters.find_terms(formats, block) for block in needs.blocks]
        """For each block, the LoRA terms of an up-projection that is stored in halves."""
        self.linears = [self._find_linears(*pair) for pair in zip(needs.blocks, self.latent_terms, strict=True)]
        """For each block, the weights of each linear by name. An optional linear that is not stored is left out."""
        self.vectors = [self._find_vectors(block) for block in needs.blocks]
        self.head: Weight | None = None
        """The head's matrix, for reading single rows of it."""
        if needs.head and needs.head_rows:
            head_weights = self._find_linear((needs.head_rows,))
            self.head = head_weights[0] if head_weights else None
        self.experts = {
            index: StoredExperts(layer.experts, formats) for index, layer in enumerate(needs.layers) if layer.experts
        }
        """By block, for the MoE layers only."""
        self._measure()

        is_whole_model = needs.embedding and needs.head and not is_part
        if is_whole_model:
            self._check_adapters()
            self._check_tensors()

    def for_layers(self, layers: range) -> "WeightMap":
        """Returns the map of a range of layers, from this map of the whole model. It looks up nothing again."""
        is_first = layers.start == 0
        is_last = layers.stop == len(self.needs.layers)
        blocks = slice(layers.start, None if is_last else layers.stop)  # the last range has the head's block too

        part = copy(self)
        part.needs = ModelNeeds(
            hidden_size=self.needs.hidden_size,
            embedding=self.needs.embedding if is_first else None,
            layers=self.needs.layers[blocks],
            head=self.needs.head if is_last else None,
            head_rows=self.needs.head_rows if is_last else None,
            carried_width=self.needs.carried_width,
            tables=self.needs.tables if is_first else {},
        )
        part.embedding = self.embedding if is_first else None
        part.tables = self.tables if is_first else {}
        part.head = self.head if is_last else None
        part.latent_terms = self.latent_terms[blocks]
        part.linears = self.linears[blocks]
        part.vectors = self.vectors[blocks]
        part.experts = {index - layers.start: experts for index, experts in self.experts.items() if index in layers}
        part._measure()
        return part

    def stored_weights(self, parts: Linear) -> Linear:
        """Returns the matrices that the checkpoint stores for a linear: each one itself, or else its fallback.

        A required matrix that is missing stays in the result, so that looking it up reports it.
        """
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
        """Yields the matrices that every token uses, in the order of their use."""
        for block in self.linears:
            for weights in block.values():
                yield from weights

    def all_vectors(self) -> list[Weight]:
        return [vector.weight for block in self.vectors for vector in block.values()]

    def table_parts(self) -> list[Weight]:
        """Returns the weights that make up the embedding's other tables."""
        return [part for parts in self.tables.values() for part in parts]

    def first_expert_keys(self) -> dict[int, int]:
        """Returns the key of each MoE layer's first expert. An expert's key is its number among those of all layers."""
        first_keys = {}
        key = 0
        for layer, experts in self.experts.items():
            first_keys[layer] = key
            key += experts.count
        return first_keys

    def first_fitting_slots(self, slots: SlotLayout) -> dict[int, int]:
        """Returns, for each MoE layer, the first of these slots that is large enough for its experts."""
        return {layer: slots.first_fitting(slot_bytes) for layer, slot_bytes in self.slot_bytes.items()}

    def scratch_bytes(self, tokens: int) -> int:
        """Returns the size of a batch's activations: the hidden states, and those of the largest residual branch."""
        largest_branch_bytes = max(branch(tokens) for block in self.needs.blocks for branch in block.scratch)
        term_bytes = [
            latent_adapters.scratch_bytes(block, term, tokens)
            for block, terms in zip(self.needs.blocks, self.latent_terms, strict=True)
            for term in terms
        ]
        return ops.activation_bytes(tokens, self.needs.state_width) + largest_branch_bytes + max(term_bytes, default=0)

    def _measure(self) -> None:
        """Computes the counts and sizes that the planner works from."""
        self.has_head = bool(self.needs.head and self.linears[-1])
        last_block_data = (weight.tables["data"] for weights in self.linears[-1].values() for weight in weights)
        self.tied = self.embedding is not None and self.embedding.tables["data"] in last_block_data
        """Whether the head is the embedding table."""

        self.expert_count = sum(experts.count for experts in self.experts.values())
        self.experts_per_token = sum(experts.needs.top_k for experts in self.experts.values())
        self.sparsity = max(1, self.expert_count // max(1, self.experts_per_token))
        """How many experts there are for each one that a token uses. It is 1 for a dense model."""
        kinds = [kind for experts in self.experts.values() for kind in experts.kinds]
        self.expert_bytes = sum(weight.size * count for weights, count in kinds for weight in weights)
        self.slot_bytes = {
            layer: max(weight_chunks.max_footprint_bytes(weights) for weights, _ in experts.kinds)
            for layer, experts in self.experts.items()
        }
        """By MoE layer: the size of a slot that holds any one of its experts."""
        self.all_slots = SlotLayout.of(
            SizeClass(self.slot_bytes[layer], slots=experts.count) for layer, experts in self.experts.items()
        )
        """A slot for each expert."""

        dense = list(self.dense_weights())
        self.dense_bytes = sum(weight.size for weight in dense)
        self.largest_matrix_bytes = max(weight.size for weight in dense)
        """Of the dense weights."""

        streamable = dense + self._representative_expert_weights()
        self.largest_row_bytes = max(weight_chunks.row_bytes(weight) for weight in streamable)
        self.largest_unsplittable_bytes = max(
            (weight_chunks.max_footprint_bytes([weight]) for weight in streamable if weight.unsplittable), default=0
        )
        self.chunk_slack_bytes = max(weight_chunks.chunk_slack_bytes(weight) for weight in streamable)

        matrices = streamable + [weight for weight in self._weights_read_by_row() if weight.type not in INTEGER_TYPES]
        self.repack_bytes = max(weight_chunks.repack_scratch_bytes(weight) for weight in matrices)
        self.types = {weight.type for weight in matrices}
        adapter_bytes = max((ops.adapter_bytes(weight.columns) for weight in matrices if weight.adapters), default=0)
        attention_bytes = max((attention_thread_bytes(heads) for heads in self.needs.heads), default=0)
        self.thread_bytes = adapter_bytes + attention_bytes
        """What each compute thread takes outside the arena."""

    def _representative_expert_weights(self) -> list[Weight]:
        """Returns the weights of one expert of each kind in each layer."""
        return [weight for experts in self.experts.values() for weights, _ in experts.kinds for weight in weights]

    def _weights_read_by_row(self) -> list[Weight]:
        return [weight for weight in (self.embedding, self.head) if weight] + self.table_parts()

    def _check_tensors(self) -> None:
        """Refuses a checkpoint that has a tensor which would go unused."""
        weights = [
            *self.dense_weights(),
            *self.all_vectors(),
            *self._weights_read_by_row(),
            *self._representative_expert_weights(),
        ]
        repeated = [prefix for experts in self.experts.values() for prefix in experts.repeated_prefixes()]
        unused = [self.formats.stored_name(prefix) for layer in self.needs.layers for prefix in layer.unused]
        refuse_unused(
            self.formats,
            layers=len(self.needs.layers),
            used={table.name for weight in weights for table in weight.tables.values()},
            skipped=repeated + unused,
        )

    def _check_adapters(self) -> None:
        """Refuses an adapter that has a module which would go unused."""
        for adapter in self.formats.checkpoint.adapters:
            if unused := adapter.pairs.keys() - {matrix.module for matrix in self._adaptable_matrices()}:
                raise lora.unknown_tensor_error(adapter, min(unused))

    def _adaptable_matrices(self) -> Iterator[MatrixSpec]:
        for block in self.needs.blocks:
            for linear in block.linears.values():
                yield from linear
        for experts in self.experts.values():
            for expert in range(experts.count):
                yield from experts.matrices(expert)
        if self.needs.head_rows:
            yield self.needs.head_rows

    def _find_linears(self, block: BlockNeeds, terms: list[latent_adapters.LatentTerm]) -> dict[str, list[Weight]]:
        vector_names = {self.formats.stored_name(vector.tensor) for vector in block.vectors.values()}
        found = {
            name: [_without_tables(weight, vector_names) for weight in self._find_linear(linear)]
            for name, linear in block.linears.items()
        }
        for name, linear in block.linears.items():
            if terms and latent_adapters.is_halved(self.formats, linear[0]):
                found[name] = latent_adapters.in_order_of_use(found[name], terms)
        return {name: weights for name, weights in found.items() if weights}

    def _find_linear(self, linear: Linear) -> list[Weight]:
        """Returns the stored weights of a linear. A stack of matrices becomes one weight with the rows of them all."""
        weights = []
        for wanted in linear:
            for matrix in self.stored_weights((wanted,)):
                adapted_as = None if latent_adapters.is_halved(self.formats, wanted) else wanted.module
                weight = find_weight(self.formats, matrix, adapted_as=adapted_as)
                if matrix.stack:
                    _check_stackable(weight)
                    weight = weight.slice_stack(0, matrix.stack)
                weights.append(weight)
        return weights

    def _find_vectors(self, block: BlockNeeds) -> dict[str, StoredVector]:
        vectors = {}
        for name, spec in block.vectors.items():
            weight = self.formats.vector(spec.tensor, spec.shape, may_be_padded=spec.may_be_padded)
            vectors[name] = StoredVector(weight, self.formats.vector_decoder(spec.tensor, plus_one=spec.plus_one))
        return vectors

    def _find_embedding(self, matrix: MatrixSpec) -> Weight:
        (weight,) = self._find_table(matrix)
        return weight

    def _find_table(self, matrix: MatrixSpec) -> list[Weight]:
        """Returns the parts of a matrix that is read by the row."""
        if matrix.integers:
            return [self._find_integers(matrix)]
        parts = self._find_linear((matrix,))
        for weight in parts:
            if weight.unsplittable:
                raise CheckpointError(
                    f"{weight.tables['data'].name} is stored by input, which an embedding cannot be, because its rows "
                    "are read one at a time. Use a checkpoint whose embedding is not quantized in this format."
                )
        return parts

    def _find_integers(self, matrix: MatrixSpec) -> Weight:
        name, dtype, shape, extent = self.formats.checkpoint.tensors[self.formats.stored_name(matrix.module)]
        expected = (matrix.columns,) if matrix.rows == 1 else (matrix.rows, matrix.columns)
        if dtype not in INTEGER_TYPES or shape != expected:
            raise CheckpointError(
                f"{name} is {dtype} of the shape {list(shape)}, "
                f"but the config implies {' or '.join(INTEGER_TYPES)} of the shape {list(expected)}."
            )
        return Weight(matrix.rows, matrix.columns, {"data": WeightTable(name, dtype, extent)})


def _without_tables(weight: Weight, names: set[str]) -> Weight:
    """Drops the tensors that a block uses itself. DeepSeek-V4's `gate.bias` is not the bias of the matrix `gate`."""
    return weight._replace(tables={role: table for role, table in weight.tables.items() if table.name not in names})


def _check_stackable(weight: Weight) -> None:
    """Refuses a stack whose matrices cannot be used as one, because they are packed or their rows share scales."""
    if weight.needs_unpacking or any(table.span > 1 for table in weight.tables.values()):
        raise CheckpointError(
            f"{weight.tables['data'].name} is a stack in a format that is not supported there. "
            "Use a checkpoint that stores it as floats, or with scales for each row."
        )
