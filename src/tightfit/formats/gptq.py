"""GPTQ and AWQ: `qweight`, `scales` and `qzeros`, all stored by input. The shape of the codes tells the two apart."""

from tightfit.checkpoint.config import Config
from tightfit.errors import CheckpointError
from tightfit.formats.stored_module import WHOLE_ROW, WORDS, StoredModule
from tightfit.formats.weight import Weight

_VERSIONS = {"gptq": "gptq_v1", "gptq_v2": "gptq"}


def _groups(settings: Config, key: str = "group_size") -> set[int]:
    return {settings.integer(key, least=WHOLE_ROW) or WHOLE_ROW} if key in settings else set()


def require_agreement(*sources: Config) -> None:
    """Refuses settings that are stated twice, in ways that would decode the same zero points differently."""
    for keys in (("checkpoint_format", "format"), ("sym",)):
        stated = [(each.name, key, each.values[key]) for each in sources for key in keys if key in each]
        if len({str(value).lower() for _, _, value in stated}) > 1:
            found = " and ".join(f"{name} has {key} {value!r:.40}" for name, key, value in stated)
            raise CheckpointError(f"GPTQ's settings disagree: {found}. Remove the one that is wrong.")


class GptqFormat:
    def __init__(self, settings: Config) -> None:
        require_agreement(settings)
        for key in ("rotation", "adapter"):
            if settings.values.get(key):
                raise settings.unsupported(key, "Plain GPTQ is.")
        key = "checkpoint_format" if "checkpoint_format" in settings else "format"
        version = _VERSIONS.get(settings.text(key, "gptq").lower())
        if version is None or settings.flag("is_marlin_format"):
            raise settings.unsupported("is_marlin_format" if version else key, "The formats gptq and gptq_v2 are.")
        if settings.text("pack_dtype", "int32") != "int32":
            raise settings.unsupported("pack_dtype", "int32 is.")
        self._packing, self._groups = version, set[int]()
        schemes = (settings, *settings.section("dynamic").sections())
        # Writers disagree on how to store the zero of a symmetric scheme, which is the middle code whatever they say.
        self._symmetric = all(scheme.flag("sym", settings.flag("sym")) for scheme in schemes)
        self._reordered = settings.flag("desc_act") and not settings.flag("static_groups")
        for scheme in schemes:
            if scheme.integer("bits", 4) not in (4, 8):
                raise scheme.unsupported("bits", "4 and 8 are.")
            self._groups |= _groups(scheme)

    def read(self, module: StoredModule) -> Weight | None:
        if module.dtype("qweight") != "I32":
            return None
        bits = module.bits("qweight", (*module.shape("qweight"), 0)[0])
        shape = module.columns * bits // 32, module.rows
        weight = _read(module, self._packing, bits, shape, self._groups, self._symmetric)
        return module.in_stored_order(weight, "g_idx", self._reordered)


class AwqFormat:
    def __init__(self, settings: Config) -> None:
        for key in ("version", "format", "checkpoint_format"):
            if settings.text(key, "gemm").lower() != "gemm":
                raise settings.unsupported(key, "AWQ's gemm is.")
        for key in ("bits", "w_bit"):
            if settings.integer(key, 4) != 4:
                raise settings.unsupported(key, "AWQ of 4 bits is.")
        if not settings.flag("zero_point", True):
            raise settings.unsupported("zero_point", "AWQ with zero points is.")
        self._declared, self._groups = bool(settings.values), _groups(settings) | _groups(settings, "q_group_size")

    def read(self, module: StoredModule) -> Weight | None:
        if module.dtype("qweight") != "I32":
            return None
        shape, (lines, *_) = (module.columns, module.rows // 8), (*module.shape("qweight"), 0)
        if lines == module.columns or (self._declared and module.shape("qweight")[1:] != (module.rows,)):
            return _read(module, "awq", 4, shape, self._groups, symmetric=False)
        return None


def _read(
    module: StoredModule, packing: str, bits: int, shape: tuple[int, int], declared: set[int], symmetric: bool
) -> Weight:
    rows, columns = module.rows, module.columns
    codes = module.table("qweight", shape, {"I32": f"u{bits}"})
    group = module.group("scales", 0, declared)
    groups, (words, rest) = -(-columns // group), divmod(rows * bits, 32)
    if rest:
        raise module.misfit("qzeros", "whole words")
    tables = {"data": codes, "scales": module.table("scales", (groups, rows))}
    if not symmetric:
        tables["zero_points"] = module.table("qzeros", (groups, words), WORDS)
    return Weight(rows, columns, tables, group, packing, whole=True)
