"""Writes a quantized checkpoint's weights, and journals each finished layer so that a stopped job can resume."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from tightfit import ops
from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.formats.resolver import WeightResolver
from tightfit.jobs.quantize.branch_pass import TABLE_MARGIN_BYTES, BranchPass, HiddenStateFile
from tightfit.jobs.quantize.calibration import Chunk
from tightfit.jobs.quantize.layer_quantizer import LayerQuantizer, SolverContext
from tightfit.jobs.quantize.output_layout import OutputLayout
from tightfit.jobs.quantize.report import LayerReport
from tightfit.jobs.quantize.shards import ShardWriter
from tightfit.jobs.quantize.solver import MatrixSolver, solver_bytes
from tightfit.jobs.quantize.source_reader import SourceReader, plan_source_buffers
from tightfit.jobs.quantize.workspace import Workspace
from tightfit.models.decoder import DecoderModel
from tightfit.progress import Progress

_STATE_FILES = 2  # each block reads one and writes the other


class CheckpointWriter:
    """Writes all the tensors of an `OutputLayout`. Without `chunks`, no token is run, and every matrix is rounded."""

    def __init__(
        self, layout: OutputLayout, decoder: DecoderModel, device: ops.Device, chunks: Sequence[Chunk]
    ) -> None:
        self.layout = layout
        self._decoder = decoder
        self._device = device
        self._chunks = chunks
        self._layer_quantizer = LayerQuantizer(layout, decoder, device, chunks)
        self._embeddings = [target for target in layout.targets.all if not target.site]
        sources = (target.source for target in layout.targets.all)
        one_of_each_shape = {(weight.size, weight.rows, weight.columns): weight for weight in sources}
        self._source_buffers = plan_source_buffers(one_of_each_shape.values(), device.threads)

    @property
    def disk_bytes(self) -> int:
        state_file_bytes = 4 * self._decoder.state_width * sum(map(len, self._chunks))
        return self.layout.weight_bytes + _STATE_FILES * state_file_bytes

    def min_gpu_bytes(self) -> int:
        embedding_pass = self._embedding_pass(self.layout.weight_map.formats)
        return max(self._layer_quantizer.min_gpu_bytes(), embedding_pass.min_gpu_bytes)

    def min_host_bytes(self) -> int:
        step_bytes = [solver_bytes(target, self.layout.recipe, self._device.threads) for target in self._embeddings]
        if self._chunks:
            embedding_pass = self._embedding_pass(self.layout.weight_map.formats)
            step_bytes.append(embedding_pass.min_host_bytes + TABLE_MARGIN_BYTES)
        step_bytes.append(self._layer_quantizer.min_host_bytes())
        return self._source_buffers.total_bytes + max(step_bytes)

    def write(
        self, workspace: Workspace, folder: Path, *, available_bytes: int, progress: Progress, label: str
    ) -> list[LayerReport]:
        """Writes the weights into `folder`, after the last block in the journal, and returns every layer's report."""
        layout = self.layout
        saved = workspace.saved.get(folder.name, {"done": 0, "layers": []})
        blocks_done = saved["done"]
        reports = [LayerReport(**layer) for layer in saved["layers"]]
        available_bytes -= self._source_buffers.total_bytes
        shards = layout.create_files(folder)
        output_weights = WeightResolver(Checkpoint(folder, config=layout.config)) if self._chunks else None
        state_files = [
            HiddenStateFile(folder.with_suffix(f".states-{index}"), self._decoder.state_width)
            for index in range(_STATE_FILES)
        ]

        with closing(SourceReader(layout.source.open_shards(), self._source_buffers, self._device)) as source:
            solver = MatrixSolver(layout, source, shards)
            if not blocks_done:
                self._write_uncalibrated(solver, shards, progress)
                if output_weights:
                    self._embedding_pass(output_weights).forward(available_bytes, inputs=None, outputs=state_files[0])
            with progress(label, self._source_bytes_from(blocks_done)) as advance:
                context = SolverContext(solver, output_weights, available_bytes=available_bytes, advance=advance)
                for block in range(blocks_done, self._layer_quantizer.num_blocks):
                    inputs = state_files[block % _STATE_FILES]
                    outputs = state_files[(block + 1) % _STATE_FILES]
                    if report := self._layer_quantizer.quantize(block, context, inputs=inputs, outputs=outputs):
                        reports.append(report)
                    written = [*shards.paths, folder]
                    if outputs.path.exists():
                        written.append(outputs.path)
                    record = {"done": block + 1, "layers": list(map(asdict, reports))}
                    workspace.save(folder.name, record, written=written)
        for state_file in state_files:
            state_file.path.unlink(missing_ok=True)
        return reports

    def _write_uncalibrated(self, solver: MatrixSolver, shards: ShardWriter, progress: Progress) -> None:
        """Writes what does not depend on calibration: the tensors that are copied, and the rounded embedding."""
        copied_bytes = sum(tensor.extent.size for tensor in self.layout.copied_tensors)
        embedding_bytes = sum(target.source.size for target in self._embeddings)
        with progress("Copying", copied_bytes + embedding_bytes) as advance:
            for tensor in self.layout.copied_tensors:
                for offset, data in solver.source.read_bytes(tensor):
                    shards.write(tensor.name, offset, data)
                    advance(len(data))
            for target, _ in solver.solve(self._embeddings, hessian=None, trusted=False):
                advance(target.source.size)

    def _source_bytes_from(self, block: int) -> int:
        """Returns the size in the source of the matrices that are quantized in `block` and after it."""
        targets = self.layout.targets.all
        return sum(target.source.size for target in targets if target.site and target.site.block >= block)

    def _embedding_pass(self, weights: WeightResolver) -> BranchPass:
        return BranchPass.for_embedding(self._decoder, weights=weights, device=self._device, chunks=self._chunks)
