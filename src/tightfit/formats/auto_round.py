"""Translates the settings of Intel's AutoRound. Its weights are in GPTQ's layout or AWQ's, and gptq.py reads them."""

from tightfit.checkpoint.config import Config
from tightfit.formats.stored_module import SUPPORTED_BITS

METHOD = "auto-round"

_DEFAULT_PACKING = "auto_round:auto_gptq"
_GPTQ_V1 = {"quant_method": "gptq", "checkpoint_format": "gptq"}
_GPTQ_V2 = {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}
_AWQ = {"quant_method": "awq"}
_LAYOUT_OF_PACKING = {
    _DEFAULT_PACKING: _GPTQ_V1,
    "auto_round:gptq": _GPTQ_V1,
    "auto_round": _GPTQ_V2,
    "auto_round:gptqmodel": _GPTQ_V2,
    "auto_round:auto_awq": _AWQ,
    "auto_round:awq": _AWQ,
}
_FLOAT_BITS = 16


def as_gptq_or_awq(settings: Config) -> Config:
    """Returns the settings with which GPTQ's or AWQ's own writers would describe the same tensors."""
    for key in ("rotation_config", "spinquant_config"):
        if settings.values.get(key):
            raise settings.unsupported(key, "Only AutoRound without rotations is supported.")
    layout = _LAYOUT_OF_PACKING.get(settings.text("packing_format", _DEFAULT_PACKING))
    if layout is None:
        raise settings.unsupported("packing_format", f"These are supported: {', '.join(_LAYOUT_OF_PACKING)}.")

    _check_scheme(settings, layout)
    quantized_modules = {}
    extra_config = settings.section("extra_config")
    for module in extra_config.values:
        scheme = extra_config.section(module)
        if scheme.integer("bits", 4) < _FLOAT_BITS:
            _check_scheme(scheme, layout)
            quantized_modules[module] = scheme.values

    stated = {key: settings.values[key] for key in ("bits", "group_size") if key in settings}
    # Without `packing_format`, nothing says how zero points are stored, so only a symmetric scheme can be read.
    if "packing_format" not in settings:
        for scheme in (settings, *extra_config.sections()):
            if not scheme.flag("sym", True):
                raise scheme.unsupported("sym", "Zero points can be read only if packing_format is stated.")
    return Config({**layout, **stated, "sym": settings.flag("sym", True), "dynamic": quantized_modules}, settings.name)


def _check_scheme(scheme: Config, layout: dict[str, str]) -> None:
    """Refuses a scheme, of the whole model or of one module, whose codes mean something else."""
    if scheme.text("data_type", "int") != "int":
        raise scheme.unsupported("data_type", "Of AutoRound's own types, int is supported.")
    widths = (4,) if layout is _AWQ else SUPPORTED_BITS
    if scheme.integer("bits", 4) not in widths:
        raise scheme.unsupported("bits", "4 bits are supported, and 8 in GPTQ's packing.")
    if scheme.integer("act_bits", _FLOAT_BITS) < _FLOAT_BITS:  # its writer then stores zero points differently
        raise scheme.unsupported("act_bits", "Only AutoRound with float activations is supported.")
