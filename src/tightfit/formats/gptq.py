"""Reads the GPTQ and AWQ formats.

Both store `qweight`, `scales` and `qzeros` transposed, with the matrix's inputs along the first axis. The shape of
the int32 `qweight` tells them apart: GPTQ's is [columns * bits / 32, rows], and AWQ's is [columns, rows / 8].
"""

from tightfit.checkpoint.config import Config
from tightfit.errors import CheckpointError
from tightfit.formats.stored_module import INT32, SUPPORTED_BITS, WHOLE_ROW, WORD_BITS, StoredModule
from tightfit.formats.weight import Weight

_PACKING_OF_FORMAT = {"gptq": "gptq_v1", "gptq_v2": "gptq"}  # version 1 stores each zero point minus one
_AWQ_BITS = 4


def require_agreement(*sources: Config) -> None:
    """Refuses settings that are stated twice, in ways that would decode the same zero points differently."""
    for synonyms in (("checkpoint_format", "format"), ("sym",)):
        stated = [(source.name, key, source.values[key]) for source in sources for key in synonyms if key in source]
        if len({str(value).lower() for _, _, value in stated}) > 1:
            found = " and ".join(f"{name} has {key} {value!r:.40}" for name, key, value in stated)
            raise CheckpointError(f"GPTQ's settings disagree: {found}. Remove the one that is wrong.")


class GptqFormat:
    """The `WeightFormat` of AutoGPTQ and GPTQModel, with codes of 4 or 8 bits."""

    def __init__(self, settings: Config) -> None:
        require_agreement(settings)
        for key in ("rotation", "adapter"):
            if settings.values.get(key):
                raise settings.unsupported(key, "Only GPTQ without rotations or adapters is supported.")
        format_key = "checkpoint_format" if "checkpoint_format" in settings else "format"
        packing = _PACKING_OF_FORMAT.get(settings.text(format_key, "gptq").lower())
        supported = "The formats gptq and gptq_v2 are supported."
        if packing is None:
            raise settings.unsupported(format_key, supported)
        if settings.flag("is_marlin_format"):
            raise settings.unsupported("is_marlin_format", supported)
        if settings.text("pack_dtype", "int32") != "int32":
            raise settings.unsupported("pack_dtype", "int32 is supported.")
        self._packing = packing

        schemes = (settings, *settings.section("dynamic").sections())  # `dynamic` has overrides for some modules
        # Writers disagree on how to store the zero of a symmetric scheme, which is the middle code whatever they say.
        self._symmetric = all(scheme.flag("sym", settings.flag("sym")) for scheme in schemes)
        self._reordered = settings.flag("desc_act") and not settings.flag("static_groups")
        self._group_sizes: set[int] = set()
        for scheme in schemes:
            if scheme.integer("bits", 4) not in SUPPORTED_BITS:
                raise scheme.unsupported("bits", "4 and 8 bits are supported.")
            self._group_sizes |= _declared_group_size(scheme, "group_size")

    def read(self, module: StoredModule) -> Weight | None:
        if module.dtype("qweight") != "I32":
            return None
        bits = module.infer_bits("qweight", axis=0)
        weight = _read_transposed(
            module,
            packing=self._packing,
            bits=bits,
            codes_shape=(module.columns * bits // WORD_BITS, module.rows),
            group_sizes=self._group_sizes,
            symmetric=self._symmetric,
        )
        return module.with_group_index(weight, "g_idx", reordered=self._reordered)


class AwqFormat:
    """The `WeightFormat` of AWQ's `gemm` layout, with codes of 4 bits and zero points."""

    def __init__(self, settings: Config) -> None:
        for key in ("version", "format", "checkpoint_format"):
            if settings.text(key, "gemm").lower() != "gemm":
                raise settings.unsupported(key, "Only AWQ's gemm layout is supported.")
        if not settings.flag("zero_point", True):
            raise settings.unsupported("zero_point", "Only AWQ with zero points is supported.")
        self._config_says_awq = bool(settings.values)
        self._group_sizes = _declared_group_size(settings, "q_group_size")
        for scheme in (settings, *settings.section("dynamic").sections()):
            for key in ("bits", "w_bit"):
                if scheme.integer(key, _AWQ_BITS) != _AWQ_BITS:
                    raise scheme.unsupported(key, "Only AWQ of 4 bits is supported.")
            self._group_sizes |= _declared_group_size(scheme, "group_size")

    def read(self, module: StoredModule) -> Weight | None:
        if module.dtype("qweight") != "I32":
            return None
        looks_like_awq = module.length("qweight", axis=0) == module.columns
        looks_like_gptq = module.shape("qweight")[1:] == (module.rows,)
        # Codes that look like neither are damaged. If the config says AWQ, the error should give AWQ's shape.
        if looks_like_awq or (self._config_says_awq and not looks_like_gptq):
            return _read_transposed(
                module,
                packing="awq",
                bits=_AWQ_BITS,
                codes_shape=(module.columns, module.rows * _AWQ_BITS // WORD_BITS),
                group_sizes=self._group_sizes,
                symmetric=False,
            )
        return None


def _declared_group_size(settings: Config, key: str) -> set[int]:
    """Returns a set of the group size under `key`, which is empty if there is none. 0, like -1, means a whole row."""
    if key not in settings:
        return set()
    return {settings.integer(key, least=WHOLE_ROW) or WHOLE_ROW}


def _read_transposed(
    module: StoredModule,
    *,
    packing: str,
    bits: int,
    codes_shape: tuple[int, int],
    group_sizes: set[int],
    symmetric: bool,
) -> Weight:
    """Checks and returns the tables that GPTQ and AWQ have in common."""
    rows, columns = module.rows, module.columns
    codes = module.table("qweight", codes_shape, {"I32": f"u{bits}"})
    group_size = module.infer_group_size("scales", axis=0, declared=group_sizes)
    groups = -(-columns // group_size)
    zero_point_words, leftover_bits = divmod(rows * bits, WORD_BITS)
    if leftover_bits:
        raise module.division_error("qzeros", "whole words")
    tables = {"data": codes, "scales": module.table("scales", (groups, rows))}
    if not symmetric:
        tables["zero_points"] = module.table("qzeros", (groups, zero_point_words), INT32)
    return Weight(rows, columns, tables, group=group_size, packing=packing, unsplittable=True)
