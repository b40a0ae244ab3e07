"""The compressed-tensors format's integers, with a scale for each group of columns in `weight_scale`.

`pack-quantized` keeps codes in `weight_packed`, int32 words filled from the low bits, each code offset by half its
range. Zero points are packed likewise, but down the rows. `int-quantized` keeps plain int8 in `weight`. Its floats
are read as FP8 and MXFP4.
"""

from tightfit.checkpoint.config import Config
from tightfit.errors import CheckpointError
from tightfit.formats.fp8 import Block, declared_block
from tightfit.formats.stored_module import WHOLE_ROW, WORDS, StoredModule
from tightfit.formats.weight import EVERY_ROW, GROUP, Weight

METHOD = "compressed-tensors"
_SUPPORTED = "Integers of 4 and 8 bits, FP8 and MXFP4 are."
_FORMATS = {
    "dense",
    "mixed-precision",
    *(f"{kind}-quantized" for kind in ("pack", "int", "float", "naive", "mxfp4-pack")),
}
_STRATEGIES = {"int": ("group", "channel", "tensor"), "float": ("group", "channel", "tensor", "block")}


class CompressedTensorsFormat:
    def __init__(self, settings: Config) -> None:
        """Refuses whatever would make the stored codes mean something else."""
        self.blocks: list[Block] = []
        """Those that FP8 weights may have."""
        self._groups: set[int] = set()
        self._symmetries: dict[int, set[bool]] = {4: set(), 8: set()}  # by width
        self._reorderings: dict[int, set[bool]] = {4: set(), 8: set()}
        if settings.section("transform_config").values:
            raise settings.unsupported("transform_config", _SUPPORTED)
        if settings.section("sparsity_config").text("format", "dense") != "dense":
            raise settings.unsupported("sparsity_config", _SUPPORTED)
        groups = settings.section("config_groups").sections()
        for section in (settings, *groups):
            if section.text("format", "dense") not in _FORMATS:
                raise section.unsupported("format", _SUPPORTED)
        for group in groups:
            if "weights" in group:
                self._declare(group.section("weights"))

    def read(self, module: StoredModule) -> Weight | None:
        rows, columns = module.rows, module.columns
        if module.dtype("weight_packed") == "I32":
            bits = module.bits("weight_packed", (0, *module.shape("weight_packed"))[-1])
            tables = {"data": module.table("weight_packed", (rows, columns * bits // 32), {"I32": f"u{bits}"})}
        elif module.dtype("weight") == "I8" and module.dtype("weight_scale"):
            bits, tables = 8, {"data": module.table("weight", (rows, columns), {"I8": "i8"})}
        else:
            return None
        ungrouped = (not self._groups or WHOLE_ROW in self._groups) and not columns % GROUP
        if ungrouped and module.shape("weight_scale") in ((), (1,)):
            group, groups = columns, 1
            tables["scales"] = module.table("weight_scale", module.shape("weight_scale"), span=EVERY_ROW)
        else:
            group = module.group("weight_scale", -1, self._groups)
            groups = -(-columns // group)
            tables["scales"] = module.table("weight_scale", (rows, groups))
        # Early versions saved a symmetric scheme's zero points too, which are all 0.
        stored, symmetries = module.dtype("weight_zero_point"), self._symmetries[bits]
        if stored == "I32" or (symmetries != {True} if stored else symmetries == {False}):
            span = 32 // bits
            tables["zero_points"] = module.table("weight_zero_point", (-(-rows // span), groups), WORDS, span)
        weight = Weight(rows, columns, tables, group)
        weight = module.in_stored_order(weight, "weight_g_idx", self._reorderings[bits] == {True})
        if weight.packed and (weight.type == "i8" or tables["scales"].span > 1):
            raise CheckpointError(
                f"{module.name} has zero points or reordered groups, which are supported only in pack-quantized "
                "weights with scales by group or by channel."
            )
        return weight

    def _declare(self, scheme: Config) -> None:
        type, bits, strategy = (
            scheme.text("type", "int"),
            scheme.integer("num_bits", 8),
            scheme.text("strategy", "group"),
        )
        group = scheme.integer("group_size", WHOLE_ROW, least=WHOLE_ROW) if strategy == "group" else WHOLE_ROW
        if type == "float" and bits == 4 and group != GROUP:
            raise CheckpointError(f"{scheme.name}: NVFP4 is not supported. {_SUPPORTED}")
        if type not in _STRATEGIES or bits not in (4, 8):
            raise scheme.unsupported("num_bits" if type in _STRATEGIES else "type", _SUPPORTED)
        if strategy not in _STRATEGIES[type]:
            raise scheme.unsupported("strategy", f"These are: {', '.join(_STRATEGIES[type])}.")
        if group != WHOLE_ROW and (not group or group % GROUP):
            raise scheme.unsupported("group_size", f"Multiples of {GROUP} are.")
        if type == "int":
            self._groups.add(group)
            self._symmetries[bits].add(scheme.flag("symmetric", True))
            self._reorderings[bits].add(scheme.values.get("actorder") in (True, "group", "dynamic"))
        elif not scheme.flag("symmetric", True):
            raise scheme.unsupported("symmetric", "Floats have no zero point.")
        elif bits == 8:
            self.blocks += declared_block(scheme, "block_structure") + [(1, group)] * (group != WHOLE_ROW)
