"""Gives a GGUF model's tensors their canonical names, which are transformers'. No byte moves."""

import math
import re
from collections.abc import Iterator, Mapping

from tightfit.checkpoint.config import Config
from tightfit.checkpoint.gguf import tensor_tables
from tightfit.checkpoint.gguf.architecture_rope import ROPE_TENSORS
from tightfit.checkpoint.gguf.model_files import GgufModel
from tightfit.checkpoint.safetensors import TensorInfo
from tightfit.errors import CheckpointError
from tightfit.platform.transposed_files import Transposition

FusedParts = Mapping[str, int | None]
"""The modules whose rows follow one another in a fused tensor, and the rows of each. None stands for the rest."""

_NAME = re.compile(
    r"(?:blk\.(?P<layer>0|[1-9][0-9]{0,3})\.)?"
    r"(?P<local_name>(?P<module>(?:indexer\.)?\w+)(?:\.(?P<expert>[0-9]{1,4}))?(?:\.(?P<kind>\w+))?)"
)
_KINDS = {"weight": "weight", "bias": "bias", "scale": "global_scale"}
# These are for other modalities, or for multi-token prediction. ollama keeps them in the model's file.
_OTHER_PARTS = ("v.", "a.", "mm.", "mtp.")
# Activations and the KV cache are not rounded as these scales assume, so there is nothing for them to undo.
_ACTIVATION_SCALES = (".input_scale", ".k_scale", ".v_scale")
HASH_CONSTANTS = {
    "layer_multipliers": "layer_multipliers",
    "head_offsets": "ngram_heads_offsets",
    "head_vocab_sizes": "ngram_heads_vocab_sizes",
}
"""The metadata keys under `ple.` with which Qwen4 hashes n-grams, and the tensors that they are in the original."""
_GATED_RESIDUALS = {"hc_attn_down_inject": "hc_attn", "hc_ffn_down_inject": "hc_ffn"}


def canonical_tensors(gguf: GgufModel, config: Config) -> list[TensorInfo]:
    """Returns the text model's tensors under their canonical names, and refuses any that has none.

    A fused tensor that the family has as several modules is divided among them by rows.
    """
    namer = _Namer(gguf.name, config)
    tensors: dict[str, TensorInfo] = {}
    origins: dict[str, str] = {}
    for stored in _text_model_tensors(gguf, config):
        for tensor in namer.rename(stored):
            if tensor.name in tensors:
                raise CheckpointError(f"{gguf.name} has both {origins[tensor.name]} and {stored.name}, for one weight.")
            tensors[tensor.name] = tensor
            origins[tensor.name] = stored.name
    return [*tensors.values(), *_hash_constants(gguf, config)]


def transpositions(gguf: GgufModel, config: Config) -> list[Transposition]:
    """Returns the reordering that makes each `ssm_ba` of Qwen3-Next two matrices, one after the other, as it is read.

    The converter separates the other projections of Gated DeltaNet, but leaves these rows grouped by key head.
    """
    found = []
    for tensor in gguf.tensors:
        if tensor.name.endswith(".ssm_ba.weight") and config.text("model_type") != "qwen3_next":
            key_heads = config.integer("linear_num_key_heads")
            if not tensor.shape or tensor.shape[0] % (2 * key_heads):
                raise CheckpointError(f"{gguf.name}: the rows of {tensor.name} do not divide among the key heads.")
            item_bytes = tensor.extent.size // (2 * key_heads)
            found.append(Transposition(tensor.extent, rows=key_heads, columns=2, item_bytes=item_bytes))
    return found


def _hash_constants(gguf: GgufModel, config: Config) -> Iterator[TensorInfo]:
    """Yields the integers with which Qwen4 hashes n-grams. They are tensors in the original, and metadata here."""
    if module := _ngram_module(config):
        for key, name in HASH_CONSTANTS.items():
            yield gguf.integers_as_tensor(f"qwen4exp.ple.{key}")._replace(name=f"{module}.{name}")


