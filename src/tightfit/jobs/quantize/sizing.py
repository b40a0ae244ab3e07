"""Spends the bytes of `--size` on 8 bits for the matrices where they lower KL most."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from tightfit import ops
from tightfit.errors import TightfitError
from tightfit.jobs.quantize.calibration import Chunk
from tightfit.jobs.quantize.contents import Contents
from tightfit.jobs.quantize.probes import Probes
from tightfit.jobs.quantize.recipe import Recipe
from tightfit.jobs.quantize.shards import data_bytes
from tightfit.jobs.quantize.workspace import Workspace
from tightfit.jobs.quantize.writing import Writing
from tightfit.models.decoder import DecoderModel
from tightfit.progress import Progress
from tightfit.sizes import MB, format_size, round_up

_DRAFT_TOKENS, _PROBE_TOKENS, _PROBE_CHUNK = 4096, 512, 256


class Sizing:
    """GPTQ removes far more of some matrices' error than of others', so each is judged by a quick draft of it."""

    def __init__(
        self, narrow: Contents, size: int, decoder: DecoderModel, device: ops.Device, chunks: Sequence[Chunk]
    ) -> None:
        """`narrow` is the output with no matrix widened."""
        weight_map, recipe, self._narrow, self._size = narrow.weight_map, narrow.recipe, narrow, size
        if narrow.weight_bytes > size:
            raise _too_small(narrow, size)
        plain = replace(recipe, format=Recipe.format, group_size=narrow.writer.group, rank=0)
        draft = Contents(weight_map, replace(plain, asymmetric=recipe.asymmetric or recipe.format == "mlx"))
        self._draft = Writing(draft, decoder, device, _first(chunks, _DRAFT_TOKENS))
        unseen = _first([chunk[:_PROBE_CHUNK] for chunk in reversed(chunks)], _PROBE_TOKENS)
        self._probes = Probes(draft, decoder, device, unseen)
        self.widest = Contents(weight_map, recipe, set(self._probes.units))
        self.disk_bytes = 0 if self.widest.weight_bytes <= size else self._draft.disk_bytes + self._probes.disk_bytes

    def gpu_minimum(self) -> int:
        return max(self._draft.gpu_minimum(), self._probes.gpu_minimum())

    def minimum(self) -> int:
        return max(self._draft.minimum(), self._probes.minimum())

    def choose(self, workspace: Workspace, room: int, progress: Progress) -> Contents:
        if self.widest.weight_bytes <= self._size:
            return self.widest
        if "costs" not in workspace.saved:
            self._draft.run(workspace, workspace.draft, room, progress, "Drafting")
            with progress("Probing", self._probes.steps) as advance:
                workspace.save([], "costs", self._probes.run(workspace.draft, room, advance))
        workspace.drop_draft()
        return self._fill(workspace.saved["costs"])

    def _fill(self, costs: Mapping[str, float]) -> Contents:
        """By falling cost for each further byte, passing over what no longer fits."""
        prices, left, chosen = _bytes_by_unit(self.widest), self._size - self._narrow.weight_bytes, []
        prices.subtract(_bytes_by_unit(self._narrow))
        for unit in sorted((unit for unit in costs if prices[unit] > 0), key=lambda unit: -costs[unit] / prices[unit]):
            if prices[unit] <= left:
                chosen.append(unit)
                left -= prices[unit]
        while (contents := Contents(self.widest.weight_map, self.widest.recipe, set(chosen))).weight_bytes > self._size:
            chosen.pop()  # a header grew
        return contents


def _bytes_by_unit(contents: Contents) -> Counter[str]:
    sizes = Counter[str]()
    for output, unit in {target.output: target.unit for target in contents.targets.all}.items():
        sizes[unit] += data_bytes(contents.writer.entries(output))
    return sizes


def _first(chunks: Sequence[Chunk], tokens: int) -> list[Chunk]:
    firsts = accumulate(map(len, chunks), initial=0)
    return [chunk[: tokens - first] for chunk, first in zip(chunks, firsts, strict=False) if first < tokens]


def _too_small(narrow: Contents, size: int) -> TightfitError:
    def least(contents: Contents) -> str:
        return f"{round_up(contents.weight_bytes, MB) // MB}MB"

    leanest = replace(narrow.recipe, group_size=128, head_bits=4, embedding_bits=4, only=None, rank=0, asymmetric=False)
    less = least(Contents(narrow.weight_map, leanest))
    remedy = f" With no options but --group-size 128 --head-bits 4 --embedding-bits 4, it is {less}."
    message = f"--size {format_size(size)} is too small. With these options, the least is {least(narrow)}."
    return TightfitError(message + remedy * (less != least(narrow)))
