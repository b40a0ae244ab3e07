"""Writes the compressed-tensors format, in the layouts that transformers loads. `formats/` has the reader."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.checkpoint.adapter import COMPENSATION
from tightfit.formats.compressed_tensors import METHOD
from tightfit.formats.weight import EVERY_ROW, Weight
from tightfit.jobs.quantize.shards import TensorEntry
from tightfit.jobs.quantize.source_matrices import Role
from tightfit.jobs.quantize.writers.format_writer import (
    REFUSED_STATUS,
    SAFETENSORS_DTYPES,
    WORD_BITS,
    FormatWriter,
    QuantizedModule,
    TensorRows,
    has_fp8,
    pack_codes,
    to_float_type,
    to_unsigned,
)
from tightfit.ops.linalg import QuantGrid, QuantizedRows

_TEXT_MODEL_PARTS = {"embed_tokens", "language_model", "layers", "lm_head", "norm"}  # unlike, say, a vision tower
_PEFT_CALL = f"PeftModel.from_pretrained(model, OUT, subfolder={COMPENSATION.rstrip('/')!r})"
# transformers renames or joins these families' modules as it loads them, and loses track of which are quantized.
_RENAMED_ON_LOAD = {"deepseek_v4", "glm5_next_text", "kimi_linear", "nemotron_h"}
_TIGHTFIT_ONLY = "Run this checkpoint with tightfit only."


class _IntScheme(NamedTuple):
    """What the modules of one config group have in common."""

    bits: int
    group_size: int
    symmetric: bool
    unpacked: bool


class CompressedTensorsWriter(FormatWriter):
    """The default format: codes packed into int32, with a scale and perhaps a zero point for each group."""

    def grid(self, symmetric: QuantGrid, role: Role) -> QuantGrid:
        asymmetric = self.recipe.asymmetric and role in ("layer", "expert")
        return symmetric._replace(offset="steps") if asymmetric else symmetric

    def entries(self, module: QuantizedModule) -> list[TensorEntry]:
        name, shape, grid, *_ = module
        scale_dtype = SAFETENSORS_DTYPES[grid.scale_type]
        scale_shape = module.blocked_shape(columns=grid.group)
        scales = [(scale_name, scale_dtype, scale_shape) for scale_name in self._scale_names(module)]
        if _is_unpacked(module):
            return [(f"{name}.weight", "I8", shape), *scales]
        codes_per_word = WORD_BITS // grid.bits
        entries = [(f"{name}.weight_packed", "I32", module.blocked_shape(columns=codes_per_word)), *scales]
        if grid.offset == "steps":
            zero_point_shape = module.blocked_shape(columns=grid.group, rows=codes_per_word)
            entries.append((f"{name}.weight_zero_point", "I32", zero_point_shape))
        entries.append((f"{name}.weight_shape", "I64", (len(shape),)))
        return entries

    def encode(self, module: QuantizedModule, first_row: int, codes: QuantizedRows) -> Iterator[TensorRows]:
        name, shape, grid, *_ = module
        for scale_name in self._scale_names(module):
            yield scale_name, first_row, to_float_type(codes.scales, grid.scale_type)
        if _is_unpacked(module):
            yield f"{name}.weight", first_row, codes.codes
            return
        yield f"{name}.weight_packed", first_row, pack_codes(to_unsigned(codes.codes, grid.bits), grid.bits)
        if first_row == 0:
            yield f"{name}.weight_shape", 0, np.array(shape, "<i8")
        if grid.offset == "steps":
            codes_per_word = WORD_BITS // grid.bits
            yield f"{name}.weight_zero_point", first_row // codes_per_word, _pack_zero_points(codes, grid.bits)

    def config(self, modules: Sequence[QuantizedModule], unquantized: Mapping[str, Weight]) -> dict[str, Any]:
        groups = _int_config_groups(modules) + _fp8_config_groups(unquantized)
        formats = {group["format"] for group in groups}
        tensors = self.weight_map.formats.checkpoint.tensors
        model_parts = {tensor.name.removeprefix("model.").split(".")[0] for tensor in tensors}
        other_parts = [rf"re:(model\.)?{re.escape(part)}\." for part in sorted(model_parts - _TEXT_MODEL_PARTS)]
        misread = self._misread_by_transformers(modules, unquantized)
        settings = {
            "quant_method": METHOD,
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": REFUSED_STATUS if misread else "compressed",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": [*map(transformers_name, unquantized), *other_parts],
        }
        return {"quantization_config": settings}

    def notes(self, modules: Sequence[QuantizedModule], unquantized: Mapping[str, Weight]) -> Iterator[str]:
        if misread := self._misread_by_transformers(modules, unquantized):
            yield f"{_TIGHTFIT_ONLY} transformers would misread {misread}, so config.json makes it refuse."
        elif any(module.role == "expert" and module.grid.offset == "steps" for module in modules):
            yield f"{_TIGHTFIT_ONLY} transformers cannot load experts that are --asymmetric."
        elif self.recipe.rank:
            yield f"transformers leaves out the adapter, unless it is run once and then given to {_PEFT_CALL}."
        packed_roles = {module.role for module in modules if not _is_unpacked(module)}
        if "tied" in packed_roles:
            yield "transformers cannot load a tied embedding of 4 bits. It can with --head-bits 8."
        if "embedding" in packed_roles:
            yield "transformers cannot load an embedding of 4 bits. It can with --embedding-bits 8."

    def _misread_by_transformers(
        self, modules: Sequence[QuantizedModule], unquantized: Mapping[str, Weight]
    ) -> str | None:
        """Names what transformers could load wrongly with no error, if there is any such thing."""
        experts = [module for module in modules if module.role == "expert"]
        if any(len(module.shape) == 3 for module in experts):
            return "stacked experts"
        if len({module.grid for module in experts}) > 1:
            return "experts that differ in bits or groups"
        if has_fp8(unquantized):
            return "the FP8 weights that were left beside the integers"
        if self.weight_map.formats.checkpoint.config.text_model().text("model_type", "") in _RENAMED_ON_LOAD:
            return "the modules that it renames"
        if any(len(parts) > 1 for parts in self.weight_map.tables.values()):
            return "the n-gram tables that it joins"
        return None

    def _scale_names(self, module: QuantizedModule) -> list[str]:
        """Returns the tensors that hold a module's scales.

        A tied embedding has two, since transformers ties the head's codes to the embedding's, but not its scales.
        """
        owners = [module.name]
        if module.role == "tied":
            owners.append(self.weight_map.formats.stored_name("lm_head"))
        return [f"{owner}.weight_scale" for owner in dict.fromkeys(owners)]


def transformers_name(module: str) -> str:
    """Returns a module's name once transformers has loaded it, which configs use. It differs in multimodal models."""
    module = module.replace(".blocks.", ".layers.", 1)  # transformers saves Kimi K2.5's layers as blocks
    if module.startswith("language_model.model."):
        return "model.language_model." + module.removeprefix("language_model.model.")
    return module.removeprefix("language_model.")


