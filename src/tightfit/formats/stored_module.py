"""The tensors that hold one matrix, and the checks that every format makes of them."""

from collections.abc import Collection, Mapping
from typing import Protocol

from tightfit.checkpoint.safetensors import TensorInfo
from tightfit.checkpoint.tensor_index import TensorIndex
from tightfit.errors import CheckpointError
from tightfit.formats.weight import EVERY_ROW, FLOATS, GROUP, Weight, WeightTable
from tightfit.platform.files import Extent

WHOLE_ROW = -1
"""As a group size."""
WORDS = {"I32": "i32"}

# A module's tensors follow a dot. Where the matrix is a bare tensor, as stacked experts often are, these do.
_BARE = {
    "": "weight",
    "_scale": "weight_scale",
    "_scale_inv": "weight_scale_inv",
    **{f"_{kind}": kind for kind in ("bias", "blocks", "qweight", "scales")},
}


def tensors_of(index: TensorIndex, name: str) -> dict[str, TensorInfo]:
    """By kind, such as `weight_scale`."""
    found = {}
    for tensor in index.starting(name):
        rest = tensor.name[len(name) :]
        if kind := rest[1:] if rest.startswith(".") else _BARE.get(rest):
            found[kind] = tensor
    return found


class StoredModule:
    """A [rows, columns] matrix or, with `stack`, the first of so many. Shapes here leave the stack out."""

    def __init__(self, index: TensorIndex, name: str, rows: int, columns: int, stack: int | None = None) -> None:
        self.name, self.rows, self.columns = name, rows, columns
        self.tensors = tensors_of(index, name)
        self._index, self._stack = index, () if stack is None else (stack,)

    def dtype(self, kind: str) -> str | None:
        return self.tensors[kind].dtype if kind in self.tensors else None

    def shape(self, kind: str) -> tuple[int, ...]:
        return self._tensor(kind).shape[len(self._stack) :]

    def table(self, kind: str, shape: tuple[int, ...], types: Mapping[str, str] = FLOATS, span: int = 1) -> WeightTable:
        """A tensor that must have this shape. `types` gives the type for each dtype that it may have."""
        name, dtype, found, (file, offset, size) = self._tensor(kind)
        if dtype not in types:
            raise CheckpointError(f"{name} is {dtype}, which is not supported here. Supported: {', '.join(types)}.")
        if found != (expected := (*self._stack, *shape)):
            raise CheckpointError(f"{name} has the shape {list(found)}, but config.json implies {list(expected)}.")
        return WeightTable(name, types[dtype], Extent(file, offset, size // max(self._stack, default=1)), span)

    def bits(self, kind: str, words: int) -> int:
        """The width of codes of which a row's take so many 32-bit words, if it is one that the kernels have."""
        bits, rest = divmod(32 * words, self.columns)
        if not rest and bits in (1, 2, 3, 5, 6, 7):
            raise CheckpointError(f"{self._tensor(kind).name} has codes of {bits} bits. Only 4 and 8 are supported.")
        return 8 if bits == 8 else 4

    def group(self, kind: str, axis: int, declared: Collection[int]) -> int:
        """The columns in a group, from the number of scales along `axis` and the sizes that the config allows."""
        shape, columns = self.shape(kind), self.columns
        count = shape[axis] if len(shape) == 2 else 0
        sizes = [columns if size == WHOLE_ROW else min(size, columns) for size in declared]
        if not sizes and count and columns % count == 0:
            sizes = [columns // count]
        fitting = [size for size in sizes if -(-columns // size) == count]
        if not fitting:
            raise self.misfit(kind, f"groups of {' or '.join(map(str, sorted(set(sizes))))}" if sizes else "groups")
        size = min(fitting, key=lambda size: columns % size)
        if size % GROUP or columns % GROUP:
            raise CheckpointError(
                f"{self._tensor(kind).name} divides {columns} columns into groups of {size}. "
                f"Both must be multiples of {GROUP}."
            )
        return size

    def in_stored_order(self, weight: Weight, kind: str, expected: bool) -> Weight:
        """Adds each column's group, if that is stored. Where the config says that groups were reordered, it must be."""
        if kind not in self.tensors and not (expected and weight.group < self.columns):
            return weight
        return weight._replace(
            tables={**weight.tables, "group_of": self.table(kind, (self.columns,), WORDS, EVERY_ROW)}
        )

    def misfit(self, kind: str, parts: str) -> CheckpointError:
        name, _, shape, _ = self._tensor(kind)
        weight = [*self._stack, self.rows, self.columns]
        return CheckpointError(
            f"{name} has the shape {list(shape)}, which does not divide a {weight} weight into {parts}."
        )

    def missing(self, kind: str) -> CheckpointError:
        if not self.tensors or any(tensor.name.startswith(f"{self.name}.") for tensor in self.tensors.values()):
            return self._index.missing(f"{self.name}.{kind}")
        return self._index.missing(self.name + next((end for end in _BARE if _BARE[end] == kind), f"_{kind}"))

    def _tensor(self, kind: str) -> TensorInfo:
        if kind not in self.tensors:
            raise self.missing(kind)
        return self.tensors[kind]


class WeightFormat(Protocol):
    def read(self, module: StoredModule) -> Weight | None:
        """None if the module is in another format. The tensors that are there decide that, not the config's lists."""
