"""The ways in which checkpoints name and arrange a layer's experts. Any model family may come in any of them."""

from collections import Counter
from functools import cached_property

from tightfit.formats.resolver import WeightResolver
from tightfit.formats.weight import Weight
from tightfit.memory.layer_needs import ExpertsSpec, Linear, MatrixSpec

ExpertLayout = tuple[str, ...]
"""The names of an expert's modules: gate and up, as two modules or as one, or else up alone; and then down.

`{}` stands for the expert's number. A name without it is a stack, which holds that matrix of every expert.
"""

PRISM: ExpertLayout = ("experts.gate_up", "experts.down")
MLX: ExpertLayout = ("switch_mlp.gate_proj", "switch_mlp.up_proj", "switch_mlp.down_proj")
_LAYOUTS = (
    ("experts.{}.gate_proj", "experts.{}.up_proj", "experts.{}.down_proj"),
    ("experts.{}.w1", "experts.{}.w3", "experts.{}.w2"),  # Mixtral
    ("experts.gate_up_proj", "experts.down_proj"),
    PRISM,
    ("input_linear", "output_linear"),  # Granite
    MLX,
    ("experts.gate_proj", "experts.up_proj", "experts.down_proj"),  # MLX's gpt-oss
)
_UNGATED_LAYOUTS = (
    ("experts.{}.up_proj", "experts.{}.down_proj"),
    ("experts.up_proj", "experts.down_proj"),
    ("switch_mlp.fc1", "switch_mlp.fc2"),  # MLX
)


class StoredExperts:
    """One layer's experts in a checkpoint.

    A model can have tens of thousands of experts, so each is looked up only when it is read. Experts whose tensors have
    the same signature are of one kind, and only the first of each kind is checked and measured at load.
    """

    def __init__(self, needs: ExpertsSpec, formats: WeightResolver) -> None:
        self.needs = needs
        self.count = needs.count
        self._formats = formats
        self._layout = max(_LAYOUTS if needs.projections == 2 else _UNGATED_LAYOUTS, key=self._share_present)
        self.stacked = "{}" not in self._layout[0]
        self.fused = len(self._layout) == needs.projections
        """Whether gate and up are one matrix."""
        self.interleaved = needs.interleaved and self.fused
        self._transposed = self.interleaved or (self.stacked and self.fused and self._is_stored_by_input())
        self._first_in_stacks = self._look_up(0) if self.stacked else []

    def matrices(self, expert: int, layout: ExpertLayout | None = None) -> Linear:
        """Describes an expert's gate, up and down matrices as they are stored, or as they would be in `layout`."""
        needs = self.needs
        *gate_up_names, down_name = layout or self._layout
        stack = None if "{}" in down_name else needs.count

        def matrix(name: str, rows: int, columns: int) -> MatrixSpec:
            module = f"{needs.module}.{name.format(expert)}"
            return MatrixSpec(module, rows, columns, bias=needs.bias, stack=stack, transposed=self._transposed)

        gate_up_rows = needs.projections * needs.intermediate_size // len(gate_up_names)
        gate_up = [matrix(name, gate_up_rows, needs.hidden_size) for name in gate_up_names]
        return (*gate_up, matrix(down_name, needs.hidden_size, needs.intermediate_size))

    def weights(self, expert: int) -> list[Weight]:
        """Returns an expert's gate and up weights, as two or as one, and then its down weight."""
        if self.stacked:
            return [first.slice_stack(expert) for first in self._first_in_stacks]
        return self._look_up(expert)

    @cached_property
    def kinds(self) -> list[tuple[list[Weight], int]]:
        """The weights of the first expert of each kind, and how many experts are of that kind."""
        if self.stacked:
            return [(self._first_in_stacks, self.count)]
        return [(self._look_up(expert), count) for expert, count in self._kind_counts.items()]

    def repeated_prefixes(self) -> list[str]:
        """Returns the prefix of the tensor names of each expert that is not the first of its kind."""
        if self.stacked:
            return []
        repeated = set(range(self.count)) - self._kind_counts.keys()
        return [self._formats.stored_name(f"{self.needs.module}.experts.{expert}.") for expert in repeated]

    @cached_property
    def _kind_counts(self) -> dict[int, int]:
        """How many experts there are of each kind, by the number of its first."""
        signatures = [self._formats.signature(f"{self.needs.module}.experts.{expert}") for expert in range(self.count)]
        return {signatures.index(signature): count for signature, count in Counter(signatures).items()}

    def _share_present(self, layout: ExpertLayout) -> float:
        """Returns the share of a layout's modules that the checkpoint has, for the first expert and the last."""
        names = [name.format(expert) for name in layout for expert in (0, self.count - 1)]
        return sum(self._formats.has(f"{self.needs.module}.{name}") for name in names) / len(names)

    def _is_stored_by_input(self) -> bool:
        """Returns whether the stacks' floats are bare tensors of [experts, inputs, outputs], as Qwen3-VL's are.

        At most one of the two matrices is square, so the other's shape tells.
        """
        needs = self.needs
        tensors = self._formats.checkpoint.tensors
        by_input = [(needs.hidden_size, 2 * needs.intermediate_size), (needs.intermediate_size, needs.hidden_size)]
        for module, (inputs, outputs) in zip(self._layout, by_input, strict=True):
            name = self._formats.stored_name(f"{needs.module}.{module}")
            shapes = [tensor.shape for tensor in tensors.with_prefix(name) if tensor.name == name]
            if inputs != outputs and shapes == [(needs.count, inputs, outputs)]:
                return True
        return False

    def _look_up(self, expert: int) -> list[Weight]:
        return [find_weight(self._formats, matrix) for matrix in self.matrices(expert)]


def find_weight(formats: WeightResolver, matrix: MatrixSpec, adapted_as: str | None = None) -> Weight:
    """Returns a matrix's stored weight, with any adapters.

    `adapted_as` is the module whose adapters apply, if that is not the one that stores it. A tied head, for example,
    is stored as the embedding and adapted as the head.
    """
    weight = formats.matrix(
        matrix.module,
        matrix.rows,
        matrix.columns,
        matrix.stack,
        bias=matrix.bias,
        by_input=matrix.transposed,
        may_have_bias=matrix.module.startswith("model.layers.") and not matrix.unsplittable,
    )
    weight = formats.with_adapters(weight, adapted_as or matrix.module, matrix.stack)
    return weight._replace(unsplittable=True) if matrix.unsplittable else weight