def _is_unpacked(module: QuantizedModule) -> bool:
    """Returns whether a module is stored as int8. transformers loads an embedding only if it is not packed."""
    return module.role in ("embedding", "tied") and module.grid.bits == 8


def _pack_zero_points(codes: QuantizedRows, bits: int) -> NDArray[np.uint8]:
    """Returns each group's zero point. Unlike the codes, those of consecutive rows share a word."""
    zero_points = np.divide(-codes.offsets, codes.scales, out=np.zeros_like(codes.scales), where=codes.scales != 0)
    rows, groups = zero_points.shape
    rows_per_word = WORD_BITS // bits
    padded = np.pad(np.rint(zero_points).astype(np.uint8), ((0, -rows % rows_per_word), (0, 0)))
    by_word = padded.reshape(-1, rows_per_word, groups).transpose(0, 2, 1)
    return pack_codes(np.ascontiguousarray(by_word), bits)


def _int_config_groups(modules: Sequence[QuantizedModule]) -> list[dict[str, Any]]:
    """Returns a config group for each scheme that the quantized modules use."""
    members: dict[_IntScheme, list[QuantizedModule]] = {}
    for module in modules:
        grid = module.grid
        scheme = _IntScheme(grid.bits, grid.group, symmetric=grid.offset == "none", unpacked=_is_unpacked(module))
        members.setdefault(scheme, []).append(module)

    def priority(scheme: _IntScheme) -> tuple[bool, int]:
        # transformers reads every expert by the first group's scheme. Without experts, the largest group is first.
        has_experts = any(module.role == "expert" for module in members[scheme])
        return not has_experts, -len(members[scheme])

    groups: list[dict[str, Any]] = []
    for scheme in sorted(members, key=priority):
        targets = _group_targets(members[scheme], is_first=not groups)
        weights = {
            "num_bits": scheme.bits,
            "symmetric": scheme.symmetric,
            "strategy": "group",
            "group_size": scheme.group_size,
        }
        groups.append(_config_group("int" if scheme.unpacked else "pack", targets, weights))
    return groups


def _group_targets(modules: Sequence[QuantizedModule], *, is_first: bool) -> list[str]:
    """Returns a config group's `targets`.

    A name takes precedence over a class, so the first group takes every `Linear` that no other group names.
    """
    if is_first:
        embeddings = [transformers_name(module.name) for module in modules if module.name.endswith("embed_tokens")]
        return ["Linear", *embeddings]
    targets = [transformers_name(module.name) for module in modules]
    if any(module.role == "tied" for module in modules) and "lm_head" not in targets:
        targets.append("lm_head")
    return targets


def _fp8_config_groups(unquantized: Mapping[str, Weight]) -> list[dict[str, Any]]:
    """Returns config groups for FP8 weights with block scales, which cannot be read unless the block is declared."""
    modules_by_block: dict[tuple[int, int], list[str]] = {}
    for module, weight in unquantized.items():
        if weight.type == "e4m3":
            block = (weight.tables["scales"].span, weight.group)
            per_row = (1, weight.columns)
            per_tensor = (EVERY_ROW, weight.columns)
            if block not in (per_row, per_tensor):
                modules_by_block.setdefault(block, []).append(transformers_name(module))
    groups = []
    for block, targets in modules_by_block.items():
        weights = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": list(block)}
        groups.append(_config_group("float", targets, weights))
    return groups


def _config_group(kind: str, targets: list[str], weights: dict[str, Any]) -> dict[str, Any]:
    return {"format": f"{kind}-quantized", "targets": targets, "weights": {"type": "int", **weights, "dynamic": False}}


WRITER = CompressedTensorsWriter
