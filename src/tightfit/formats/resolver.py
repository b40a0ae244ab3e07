"""`WeightResolver`, which finds a module's tensors in a checkpoint and describes them as a `Weight`."""

from collections.abc import Callable, Mapping
from copy import copy
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.checkpoint.config import Config
from tightfit.checkpoint.conventions import Conventions
from tightfit.checkpoint.tensor_index import TensorIndex
from tightfit.errors import CheckpointError
from tightfit.formats import auto_round, compressed_tensors, floats, gptq, lora, mlx, modelopt
from tightfit.formats.fp8 import Fp8Format
from tightfit.formats.gguf import GgufFormat
from tightfit.formats.mxfp4 import Mxfp4Format
from tightfit.formats.nvfp4 import Nvfp4Format
from tightfit.formats.stacked_int4 import StackedInt4Format
from tightfit.formats.stored_module import StoredModule, WeightFormat, tensors_of
from tightfit.formats.weight import FLOATS, Weight

_AWQ_METHODS = ("awq", "awq_marlin")  # the second names only the kernel that vLLM should choose
_QUANT_METHODS = (compressed_tensors.METHOD, modelopt.METHOD, *_AWQ_METHODS, "gptq", "fp8", "fbgemm_fp8", "mxfp4")
_SUPPORTED = (
    "tightfit reads bf16, f16 and f32; compressed-tensors and GPTQ of 4 or 8 bits; MLX of 2 to 6 or 8 bits; "
    "AWQ, AutoRound, FP8, MXFP4, NVFP4 and stacked INT4."
)
_DATA_KINDS = {"weight", "weight_packed", "qweight", "blocks"}  # the tensors that hold a matrix's floats or codes
_DATA_KIND_BESIDE = {"weight_shape": "weight_packed", "qzeros": "qweight"}  # each key implies a tensor of codes
# The text model may stand alone, be inside a multimodal model, or have been saved without its head.
_MODEL_PREFIXES = (
    "model.",
    "model.language_model.",
    "language_model.model.",
    "language_model.",
    "backbone.",
    "bert.",
    "roberta.",
    "",
)
_LAYERS_PREFIXES = ("layers.", "blocks.", "encoder.layer.")  # transformers saves Kimi K2.5 with the second
# The publishers of these families have other names for the modules around the layers.
_PUBLISHED_NAMES = {
    "deepseek_v4": {"model.embed_tokens": "model.embed", "lm_head": "head"},
    "nemotron_h": {"model.embed_tokens": "model.embeddings", "model.norm": "model.norm_f"},
}
# transformers saves some tensors under other names than their publishers do. Each entry has a part of the published
# names, what transformers has in its place, and the start of a name that shows which of them a checkpoint uses.
_SAVED_NAMES = {
    "deepseek_v4": [
        (".attn.kv_norm.", ".attn.norm.", "model.layers.0.attn.norm."),
        (".hc_head_", ".hc_head.hc_", "model.hc_head."),
    ],
    "kimi_linear": [(".mlp.", ".block_sparse_moe.", "model.layers.0.block_sparse_moe.up_proj.")],
}
_OLDER_SUFFIXES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}  # in the first BERTs

VectorDecoder = Callable[[NDArray[np.float32]], NDArray[np.float32]]
"""Turns the stored values of a small tensor into those that the operations take."""


