"""The `quantize` job: checks a recipe against the model, the budget and the disk, and then runs it."""

import shutil
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import xxhash

from tightfit.checkpoint import adapter
from tightfit.checkpoint.checkpoint import NO_ADAPTER
from tightfit.config import EngineConfig
from tightfit.engine.loader import Hardware
from tightfit.engine.prompt_encoder import PromptEncoder
from tightfit.errors import TightfitError, check_integer
from tightfit.formats.weight import FLOATS
from tightfit.jobs.decide.decider_factory import calibration_decider
from tightfit.jobs.quantize.bit_allocation import BitAllocator
from tightfit.jobs.quantize.calibration import CalibrationReader, Chunk
from tightfit.jobs.quantize.checkpoint_writer import CheckpointWriter
from tightfit.jobs.quantize.model_card import write_model_card
from tightfit.jobs.quantize.output_layout import OutputLayout, side_files
from tightfit.jobs.quantize.recipe import MIN_CALIBRATION_TOKENS, Recipe
from tightfit.jobs.quantize.report import QuantizationReport
from tightfit.jobs.quantize.shards import write_json
from tightfit.jobs.quantize.workspace import Workspace
from tightfit.memory.budget import Budget
from tightfit.progress import Progress, no_progress
from tightfit.runtime.model_loader import open_model
from tightfit.sizes import KIB, MB, round_up
from tightfit.text.text_splitter import ENCODING_BYTES
from tightfit.text.tokenizer_files import describe_vocabulary

