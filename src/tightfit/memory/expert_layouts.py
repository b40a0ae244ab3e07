"""The ways that checkpoints lay out a layer's experts. Any family may come in any of them."""

from collections import Counter
from functools import cached_property

from tightfit.formats.resolver import WeightResolver
from tightfit.formats.weight import Weight
from tightfit.memory.needs import ExpertsSpec, Linear, MatrixSpec

Layout = tuple[str, ...]
"""Gate and up, as two modules or one, and then down. Without a place for the expert's number, they are stacks."""

PRISM: Layout = ("experts.gate_up", "experts.down")
MLX: Layout = ("switch_mlp.gate_proj", "switch_mlp.up_proj", "switch_mlp.down_proj")
_LAYOUTS = (
    ("experts.{}.gate_proj", "experts.{}.up_proj", "experts.{}.down_proj"),
    ("experts.{}.w1", "experts.{}.w3", "experts.{}.w2"),  # Mixtral
    ("experts.gate_up_proj", "experts.down_proj"),
    PRISM,
    ("input_linear", "output_linear"),  # Granite
    MLX,
    ("experts.gate_proj", "experts.up_proj", "experts.down_proj"),  # MLX's gpt-oss
)


class StoredExperts:
    """One layer's experts. There can be tens of thousands in all, so each is looked up when it is read."""

    def __init__(self, needs: ExpertsSpec, formats: WeightResolver) -> None:
        self.needs, self.count, self._formats = needs, needs.count, formats

        def share_present(layout: Layout) -> float:
            names = [name.format(expert) for name in layout for expert in (0, needs.count - 1)]
            return sum(formats.has(f"{needs.module}.{name}") for name in names) / len(names)

        self._layout = max(_LAYOUTS, key=share_present)
        self.stacked, self.fused = "{}" not in self._layout[0], len(self._layout) == 2
        self.interleaved = needs.interleaved and self.fused
        self._first_of_stacks = self._look_up(0) if self.stacked else []

    def matrices(self, expert: int, layout: Layout | None = None) -> Linear:
        """Gate and up, then down: as they are stored, or as they would be in another layout."""
        needs, (*first, down) = self.needs, layout or self._layout
        shapes = [(name, 2 * needs.width // len(first), needs.hidden) for name in first]
        stack = None if "{}" in down else needs.count
        return tuple(
            MatrixSpec(
                f"{needs.module}.{name.format(expert)}", rows, columns, needs.bias, stack, transposed=self.interleaved
            )
            for name, rows, columns in (*shapes, (down, needs.hidden, needs.width))
        )

    def weights(self, expert: int) -> list[Weight]:
        """Gate and up, then down."""
        return [first.in_stack(expert) for first in self._first_of_stacks] or self._look_up(expert)

    @cached_property
    def kinds(self) -> list[tuple[list[Weight], int]]:
        """An expert of each kind, and how many are like it. Checking those checks all."""
        if self.stacked:
            return [(self._first_of_stacks, self.count)]
        return [(self._look_up(expert), count) for expert, count in self._counts_by_first.items()]

    def repeated_prefixes(self) -> list[str]:
        """Returns the stored prefix of each expert that one of the `kinds` stands for."""
        repeated = () if self.stacked else set(range(self.count)) - self._counts_by_first.keys()
        return [self._formats.stored_name(f"{self.needs.module}.experts.{expert}.") for expert in repeated]

    @cached_property
    def _counts_by_first(self) -> dict[int, int]:
        """How many experts there are of each kind, by the number of the first."""
        signatures = [self._formats.signature(f"{self.needs.module}.experts.{n}") for n in range(self.count)]
        return {signatures.index(each): count for each, count in Counter(signatures).items()}

    def _look_up(self, expert: int) -> list[Weight]:
        return [find(self._formats, matrix) for matrix in self.matrices(expert)]


def find(formats: WeightResolver, matrix: MatrixSpec, adapted_as: str | None = None) -> Weight:
    """A tied head is stored as the embedding, and is `adapted_as` the head."""
    weight = formats.matrix(
        matrix.module,
        matrix.rows,
        matrix.columns,
        matrix.stack,
        bias=matrix.bias,
        by_input=matrix.transposed,
        may_have_bias=matrix.module.startswith("model.layers.") and not matrix.unsplittable,
    )
    weight = formats.adapted(weight, adapted_as or matrix.module, matrix.stack)
    return weight._replace(whole=True) if matrix.unsplittable else weight
