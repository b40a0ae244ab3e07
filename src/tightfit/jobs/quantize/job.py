"""The `quantize` job: checks a recipe against the model, the budget and the disk, and then runs it."""

import shutil
from dataclasses import asdict, replace
from pathlib import Path

from tightfit.checkpoint import adapter
from tightfit.checkpoint.checkpoint import NO_ADAPTER
from tightfit.config import EngineConfig
from tightfit.engine.loader import Hardware
from tightfit.errors import TightfitError
from tightfit.jobs.quantize.calibration_text import CalibrationText
from tightfit.jobs.quantize.checkpoint_writer import CheckpointWriter
from tightfit.jobs.quantize.model_card import write_model_card
from tightfit.jobs.quantize.output_layout import OutputLayout
from tightfit.jobs.quantize.output_plan import OutputPlan, plan_safetensors
from tightfit.jobs.quantize.recipe import GGUF, Recipe
from tightfit.jobs.quantize.report import QuantizationReport
from tightfit.jobs.quantize.sensitivity import SensitivityMeasurement
from tightfit.jobs.quantize.shards import write_json
from tightfit.jobs.quantize.targets import FinalLayout
from tightfit.jobs.quantize.workspace import Workspace
from tightfit.memory.budget import Budget
from tightfit.progress import Progress, no_progress
from tightfit.runtime.model_loader import open_model
from tightfit.sizes import KIB, MB, round_up

_BYTES_PER_TENSOR = 4 * KIB  # its targets and entries, as Python objects and in a header's JSON
_BYTES_PER_TARGET = 2 * KIB  # this counts where one tensor stacks many experts
_LAPACK_BYTES = 8 * MB  # its code and buffers
_LAYOUTS_WITH_SIZE = 4  # the layouts that --size holds at once