_SOURCE_TYPES = {*FLOATS.values(), "e4m3"}
_BYTES_PER_TENSOR = 4 * KIB  # its targets and entries, as Python objects and in a header's JSON
_BYTES_PER_CHUNK = 256
_BYTES_PER_TOKEN = 16
_BYTES_PER_MASK_RUN = 384  # with its output row
_LAPACK_BYTES = 8 * MB  # its code and buffers
_LAYOUTS_WITH_SIZE = 4  # the `OutputLayout`s that --size holds at once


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
        if self._checkpoint.gguf:
            raise TightfitError(
                f"{self._spec.name} is GGUF, and `quantize` starts from safetensors. Use the original model."
            )
        if self._spec.decoder.is_encoder:
            raise TightfitError(f"{self._spec.name} is an encoder, and `quantize` takes only decoders.")
        self._recipe = recipe
        self.workspace = Workspace(out, self._checkpoint)
        self._decoder = self._spec.decoder
        self._device = self._spec.device
        if gpu and not recipe.calibration:
            raise TightfitError("Plain rounding has no work for a GPU. Add --calibration FILE, or leave out --device.")
        self._check_source()
        self._layout = OutputLayout(self._spec.weight_map, recipe)

        self._tokenizer_bytes = 0
        self._tokenizer_parsing_bytes = 0
        self._calibration_is_short = False
        self._chunks = self._read_calibration(recipe.calibration) if recipe.calibration else []
        self._calibration_tokens = sum(map(len, self._chunks))
        self._bit_allocator: BitAllocator | None = None
        if recipe.size is not None:
            self._bit_allocator = BitAllocator(
                self._layout, self._decoder, self._device, self._chunks, target_bytes=recipe.size
            )

        # With --size, the layout is not known until the job runs, so it is planned for the largest that it can be.
        largest = self._writer_for(self._bit_allocator.largest_layout if self._bit_allocator else self._layout)
        steps: list[CheckpointWriter | BitAllocator] = [largest]
        if self._bit_allocator:
            steps.append(self._bit_allocator)
        if gpu:
            gpu.require(max(step.min_gpu_bytes() for step in steps))
        min_bytes = max(step.min_host_bytes() for step in steps)
        self._available_bytes = self._check_budget(hardware.budget, max(min_bytes, bytes_afterwards))
        self.workspace.check(self._identity(), self._disk_bytes(largest))

    def download(self) -> None:
        """Downloads the source's files if they are on the Hub, except weights that are read by range requests."""
        self._checkpoint.download()
        self._checkpoint.source.paths(side_files(self._checkpoint))

    def run(self, progress: Progress = no_progress) -> QuantizationReport:
        """Writes the checkpoint, or finishes the one that a stopped run of the same job began."""
        workspace = self.workspace
        with workspace.building():
            self._copy_side_files()
            layout = self._layout
            if self._bit_allocator:
                layout = self._bit_allocator.choose_layout(workspace, self._available_bytes, progress)
            layers = self._writer_for(layout).write(
                workspace, workspace.model, available_bytes=self._available_bytes, progress=progress, label="Quantizing"
            )
            report = QuantizationReport(
                method=self._recipe.resolved_method,
                source_bytes=sum(tensor.extent.size for tensor in self._checkpoint.tensors) + layout.side_weight_bytes,
                output_bytes=layout.weight_bytes,
                adapter_bytes=layout.adapter_bytes,
                calibration_tokens=self._calibration_tokens,
                layers=layers,
                notes=self._calibration_notes() + layout.notes,
            )
            write_model_card(workspace.model, layout, report)
            write_json(workspace.model / "config.json", layout.config.values)  # last: only now is it a checkpoint
        return report

    def _writer_for(self, layout: OutputLayout) -> CheckpointWriter:
        return CheckpointWriter(layout, self._decoder, self._device, self._chunks)

    def _copy_side_files(self) -> None:
        files = side_files(self._checkpoint)
        for file, source_path in zip(files, self._checkpoint.source.paths(files), strict=True):
            destination = self.workspace.model / file
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source_path, destination)

    def _check_source(self) -> None:
        source = self._checkpoint.source
        if self._checkpoint.adapters or source.size(adapter.CONFIG_FILE) is not None:
            raise TightfitError(f"{source.name} has an adapter beside its weights. Start from a model without one.")
        if self._spec.weight_map.types - _SOURCE_TYPES:
            raise TightfitError(f"{source.name} is already quantized. Start from the original model.")

    def _read_calibration(self, path: Path) -> list[Chunk]:
        """Returns the calibration file's chunks, and notes the memory that the tokenizer took."""
        name = self._checkpoint.source.name
        prompts = PromptEncoder(self._checkpoint, self._decoder.vocab_size)
        tokenizer = prompts.tokenizer
        if tokenizer is None:
            raise TightfitError(f"{name} has no {describe_vocabulary(self._checkpoint)}, so it cannot read a text.")
        self._tokenizer_bytes = tokenizer.resident_bytes
        self._tokenizer_parsing_bytes = max(tokenizer.parsing_bytes, ENCODING_BYTES)

        get_decider = partial(calibration_decider, self._spec, prompts)
        reader = CalibrationReader(prompts, get_decider, self._decoder.max_context, is_prism=self._spec.is_prism)
        chunks = reader.read(path, self._recipe.chunk_tokens, self._recipe.calibration_tokens)
        self._calibration_is_short = reader.reached_end
        tokens = sum(map(len, chunks))
        if tokens < MIN_CALIBRATION_TOKENS:
            raise TightfitError(
                f"{path} has {tokens} tokens. Calibration needs at least {MIN_CALIBRATION_TOKENS}, and does best with "
                f"{Recipe.calibration_tokens:,} or more: about 150 kB of text."
            )
        largest_id = max(int(chunk.ids.max()) for chunk in chunks)
        check_integer(f"A token id of {name}'s tokenizer", largest_id, 0, self._decoder.vocab_size - 1)
        return chunks

    def _calibration_notes(self) -> list[str]:
        found = self._calibration_tokens
        requested = self._recipe.calibration_tokens
        if self._calibration_is_short:
            return [f"{self._recipe.calibration} has only {found:,} tokens, of the {requested:,} that were asked for."]
        return []

    def _check_budget(self, budget: Budget, min_bytes: int) -> int:
        """Returns the bytes that the process's overhead leaves for the work, which must be at least `min_bytes`."""
        checkpoint = self._checkpoint
        calibration_bytes = _BYTES_PER_TOKEN * self._calibration_tokens + _BYTES_PER_CHUNK * len(self._chunks)
        masks = (chunk.masked_prompt.mask for chunk in self._chunks if chunk.masked_prompt)
        calibration_bytes += _BYTES_PER_MASK_RUN * sum(map(len, masks))
        table_bytes = checkpoint.tensors.own_bytes + self._tokenizer_bytes + calibration_bytes
        num_layouts = _LAYOUTS_WITH_SIZE if self._bit_allocator else 1
        layout_bytes = num_layouts * _BYTES_PER_TENSOR * len(checkpoint.tensors)
        thread_pools = 2 if self._chunks else 1  # the solver has one, and a calibration pass has another
        overhead = budget.overhead_bytes(
            threads=thread_pools * self._device.threads,
            on_hub=checkpoint.on_hub,
            remote=checkpoint.is_remote,
            tables=table_bytes + layout_bytes,
            gpu=self._device.gpu,
        )
        if self._recipe.rank:
            overhead += _LAPACK_BYTES
        opening_peak = budget.opening_peak_bytes(
            on_hub=checkpoint.on_hub,
            tables=table_bytes,
            index_bytes=self._spec.index_bytes,
            tokenizer=self._tokenizer_parsing_bytes,
        )
        min_budget = round_up(max(overhead + min_bytes, opening_peak), MB)
        if budget.bytes < min_budget:
            raise budget.too_small_error(min_budget)
        return budget.bytes - overhead

    def _disk_bytes(self, largest: CheckpointWriter) -> int:
        """Returns the most disk that the job uses at any time. `largest` writes the largest output that it may have."""
        disk_bytes = largest.disk_bytes
        if self._bit_allocator:
            beyond_size = max(0, largest.layout.weight_bytes - self._bit_allocator.target_bytes)
            # The draft is removed before the output is written.
            disk_bytes = max(self._bit_allocator.disk_bytes, disk_bytes - beyond_size)
        side_file_bytes = sum(self._checkpoint.source.size(file) or 0 for file in side_files(self._checkpoint))
        return disk_bytes + side_file_bytes - self._layout.side_weight_bytes  # those are counted as weights already

    def _identity(self) -> dict[str, object]:
        """Returns all that decides the output's bytes. The journal stores it, and errors quote its keys."""
        calibration_hash = xxhash.xxh3_128()
        for chunk in self._chunks:
            calibration_hash.update(len(chunk).to_bytes(4) + chunk.ids.tobytes())
        options = asdict(self._recipe) | {
            "method": self._recipe.resolved_method,
            "group_size": self._layout.writer.group_size,
            "calibration": calibration_hash.hexdigest(),
        }
        flags = {f"--{name.replace('_', '-')}": value for name, value in options.items()}
        return {"the source": self._checkpoint.fingerprint()} | flags
