"""Writes what `formats/compressed_tensors.py` reads, in the layouts that transformers loads."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tightfit.checkpoint.adapter import COMPENSATION
from tightfit.formats.compressed_tensors import METHOD
from tightfit.formats.weight import EVERY_ROW, Weight
from tightfit.jobs.quantize.shards import Entry
from tightfit.jobs.quantize.writers.writer import (
    DTYPES,
    REFUSED_STATUS,
    Lines,
    Output,
    Role,
    Writer,
    has_fp8,
    narrowed,
    packed,
    unsigned,
)
from tightfit.ops.linalg import QuantGrid, QuantizedRows

_TEXT_MODEL = {"embed_tokens", "language_model", "layers", "lm_head", "norm"}  # unlike, say, a vision tower
_WITH_PEFT = f"PeftModel.from_pretrained(model, OUT, subfolder={COMPENSATION.rstrip('/')!r})"
_ONLY_HERE = "Run this checkpoint with tightfit only."


class CompressedTensorsWriter(Writer):
    def grid(self, symmetric: QuantGrid, role: Role) -> QuantGrid:
        asymmetric = self.recipe.asymmetric and role in ("layer", "expert")
        return symmetric._replace(offset="steps") if asymmetric else symmetric

    def entries(self, output: Output) -> list[Entry]:
        name, shape, grid, _ = output
        entries = [(scales, DTYPES[grid.scale_type], output.shape_by(grid.group)) for scales in self._scales(output)]
        if _is_plain(output):
            return [(f"{name}.weight", "I8", shape), *entries]
        codes = 32 // grid.bits
        if grid.offset == "steps":
            entries.append((f"{name}.weight_zero_point", "I32", output.shape_by(grid.group, codes)))
        entries.append((f"{name}.weight_shape", "I64", (len(shape),)))
        return [(f"{name}.weight_packed", "I32", output.shape_by(codes)), *entries]

    def encode(self, output: Output, first_row: int, codes: QuantizedRows) -> Iterator[Lines]:
        name, shape, (bits, _, offset, scale_type), _ = output
        for scales in self._scales(output):
            yield scales, first_row, narrowed(codes.scales, scale_type)
        if _is_plain(output):
            yield f"{name}.weight", first_row, codes.codes
            return
        yield f"{name}.weight_packed", first_row, packed(unsigned(codes.codes, bits), bits)
        if not first_row:
            yield f"{name}.weight_shape", 0, np.array(shape, "<i8")
        if offset == "steps":
            steps = np.divide(-codes.offsets, codes.scales, np.zeros_like(codes.scales), where=codes.scales != 0)
            count, groups = 32 // bits, steps.shape[1]
            zeros = np.pad(np.rint(steps).astype(np.uint8), ((0, -len(steps) % count), (0, 0)))
            by_word = np.ascontiguousarray(zeros.reshape(-1, count, groups).transpose(0, 2, 1))
            yield f"{name}.weight_zero_point", first_row // count, packed(by_word, bits)

    def config(self, outputs: Sequence[Output], left: Mapping[str, Weight]) -> dict[str, Any]:
        members: dict[tuple[int, int, bool, bool], list[Output]] = {}
        for output in outputs:
            bits, group, offset, _ = output.grid
            members.setdefault((bits, group, offset == "none", _is_plain(output)), []).append(output)
        groups: list[dict[str, Any]] = []
        for (bits, group, symmetric, plain), named in sorted(members.items(), key=lambda item: _rank(item[1])):
            # A name outranks a class, so the first group takes every linear that is not named.
            targets = [as_loaded(each.name) for each in named if groups or each.name.endswith("embed_tokens")]
            targets += ["lm_head" for each in named if groups and each.role == "tied" and "lm_head" not in targets]
            weights = {"num_bits": bits, "symmetric": symmetric, "strategy": "group", "group_size": group}
            groups.append(_group("int" if plain else "pack", targets if groups else ["Linear", *targets], weights))
        for block, modules in _fp8_blocks(left).items():
            weights = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": list(block)}
            groups.append(_group("float", modules, weights))

        parts = {each.name.removeprefix("model.").split(".")[0] for each in self.weight_map.formats.checkpoint.tensors}
        others = [rf"re:(model\.)?{re.escape(part)}\." for part in sorted(parts - _TEXT_MODEL)]
        formats = {group["format"] for group in groups}
        settings = {
            "quant_method": METHOD,
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": REFUSED_STATUS if self._misread(outputs, left) else "compressed",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": [*map(as_loaded, left), *others],
        }
        return {"quantization_config": settings}

    def notes(self, outputs: Sequence[Output], left: Mapping[str, Weight]) -> Iterator[str]:
        experts = [output for output in outputs if output.role == "expert"]
        if misread := self._misread(outputs, left):
            yield f"{_ONLY_HERE} transformers would misread {misread}, so config.json makes it refuse."
        elif any(output.grid.offset == "steps" for output in experts):
            yield f"{_ONLY_HERE} transformers cannot load experts that are --asymmetric."
        elif self.recipe.rank:
            yield f"transformers leaves out the adapter, unless it is run once and then given to {_WITH_PEFT}."
        for role, table, flag in (("tied", "a tied embedding", "head"), ("embedding", "an embedding", "embedding")):
            if any(output.role == role and not _is_plain(output) for output in outputs):
                yield f"transformers cannot load {table} of 4 bits. It can with --{flag}-bits 8."

    def _misread(self, outputs: Sequence[Output], left: Mapping[str, Weight]) -> str | None:
        """Names what transformers could load wrongly with no error, if there is any such thing."""
        experts = [output for output in outputs if output.role == "expert"]
        if any(len(output.shape) == 3 for output in experts):
            return "stacked experts"
        if len({output.grid for output in experts}) > 1:
            return "experts that differ in bits or groups"
        if has_fp8(left):
            return "the FP8 weights that were left beside the integers"
        return None

    def _scales(self, output: Output) -> list[str]:
        """transformers ties the codes of a head to the embedding's, but not the scales."""
        head = [self.weight_map.formats.stored_name("lm_head")] * (output.role == "tied")
        return [f"{module}.weight_scale" for module in dict.fromkeys([output.name, *head])]


def as_loaded(module: str) -> str:
    """transformers renames the modules of a multimodal model when it loads one, and configs name those."""
    module = module.replace(".blocks.", ".layers.", 1)  # as it saves Kimi K2.5
    return re.sub(r"^language_model\.(model\.)?", lambda match: "model.language_model." if match[1] else "", module)


def _rank(group: Sequence[Output]) -> tuple[bool, int]:
    """transformers reads every expert by the first group's scheme. Otherwise the largest leads."""
    return all(output.role != "expert" for output in group), -len(group)


def _is_plain(output: Output) -> bool:
    """transformers loads an embedding only if it is not packed."""
    return output.role in ("embedding", "tied") and output.grid.bits == 8


def _group(kind: str, targets: list[str], weights: dict[str, Any]) -> dict[str, Any]:
    return {"format": f"{kind}-quantized", "targets": targets, "weights": {"type": "int", **weights, "dynamic": False}}


def _fp8_blocks(left: Mapping[str, Weight]) -> dict[tuple[int, int], list[str]]:
    """The modules whose scales are by the block, which cannot be read unless its shape is declared."""
    found: dict[tuple[int, int], list[str]] = {}
    for module, weight in left.items():
        if weight.type == "e4m3":
            block = weight.tables["scales"].span, weight.group
            if block not in ((1, weight.columns), (EVERY_ROW, weight.columns)):
                found.setdefault(block, []).append(as_loaded(module))
    return found


WRITER = CompressedTensorsWriter
