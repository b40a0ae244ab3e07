"""Fills in a checkpoint, and records each finished layer so that a stopped job can go on from there."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from tightfit import ops
from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.formats.resolver import WeightResolver
from tightfit.jobs.quantize.calibration import Chunk
from tightfit.jobs.quantize.contents import Contents
from tightfit.jobs.quantize.layers import Bench, Layers
from tightfit.jobs.quantize.passes import Pass, Spill
from tightfit.jobs.quantize.report import LayerReport
from tightfit.jobs.quantize.shards import Shards
from tightfit.jobs.quantize.solver import Solver, solver_bytes
from tightfit.jobs.quantize.source import SourceReader, arena_sizes
from tightfit.jobs.quantize.workspace import Workspace
from tightfit.models.decoder import DecoderModel
from tightfit.progress import Progress
from tightfit.sizes import MIB


class Writing:
    def __init__(self, contents: Contents, decoder: DecoderModel, device: ops.Device, chunks: Sequence[Chunk]) -> None:
        """Without `chunks`, nothing is run, and every matrix is rounded."""
        self.contents, self._decoder, self._device, self._chunks = contents, decoder, device, chunks
        self._layers = Layers(contents, decoder, device, chunks)
        self._tables = [target for target in contents.targets.all if not target.site]
        kinds = {(each.source.size, *each.source[:2]): each.source for each in contents.targets.all}
        self._arena = arena_sizes(kinds.values(), device.threads)

    @property
    def disk_bytes(self) -> int:
        return self.contents.weight_bytes + 2 * 4 * self._decoder.hidden_size * sum(map(len, self._chunks))

    def gpu_minimum(self) -> int:
        return max(self._layers.gpu_minimum(), self._embedding(self.contents.weight_map.formats).gpu_minimum)

    def minimum(self) -> int:
        tables = (solver_bytes(target, self.contents.recipe, self._device.threads) for target in self._tables)
        embedding = self._embedding(self.contents.weight_map.formats).minimum + 4 * MIB if self._chunks else 0
        return sum(self._arena) + max(self._layers.minimum(), embedding, *tables)

    def run(self, workspace: Workspace, folder: Path, room: int, progress: Progress, label: str) -> list[LayerReport]:
        contents, saved = self.contents, workspace.saved.get(folder.name, {"done": 0, "layers": []})
        shards, room = contents.lay_out(folder), room - sum(self._arena)
        written = WeightResolver(Checkpoint(folder, config=contents.config)) if self._chunks else None
        spills = [Spill(folder.with_suffix(f".states-{turn}"), self._decoder.hidden_size) for turn in range(2)]
        done, reports = saved["done"], [LayerReport(**layer) for layer in saved["layers"]]
        with closing(SourceReader(contents.source.open_shards(), self._arena, self._device)) as source:
            solver = Solver(contents, source, shards)
            if not done:
                self._begin(source, solver, shards, progress)
            if not done and written:
                self._embedding(written).run(room, None, spills[0])
            left = sum(each.source.size for each in contents.targets.all if each.site and each.site.block >= done)
            with progress(label, left) as advance:
                for block in range(done, self._layers.count):
                    before, after = spills[block % 2], spills[1 - block % 2]
                    report = self._layers.quantize(block, Bench(solver, written, room, advance), before, after)
                    reports += [report] if report else []
                    files = [*shards.paths, folder, *filter(Path.exists, [after.path])]
                    workspace.save(files, folder.name, {"done": block + 1, "layers": list(map(asdict, reports))})
        for spill in spills:
            spill.path.unlink(missing_ok=True)
        return reports

    def _begin(self, source: SourceReader, solver: Solver, shards: Shards, progress: Progress) -> None:
        """Writes all that does not depend on calibration."""
        size = sum(each.extent.size for each in self.contents.copied) + sum(each.source.size for each in self._tables)
        with progress("Copying", size) as advance:
            for tensor in self.contents.copied:
                for offset, data in source.bytes(tensor):
                    shards.write(tensor.name, offset, data)
                    advance(len(data))
            for target, _ in solver.solve(self._tables, None, trusted=False):
                advance(target.source.size)

    def _embedding(self, formats: WeightResolver) -> Pass:
        return Pass.embedding(self._decoder, formats, self._device, self._chunks)
