"""A LoRA adapter, as PEFT saves one."""

import math
import re
from functools import cached_property

from tightfit.checkpoint.config import Config
from tightfit.checkpoint.safetensors import TensorInfo, read_tensors
from tightfit.checkpoint.source import CheckpointSource
from tightfit.errors import CheckpointError

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
COMPENSATION = "compensation/"
"""Where `--rank` puts its adapter. One at the top would keep transformers from loading packed weights at all."""

_PLAIN = "Plain LoRA and rsLoRA of linear layers are."
_VARIANTS = (
    *("lora_bias", "fan_in_fan_out", "target_parameters"),
    *("layer_replication", "alora_invocation_tokens", "trainable_token_indices", "arrow_config", "kasa_config"),
)
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_TEXT_MODEL = re.compile(r"(?:(?:base_model|language_model|model)\.)*((layers|embed_tokens|norm|lm_head)\..*)")
_NEVER_RUN = re.compile(r"vision|visual|projector|audio")


class Adapter:
    """Its tensors have the names of a plain model, and are all in file 0."""

    def __init__(self, source: CheckpointSource, folder: str = "") -> None:
        self.source, self.file = source, folder + WEIGHTS_FILE
        self.place = f"{source.name}/{folder}".rstrip("/")
        self.name = f"The adapter {self.place}"
        if source.size(folder + CONFIG_FILE) is None:
            raise CheckpointError(f"{self.place} has no {CONFIG_FILE}, so it is not a PEFT adapter.")
        if source.size(self.file) is None:
            raise CheckpointError(f"{self.place} has no {WEIGHTS_FILE}. Pickled weights (.bin) are never opened.")
        values = Config.read(*source.paths([folder + CONFIG_FILE])).values
        self._config = config = Config(values, f"{self.name}, {CONFIG_FILE}")
        if config.text("peft_type", "LORA").upper() != "LORA":
            raise config.unsupported("peft_type", _PLAIN)
        switches = [key for key in config.values if key.startswith("use_") and key != "use_rslora"]
        for key in filter(config.values.get, (*switches, *_VARIANTS)):
            raise config.unsupported(key, _PLAIN)
        if str(config.values.get("init_lora_weights")).lower().startswith(_CHANGING_THE_BASE):
            raise config.unsupported("init_lora_weights", "It needs changed base weights. Save it as a plain LoRA.")

        self.pairs: dict[str, list[TensorInfo]] = {}
        """A and B, by module."""
        self.scales: dict[str, float] = {}
        self.replaced: list[TensorInfo] = []
        """Whole tensors, such as those of `modules_to_save`."""
        if not (tensors := read_tensors(source, self.file)):
            raise CheckpointError(f"{self.name} has no tensors in its {WEIGHTS_FILE}. Save it again.")
        for tensor in sorted(tensors):
            self._add(tensor)
        for module, pair in self.pairs.items():
            if len(pair) != 2:
                raise CheckpointError(f"{self.name} does not have one lora_A and one lora_B for {module}.")

    def _add(self, tensor: TensorInfo) -> None:
        match = _TEXT_MODEL.fullmatch(tensor.name)
        if not match and _NEVER_RUN.search(tensor.name):
            return
        pair = re.fullmatch(r"(.*)\.lora_[AB]\.weight", tensor.name)
        if not match or ("lora_" in tensor.name and not pair) or (pair and len(tensor.shape) < 2):
            raise CheckpointError(f"{self.name} has {tensor.name}, which is not supported. {_PLAIN}")
        name = match[1] if match[2] == "lm_head" else f"model.{match[1]}"
        if not pair:
            self.replaced.append(tensor._replace(name=name.replace(".base_layer.", ".")))
            return
        module = name.rsplit(".", 2)[0]
        self.pairs.setdefault(module, []).append(tensor)
        if ".lora_A." in name:
            rank, loaded = max(1, tensor.shape[-2]), pair[1].removeprefix(PREFIX)
            alpha = next((alpha for key, alpha in self._alphas if key.fullmatch(loaded)), None)
            divisor = math.sqrt(rank) if self._config.flag("use_rslora") else rank
            self.scales[module] = (alpha or self._config.number("lora_alpha", 8)) / divisor

    @cached_property
    def _alphas(self) -> list[tuple[re.Pattern[str], float]]:
        patterns = self._config.section("alpha_pattern")
        try:
            return [(re.compile(rf"(.*\.)?({key})"), patterns.number(key)) for key in patterns.values]
        except re.error as error:
            raise CheckpointError(f"{patterns.name} has a key that is not a regular expression: {error}.") from error
