"""`StoredModule`, the tensors that hold one matrix, with the checks that every format makes of them.

A tensor's kind is the part of its name after the module's, such as `weight`, `qweight` or `weight_scale`.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from tightfit.checkpoint.safetensors import TensorInfo
from tightfit.checkpoint.tensor_index import TensorIndex
from tightfit.errors import CheckpointError
from tightfit.formats.weight import EVERY_ROW, FLOATS, GROUP, Weight, WeightTable
from tightfit.platform.files import Extent

WHOLE_ROW = -1
"""The group size by which configs mean one group for each row."""
WORD_BITS = 32
"""Most formats pack their codes into words of this size."""
INT32 = {"I32": "i32"}
"""The `types` of a table that must be int32."""
SUPPORTED_BITS = (4, 8)

_MAX_BITS = 8
# A kind usually follows the module's name after a dot. A matrix that is a bare parameter, as stacked experts often
# are, has these suffixes instead.
_KIND_OF_SUFFIX = {
    "": "weight",
    "_weight_scale": "weight_scale",
    "_weight_scale_2": "weight_scale_2",
    "_scale": "weight_scale",
    "_scale_inv": "weight_scale_inv",
    "_bias": "bias",
    "_blocks": "blocks",
    "_qweight": "qweight",
    "_scales": "scales",
}
_SUFFIX_OF_KIND = {kind: suffix for suffix, kind in _KIND_OF_SUFFIX.items()}


def tensors_of(index: TensorIndex, name: str) -> dict[str, TensorInfo]:
    """Returns a module's tensors by kind."""
    tensors = {}
    for tensor in index.with_prefix(name):
        suffix = tensor.name[len(name) :]
        kind = suffix[1:] if suffix.startswith(".") else _KIND_OF_SUFFIX.get(suffix)
        if kind:
            tensors[kind] = tensor
    return tensors


def list_widths(widths: Sequence[int]) -> str:
    """Returns widths as a message lists them, such as "2, 4 and 8"."""
    *others, last = widths
    return f"{', '.join(map(str, others))} and {last}"