def _ngram_module(config: Config) -> str:
    """Returns the module that holds Qwen4's n-gram table, or "" if there is none."""
    numbers = config.list_of("ple_layer_ids", int)
    return f"model.layers.{numbers[0] - 1}.ple.ple_embedding" if numbers else ""


def mtp_tensors(gguf: GgufModel, config: Config) -> list[TensorInfo]:
    """Returns the tensors of the multi-token-prediction head after the model's last block, as DeepSeek-V3 names them.

    The head's copies of the embedding and of the language-model head are left out.
    """
    layer = config.integer("num_hidden_layers")
    namer = _Namer(gguf.name, config)
    tensors = []
    for stored in gguf.tensors:
        if stored.name.startswith(f"blk.{layer}.nextn."):
            name = stored.name.removeprefix(f"blk.{layer}.nextn.").replace("shared_head_", "shared_head.")
            if name not in ("embed_tokens.weight", "shared_head.head.weight"):
                tensors.append(stored._replace(name=f"model.layers.{layer}.{name}"))
        elif stored.name.startswith(f"blk.{layer}.") and not stored.name.endswith(_ACTIVATION_SCALES):
            tensors += namer.rename(stored)
    return tensors


def _text_model_tensors(gguf: GgufModel, config: Config) -> Iterator[TensorInfo]:
    """Yields the tensors that the forward pass must use."""
    num_layers = config.integer("num_hidden_layers")
    mtp_layers = range(num_layers, num_layers + config.integer("num_nextn_predict_layers", least=0))
    # Some files give a layer that shares another's indexer a copy of it, which llama.cpp does not use either.
    borrowers = [layer for layer, kind in enumerate(config.list_of("indexer_types", str)) if kind == "shared"]
    skipped_prefixes = (
        *_OTHER_PARTS,
        *(f"blk.{layer}." for layer in mtp_layers),
        *(f"blk.{layer}.indexer." for layer in borrowers),
    )
    names = {tensor.name for tensor in gguf.tensors}
    for tensor in gguf.tensors:
        name = tensor.name
        if name in ROPE_TENSORS or name.startswith(skipped_prefixes) or name.endswith(_ACTIVATION_SCALES):
            continue
        whole_name = re.sub(r"\.attn_[kv]_b\.", ".attn_kv_b.", name)
        if whole_name == name or whole_name not in names:  # some forks store `kv_b` whole, and in halves too
            yield tensor


