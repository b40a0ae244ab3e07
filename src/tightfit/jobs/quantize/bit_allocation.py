"""Mixed precision for `--size`: spends the spare bytes on 8 bits for the matrices where they lower KL most."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tightfit import ops
from tightfit.errors import TightfitError
from tightfit.jobs.quantize.calibration import Chunk
from tightfit.jobs.quantize.checkpoint_writer import CheckpointWriter
from tightfit.jobs.quantize.output_layout import OutputLayout
from tightfit.jobs.quantize.recipe import Recipe
from tightfit.jobs.quantize.sensitivity import SensitivityProbes
from tightfit.jobs.quantize.shards import data_bytes
from tightfit.jobs.quantize.workspace import Workspace
from tightfit.models.decoder import DecoderModel
from tightfit.progress import Progress
from tightfit.sizes import MB, format_size, round_up

_DRAFT_TOKENS = 4096
_PROBE_TOKENS = 512
_PROBE_CHUNK_TOKENS = 256
_COSTS_KEY = "costs"  # in the journal


class BitAllocator:
    """Chooses which units to promote to 8 bits, so that the output fills `target_bytes`.

    GPTQ removes far more of some matrices' error than of others'. So each is judged on a draft: a checkpoint that is
    quickly quantized, on few tokens, and then removed.

    Args:
        smallest_layout: The output with no unit promoted.
    """

    def __init__(
        self,
        smallest_layout: OutputLayout,
        decoder: DecoderModel,
        device: ops.Device,
        chunks: Sequence[Chunk],
        *,
        target_bytes: int,
    ) -> None:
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
        draft = OutputLayout(smallest_layout.weight_map, draft_recipe)
        self._draft_writer = CheckpointWriter(draft, decoder, device, _take_tokens(chunks, _DRAFT_TOKENS))
        # The probes' tokens come from the end of the text, so that the draft has not been fitted to them.
        last_chunks = [chunk.truncated(_PROBE_CHUNK_TOKENS) for chunk in reversed(chunks)]
        self._probes = SensitivityProbes(draft, decoder, device, _take_tokens(last_chunks, _PROBE_TOKENS))

        self.largest_layout = self._layout_with(self._probes.units)
        """The output with every unit promoted."""
        self._all_units_fit = self.largest_layout.weight_bytes <= target_bytes
        self.disk_bytes = 0 if self._all_units_fit else self._draft_writer.disk_bytes + self._probes.disk_bytes

    def min_gpu_bytes(self) -> int:
        return max(self._draft_writer.min_gpu_bytes(), self._probes.min_gpu_bytes())

    def min_host_bytes(self) -> int:
        return max(self._draft_writer.min_host_bytes(), self._probes.min_host_bytes())

    def choose_layout(self, workspace: Workspace, available_bytes: int, progress: Progress) -> OutputLayout:
        """Returns the best layout that fits. It measures each unit's cost first, unless the journal has the costs."""
        if self._all_units_fit:
            return self.largest_layout
        if _COSTS_KEY not in workspace.saved:
            self._draft_writer.write(
                workspace, workspace.draft, available_bytes=available_bytes, progress=progress, label="Drafting"
            )
            with progress("Probing", self._probes.num_steps) as advance:
                costs = self._probes.run(workspace.draft, available_bytes, advance)
                workspace.save(_COSTS_KEY, costs)
        workspace.remove_draft()
        return self._allocate(workspace.saved[_COSTS_KEY])

    def _allocate(self, costs: Mapping[str, float]) -> OutputLayout:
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
    unit_by_module = {target.module: target.unit for target in layout.targets.all}
    sizes = Counter[str]()
    for module, unit in unit_by_module.items():
        sizes[unit] += data_bytes(layout.writer.entries(module))
    return sizes


def _take_tokens(chunks: Sequence[Chunk], tokens: int) -> list[Chunk]:
    """Returns the first `tokens` tokens, in their chunks."""
    taken = []
    for chunk in chunks:
        if tokens <= 0:
            break
        taken.append(chunk.truncated(tokens))
        tokens -= len(chunk)
    return taken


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
