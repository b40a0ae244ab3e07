"""Writes a smaller copy of a checkpoint, inside the budget."""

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
from tightfit.jobs.decide.choice import choose_decider
from tightfit.jobs.quantize.calibration import Calibration, Chunk
from tightfit.jobs.quantize.contents import Contents, side_files
from tightfit.jobs.quantize.recipe import LEAST_TOKENS, Recipe
from tightfit.jobs.quantize.report import Report
from tightfit.jobs.quantize.shards import write_json
from tightfit.jobs.quantize.sizing import Sizing
from tightfit.jobs.quantize.workspace import Workspace
from tightfit.jobs.quantize.writing import Writing
from tightfit.memory.budget import Budget
from tightfit.progress import Progress, no_progress
from tightfit.runtime.model_loader import open_model
from tightfit.sizes import KIB, MB, round_up
from tightfit.text.corpus import ENCODING_BYTES

_PER_TENSOR = 4 * KIB  # its targets and entries, in Python objects and in a header's JSON
_PER_CHUNK = 256
_LINEAR_ALGEBRA = 8 * MB  # LAPACK's code and buffers
_SIZING_COPIES = 4  # of the contents


class Quantization:
    """A job that has been checked in every way that needs no weight, and is ready to `run`."""

    def __init__(
        self,
        config: EngineConfig,
        hardware: Hardware,
        *,
        out: Path,
        recipe: Recipe,
        bytes_afterwards: int = 0,
    ) -> None:
        """`bytes_afterwards` is the memory that the caller needs once the job has run."""
        budget, gpu = hardware.budget, hardware.gpu
        self._spec = spec = open_model(replace(config, adapter=NO_ADAPTER), positions=recipe.chunk_tokens, gpu=gpu)
        self._checkpoint = checkpoint = spec.base_checkpoint
        self._recipe = recipe
        self.workspace = Workspace(out, checkpoint)
        self._decoder = decoder = spec.decoder
        self._device = device = spec.device
        if gpu and not recipe.calibration:
            raise TightfitError("Plain rounding has no work for a GPU. Add --calibration FILE, or leave out --device.")
        name = checkpoint.source.name
        if checkpoint.adapters or checkpoint.source.size(adapter.CONFIG_FILE) is not None:
            raise TightfitError(f"{name} has an adapter beside its weights. Start from a model without one.")
        weight_map = spec.weight_map
        if weight_map.types - {*FLOATS.values(), "e4m3"}:
            raise TightfitError(f"{name} is already quantized. Start from the original model.")
        self._contents = Contents(weight_map, recipe)

        self._tokenizer_bytes = self._parsing_bytes = 0
        self._chunks = self._calibration(recipe.calibration) if recipe.calibration else []
        self._tokens = sum(map(len, self._chunks))
        self._sizing = (
            None if recipe.size is None else Sizing(self._contents, recipe.size, decoder, device, self._chunks)
        )
        largest = Writing(self._sizing.widest if self._sizing else self._contents, decoder, device, self._chunks)
        if gpu:
            gpu.require(max(largest.gpu_minimum(), self._sizing.gpu_minimum() if self._sizing else 0))
        least = max(largest.minimum(), self._sizing.minimum() if self._sizing else 0, bytes_afterwards)
        self._room = self._check_budget(budget, least)

        disk = largest.disk_bytes
        if self._sizing:
            disk = max(self._sizing.disk_bytes, disk - max(0, largest.contents.weight_bytes - (recipe.size or 0)))
        disk += sum(checkpoint.source.size(file) or 0 for file in side_files(checkpoint)) - self._contents.side_bytes
        self.workspace.check(self._identity(), disk)

    def download(self) -> None:
        """Fetches the source's files, if they are on the Hub, but for weights that are read by the range."""
        self._checkpoint.download()
        self._checkpoint.source.paths(side_files(self._checkpoint))

    def run(self, progress: Progress = no_progress) -> Report:
        checkpoint, workspace, files = self._checkpoint, self.workspace, side_files(self._checkpoint)
        with workspace.building():
            for file, path in zip(files, checkpoint.source.paths(files), strict=True):
                (workspace.model / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, workspace.model / file)
            contents = self._sizing.choose(workspace, self._room, progress) if self._sizing else self._contents
            writing = Writing(contents, self._decoder, self._device, self._chunks)
            layers = writing.run(workspace, workspace.model, self._room, progress, "Quantizing")
            write_json(workspace.model / "config.json", contents.config.values)  # last: only now is it a checkpoint
        asked = self._recipe.calibration_tokens
        short = [f"{self._recipe.calibration} has only {self._tokens:,} tokens, of the {asked:,} that were asked for."]
        return Report(
            method="gptq" if self._recipe.gptq else "rtn",
            source_bytes=sum(tensor.extent.size for tensor in checkpoint.tensors) + contents.side_bytes,
            output_bytes=contents.weight_bytes,
            adapter_bytes=contents.adapter_bytes,
            calibration_tokens=self._tokens,
            layers=layers,
            notes=short * (0 < self._tokens < asked) + contents.notes,
        )

    def _calibration(self, path: Path) -> list[Chunk]:
        checkpoint, recipe, name = self._checkpoint, self._recipe, self._checkpoint.source.name
        prompts = PromptEncoder(checkpoint, self._decoder.vocab_size)
        if (tokenizer := prompts.tokenizer) is None:
            raise TightfitError(f"{name} has no tokenizer.json or tiktoken.model, so it cannot read a text.")
        self._tokenizer_bytes, self._parsing_bytes = tokenizer.own_bytes, max(tokenizer.parsing_bytes, ENCODING_BYTES)
        decider = partial(choose_decider, self._spec, prompts)
        calibration = Calibration(prompts, decider, self._decoder.max_context)
        chunks = calibration.read(path, recipe.chunk_tokens, recipe.calibration_tokens)
        if (tokens := sum(map(len, chunks))) < LEAST_TOKENS:
            raise TightfitError(
                f"{path} has {tokens} tokens. Calibration needs at least {LEAST_TOKENS}, and does best with "
                f"{Recipe.calibration_tokens:,} or more: about 150 kB of text."
            )
        check_integer(f"A token id of {name}'s tokenizer", max(map(max, chunks)), 0, self._decoder.vocab_size - 1)
        return chunks

    def _check_budget(self, budget: Budget, least: int) -> int:
        """Gives the room that is left for the work."""
        checkpoint, on_hub = self._checkpoint, self._checkpoint.on_hub
        tables = (
            checkpoint.tensors.own_bytes + self._tokenizer_bytes + 16 * self._tokens + _PER_CHUNK * len(self._chunks)
        )
        objects = _PER_TENSOR * len(checkpoint.tensors) * (_SIZING_COPIES if self._sizing else 1)
        threads = self._device.threads * (2 if self._chunks else 1)
        overhead = budget.overhead(
            threads=threads, on_hub=on_hub, remote=checkpoint.is_remote, tables=tables + objects, gpu=self._device.gpu
        )
        overhead += _LINEAR_ALGEBRA * bool(self._recipe.rank)
        index_bytes = self._spec.index_bytes
        reached = budget.opening_peak(
            on_hub=on_hub, tables=tables, index_bytes=index_bytes, tokenizer=self._parsing_bytes
        )
        if budget.bytes < (minimum := round_up(max(overhead + least, reached), MB)):
            raise budget.too_small_error(minimum)
        return budget.bytes - overhead

    def _identity(self) -> dict[str, object]:
        """All that decides the output's bytes, by the names that a message would give."""
        checkpoint, text = self._checkpoint, xxhash.xxh3_128()
        for chunk in self._chunks:
            text.update(len(chunk).to_bytes(4) + chunk.tobytes())
        options = asdict(self._recipe) | {
            "method": "gptq" if self._recipe.gptq else "rtn",
            "group_size": self._contents.writer.group,
            "calibration": text.hexdigest(),
        }
        stamp = checkpoint.source.stamp(["config.json", *checkpoint.tensors.files])
        return {"the source": stamp} | {f"--{name.replace('_', '-')}": value for name, value in options.items()}
