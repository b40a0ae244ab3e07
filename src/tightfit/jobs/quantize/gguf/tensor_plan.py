"""Lists the tensors of a GGUF file, and says for each weight of the source where it goes and who brings it there."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tightfit.errors import CheckpointError
from tightfit.formats.weight import Weight
from tightfit.jobs.quantize.gguf import stored_types
from tightfit.jobs.quantize.gguf.architectures import Architecture
from tightfit.jobs.quantize.gguf.row_orders import RowOrders, Rows
from tightfit.jobs.quantize.gguf.source_settings import SourceSettings
from tightfit.jobs.quantize.gguf.tensor_naming import TensorNames, short_name
from tightfit.jobs.quantize.gguf.transfers import RowPlacement, WeightTransfer
from tightfit.jobs.quantize.gguf.vector_forms import RESIDUAL_NORM, RESIDUAL_QUERY, vector_shape, vector_values
from tightfit.jobs.quantize.source_matrices import EXPERTS_DOWN, EXPERTS_GATE_UP, SourceMatrix, without_bias
from tightfit.memory.expert_layouts import StoredExperts
from tightfit.memory.layer_needs import MatrixSpec
from tightfit.memory.weight_map import WeightMap
from tightfit.ops.linalg import Floats, blocks

EMBEDDING = "token_embd.weight"

_KV_B_WEIGHTS_AT_ONCE = 1 << 19


class PlannedTensor(NamedTuple):
    """A tensor of the file, before the units have their types."""

    shape: tuple[int, ...]
    dtype: str
    """Its type, unless it takes that of its `unit` or of the tensor that it is `like`."""
    unit: str | None = None
    like: str | None = None


class TensorPlan:
    """The tensors of one model. The solver fills those that have a unit, and `transfers` fill the others."""

    def __init__(
        self, weight_map: WeightMap, mtp_head: WeightMap | None, source: SourceSettings, architecture: Architecture
    ) -> None:
        self._source = source
        self._architecture = architecture
        self._names = TensorNames(architecture, source.layers)
        self.orders = RowOrders(source, architecture)
        self.tensors: dict[str, PlannedTensor] = {}
        self.transfers: list[WeightTransfer] = []
        self._solved: dict[tuple[str, str], tuple[RowPlacement, ...]] = {}
        """The placements of the solver's matrices, by unit and the last part of the module's name."""

        self._add_embeddings(weight_map)
        for layer in range(len(source.layers)):
            self._add_block(weight_map, layer, layer=layer)
        self._add_vectors(weight_map, block=-1)
        if not weight_map.tied:
            self._add_linears(weight_map, block=-1)
        if mtp_head:
            self._add_block(mtp_head, 0, layer=len(source.layers))
            self._add_vectors(mtp_head, block=-1)

    def placements(self, matrix: SourceMatrix) -> tuple[RowPlacement, ...]:
        """Returns where the rows of one of the solver's matrices go. It is empty for any other matrix."""
        return self._solved.get(_solver_key(matrix.unit, matrix.spec), ())

    def _add_block(self, weight_map: WeightMap, block: int, *, layer: int) -> None:
        self._add_vectors(weight_map, block)
        self._add_linears(weight_map, block)
        if block in weight_map.experts:
            self._add_experts(weight_map.experts[block], layer)

    def _add_embeddings(self, weight_map: WeightMap) -> None:
        assert weight_map.needs.embedding and weight_map.embedding
        (spec,) = weight_map.stored_weights((weight_map.needs.embedding,))
        placements = (_whole(EMBEDDING, spec.rows),)
        self._add_matrix(spec, [weight_map.embedding], placements, unit=spec.module)

        for key, table in weight_map.needs.tables.items():
            parts = weight_map.tables[key]
            if table.integers and table.rows == 1:  # a hash's constants, which are metadata
                continue
            name = self._names.of_matrix(table.module)
            rows = table.rows
            if table.module == "model.embed_tokens_per_layer":  # which may have rows that no token uses
                rows = self._source.decoder.vocab_size
            copied = "I32" if table.integers else stored_types.copied_type(parts)
            unit = None if copied else table.module  # it has a type of its own, though it is only rounded
            self.tensors[name] = PlannedTensor((rows, table.columns), copied or stored_types.ROUNDED, unit=unit)
            first_row = 0
            for part in parts:
                placement = _whole(name, min(part.rows, rows - first_row))
                self.transfers.append(WeightTransfer(part, (placement,), first_row, is_copy=copied is not None))
                first_row += part.rows

    def _add_linears(self, weight_map: WeightMap, block: int) -> None:
        for linear, weights in weight_map.linears[block].items():
            specs = weight_map.stored_weights(weight_map.needs.blocks[block].linears[linear])
            for spec, weight in zip(specs, weights, strict=True):
                if spec.module.endswith(".kv_b_proj"):
                    self._add_kv_b(spec, weight)
                elif spec.stack:  # a half of kv_b
                    name = self._names.of_matrix(spec.module)
                    self._add_half_of_kv_b(name, (spec.stack, spec.rows, spec.columns), weight)
                else:
                    pieces = self.orders.pieces(spec.module, spec.rows)
                    placements = tuple(RowPlacement(self._names.of_matrix(module), *rows) for module, *rows in pieces)
                    self._add_matrix(spec, [weight], placements, unit=spec.module)
                    self._add_biases([weight], placements)

    def _add_experts(self, experts: StoredExperts, layer: int) -> None:
        specs = experts.matrices(0)
        for index, (spec, parts) in enumerate(zip(specs, _expert_parts(experts), strict=True)):
            placements = tuple(
                RowPlacement(f"blk.{layer}.ffn_{part}_exps.weight", rows, range(len(rows)))
                for part, rows in parts.items()
            )
            unit = f"{experts.needs.module}.{EXPERTS_DOWN if spec is specs[-1] else EXPERTS_GATE_UP}"
            weights = _ExpertWeights(experts, index)
            self._add_matrix(spec, weights, placements, unit=unit)
            self._add_biases(weights, placements)

    def _add_matrix(
        self, spec: MatrixSpec, weights: "_Weights", placements: tuple[RowPlacement, ...], *, unit: str
    ) -> None:
        """Adds one matrix, or the same matrix of every expert."""
        is_stack = isinstance(weights, _ExpertWeights)
        kinds = _kinds(weights)
        name = placements[0].tensor
        copied = stored_types.copied_type(kinds)
        if copied and self.orders.column_order(spec.module, spec.columns) is not None:
            raise stored_types.too_small_error(kinds[0])
        kept = copied or stored_types.kept_type(name, spec, kinds[0], self._architecture.name)
        is_solved = not kept and not self._is_in_mtp_head(name)

        for placement in placements:
            rows = _row_count(placement.rows)
            if placement.tensor in self.tensors:  # several matrices are joined in it
                rows = max(rows, self.tensors[placement.tensor].shape[0])
            shape = (len(weights), rows, spec.columns) if is_stack else (rows, spec.columns)
            like = None if kept or is_solved else self._in_last_layer(placement.tensor)
            dtype = kept or stored_types.ROUNDED
            self.tensors[placement.tensor] = PlannedTensor(shape, dtype, unit if is_solved else None, like)
        if is_solved:
            self._solved[_solver_key(unit, spec)] = placements
            return
        for number, weight in enumerate(weights):
            first_row = number * len(placements[0].rows)
            self.transfers.append(
                WeightTransfer(without_bias(weight), placements, first_row, is_copy=copied is not None)
            )

    def _add_biases(self, weights: "_Weights", matrix_placements: tuple[RowPlacement, ...]) -> None:
        """Adds the biases of a matrix, or of each expert's. Their values go where the matrix's rows do."""
        bias = _kinds(weights)[0].tables.get("bias")
        if bias is None:
            return
        placements = []
        for placement in matrix_placements:
            if short_name(placement.tensor) not in self._architecture.biases:
                raise CheckpointError(
                    f"{self._source.checkpoint.source.name} has the bias {bias.name}, for which llama.cpp's "
                    f"{self._architecture.name} architecture has no place. Quantize it to a folder instead."
                )
            name = placement.tensor.removesuffix("weight") + "bias"
            self.tensors[name] = PlannedTensor(self.tensors[placement.tensor].shape[:-1], "F32")
            placements.append(placement._replace(tensor=name))
        for number, weight in enumerate(weights):
            values = Weight(rows=1, columns=weight.rows, tables={"data": weight.tables["bias"]})
            first_row = number * len(placements[0].rows)
            self.transfers.append(WeightTransfer(values, tuple(placements), first_row, compute=np.transpose))

    def _add_kv_b(self, spec: MatrixSpec, weight: Weight) -> None:
        """Adds the two halves of MLA's up-projection. That of the keys is transposed, since it multiplies queries."""
        if stored_types.copied_type([weight]):
            raise stored_types.too_small_error(weight)
        heads = self._source.attention.queries
        head_rows = spec.rows // heads
        key_dim = self._source["qk_nope_head_dim"]
        parent = spec.module.removesuffix(".kv_b_proj")
        halves: list[tuple[str, tuple[int, int], Callable[..., Floats]]] = [
            ("embed_q", (spec.columns, key_dim), _key_half),
            ("unembed_out", (head_rows - key_dim, spec.columns), _value_half),
        ]
        for module, (rows, columns), select in halves:
            name = self._names.of_matrix(f"{parent}.{module}")
            dtype = stored_types.kept_type(name, spec, weight, self._architecture.name) or stored_types.ROUNDED
            self.tensors[name] = PlannedTensor((heads, rows, columns), dtype)
            compute = partial(select, head_rows=head_rows, key_dim=key_dim)
            heads_at_once = max(1, _KV_B_WEIGHTS_AT_ONCE // (head_rows * spec.columns))
            for group in blocks(heads, heads if weight.needs_unpacking else heads_at_once):
                part = weight.slice_rows(group.start * head_rows, group.stop * head_rows)
                placement = _whole(name, (group.stop - group.start) * rows)
                self.transfers.append(WeightTransfer(part, (placement,), group.start * rows, compute=compute))

    def _add_half_of_kv_b(self, name: str, shape: tuple[int, int, int], weight: Weight) -> None:
        spec = MatrixSpec(name, weight.rows, weight.columns)
        copied = stored_types.copied_type([weight])
        kept = copied or stored_types.kept_type(name, spec, weight, self._architecture.name)
        self.tensors[name] = PlannedTensor(shape, kept or stored_types.ROUNDED)
        self.transfers.append(WeightTransfer(weight, (_whole(name, weight.rows),), is_copy=copied is not None))

    def _add_vectors(self, weight_map: WeightMap, block: int) -> None:
        specs = weight_map.needs.blocks[block].vectors
        stored = {specs[key].tensor: vector for key, vector in weight_map.vectors[block].items()}
        for spec in specs.values():
            if spec.tensor.endswith(RESIDUAL_NORM):  # it is multiplied into its query
                continue
            vectors = [stored[spec.tensor]]
            norm = stored.get(spec.tensor.removesuffix(RESIDUAL_QUERY) + RESIDUAL_NORM)
            if norm:
                vectors.append(norm)
            name = self._names.of_tensor(spec.tensor)
            self.tensors[name] = PlannedTensor(vector_shape(name, spec, self._source, self._architecture), "F32")
            rows = spec.shape[0]
            placement = RowPlacement(name, self.orders.row_order(spec.tensor, rows), range(rows))
            compute = partial(vector_values, spec, [vector.decode for vector in vectors])
            weight, *operands = (vector.weight for vector in vectors)
            self.transfers.append(WeightTransfer(weight, (placement,), compute=compute, operands=tuple(operands)))

    def _is_in_mtp_head(self, name: str) -> bool:
        return name.startswith(f"blk.{len(self._source.layers)}.")

    def _in_last_layer(self, name: str) -> str | None:
        """Returns the solver's tensor that does in the last layer what `name` does in the MTP head, if there is one."""
        other = f"blk.{len(self._source.layers) - 1}.{short_name(name)}.weight"
        return other if other in self.tensors and self.tensors[other].unit else None


class _ExpertWeights:
    """One matrix of each of a layer's experts. They are looked up only if they are needed."""

    def __init__(self, experts: StoredExperts, index: int) -> None:
        self._experts = experts
        self._index = index
        self.kinds = [weights[index] for weights, _ in experts.kinds]

    def __len__(self) -> int:
        return self._experts.count

    def __iter__(self) -> Iterator[Weight]:
        return (self._experts.weights(expert)[self._index] for expert in range(len(self)))


_Weights = list[Weight] | _ExpertWeights


def _kinds(weights: _Weights) -> Sequence[Weight]:
    return weights.kinds if isinstance(weights, _ExpertWeights) else weights


def _expert_parts(experts: StoredExperts) -> list[dict[str, Rows]]:
    """Returns, for each matrix that an expert is stored in, the rows that are its gate, up or down projection."""
    width = experts.needs.intermediate_size
    down: dict[str, Rows] = {"down": range(experts.needs.hidden_size)}
    if experts.needs.projections == 1:
        return [{"up": range(width)}, down]
    if experts.interleaved:
        return [{"gate": np.arange(0, 2 * width, 2), "up": np.arange(1, 2 * width, 2)}, down]
    if experts.fused:
        return [{"gate": range(width), "up": range(width, 2 * width)}, down]
    return [{"gate": range(width)}, {"up": range(width)}, down]


def _key_half(values: Floats, *, head_rows: int, key_dim: int) -> Floats:
    by_head = values.reshape(-1, head_rows, values.shape[1])
    return by_head[:, :key_dim].swapaxes(1, 2).reshape(-1, key_dim)


def _value_half(values: Floats, *, head_rows: int, key_dim: int) -> Floats:
    by_head = values.reshape(-1, head_rows, values.shape[1])
    return by_head[:, key_dim:].reshape(-1, values.shape[1])


def _solver_key(unit: str, spec: MatrixSpec) -> tuple[str, str]:
    return unit, spec.module.rpartition(".")[2]


def _whole(tensor: str, rows: int) -> RowPlacement:
    return RowPlacement(tensor, range(rows), range(rows))


def _row_count(rows: Rows) -> int:
    return int(rows[-1]) + 1
