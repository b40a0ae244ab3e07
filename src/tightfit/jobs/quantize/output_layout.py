"""A safetensors output: its tensors, files and config, all known before any weight is read, and their writer."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from tightfit.checkpoint import adapter
from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.checkpoint.config import Config
from tightfit.checkpoint.tensor_index import INDEX_FILE, SINGLE_FILE
from tightfit.formats.resolver import WeightResolver
from tightfit.formats.stored_module import tensors_of
from tightfit.jobs.quantize import shards
from tightfit.jobs.quantize.module_targets import ModuleTarget, TargetSelection
from tightfit.jobs.quantize.recipe import Recipe
from tightfit.jobs.quantize.shards import ShardWriter, TensorEntry, write_json
from tightfit.jobs.quantize.source_reader import SourceReader
from tightfit.jobs.quantize.targets import QuantTarget
from tightfit.jobs.quantize.writers.compressed_tensors import transformers_name
from tightfit.jobs.quantize.writers.format_writer import QuantizedModule, create_format_writer, to_float_type
from tightfit.memory.weight_map import WeightMap
from tightfit.ops.linalg import Floats, QuantizedRows

_WEIGHT_SUFFIXES = {".bin", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".onnx_data", ".ot", ".pt", ".pth", ".tflite"}
_TIED_KEY = "tie_word_embeddings"
_SENTENCE_TRANSFORMERS_MODULE = re.compile(r"\d+_[A-Z]\w*/")
"""A folder such as 2_Dense/. Its weights are its own, and not a copy of the model's."""


class OutputLayout:
    """The `Layout` of a safetensors checkpoint: every tensor, file and setting that a recipe makes of a source.

    Args:
        promoted_units: The units that get 8 bits, whatever the recipe says.
    """

    other_weights = ()
    other_host_bytes = 0

    def __init__(self, weight_map: WeightMap, recipe: Recipe, promoted_units: Collection[str] = ()) -> None:
        self.weight_map = weight_map
        self.recipe = recipe
        self.source = weight_map.formats.checkpoint
        self.writer = create_format_writer(weight_map, recipe)
        self.selection = TargetSelection(weight_map, recipe, self.writer, promoted_units)
        self.targets = self.selection.all
        modules = self.selection.modules
        self.notes = [*self.selection.notes, *self.writer.notes(modules, self.selection.unquantized)]

        source_modules = dict.fromkeys(target.source_module for target in self.targets)
        self.replaced_tensors = {module: self._tensors_except_bias(module) for module in source_modules}
        """The names of the tensors that quantizing replaces, by their module in the source."""
        replaced_names = {name for names in self.replaced_tensors.values() for name in names}
        self.copied_tensors = [tensor for tensor in self.source.tensors if tensor.name not in replaced_names]

        entry_groups: list[list[TensorEntry]] = [
            [(tensor.name, tensor.dtype, tensor.shape)] for tensor in self.copied_tensors
        ]
        entry_groups += [self.writer.entries(module) for module in modules]
        self.files = shards.split_into_shards(sorted(entry_groups))
        self._all_adapter_entries = [entry for module in modules for entry in self.adapter_entries(module)]

    @cached_property
    def weight_bytes(self) -> int:
        """The size of all the output's safetensors files."""
        shard_bytes = sum(map(shards.file_bytes, self.files.values()))
        return shard_bytes + self.adapter_bytes + self.side_weight_bytes

    @property
    def weight_files(self) -> list[str]:
        return list(self.files)

    @property
    def disk_bytes(self) -> int:
        return self.weight_bytes

    @property
    def other_bytes(self) -> int:
        return sum(tensor.extent.size for tensor in self.copied_tensors)

    @cached_property
    def side_weight_bytes(self) -> int:
        """The size of the safetensors files that are copied whole, such as a decision model's head."""
        files = (file for file in side_files(self.source) if file.endswith(".safetensors"))
        return sum(self.source.source.size(file) or 0 for file in files)

    @cached_property
    def adapter_bytes(self) -> int:
        return shards.file_bytes(self._all_adapter_entries) if self._all_adapter_entries else 0

    @cached_property
    def config(self) -> Config:
        """The output's config.json."""
        format_settings = self.writer.config(self.selection.modules, self.selection.unquantized)
        values = {**self.source.config.values, **format_settings}
        text_config = values.get("text_config") or {}
        if "quantization_config" in text_config and values.get("quantization_config"):
            # The source's nested setting would take precedence over the new one.
            values["text_config"] = {key: value for key, value in text_config.items() if key != "quantization_config"}
        if self.weight_map.has_head and not self.weight_map.tied:
            # A config that says tied, or a family's default, would make other tools drop the stored head.
            values[_TIED_KEY] = False
            if text_config:
                values["text_config"] = {**values["text_config"], _TIED_KEY: False}
        return Config(values, "config.json")

    def adapter_entries(self, module: QuantizedModule) -> list[TensorEntry]:
        """Returns the module's lora_A and lora_B tensors, or nothing if it gets no adapter."""
        rank = self.recipe.rank
        _, is_in_layer, name_in_layers = module.canonical_name.partition("model.layers.")
        if not rank or not is_in_layer:
            return []
        model_prefix, _, _ = transformers_name(module.name).partition("layers.")
        name = f"{adapter.PREFIX}{model_prefix}layers.{name_in_layers}"
        *stack, rows, columns = module.shape
        return [
            (f"{name}.lora_A.weight", "BF16", (*stack, rank, columns)),
            (f"{name}.lora_B.weight", "BF16", (*stack, rows, rank)),
        ]

    def create_files(self, folder: Path) -> "SafetensorsOutput":
        """Creates every file that holds or describes weights, except config.json, and returns a writer for them."""
        folder.mkdir(parents=True, exist_ok=True)
        if SINGLE_FILE not in self.files:
            file_by_tensor = {name: file for file, entries in self.files.items() for name, _, _ in entries}
            total_size = sum(map(shards.data_bytes, self.files.values()))
            write_json(folder / INDEX_FILE, {"metadata": {"total_size": total_size}, "weight_map": file_by_tensor})
        files = dict(self.files)
        if self._all_adapter_entries:
            (folder / adapter.COMPENSATION).mkdir(exist_ok=True)
            write_json(folder / adapter.COMPENSATION / adapter.CONFIG_FILE, self._adapter_config())
            files[adapter.COMPENSATION + adapter.WEIGHTS_FILE] = self._all_adapter_entries
        return SafetensorsOutput(self, folder, ShardWriter(folder, files))

    def open_draft(self, folder: Path) -> "SafetensorsDraft":
        return SafetensorsDraft(self, Checkpoint(folder, config=self.config))

    def _tensors_except_bias(self, module: str) -> list[str]:
        return [tensor.name for kind, tensor in tensors_of(self.source.tensors, module).items() if kind != "bias"]

    def _adapter_config(self) -> dict[str, Any]:
        """Returns the adapter's config, in PEFT's format."""
        target_modules = [_peft_target(module) for module in self.selection.modules if self.adapter_entries(module)]
        return {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM" if self.weight_map.has_head else None,
            "base_model_name_or_path": None,
            "r": self.recipe.rank,
            "lora_alpha": self.recipe.rank,
            "inference_mode": True,
            "target_modules": list(dict.fromkeys(target_modules)),
        }