class QuantizeJob:
    """A quantization job that has passed every check that needs no weight, and is ready to `run`.

    Args:
        bytes_afterwards: The memory that the caller needs once the job has run.
    """

    def __init__(
        self,
        config: EngineConfig,
        hardware: Hardware,
        *,
        out: Path,
        recipe: Recipe,
        bytes_afterwards: int = 0,
    ) -> None:
        gpu = hardware.gpu
        self._spec = open_model(replace(config, adapter=NO_ADAPTER), positions=recipe.chunk_tokens, gpu=gpu)
        self._checkpoint = self._spec.base_checkpoint
        if self._spec.decoder.is_encoder:
            raise TightfitError(f"{self._spec.name} is an encoder, and `quantize` takes only decoders.")
        self._recipe = recipe
        self.workspace = Workspace(out, self._checkpoint, is_folder=recipe.format != GGUF)
        self._decoder = self._spec.decoder
        self._device = self._spec.device
        if gpu and not recipe.calibration:
            raise TightfitError("Plain rounding has no work for a GPU. Add --calibration FILE, or leave out --device.")
        if self._checkpoint.adapters or self._checkpoint.source.size(adapter.CONFIG_FILE) is not None:
            raise TightfitError(f"{self._spec.name} has an adapter beside its weights. Start from a model without one.")
        self._plan = self._plan_output()

        self._text = CalibrationText(self._spec, recipe, hardware.budget)
        self._chunks = self._text.chunks

        largest = self._writer_for(self._plan.largest_layout)
        steps: list[CheckpointWriter | SensitivityMeasurement] = [largest]
        self._sensitivity: SensitivityMeasurement | None = None
        if (allocator := self._plan.allocator) and self._plan.largest_layout.weight_bytes > allocator.target_bytes:
            self._sensitivity = SensitivityMeasurement(
                allocator.draft, allocator.probed_targets, self._decoder, self._device, self._chunks
            )
            steps.append(self._sensitivity)
        if gpu:
            writing_bytes = self._text.self_calibration.min_gpu_bytes() if self._text.self_calibration else 0
            gpu.require(max(writing_bytes, *(step.min_gpu_bytes() for step in steps)))
        min_bytes = max(step.min_host_bytes() for step in steps)
        self._available_bytes = self._check_budget(hardware.budget, max(min_bytes, bytes_afterwards))
        self.workspace.check(self._identity(), self._disk_bytes(largest))

    def download(self) -> None:
        """Downloads the source's files if they are on the Hub, except weights that are read by range requests."""
        self._checkpoint.download()
        self._checkpoint.source.paths(self._plan.side_files)

    def run(self, progress: Progress = no_progress) -> QuantizationReport:
        """Writes the checkpoint, or finishes the one that a stopped run of the same job began."""
        workspace = self.workspace
        with workspace.building():
            self._copy_side_files()
            if self._text.self_calibration:
                self._text.self_calibration.write(workspace, progress, held_bytes=self._layout_bytes())
            layout = self._plan.largest_layout
            if self._plan.allocator and self._sensitivity:
                costs = self._sensitivity.costs(workspace, self._available_bytes, progress)
                layout = self._plan.allocator.allocate(costs)
            workspace.require_new_files(layout.weight_files)
            layers = self._writer_for(layout).write(
                workspace, workspace.model, available_bytes=self._available_bytes, progress=progress, label="Quantizing"
            )
            report = QuantizationReport(
                method=self._recipe.resolved_method,
                source_bytes=sum(tensor.extent.size for tensor in self._checkpoint.tensors) + layout.side_weight_bytes,
                output_bytes=layout.weight_bytes,
                weight_files=list(layout.weight_files),
                adapter_bytes=layout.adapter_bytes,
                calibration_tokens=self._text.tokens,
                layers=layers,
                notes=self._text.notes + layout.notes,
            )
            if isinstance(layout, OutputLayout):
                write_model_card(workspace.model, layout, report)
                write_json(workspace.model / "config.json", layout.config.values)  # last: only now is it a checkpoint
        return report

    def _plan_output(self) -> OutputPlan:
        if self._recipe.format != GGUF:
            return plan_safetensors(self._spec, self._recipe)
        from tightfit.jobs.quantize.gguf.output_plan import plan_gguf  # only a GGUF should pay for its tables

        return plan_gguf(self._spec, self._recipe, self.workspace)

    def _writer_for(self, layout: FinalLayout) -> CheckpointWriter:
        return CheckpointWriter(layout, self._decoder, self._device, self._chunks)

    def _copy_side_files(self) -> None:
        files = self._plan.side_files
        for file, source_path in zip(files, self._checkpoint.source.paths(files), strict=True):
            destination = self.workspace.model / file
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source_path, destination)

    def _check_budget(self, budget: Budget, min_bytes: int) -> int:
        """Returns the bytes that the process's overhead leaves for the work, which must be at least `min_bytes`."""
        checkpoint = self._checkpoint
        table_bytes = checkpoint.tensors.own_bytes + self._text.held_bytes
        thread_pools = 2 if self._chunks else 1  # the solver has one, and a calibration pass has another
        overhead = budget.overhead_bytes(
            threads=thread_pools * self._device.threads,
            on_hub=checkpoint.on_hub,
            remote=checkpoint.is_remote,
            tables=table_bytes + self._layout_bytes(),
            gpu=self._device.gpu,
        )
        if self._chunks:
            overhead += _LAPACK_BYTES
        opening_peak = budget.opening_peak_bytes(
            on_hub=checkpoint.on_hub,
            tables=table_bytes,
            index_bytes=self._spec.index_bytes,
            tokenizer=max(self._text.parsing_bytes, self._plan.parsing_bytes),
        )
        writing_budget = 0
        if self_calibration := self._text.self_calibration:
            writing_budget = self_calibration.min_budget(held_bytes=self._layout_bytes())
        min_budget = round_up(max(overhead + min_bytes, opening_peak, writing_budget), MB)
        if budget.bytes < min_budget:
            raise budget.too_small_error(min_budget)
        return budget.bytes - overhead

    def _layout_bytes(self) -> int:
        """Returns the memory of the output's plan, and of the layouts that the job holds at once."""
        num_layouts = _LAYOUTS_WITH_SIZE if self._plan.allocator else 1
        tensor_bytes = _BYTES_PER_TENSOR * len(self._checkpoint.tensors)
        target_bytes = _BYTES_PER_TARGET * len(self._plan.largest_layout.targets)
        return self._plan.held_bytes + num_layouts * max(tensor_bytes, target_bytes)

    def _disk_bytes(self, largest: CheckpointWriter) -> int:
        """Returns the most disk that the job uses at any time. `largest` writes the largest output that it may have."""
        disk_bytes = largest.disk_bytes
        if self._plan.allocator and self._sensitivity:
            beyond_size = self._plan.largest_layout.weight_bytes - self._plan.allocator.target_bytes
            # The draft is removed before the output is written.
            disk_bytes = max(self._sensitivity.disk_bytes, disk_bytes - beyond_size)
        if self._text.self_calibration:
            disk_bytes += self._text.self_calibration.disk_bytes
        side_file_bytes = sum(self._checkpoint.source.size(file) or 0 for file in self._plan.side_files)
        side_file_bytes -= self._plan.largest_layout.side_weight_bytes  # those are counted as weights already
        return disk_bytes + side_file_bytes

    def _identity(self) -> dict[str, object]:
        """Returns all that decides the output's bytes. The journal stores it, and errors quote its keys."""
        options = asdict(self._recipe) | {
            "method": self._recipe.resolved_method,
            "bits": self._recipe.layer_bits,
            "calibration": self._text.identity,
        }
        flags = {f"--{name.replace('_', '-')}": value for name, value in options.items()}
        return {"the source": self._checkpoint.fingerprint(), **flags, **self._plan.identity}
