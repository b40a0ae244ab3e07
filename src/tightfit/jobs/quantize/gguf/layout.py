"""The layouts of a GGUF output, and of the draft that `--size` measures before it."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from tightfit.formats.resolver import WeightResolver
from tightfit.formats.weight import Weight
from tightfit.jobs.quantize.gguf.block_copy import BlockCopy, BlockTarget, EncodedRows
from tightfit.jobs.quantize.gguf.conversion import GgufConversion
from tightfit.jobs.quantize.gguf.type_mixes import fitting_type
from tightfit.jobs.quantize.recipe import Recipe
from tightfit.jobs.quantize.source_reader import SourceReader
from tightfit.jobs.quantize.targets import QuantTarget
from tightfit.memory.weight_map import WeightMap
from tightfit.ops.linalg import Floats

_DRAFT_FILE = "blocks"


class GgufLayout:
    """The `Layout` of a GGUF file, or of its splits, in which each unit has the type that `types` gives it."""

    adapter_bytes = 0
    side_weight_bytes = 0

    def __init__(
        self,
        conversion: GgufConversion,
        weight_map: WeightMap,
        recipe: Recipe,
        *,
        types: Mapping[str, str],
        file_name: str,
        mix: str | None = None,
    ) -> None:
        self.weight_map = weight_map
        self.recipe = recipe
        self.notes = list(conversion.notes)
        self.targets = _block_targets(conversion, weight_map, types, thorough=True)
        self.files = conversion.files(types, file_name=file_name, type_name=mix)
        self.weight_files = self.files.names
        self.weight_bytes = self.files.total_bytes
        self.other_bytes = self.files.other_bytes
        self.other_weights = self.files.other_weights
        self.other_host_bytes = self.files.min_host_bytes

        self.layer_targets = defaultdict[int, list[BlockTarget]](list)
        """By layer: those that calibration tokens run through."""
        for target in self.targets:
            if recipe.calibration and target.site and target.role in ("layer", "expert"):
                self.layer_targets[target.site.block].append(target)

    @property
    def disk_bytes(self) -> int:
        copies = (BlockCopy(self.weight_map.formats, targets) for targets in self.layer_targets.values())
        return self.weight_bytes + max((copy.file_bytes for copy in copies), default=0)

    def create_files(self, folder: Path) -> "GgufOutput":
        return GgufOutput(self, folder)


class GgufOutput:
    """The `Output` of a `GgufLayout`. Beside it is a `BlockCopy` of the layer that is being quantized."""

    def __init__(self, layout: GgufLayout, folder: Path) -> None:
        self._layout = layout
        self._writer = layout.files.create(folder)
        self.paths = self._writer.paths
        self._copy = BlockCopy(layout.weight_map.formats, targets=[])
        self._copy_path = folder.with_suffix(".layer")

    def write_others(self, source: SourceReader, advance: Callable[[int], None], *, done_bytes: int) -> None:
        self._writer.write_others(source, advance, done_bytes=done_bytes)

    def write_codes(self, target: QuantTarget, first_row: int, codes: EncodedRows) -> None:
        assert isinstance(target, BlockTarget)
        self._writer.write_rows(target.matrix, first_row, codes.blocks)
        self._copy.write(self._copy_path, target, first_row, codes)

    def write_adapter(self, target: QuantTarget, lora_a: Floats, lora_b: Floats) -> NoReturn:
        raise AssertionError("A GGUF has no adapter.")

    def begin_block(self, block: int | None) -> WeightResolver:
        targets = [] if block is None else self._layout.layer_targets.get(block, [])
        self._copy = BlockCopy(self._layout.weight_map.formats, targets)
        if not self._copy.file_bytes:
            return self._layout.weight_map.formats
        self._copy.create(self._copy_path)
        return self._copy.overlay(self._copy_path, targets)


class GgufDraftLayout:
    """The `DraftLayout` of one `BlockCopy` of the whole model, in a single type wherever its blocks fit."""

    other_bytes = 0
    other_weights: Sequence[Weight] = ()
    other_host_bytes = 0

    def __init__(self, conversion: GgufConversion, weight_map: WeightMap, recipe: Recipe, *, type: str) -> None:
        self.weight_map = weight_map
        self.recipe = recipe
        types = {matrix.unit: fitting_type(type, matrix.weight.columns) for matrix in conversion.matrices}
        self.targets = _block_targets(conversion, weight_map, types, thorough=False)
        self.copy = BlockCopy(weight_map.formats, self.targets)
        self.disk_bytes = self.copy.file_bytes

    def create_files(self, folder: Path) -> "GgufDraft":
        folder.mkdir(exist_ok=True)
        self.copy.create(folder / _DRAFT_FILE)
        return self.open_draft(folder)

    def open_draft(self, folder: Path) -> "GgufDraft":
        return GgufDraft(self, folder / _DRAFT_FILE)


class GgufDraft:
    """The `Output` of a `GgufDraftLayout`, and then its `QuantizedDraft`."""

    def __init__(self, layout: GgufDraftLayout, path: Path) -> None:
        self.paths = [path]
        self._layout = layout
        self._path = path

    def write_others(self, source: SourceReader, advance: Callable[[int], None], *, done_bytes: int) -> None:
        """Does nothing, since the source has them."""

    def write_codes(self, target: QuantTarget, first_row: int, codes: EncodedRows) -> None:
        assert isinstance(target, BlockTarget)
        self._layout.copy.write(self._path, target, first_row, codes)

    def write_adapter(self, target: QuantTarget, lora_a: Floats, lora_b: Floats) -> NoReturn:
        raise AssertionError("A draft has no adapter.")

    def begin_block(self, block: int | None) -> WeightResolver:
        return self.overlay([target for target in self._layout.targets if target.site and target.site.block == block])

    def overlay(self, targets: Sequence[QuantTarget]) -> WeightResolver:
        return self._layout.copy.overlay(self._path, targets)


def _block_targets(
    conversion: GgufConversion, weight_map: WeightMap, types: Mapping[str, str], *, thorough: bool
) -> list[BlockTarget]:
    return [
        BlockTarget(
            source=matrix.weight,
            source_module=weight_map.formats.stored_name(matrix.spec.module),
            role=matrix.role,
            site=matrix.site,
            unit=matrix.unit,
            column_order=conversion.column_order(matrix),
            matrix=matrix,
            type=types[matrix.unit],
            thorough=thorough,
        )
        for matrix in conversion.matrices
    ]
