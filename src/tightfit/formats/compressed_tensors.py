"""Reads the integer weights of the compressed-tensors format. fp8.py, mxfp4.py and nvfp4.py read its floats.

`weight_scale` has a scale for each group of columns. `pack-quantized` keeps codes in `weight_packed`: int32 words that
are filled from the low bits, with each code offset by half its range. Zero points are packed likewise, but down the
rows. `int-quantized` keeps unpacked int8 in `weight`.
"""

from tightfit.checkpoint.config import Config
from tightfit.errors import CheckpointError
from tightfit.formats import nvfp4
from tightfit.formats.fp8 import BlockShape, declared_block
from tightfit.formats.stored_module import INT32, SUPPORTED_BITS, WHOLE_ROW, WORD_BITS, StoredModule
from tightfit.formats.weight import EVERY_ROW, GROUP, Weight

METHOD = "compressed-tensors"
_SUPPORTED = "Integers of 4 and 8 bits, FP8, MXFP4 and NVFP4 are supported."
_FORMATS = {
    "dense",
    "mixed-precision",
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
}
_STRATEGIES = {"int": ("group", "channel", "tensor"), "float": ("group", "channel", "tensor", "block")}
_FP4_STRATEGIES = ("group", "tensor_group")
_FP4_GROUP_SIZES = (nvfp4.GROUP_SIZE, GROUP)


class CompressedTensorsFormat:
    """The `WeightFormat` of compressed-tensors' integers.

    A config may have several schemes, for different modules. They are not matched to modules by name: a module's
    tensors must be consistent with what the schemes allow between them.
    """

    def __init__(self, settings: Config) -> None:
        """Refuses any setting that would make the stored codes mean something else."""
        self.fp8_blocks: list[BlockShape] = []
        """The block shapes that the config declares for FP8 weights."""
        self._group_sizes: set[int] = set()
        # For each width of code, the values that the schemes of that width have.
        self._symmetric: dict[int, set[bool]] = {bits: set() for bits in SUPPORTED_BITS}
        self._reordered: dict[int, set[bool]] = {bits: set() for bits in SUPPORTED_BITS}

        if settings.section("transform_config").values:
            raise settings.unsupported("transform_config", _SUPPORTED)
        if settings.section("sparsity_config").text("format", "dense") != "dense":
            raise settings.unsupported("sparsity_config", _SUPPORTED)
        config_groups = settings.section("config_groups").sections()
        for section in (settings, *config_groups):
            if section.text("format", "dense") not in _FORMATS:
                raise section.unsupported("format", _SUPPORTED)
        for config_group in config_groups:
            if "weights" in config_group:
                self._add_scheme(config_group.section("weights"))

    def read(self, module: StoredModule) -> Weight | None:
        rows, columns = module.rows, module.columns
        if module.dtype("weight_packed") == "I32":
            bits = module.infer_bits("weight_packed", axis=-1)
            codes = module.table("weight_packed", (rows, columns * bits // WORD_BITS), {"I32": f"u{bits}"})
        elif module.dtype("weight") == "I8" and "weight_scale" in module.tensors:
            bits = 8
            codes = module.table("weight", (rows, columns), {"I8": "i8"})
        else:
            return None

        if self._has_one_scale(module):
            group_size = columns
            groups = 1
            scales = module.table("weight_scale", module.shape("weight_scale"), span=EVERY_ROW)
        else:
            group_size = module.infer_group_size("weight_scale", axis=-1, declared=self._group_sizes)
            groups = -(-columns // group_size)
            scales = module.table("weight_scale", (rows, groups))
        tables = {"data": codes, "scales": scales}
        if self._needs_zero_points(module, bits):
            rows_per_word = WORD_BITS // bits
            shape = (-(-rows // rows_per_word), groups)
            tables["zero_points"] = module.table("weight_zero_point", shape, INT32, span=rows_per_word)

        weight = Weight(rows, columns, tables, group=group_size)
        weight = module.with_group_index(weight, "weight_g_idx", reordered=self._reordered[bits] == {True})
        if weight.needs_unpacking and (weight.type == "i8" or scales.span > 1):
            raise CheckpointError(
                f"{module.name} has zero points or reordered groups, which are supported only in pack-quantized "
                "weights with scales by group or by channel."
            )
        return weight

    def _has_one_scale(self, module: StoredModule) -> bool:
        """Returns whether a single scale covers the whole matrix, and the config and the kernels allow that."""
        is_allowed = not self._group_sizes or WHOLE_ROW in self._group_sizes
        return is_allowed and module.columns % GROUP == 0 and module.shape("weight_scale") in ((), (1,))

    def _needs_zero_points(self, module: StoredModule, bits: int) -> bool:
        dtype = module.dtype("weight_zero_point")
        if dtype is None:
            return self._symmetric[bits] == {False}  # then the missing tensor is an error
        # Early versions saved a symmetric scheme's zero points too, unpacked. They are all 0.
        return dtype == "I32" or self._symmetric[bits] != {True}

    def _add_scheme(self, scheme: Config) -> None:
        """Checks the `weights` of one config group, and records what it allows."""
        number_type = scheme.text("type", "int")
        bits = scheme.integer("num_bits", 8)
        strategy = scheme.text("strategy", "group")
        group_size = scheme.integer("group_size", WHOLE_ROW, least=WHOLE_ROW) if strategy == "group" else WHOLE_ROW

        if number_type == "float" and bits == 4:
            _check_fp4_scheme(scheme)
            return
        if number_type not in _STRATEGIES:
            raise scheme.unsupported("type", _SUPPORTED)
        if bits not in SUPPORTED_BITS:
            raise scheme.unsupported("num_bits", _SUPPORTED)
        if strategy not in _STRATEGIES[number_type]:
            raise scheme.unsupported("strategy", f"These are supported: {', '.join(_STRATEGIES[number_type])}.")
        if group_size != WHOLE_ROW and (not group_size or group_size % GROUP):
            raise scheme.unsupported("group_size", f"Multiples of {GROUP} are supported.")

        is_symmetric = scheme.flag("symmetric", True)
        if number_type == "int":
            self._group_sizes.add(group_size)
            self._symmetric[bits].add(is_symmetric)
            self._reordered[bits].add(scheme.values.get("actorder") in (True, "group", "dynamic"))
        elif not is_symmetric:
            raise scheme.unsupported("symmetric", "Floats have no zero point.")
        else:
            self.fp8_blocks += declared_block(scheme, "block_structure")
            if group_size != WHOLE_ROW:
                self.fp8_blocks.append((1, group_size))


def _check_fp4_scheme(scheme: Config) -> None:
    """Refuses 4-bit floats that are neither NVFP4 nor MXFP4."""
    if scheme.text("strategy", "group") not in _FP4_STRATEGIES:
        raise scheme.unsupported("strategy", f"These are supported for 4-bit floats: {', '.join(_FP4_STRATEGIES)}.")
    if scheme.integer("group_size") not in _FP4_GROUP_SIZES:
        raise scheme.unsupported("group_size", "4-bit floats have groups of 16 (NVFP4) or 32 (MXFP4).")
    if not scheme.flag("symmetric", True):
        raise scheme.unsupported("symmetric", "Floats have no zero point.")
