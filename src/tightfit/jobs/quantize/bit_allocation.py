"""Mixed precision for safetensors' `--size`: gives 8 bits to the matrices where they lower KL most."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tightfit.errors import TightfitError
from tightfit.jobs.quantize.output_layout import OutputLayout
from tightfit.jobs.quantize.recipe import Recipe
from tightfit.jobs.quantize.shards import data_bytes
from tightfit.sizes import MB, format_size, round_up


class BitAllocator:
    """The `Allocator` of a safetensors checkpoint, which chooses the units of the layers to promote to 8 bits.

    Args:
        smallest_layout: The output with no unit promoted.
    """

    def __init__(self, smallest_layout: OutputLayout, *, target_bytes: int) -> None:
        if smallest_layout.weight_bytes > target_bytes:
            raise _size_too_small_error(smallest_layout, target_bytes)
        self._smallest_layout = smallest_layout
        self.target_bytes = target_bytes

        recipe = smallest_layout.recipe
        draft_recipe = replace(
            recipe,
            format=Recipe.format,
            group_size=smallest_layout.writer.group_size,
            rank=0,
            asymmetric=recipe.asymmetric or recipe.format == "mlx",  # MLX's grid always has an offset
        )
        self.draft = OutputLayout(smallest_layout.weight_map, draft_recipe)
        self.probed_targets = [target for target in self.draft.targets if target.role in ("layer", "expert")]
        self.largest_layout = self._layout_with([target.unit for target in self.probed_targets])

    def allocate(self, costs: Mapping[str, float]) -> OutputLayout:
        """Promotes units greedily, by falling cost for each extra byte. A unit that no longer fits is passed over."""
        extra_bytes = _bytes_by_unit(self.largest_layout)
        extra_bytes.subtract(_bytes_by_unit(self._smallest_layout))
        candidates = [unit for unit in costs if extra_bytes[unit] > 0]
        candidates.sort(key=lambda unit: -costs[unit] / extra_bytes[unit])

        promoted = []
        spare_bytes = self.target_bytes - self._smallest_layout.weight_bytes
        for unit in candidates:
            if extra_bytes[unit] <= spare_bytes:
                promoted.append(unit)
                spare_bytes -= extra_bytes[unit]
        layout = self._layout_with(promoted)
        while layout.weight_bytes > self.target_bytes:  # the files' headers can grow too
            promoted.pop()
            layout = self._layout_with(promoted)
        return layout

    def _layout_with(self, promoted_units: Sequence[str]) -> OutputLayout:
        return OutputLayout(self._smallest_layout.weight_map, self._smallest_layout.recipe, set(promoted_units))


def _bytes_by_unit(layout: OutputLayout) -> Counter[str]:
    unit_by_module = {target.module: target.unit for target in layout.targets}
    sizes = Counter[str]()
    for module, unit in unit_by_module.items():
        sizes[unit] += data_bytes(layout.writer.entries(module))
    return sizes


def _size_too_small_error(layout: OutputLayout, target_bytes: int) -> TightfitError:
    def size_of(candidate: OutputLayout) -> str:
        return f"{round_up(candidate.weight_bytes, MB) // MB}MB"

    min_size = size_of(layout)
    message = f"--size {format_size(target_bytes)} is too small. With these options, the least is {min_size}."
    leanest = replace(layout.recipe, group_size=128, head_bits=4, embedding_bits=4, only=None, rank=0, asymmetric=False)
    leanest_size = size_of(OutputLayout(layout.weight_map, leanest))
    if leanest_size != min_size:
        message += f" With no options but --group-size 128 --head-bits 4 --embedding-bits 4, it is {leanest_size}."
    return TightfitError(message)