class WeightResolver:
    """A look-up of a checkpoint's weights by module, in whichever format each is stored.

    Its methods take canonical names, which are those of a text-only model in transformers, such as
    `model.layers.0.mlp.up_proj` and `lm_head`.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._renamed_prefixes: Mapping[str, str] = {}
        """The prefixes of canonical names that `with_renamed` has replaced."""
        self._formats = _build_formats(checkpoint)
        self._model_prefix, self._layers_prefix = _find_prefixes(checkpoint.tensors)
        self._head_prefix = "language_model." if checkpoint.tensors.has_prefix("language_model.lm_head.") else ""
        model_type = checkpoint.config.text_model().text("model_type", "")
        self._saved_names = {
            published: saved
            for published, saved, sign in _SAVED_NAMES.get(model_type, [])
            if checkpoint.tensors.has_prefix(self._with_prefixes(sign))
        }
        """The entries of `_SAVED_NAMES` that this checkpoint uses."""
        self._published_names = {
            name: published
            for name, published in _PUBLISHED_NAMES.get(model_type, {}).items()
            if checkpoint.tensors.has_prefix(self._with_prefixes(f"{published}."))
        }
        """The entries of `_PUBLISHED_NAMES` that this checkpoint uses."""
        self.checkpoint = lora.overlay_adapters(checkpoint, self.stored_name)
        """The checkpoint with its adapters' tensors added. The weights' extents refer to this one's files."""
        self._tensors = self.checkpoint.tensors
        self._conventions = Conventions.of(checkpoint.config)
        self._replaced_names = {tensor.name for adapter in checkpoint.adapters for tensor in adapter.replaced}

    def with_renamed(self, prefixes: Mapping[str, str]) -> "WeightResolver":
        """Returns a resolver that replaces these prefixes of canonical names first."""
        other = copy(self)
        other._renamed_prefixes = prefixes
        return other

    def stored_name(self, name: str) -> str:
        """Translates a canonical name to the one that this checkpoint uses."""
        for prefix, replacement in self._renamed_prefixes.items():
            if name.startswith(prefix):
                name = replacement + name.removeprefix(prefix)
        for published, saved in self._saved_names.items():
            name = name.replace(published, saved)
        for module, published in self._published_names.items():
            if name == module or name.startswith(f"{module}."):
                return self._with_prefixes(published + name.removeprefix(module))
        return self._with_prefixes(name)

    def _with_prefixes(self, name: str) -> str:
        if not name.startswith("model."):
            return self._head_prefix + name
        return self._model_prefix + name.removeprefix("model.").replace("layers.", self._layers_prefix, 1)

    def has(self, module: str) -> bool:
        """Returns whether a module has a matrix. Scales do not count, since a tied head copies the embedding's."""
        return not _DATA_KINDS.isdisjoint(tensors_of(self._tensors, self.stored_name(module)))

    def signature(self, module: str) -> object:
        """Returns a value that is equal for modules whose tensors have the same kinds, dtypes and shapes."""
        return self._tensors.signature(self.stored_name(module) + ".")

    def matrix(
        self,
        name: str,
        rows: int,
        columns: int,
        stack: int | None = None,
        bias: bool = False,
        by_input: bool = False,
        may_have_bias: bool = False,
    ) -> Weight:
        """Returns a module's weight or, if its tensors hold a `stack` of that many matrices, the first of them.

        `by_input` says that unquantized floats are stored transposed, as [columns, rows]. `bias` requires a bias.
        AutoGPTQ gives every layer a bias, whatever the config says, and GGUF has no setting for biases. In those two, a
        stored bias is used if the module `may_have_bias`.
        """
        module = StoredModule(self._tensors, self.stored_name(name), rows, columns, stack)
        try:
            if module.dtype("weight") in FLOATS:
                weight = floats.read(module, transposed=by_input)
            else:
                weight = self._read_quantized(module, transposed=by_input)
            tensors_decide = self.checkpoint.gguf is not None or module.dtype("qweight") == "I32"
            if bias or (may_have_bias and tensors_decide and "bias" in module.tensors):
                weight = weight._replace(tables={**weight.tables, "bias": module.table("bias", (rows,))})
        except CheckpointError as error:
            raise lora.blame_adapter(error, name, self.checkpoint.adapters) from None
        return weight

    def with_adapters(self, weight: Weight, name: str, stack: int | None = None) -> Weight:
        """Returns the weight with the LoRA terms that the adapters have for the module `name`."""
        if not self.checkpoint.adapters:
            return weight
        module = StoredModule(self._tensors, self.stored_name(name), weight.rows, weight.columns, stack)
        return lora.add_terms(weight, module, name, self.checkpoint.adapters)

    def vector(self, name: str, shape: tuple[int, ...], *, may_be_padded: bool = False) -> Weight:
        """Returns a small float tensor, such as a norm's weight, as one row. `name` is the tensor's, not a module's."""
        stored_name = self.stored_name(name)
        for suffix, older_suffix in _OLDER_SUFFIXES.items():
            older_name = stored_name.removesuffix(suffix) + older_suffix
            if stored_name.endswith(suffix) and self._tensors.has_prefix(older_name):
                stored_name = older_name
        try:
            return floats.read_vector(self._tensors[stored_name], shape, may_be_padded=may_be_padded)
        except CheckpointError as error:
            raise lora.blame_adapter(error, name, self.checkpoint.adapters) from None

    def vector_decoder(self, name: str, *, plus_one: bool) -> VectorDecoder:
        """Returns the decoder of a small tensor. `plus_one` says that it is a norm which scales by 1 + w."""
        is_converted = name not in self._replaced_names  # an adapter's tensors are as transformers has them
        if plus_one and not (is_converted and self._norms_include_one):
            return _add_one
        if name.endswith(".A_log") and is_converted and self._conventions.exponentiated_decay:
            return _log_of_negated
        return np.asarray

    @cached_property
    def _norms_include_one(self) -> bool:
        """Whether norms that scale by 1 + w are stored as that sum, and not as w."""
        return self._conventions.norms_include_one or mlx.norms_include_one(self._tensors)

    def _read_quantized(self, module: StoredModule, *, transposed: bool) -> Weight:
        """Returns the weight from the first format that recognizes the module."""
        for weight_format in self._formats:
            weight = weight_format.read(module)
            if weight is None:
                continue
            if transposed and weight.type == "e4m3":  # FP8 would be transposed like floats, which is not supported
                break
            return weight
        raise _unknown_format_error(module)