class _Namer:
    """Renames the tensors of one model."""

    def __init__(self, model_name: str, config: Config) -> None:
        self._model_name = model_name
        self._config = config
        self._model_type = config.text("model_type")
        family = tensor_tables.family_names(self._model_type)
        self._moe_block = family.moe_block
        self._modules = family.modules
        self._parameters = family.parameters
        self._model_modules = family.model_modules
        self._model_parameters = family.model_parameters
        layer_types = config.list_of("layer_types", str) if family.has_delta_net else []
        self._delta_net_layers = {layer for layer, kind in enumerate(layer_types) if kind == "linear_attention"}

    def rename(self, tensor: TensorInfo) -> list[TensorInfo]:
        """Returns the tensor under its canonical name or, if it is fused, each of its parts."""
        match = _NAME.fullmatch(tensor.name)
        if not match:
            raise self._unknown_error(tensor)
        layer, module, expert, kind = match.group("layer", "module", "expert", "kind")
        prefix = "" if layer is None else f"model.layers.{layer}."
        parameters = self._model_parameters if layer is None else self._parameters
        if parameter := parameters.get(match["local_name"]):
            return [tensor._replace(name=prefix + parameter.format(moe=self._moe_block))]

        parts = self._parts(None if layer is None else int(layer), module, expert)
        if not parts or kind not in _KINDS:
            raise self._unknown_error(tensor)
        names = [f"{prefix}{part}.{_KINDS[kind]}" for part in parts]
        if kind == "scale":  # one number for a matrix, or one for each expert of a stack
            shape = () if tensor.shape == (1,) and not module.endswith("_exps") else tensor.shape
            return [tensor._replace(name=name, shape=shape) for name in names]
        if module == "ffn_gate_inp_shexp" and len(tensor.shape) == 1:  # a matrix of one row
            tensor = tensor._replace(shape=(1, *tensor.shape))
        if module == "ssm_norm":  # Mamba-2's has a row for each group
            tensor = tensor._replace(shape=(math.prod(tensor.shape),))
        if len(names) == 1:
            return [tensor._replace(name=names[0])]
        return self._split_rows(tensor, dict(zip(names, parts.values(), strict=True)))

    def _parts(self, layer: int | None, module: str, expert: str | None) -> FusedParts:
        """Returns the canonical modules that one of GGUF's holds, which are none if it is unknown."""
        name: str | None
        if expert is not None:
            matrix = tensor_tables.SINGLE_EXPERT_MODULES.get(module) if layer is not None else None
            name = matrix and f"{self._moe_block}.experts.{expert}.{matrix}"
        elif layer is None:
            name = self._model_modules.get(module)
        elif module in _GATED_RESIDUALS and "hc_count" in self._config:
            down, inject = (self._modules[f"{_GATED_RESIDUALS[module]}_{part}"] for part in ("down", "inject"))
            return {str(down): None, str(inject): self._config.integer("hc_count")}
        elif layer in self._delta_net_layers:
            if parts := self._fused_delta_net_parts(module):
                return parts
            name = tensor_tables.DELTA_NET_MODULES.get(module) or self._modules.get(module)
        elif module == "attn_qkv" and module not in self._modules and "head_dim" in self._config:
            kv_rows = self._config.integer("num_key_value_heads") * self._config.integer("head_dim")
            query, key, value = (str(self._modules[f"attn_{part}"]) for part in "qkv")
            return {query: None, key: kv_rows, value: kv_rows}
        else:
            name = self._modules.get(module)
        return {name.format(moe=self._moe_block, ngrams=_ngram_module(self._config)): None} if name else {}

    def _fused_delta_net_parts(self, module: str) -> FusedParts:
        value_heads = self._config.integer("linear_num_value_heads")
        if module == "attn_qkv_gate":
            gate_rows = value_heads * self._config.integer("linear_value_head_dim")
            return {"linear_attn.in_proj_qkv": None, "linear_attn.in_proj_z": gate_rows}
        if module == "ssm_beta_alpha" or (module == "ssm_ba" and module not in self._modules):
            return {"linear_attn.in_proj_b": None, "linear_attn.in_proj_a": value_heads}
        return {}

    def _split_rows(self, tensor: TensorInfo, parts: FusedParts) -> list[TensorInfo]:
        """Divides a fused tensor. Blocks lie within rows, so each part is one range of the file."""
        total_rows = tensor.shape[0] if tensor.shape else 0
        other_rows = total_rows - sum(rows for rows in parts.values() if rows)
        if other_rows <= 0:
            raise CheckpointError(f"{self._model_name}: {tensor.name} has only {total_rows} rows, which is too few.")
        row_bytes = tensor.extent.size // total_rows
        offset = tensor.extent.offset
        tensors = []
        for name, stated_rows in parts.items():
            rows = stated_rows or other_rows
            extent = tensor.extent._replace(offset=offset, size=rows * row_bytes)
            tensors.append(TensorInfo(name, tensor.dtype, (rows, *tensor.shape[1:]), extent))
            offset += extent.size
        return tensors

    def _unknown_error(self, tensor: TensorInfo) -> CheckpointError:
        return CheckpointError(
            f"{self._model_name} has the tensor {tensor.name}, which a {self._model_type} model would leave out."
        )
