"""Checks the settings of NVIDIA's Model Optimizer. Its weights are read by fp8.py and nvfp4.py."""

from tightfit.checkpoint.config import Config

METHOD = "modelopt"

_ALGORITHMS = ("FP8", "NVFP4", "W4A16_NVFP4")
_MIXED = "MIXED_PRECISION"


def with_method(settings: Config) -> Config:
    """Adds the `quant_method` that some versions leave out. They write `quant_library` or `producer.name`."""
    producer = settings.values.get("producer")
    producer_name = producer.get("name") if isinstance(producer, dict) else None
    if METHOD not in (settings.values.get("quant_library"), producer_name):
        return settings
    return settings.with_defaults(quant_method=METHOD)


def check_settings(settings: Config) -> None:
    """Refuses an algorithm whose weights mean something else, whether it is the whole model's or one module's."""
    if "quantization" in settings:  # some configs nest the settings, as hf_quant_config.json does
        settings = settings.section("quantization")
    is_mixed = settings.text("quant_algo") == _MIXED
    schemes = settings.section("quantized_layers").sections() if is_mixed else [settings]
    for scheme in schemes:
        if scheme.text("quant_algo") not in _ALGORITHMS:
            raise scheme.unsupported("quant_algo", f"These are supported: {', '.join(_ALGORITHMS)}.")