def _add_one(values: NDArray[np.float32]) -> NDArray[np.float32]:
    return values + np.float32(1)


def _log_of_negated(values: NDArray[np.float32]) -> NDArray[np.float32]:
    with np.errstate(divide="ignore"):  # a rate that underflowed to 0 has a log of minus infinity
        return np.log(-values)


def _unknown_format_error(module: StoredModule) -> CheckpointError:
    """Returns the error that best explains why no format could read a module."""
    kinds = module.tensors.keys()
    if not kinds & _DATA_KINDS:
        for companion, data_kind in _DATA_KIND_BESIDE.items():
            if companion in kinds:
                return module.missing_error(data_kind)
        return module.missing_error("weight")
    found = ", ".join(f"{kind} as {tensor.dtype}" for kind, tensor in module.tensors.items())
    return CheckpointError(f"{module.name} is in an unknown format: it has {found:.200}. {_SUPPORTED}")


def _find_prefixes(tensors: TensorIndex) -> tuple[str, str]:
    """Returns what this checkpoint has in place of `model.` and of `layers.`."""
    for layers_prefix in _LAYERS_PREFIXES:
        for model_prefix in _MODEL_PREFIXES:
            if tensors.has_prefix(model_prefix + layers_prefix):
                return model_prefix, layers_prefix
    return "model.", "layers."


def _build_formats(checkpoint: Checkpoint) -> list[WeightFormat]:
    """Returns a reader for every format, since one checkpoint may mix several.

    Each reader gets the settings that the config has for its format, which may be none, and holds the tensors to them.
    """
    config = checkpoint.config.text_model()
    settings = config.section("quantization_config")
    mlx_settings = config.section("quantization")  # Sarvam's Prism uses this key too
    settings = modelopt.with_method(_with_autogptq_file(settings, checkpoint))
    if settings.values.get("quant_method") == auto_round.METHOD:
        settings = auto_round.as_gptq_or_awq(settings)
    # MLX repeats its settings under `quantization_config`, with no method. Any other writer must name one.
    method_is_optional = mlx_settings.values or not settings.values
    method = settings.text("quant_method", "" if method_is_optional else None).lower()
    _refuse_unknown_method(method, settings)

    no_settings = Config({}, settings.name)

    def settings_for(*methods: str) -> Config:
        return settings if method in methods else no_settings

    has_stacked_experts = isinstance(mlx_settings.values.get("routed_experts"), dict)
    compressed = compressed_tensors.CompressedTensorsFormat(settings_for(compressed_tensors.METHOD))
    return [
        GgufFormat(),
        Nvfp4Format(),
        Mxfp4Format(),
        compressed,
        Fp8Format(settings_for("fp8", ""), compressed.fp8_blocks),
        mlx.MlxFormat(mlx_settings if "bits" in mlx_settings else no_settings),
        gptq.AwqFormat(settings_for(*_AWQ_METHODS)),
        gptq.GptqFormat(settings_for("gptq")),
        StackedInt4Format(mlx_settings.section("routed_experts") if has_stacked_experts else no_settings),
    ]


def _with_autogptq_file(settings: Config, checkpoint: Checkpoint) -> Config:
    """Adds the settings in quantize_config.json, where AutoGPTQ keeps some or all of them."""
    if settings.values and settings.values.get("quant_method") != "gptq":
        return settings
    from_file = checkpoint.optional_config("quantize_config.json")
    if not from_file.values:
        return settings
    gptq.require_agreement(settings, from_file)
    defaults = {"quant_method": "gptq", **from_file.values}
    return (settings if settings.values else from_file).with_defaults(**defaults)


def _refuse_unknown_method(method: str, settings: Config) -> None:
    if method and method not in _QUANT_METHODS:
        raise settings.unsupported("quant_method", _SUPPORTED)
    if method == modelopt.METHOD:
        modelopt.check_settings(settings)
