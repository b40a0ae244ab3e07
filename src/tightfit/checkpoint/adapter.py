"""Reads the config and the tensor headers of a LoRA adapter, in the layout that PEFT saves."""

import math
import re
from functools import cached_property

from tightfit.checkpoint.config import Config
from tightfit.checkpoint.safetensors import TensorInfo, read_tensors
from tightfit.checkpoint.source import CheckpointSource
from tightfit.errors import CheckpointError

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PREFIX = "base_model.model."
"""PEFT puts this before the name of each of the base model's modules."""
COMPENSATION = "compensation/"
"""The subfolder in which `quantize --rank` saves the adapter that compensates for quantization error.

An adapter in the checkpoint's top folder would keep transformers from loading packed weights at all.
"""

_SUPPORTED = "Standard LoRA and rsLoRA of linear layers are supported."
_DEFAULT_ALPHA = 8  # PEFT's
_UNSUPPORTED_SETTINGS = (
    "lora_bias",
    "fan_in_fan_out",
    "target_parameters",
    "layer_replication",
    "alora_invocation_tokens",
    "trainable_token_indices",
    "arrow_config",
    "kasa_config",
)
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_TEXT_MODEL_TENSOR = re.compile(
    r"(?:(?:base_model|language_model|model|backbone)\.)*(?P<name>(?P<part>layers|embed_tokens|norm|lm_head)\..*)"
)
_OTHER_MODALITY = re.compile(r"vision|visual|projector|audio")  # parts of a model that are never run
_LORA_TENSOR = re.compile(r"(?P<module>.*)\.lora_[AB]\.weight")


class Adapter:
    """A LoRA adapter: where its tensors are, and the scale of each module's low-rank term.

    Modules have their canonical names, such as `model.layers.0.mlp.up_proj`. Every tensor's extent is in file 0.
    """

    def __init__(self, source: CheckpointSource, folder: str = "") -> None:
        """`folder` is the adapter's subfolder in `source`, with a trailing slash."""
        self.source = source
        self.file = folder + WEIGHTS_FILE
        self.location = f"{source.name}/{folder}".rstrip("/")
        self.name = f"The adapter {self.location}"
        """The words with which an error about it begins."""
        if source.size(folder + CONFIG_FILE) is None:
            raise CheckpointError(f"{self.location} has no {CONFIG_FILE}, so it is not a PEFT adapter.")
        if source.size(self.file) is None:
            raise CheckpointError(f"{self.location} has no {WEIGHTS_FILE}. Pickled weights (.bin) are never opened.")
        (config_path,) = source.paths([folder + CONFIG_FILE])
        self._config = Config(Config.read(config_path).values, f"{self.name}, {CONFIG_FILE}")
        _refuse_other_methods(self._config)

        self.pairs: dict[str, list[TensorInfo]] = {}
        """The matrices A and B, in that order, by module."""
        self.scales: dict[str, float] = {}
        """The factor by which B A x is multiplied, by module."""
        self.replaced: list[TensorInfo] = []
        """Full tensors that replace the base model's, such as those of `modules_to_save`."""
        tensors = read_tensors(source, self.file)
        if not tensors:
            raise CheckpointError(f"{self.name} has no tensors in its {WEIGHTS_FILE}. Save it again.")
        for tensor in sorted(tensors):  # by name, which puts A before B
            self._add(tensor)
        for module, pair in self.pairs.items():
            if len(pair) != 2:
                raise CheckpointError(f"{self.name} does not have one lora_A and one lora_B for {module}.")

    def _add(self, tensor: TensorInfo) -> None:
        """Files a tensor under `pairs` or `replaced`, unless it belongs to another modality."""
        in_text_model = _TEXT_MODEL_TENSOR.fullmatch(tensor.name)
        if not in_text_model and _OTHER_MODALITY.search(tensor.name):
            return
        lora = _LORA_TENSOR.fullmatch(tensor.name)
        is_other_variant = len(tensor.shape) < 2 if lora else "lora_" in tensor.name
        if not in_text_model or is_other_variant:
            raise CheckpointError(f"{self.name} has {tensor.name}, which is not supported. {_SUPPORTED}")

        name = in_text_model["name"]
        if in_text_model["part"] != "lm_head":
            name = f"model.{name}"
        if not lora:
            self.replaced.append(tensor._replace(name=name.replace(".base_layer.", ".")))
            return
        module = name.rsplit(".", 2)[0]
        self.pairs.setdefault(module, []).append(tensor)
        if ".lora_A." in name:
            self.scales[module] = self._scale(lora["module"].removeprefix(PREFIX), rank=max(1, tensor.shape[-2]))

    def _scale(self, peft_module: str, rank: int) -> float:
        """Returns alpha / rank, or alpha / sqrt(rank) for rsLoRA. `peft_module` is the module as PEFT names it."""
        alpha = next((alpha for pattern, alpha in self._alpha_patterns if pattern.fullmatch(peft_module)), None)
        divisor = math.sqrt(rank) if self._config.flag("use_rslora") else rank
        return (alpha or self._config.number("lora_alpha", _DEFAULT_ALPHA)) / divisor

    @cached_property
    def _alpha_patterns(self) -> list[tuple[re.Pattern[str], float]]:
        """The overrides of alpha. Each pattern matches the end of a module's name."""
        patterns = self._config.section("alpha_pattern")
        try:
            return [(re.compile(rf"(.*\.)?({key})"), patterns.number(key)) for key in patterns.values]
        except re.error as error:
            raise CheckpointError(f"{patterns.name} has a key that is not a regular expression: {error}.") from error


def _refuse_other_methods(config: Config) -> None:
    """Raises unless the config describes standard LoRA or rsLoRA."""
    if config.text("peft_type", "LORA").upper() != "LORA":
        raise config.unsupported("peft_type", _SUPPORTED)
    switches = [key for key in config.values if key.startswith("use_") and key != "use_rslora"]
    for key in (*switches, *_UNSUPPORTED_SETTINGS):
        if config.values.get(key):
            raise config.unsupported(key, _SUPPORTED)
    if str(config.values.get("init_lora_weights")).lower().startswith(_INITS_THAT_CHANGE_THE_BASE):
        raise config.unsupported("init_lora_weights", "It needs changed base weights. Save it as a standard LoRA.")