class SafetensorsOutput:
    """The `Output` of an `OutputLayout`. Calibration runs on these very files."""

    def __init__(self, layout: OutputLayout, folder: Path, shard_writer: ShardWriter) -> None:
        self.paths = shard_writer.paths
        self._layout = layout
        self._folder = folder
        self._shard_writer = shard_writer

    def write_others(self, source: SourceReader, advance: Callable[[int], None], *, done_bytes: int) -> None:
        position = 0
        for tensor in self._layout.copied_tensors:
            start = position
            position += tensor.extent.size
            if position > done_bytes:
                for offset, data in source.read_bytes(tensor):
                    self._shard_writer.write(tensor.name, offset, data)
                    advance(max(0, start + offset + len(data) - max(start + offset, done_bytes)))

    def write_codes(self, target: QuantTarget, first_row: int, codes: QuantizedRows) -> None:
        assert isinstance(target, ModuleTarget)
        for name, tensor_row, rows in self._layout.writer.encode(target.module, target.first_row + first_row, codes):
            self._shard_writer.write_rows(name, rows, first_row=tensor_row, stack_index=target.stack_index)

    def write_adapter(self, target: QuantTarget, lora_a: Floats, lora_b: Floats) -> None:
        assert isinstance(target, ModuleTarget)
        for (name, _, _), values in zip(self._layout.adapter_entries(target.module), (lora_a, lora_b), strict=True):
            rows = to_float_type(values, "bf16")
            self._shard_writer.write_rows(name, rows, first_row=0, stack_index=target.stack_index)

    def begin_block(self, block: int | None) -> WeightResolver:
        return self._weights

    @cached_property
    def _weights(self) -> WeightResolver:
        return WeightResolver(Checkpoint(self._folder, config=self._layout.config))


class SafetensorsDraft:
    """A `QuantizedDraft` that is a whole checkpoint."""

    def __init__(self, layout: OutputLayout, checkpoint: Checkpoint) -> None:
        self._layout = layout
        self._checkpoint = checkpoint

    def overlay(self, targets: Sequence[QuantTarget]) -> WeightResolver:
        layout = self._layout
        tensors = self._checkpoint.tensors
        modules = {target.module for target in targets if isinstance(target, ModuleTarget)}
        source_modules = {target.source_module for target in targets}
        added = [tensors[name] for module in modules for name, _, _ in layout.writer.entries(module)]
        removed = [name for module in source_modules for name in layout.replaced_tensors[module]]
        return WeightResolver(layout.source.with_overlay(added, self._checkpoint.source, tensors.files, removed))


def side_files(checkpoint: Checkpoint) -> list[str]:
    """Returns the files that are copied whole: all but the config, the weights, and the weights in other formats."""

    def holds_model_weights(file: str) -> bool:
        if file in checkpoint.tensors.files:
            return True
        if _SENTENCE_TRANSFORMERS_MODULE.match(file):
            return False
        path = PurePosixPath(file.removesuffix(".index.json"))
        if path.suffix == ".safetensors":
            return path.name.startswith(("model", "consolidated"))
        return path.suffix.lower() in _WEIGHT_SUFFIXES

    return [file for file in checkpoint.source.files() if file != "config.json" and not holds_model_weights(file)]


def _peft_target(module: QuantizedModule) -> str:
    """Returns the name by which PEFT finds a module.

    transformers stacks and renames experts as it loads them, so they are found only by the last part of their names.
    """
    if module.role == "expert":
        return module.name.rpartition(".")[2]
    return transformers_name(module.name)
