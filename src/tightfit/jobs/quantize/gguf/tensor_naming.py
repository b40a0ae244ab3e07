"""Finds GGUF's name for a canonical module or tensor, by inverting the tables with which GGUF files are read."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from tightfit.checkpoint.gguf.tensor_tables import DELTA_NET_MODULES, family_names
from tightfit.errors import CheckpointError
from tightfit.jobs.quantize.gguf.architectures import Architecture
from tightfit.jobs.quantize.gguf.source_settings import is_recurrent
from tightfit.memory.layer_needs import BlockNeeds

_LAYER_PREFIX = re.compile(r"model\.layers\.(\d+)\.")
_NGRAM_TABLE = ".ple.ple_embedding.ngram_embedding"
_SHARED_EXPERT = ("ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp")
# A multi-token-prediction head's own modules, as DeepSeek names them and as Qwen does.
_MTP_MODULES = {
    "eh_proj": "nextn.eh_proj",
    "enorm": "nextn.enorm",
    "hnorm": "nextn.hnorm",
    "shared_head.norm": "nextn.shared_head_norm",
    "mtp.fc": "nextn.eh_proj",
    "mtp.pre_fc_norm_embedding": "nextn.enorm",
    "mtp.pre_fc_norm_hidden": "nextn.hnorm",
    "mtp.norm": "nextn.shared_head_norm",
}


class TensorNames:
    """GGUF's names in one architecture. A multi-token-prediction head is the block after the model's `layers`."""

    def __init__(self, architecture: Architecture, layers: Sequence[BlockNeeds]) -> None:
        family = family_names(architecture.family)
        self._architecture = architecture
        self._layers = layers
        self._modules = _invert({**family.modules}, moe=family.moe_block)
        if family.has_delta_net:
            self._modules |= _invert(DELTA_NET_MODULES)
        self._parameters = _invert(family.parameters, moe=family.moe_block)
        self._model_modules = _invert(family.model_modules)
        self._model_parameters = _invert(family.model_parameters)

    def of_matrix(self, module: str) -> str:
        """Returns the name of a module's matrix. Some matrices are bare tensors, and then `module` is that tensor."""
        return self._parameter(module) or self.of_tensor(f"{module}.weight")

    def of_tensor(self, tensor: str) -> str:
        if name := self._parameter(tensor):
            return name
        module, _, kind = tensor.rpartition(".")
        layer, local_module = split_layer(module)
        if module.endswith(_NGRAM_TABLE):
            return f"per_layer_token_embd.{kind}"
        if local_module in _MTP_MODULES:
            return f"blk.{len(self._layers)}.{_MTP_MODULES[local_module]}.{kind}"
        candidates = (self._model_modules if layer is None else self._modules).get(local_module)
        if not candidates:
            raise CheckpointError(f"llama.cpp's {self._architecture.name} architecture has no place for {tensor}.")
        if layer is None:
            return f"{candidates[0]}.{kind}"
        preferred = self._preferred_modules(layer)
        return f"blk.{layer}.{next((name for name in candidates if name in preferred), candidates[0])}.{kind}"

    def _parameter(self, tensor: str) -> str | None:
        layer, local_name = split_layer(tensor)
        if layer is None:
            return next(iter(self._model_parameters.get(local_name, [])), None)
        return next((f"blk.{layer}.{name}" for name in self._parameters.get(local_name, [])), None)

    def _preferred_modules(self, layer: int) -> set[str]:
        """Returns the names that this layer has for the modules which the tables list under several."""
        preferred: set[str] = {self._architecture.mlp_norm}
        if layer < len(self._layers) and self._layers[layer].experts:
            preferred.update(_SHARED_EXPERT)
        if layer < len(self._layers) and is_recurrent(self._layers[layer]):
            preferred.add("ssm_g")
        return preferred


def split_layer(name: str) -> tuple[int | None, str]:
    """Returns the layer of a canonical name, if it has one, and the name within that layer."""
    match = _LAYER_PREFIX.match(name)
    return (int(match[1]), name[match.end() :]) if match else (None, name)


def short_name(name: str) -> str:
    """Returns a GGUF tensor's name without its block or `.weight`, such as `attn_q`."""
    return re.sub(r"^blk\.\d+\.", "", name).removesuffix(".weight")


def _invert(table: Mapping[str, str | None], moe: str = "") -> dict[str, list[str]]:
    """Returns GGUF's names for each canonical one, in the table's order."""
    inverse = defaultdict(list)
    for name, canonical in table.items():
        if canonical:
            inverse[canonical.replace("{moe}", moe)].append(name)
    return dict(inverse)