class StoredModule:
    """The tensors of a module that should hold a [rows, columns] matrix.

    With `stack`, the tensors have a leading axis of that many matrices, and this describes the first. The shapes that
    its methods take and return leave that axis out.
    """

    def __init__(self, index: TensorIndex, name: str, rows: int, columns: int, stack: int | None = None) -> None:
        self.name = name
        self.rows = rows
        self.columns = columns
        self.tensors = tensors_of(index, name)
        self._index = index
        self._stack_shape = () if stack is None else (stack,)
        self._matrices = 1 if stack is None else stack

    def inherit(self, kind: str) -> None:
        """Takes a tensor that the module lacks from the module that contains it, if that has one."""
        parent, _, _ = self.name.rpartition(".")
        name = f"{parent}.{kind}"
        tensor = next(self._index.with_prefix(name), None)
        if tensor and tensor.name == name:
            self.tensors.setdefault(kind, tensor)

    def dtype(self, kind: str) -> str | None:
        """Returns a tensor's dtype, or None if the module has no tensor of that kind."""
        return self.tensors[kind].dtype if kind in self.tensors else None

    def shape(self, kind: str) -> tuple[int, ...]:
        return self._tensor(kind).shape[len(self._stack_shape) :]

    def has_stack_axis(self, kind: str) -> bool:
        """Returns whether a tensor has the stack's leading axis, as it must. Without a stack, every tensor has."""
        return self._tensor(kind).shape[: len(self._stack_shape)] == self._stack_shape

    def length(self, kind: str, *, axis: int) -> int:
        """Returns a tensor's length along its first axis (0) or its last (-1). A scalar gives 0."""
        shape = self.shape(kind)
        return shape[axis] if shape else 0

    def table(self, kind: str, shape: tuple[int, ...], types: Mapping[str, str] = FLOATS, span: int = 1) -> WeightTable:
        """Returns a tensor that must have this shape. `types` maps each dtype that it may have to the kernels' type."""
        name, dtype, actual, (file, offset, size) = self._tensor(kind)
        if dtype not in types:
            raise CheckpointError(f"{name} is {dtype}, which is not supported here. Supported: {', '.join(types)}.")
        expected = (*self._stack_shape, *shape)
        if actual != expected:
            raise CheckpointError(f"{name} has the shape {list(actual)}, but the config implies {list(expected)}.")
        return WeightTable(name, types[dtype], Extent(file, offset, size // self._matrices), span)

    def infer_bits(self, kind: str, *, axis: int, supported: Sequence[int] = SUPPORTED_BITS) -> int:
        """Returns the bits in a code, from the number of 32-bit words that one row's codes take along `axis`.

        A length that fits no width gives 4, so that `table` then reports the wrong shape.
        """
        bits, remainder = divmod(WORD_BITS * self.length(kind, axis=axis), self.columns)
        if remainder or not 1 <= bits <= _MAX_BITS:
            return 4
        if bits not in supported:
            raise CheckpointError(
                f"{self._tensor(kind).name} has codes of {bits} bits. Only {list_widths(supported)} are supported."
            )
        return bits

    def infer_group_size(self, kind: str, *, axis: int, declared: Collection[int]) -> int:
        """Returns the columns in a group, from the number of scales along `axis`.

        The size must be one of those that the config has `declared`, if it declares any. A row's last group may be
        partial, but a size that divides the row is preferred.
        """
        columns = self.columns
        shape = self.shape(kind)
        groups = shape[axis] if len(shape) == 2 else 0
        candidates = [columns if size == WHOLE_ROW else min(size, columns) for size in declared]
        if not candidates and groups and columns % groups == 0:
            candidates = [columns // groups]
        fitting = [size for size in candidates if -(-columns // size) == groups]
        if not fitting:
            sizes = " or ".join(str(size) for size in sorted(set(candidates)))
            raise self.division_error(kind, f"groups of {sizes}" if sizes else "groups")
        group_size = min(fitting, key=lambda size: columns % size)
        if group_size % GROUP or columns % GROUP:
            raise CheckpointError(
                f"{self._tensor(kind).name} divides {columns} columns into groups of {group_size}. "
                f"Both must be multiples of {GROUP}."
            )
        return group_size

    def with_group_index(self, weight: Weight, kind: str, *, reordered: bool) -> Weight:
        """Adds the table of each column's group (`g_idx`), if it is stored.

        It must be stored if the config says that the columns were `reordered`, unless each row is a single group.
        """
        is_required = reordered and weight.group < self.columns
        if kind not in self.tensors and not is_required:
            return weight
        group_of = self.table(kind, (self.columns,), INT32, span=EVERY_ROW)
        return weight._replace(tables={**weight.tables, "group_of": group_of})

    def division_error(self, kind: str, parts: str) -> CheckpointError:
        """Returns the error for a tensor whose shape does not divide the matrix into `parts`, such as "groups"."""
        tensor = self._tensor(kind)
        weight_shape = [*self._stack_shape, self.rows, self.columns]
        return CheckpointError(
            f"{tensor.name} has the shape {list(tensor.shape)}, "
            f"which does not divide a {weight_shape} weight into {parts}."
        )

    def missing_error(self, kind: str) -> CheckpointError:
        """Returns the error for a missing tensor, whose name it spells as the module's other tensors are spelled."""
        uses_dots = any(tensor.name.startswith(f"{self.name}.") for tensor in self.tensors.values())
        if uses_dots or not self.tensors:
            return self._index.missing_error(f"{self.name}.{kind}")
        return self._index.missing_error(self.name + _SUFFIX_OF_KIND.get(kind, f"_{kind}"))

    def _tensor(self, kind: str) -> TensorInfo:
        if kind not in self.tensors:
            raise self.missing_error(kind)
        return self.tensors[kind]


class WeightFormat(Protocol):
    """A reader of one quantization format."""

    def read(self, module: StoredModule) -> Weight | None:
        """Returns the module's weight, or None if it is in another format.

        The tensors that are present decide that, not the config's lists of modules.
        """
