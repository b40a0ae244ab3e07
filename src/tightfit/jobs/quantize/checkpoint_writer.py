"""Writes a quantized checkpoint's weights, and journals each finished layer so that a stopped job can resume."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict
from itertools import chain
from pathlib import Path

from tightfit import ops
from tightfit.formats.resolver import WeightResolver
from tightfit.jobs.quantize.branch_pass import TABLE_MARGIN_BYTES, BranchPass, HiddenStateFile
from tightfit.jobs.quantize.calibration import Chunk
from tightfit.jobs.quantize.layer_quantizer import HiddenStates, LayerQuantizer, SolverContext
from tightfit.jobs.quantize.report import LayerReport
from tightfit.jobs.quantize.solver import MatrixSolver, solver_bytes
from tightfit.jobs.quantize.source_reader import SourceReader, plan_source_buffers
from tightfit.jobs.quantize.targets import Layout, Output
from tightfit.jobs.quantize.workspace import Workspace
from tightfit.models.decoder import DecoderModel
from tightfit.progress import Progress
from tightfit.sizes import MB

_JOURNALED_COPY_BYTES = 1000 * MB  # some sources are nearly all experts that are copied
_STATE_FILES = 2  # each block reads one and writes the other


class CheckpointWriter:
    """Writes all the tensors of a `Layout`. Without `chunks`, no token is run, and every matrix is rounded.

    Args:
        is_draft: Whether speed matters more than accuracy, so that the source is not run beside the output.
    """

    def __init__(
        self,
        layout: Layout,
        decoder: DecoderModel,
        device: ops.Device,
        chunks: Sequence[Chunk],
        *,
        is_draft: bool = False,
    ) -> None:
        self.layout = layout
        self._decoder = decoder
        self._device = device
        self._chunks = chunks
        self._follows_original = bool(chunks) and layout.recipe.gptq and not is_draft and not device.gpu
        self._layer_quantizer = LayerQuantizer(layout, decoder, device, chunks, follows_original=self._follows_original)
        self._embeddings = [target for target in layout.targets if not target.site]
        sources = [target.source for target in layout.targets] + list(layout.other_weights)
        one_of_each_shape = {(weight.size, weight.rows, weight.columns): weight for weight in sources}
        self._source_buffers = plan_source_buffers(one_of_each_shape.values(), device.threads)
        self._held_bytes = self._source_buffers.total_bytes + self._layer_quantizer.recording_index_bytes()

    @property
    def disk_bytes(self) -> int:
        state_file_bytes = 4 * self._decoder.state_width * sum(map(len, self._chunks))
        models = 2 if self._follows_original else 1
        calibration_bytes = models * _STATE_FILES * state_file_bytes + self._layer_quantizer.recording_bytes()
        return self.layout.disk_bytes + calibration_bytes

    def min_gpu_bytes(self) -> int:
        embedding_pass = self._embedding_pass(self.layout.weight_map.formats)
        return max(self._layer_quantizer.min_gpu_bytes(), embedding_pass.min_gpu_bytes)

    def min_host_bytes(self) -> int:
        step_bytes = [solver_bytes(target, self.layout.recipe, self._device.threads) for target in self._embeddings]
        if self._chunks:
            embedding_pass = self._embedding_pass(self.layout.weight_map.formats)
            step_bytes.append(embedding_pass.min_host_bytes + TABLE_MARGIN_BYTES)
        step_bytes += [self.layout.other_host_bytes, self._layer_quantizer.min_host_bytes()]
        return self._held_bytes + max(step_bytes)

    def write(
        self, workspace: Workspace, folder: Path, *, available_bytes: int, progress: Progress, label: str
    ) -> list[LayerReport]:
        """Writes the weights into `folder`, after the last block in the journal, and returns every layer's report."""
        layout = self.layout
        saved = workspace.saved.get(folder.name, {"done": 0, "layers": []})
        blocks_done = saved["done"]
        reports = [LayerReport(**layer) for layer in saved["layers"]]
        available_bytes -= self._held_bytes
        output = layout.create_files(folder)
        states = [self._hidden_states(folder, index) for index in range(_STATE_FILES)]
        recordings_folder = folder.with_suffix(".inputs")

        source_files = layout.weight_map.formats.checkpoint.open_shards()
        with closing(SourceReader(source_files, self._source_buffers, self._device)) as source:
            solver = MatrixSolver(layout.recipe, source, output)
            if not blocks_done:
                self._write_uncalibrated(solver, workspace, folder, progress)
            if not blocks_done or saved.get("states") != self._states_kind:
                if blocks_done:
                    workspace.save(folder.name, saved | {"states": None})
                self._compute_states(output, blocks_done, states[blocks_done % _STATE_FILES], available_bytes)
            with progress(label, self._source_bytes_from(blocks_done)) as advance:
                context = SolverContext(solver, recordings_folder, available_bytes=available_bytes, advance=advance)
                for block in range(blocks_done, self._layer_quantizer.num_blocks):
                    inputs = states[block % _STATE_FILES]
                    outputs = states[(block + 1) % _STATE_FILES]
                    if report := self._layer_quantizer.quantize(block, context, inputs=inputs, outputs=outputs):
                        reports.append(report)
                    written = [*output.paths, folder, *(file.path for file in outputs if file.path.exists())]
                    record = {"done": block + 1, "layers": list(map(asdict, reports)), "states": self._states_kind}
                    workspace.save(folder.name, record, written=written)
        for state_file in chain.from_iterable(states):
            state_file.path.unlink(missing_ok=True)
        shutil.rmtree(recordings_folder, ignore_errors=True)
        return reports

    def _hidden_states(self, folder: Path, index: int) -> HiddenStates:
        width = self._decoder.state_width
        return HiddenStates(
            quantized=HiddenStateFile(folder.with_suffix(f".states-{index}"), width),
            original=HiddenStateFile(folder.with_suffix(f".original-states-{index}"), width),
        )

    @property
    def _states_kind(self) -> str:
        """What the files of hidden states hold. A job that began on another device, or at version 1, has others."""
        return "both models" if self._follows_original else "the quantized model"

    def _compute_states(self, output: Output, blocks_done: int, states: HiddenStates, available_bytes: int) -> None:
        """Embeds the tokens, and runs them through the layers that have been written."""
        models: list[tuple[Callable[[int | None], WeightResolver], HiddenStateFile]] = []
        if self._chunks:
            models.append((output.begin_block, states.quantized))
        if self._follows_original:
            models.append((lambda block: self.layout.weight_map.formats, states.original))
        for weights_of, file in models:
            self._embedding_pass(weights_of(None)).forward(available_bytes, inputs=None, outputs=file)
            for block, layer in enumerate(self._decoder.layers[:blocks_done]):
                for branch in layer.branches:
                    branch_pass = BranchPass(
                        self._decoder, branch, weights=weights_of(block), device=self._device, chunks=self._chunks
                    )
                    branch_pass.forward(available_bytes, inputs=file, outputs=file)

    def _write_uncalibrated(self, solver: MatrixSolver, workspace: Workspace, folder: Path, progress: Progress) -> None:
        """Writes what does not depend on calibration: the tensors that are no targets, and the rounded embedding."""
        copied_bytes = journaled_bytes = workspace.saved.get(folder.name, {}).get("copied", 0)
        embedding_bytes = sum(target.source.size for target in self._embeddings)
        with progress("Copying", self.layout.other_bytes - copied_bytes + embedding_bytes) as advance:

            def record_copy(size: int) -> None:
                nonlocal copied_bytes, journaled_bytes
                copied_bytes += size
                if copied_bytes - journaled_bytes >= _JOURNALED_COPY_BYTES:
                    record = {"done": 0, "layers": [], "copied": copied_bytes}
                    workspace.save(folder.name, record, written=[*solver.output.paths, folder])
                    journaled_bytes = copied_bytes
                advance(size)

            solver.output.write_others(solver.source, record_copy, done_bytes=copied_bytes)
            for target, _ in solver.solve(self._embeddings, hessian=None, trusted=False):
                advance(target.source.size)

    def _source_bytes_from(self, block: int) -> int:
        """Returns the size in the source of the matrices that are quantized in `block` and after it."""
        targets = self.layout.targets
        return sum(target.source.size for target in targets if target.site and target.site.block >= block)

    def _embedding_pass(self, weights: WeightResolver) -> BranchPass:
        return BranchPass.for_embedding(self._decoder, weights=weights, device=self._device, chunks=self._chunks)
