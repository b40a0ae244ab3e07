"""Every tensor and setting of the output, which are known before any weight is read."""

import re
from collections.abc import Collection
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from tightfit.checkpoint import adapter
from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.checkpoint.config import Config
from tightfit.checkpoint.tensor_index import INDEX_FILE, SINGLE_FILE
from tightfit.formats.stored_module import tensors_of
from tightfit.jobs.quantize import shards
from tightfit.jobs.quantize.recipe import Recipe
from tightfit.jobs.quantize.shards import Entry, Shards, write_json
from tightfit.jobs.quantize.targets import Targets
from tightfit.jobs.quantize.writers.compressed_tensors import as_loaded
from tightfit.jobs.quantize.writers.writer import Output, Writer
from tightfit.memory.weight_map import WeightMap

_OTHER_WEIGHTS = {".bin", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".onnx_data", ".ot", ".pt", ".pth", ".tflite"}
_TIED = "tie_word_embeddings"
_FURTHER_MODULE = re.compile(r"\d+_[A-Z]\w*/")  # of sentence-transformers, such as 2_Dense/: its weights are no copy


class Contents:
    def __init__(self, weight_map: WeightMap, recipe: Recipe, widened: Collection[str] = ()) -> None:
        self.weight_map, self.recipe, self.source = weight_map, recipe, weight_map.formats.checkpoint
        self.writer = Writer.of(weight_map, recipe)
        self.targets = targets = Targets(weight_map, recipe, self.writer, widened)
        self.notes = [*targets.notes, *self.writer.notes(targets.outputs, targets.left)]
        self.replaced = {
            module: [each.name for kind, each in tensors_of(self.source.tensors, module).items() if kind != "bias"]
            for module in dict.fromkeys(target.source_module for target in targets.all)
        }
        """The tensors of each source module that is quantized."""
        gone = {name for names in self.replaced.values() for name in names}
        self.copied = [tensor for tensor in self.source.tensors if tensor.name not in gone]
        modules: list[list[Entry]] = [[tensor[:3]] for tensor in self.copied]
        self.files = shards.divide(sorted(modules + [self.writer.entries(output) for output in targets.outputs]))
        self._adapter = [entry for output in targets.outputs for entry in self.adapter_entries(output)]

    @cached_property
    def weight_bytes(self) -> int:
        """Of every safetensors file that is written."""
        return sum(map(shards.file_bytes, self.files.values())) + self.adapter_bytes + self.side_bytes

    @cached_property
    def side_bytes(self) -> int:
        """Of the safetensors files that are copied whole, such as a decision model's head."""
        files = (file for file in side_files(self.source) if file.endswith(".safetensors"))
        return sum(self.source.source.size(file) or 0 for file in files)

    @cached_property
    def adapter_bytes(self) -> int:
        return shards.file_bytes(self._adapter) if self._adapter else 0

    @cached_property
    def config(self) -> Config:
        values = {**self.source.config.values, **self.writer.config(self.targets.outputs, self.targets.left)}
        inner = values.get("text_config") or {}
        if "quantization_config" in inner and values.get("quantization_config"):  # which would outrank the new one
            values["text_config"] = {key: value for key, value in inner.items() if key != "quantization_config"}
        if self.weight_map.has_head and not self.weight_map.tied:
            values[_TIED] = False  # a tied config, or a family's default, would make other tools drop the stored head
            if inner:
                values["text_config"] = {**values["text_config"], _TIED: False}
        return Config(values, "config.json")

    def adapter_entries(self, output: Output) -> list[Entry]:
        """A and B, if the module is compensated."""
        if not self.recipe.rank or output.role not in ("layer", "expert"):
            return []
        (*stack, rows, columns), rank, name = output.shape, self.recipe.rank, adapter.PREFIX + as_loaded(output.name)
        shapes = {"A": (*stack, rank, columns), "B": (*stack, rows, rank)}
        return [(f"{name}.lora_{half}.weight", "BF16", shape) for half, shape in shapes.items()]

    def lay_out(self, folder: Path) -> Shards:
        """Makes every file that describes or holds weights, but for config.json."""
        folder.mkdir(parents=True, exist_ok=True)
        if SINGLE_FILE not in self.files:
            owners = {name: file for file, entries in self.files.items() for name, _, _ in entries}
            total = sum(map(shards.data_bytes, self.files.values()))
            write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": owners})
        if not self._adapter:
            return Shards(folder, self.files)
        (folder / adapter.COMPENSATION).mkdir(exist_ok=True)
        write_json(folder / adapter.COMPENSATION / adapter.CONFIG_FILE, self._adapter_config())
        return Shards(folder, self.files | {adapter.COMPENSATION + adapter.WEIGHTS_FILE: self._adapter})

    def _adapter_config(self) -> dict[str, Any]:
        """peft finds experts, which transformers stacks and renames as it loads them, only by their last names."""
        modules = (
            each.name.rpartition(".")[2] if each.role == "expert" else as_loaded(each.name)
            for each in self.targets.outputs
            if self.adapter_entries(each)
        )
        return {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM" if self.weight_map.has_head else None,
            "base_model_name_or_path": None,
            "r": self.recipe.rank,
            "lora_alpha": self.recipe.rank,
            "inference_mode": True,
            "target_modules": list(dict.fromkeys(modules)),
        }


def side_files(checkpoint: Checkpoint) -> list[str]:
    """Every file but the config, the weights, and copies of the weights in other formats."""

    def is_weights(file: str) -> bool:
        if _FURTHER_MODULE.match(file):
            return file in checkpoint.tensors.files
        path = PurePosixPath(file.removesuffix(".index.json"))
        copy = path.suffix == ".safetensors" and path.name.startswith(("model", "consolidated"))
        return copy or file in checkpoint.tensors.files or path.suffix.lower() in _OTHER_WEIGHTS

    return [file for file in checkpoint.source.files() if file != "config.json" and not is_weights(file)]
