"""From stored tensors to typed weights."""

from functools import cached_property

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.checkpoint.config import Config
from tightfit.errors import CheckpointError
from tightfit.formats import compressed_tensors, floats, gptq, lora, mlx
from tightfit.formats.fp8 import Fp8Format
from tightfit.formats.mxfp4 import Mxfp4Format
from tightfit.formats.stacked_int4 import StackedInt4Format
from tightfit.formats.stored_module import StoredModule, WeightFormat, tensors_of
from tightfit.formats.weight import FLOATS, Weight

_METHODS = (compressed_tensors.METHOD, "gptq", "awq", "fp8", "fbgemm_fp8", "mxfp4")
_SUPPORTED = (
    "tightfit reads bf16, f16 and f32; compressed-tensors, MLX and GPTQ of 4 or 8 bits; "
    "AWQ, FP8, MXFP4 and stacked INT4."
)
_CODES = {"weight", "weight_packed", "qweight", "blocks"}
# Where the layers are: in a plain model, inside a multimodal one, or in one that was saved without its head.
_BODIES = ("model.", "model.language_model.", "language_model.model.", "language_model.", "")
_LAYERS = ("layers.", "blocks.")  # transformers saves Kimi K2.5 with the second


class WeightResolver:
    """Finds a checkpoint's weights by module, in whichever format each is stored.

    Names are those of a plain model: `model.layers.0.mlp.up_proj`, `lm_head`.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._formats = _read_settings(checkpoint)
        self._tensors = tensors = checkpoint.tensors
        places = [(body, layers) for layers in _LAYERS for body in _BODIES]
        self._body, self._layers = next((at for at in places if tensors.has_starting("".join(at))), places[0])
        self._outside = "language_model." if tensors.has_starting("language_model.lm_head.") else ""
        self.checkpoint = lora.lay_over(checkpoint, self.stored_name)
        """With its adapters' tensors, which the weights' extents may be in."""
        self._tensors = self.checkpoint.tensors

    def stored_name(self, name: str) -> str:
        if not name.startswith("model."):
            return self._outside + name
        return self._body + name.removeprefix("model.").replace(_LAYERS[0], self._layers, 1)

    def has(self, module: str) -> bool:
        """Scales alone do not count: a tied head has a copy of the embedding's."""
        return not _CODES.isdisjoint(tensors_of(self._tensors, self.stored_name(module)))

    def signature(self, module: str) -> object:
        """Equal for modules whose tensors have the same names, dtypes and shapes."""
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
        """The module's weight, or the first of its `stack`. `by_input` says that plain floats are transposed.

        AutoGPTQ gives every layer a bias, whatever the config says. It is used if the module `may_have_bias`.
        """
        module = StoredModule(self._tensors, self.stored_name(name), rows, columns, stack)
        read = floats.read if module.dtype("weight") in FLOATS else self._quantized
        try:
            weight = read(module, by_input)
            if bias or (may_have_bias and module.dtype("qweight") == "I32" and module.dtype("bias")):
                return weight._replace(tables={**weight.tables, "bias": module.table("bias", (rows,))})
        except CheckpointError as error:
            raise lora.blame(error, name, self.checkpoint.adapters) from None
        return weight

    def adapted(self, weight: Weight, name: str, stack: int | None = None) -> Weight:
        """With the low-rank terms that adapters have for this module."""
        if not self.checkpoint.adapters:
            return weight
        module = StoredModule(self._tensors, self.stored_name(name), weight.rows, weight.columns, stack)
        return lora.adapt(weight, module, name, self.checkpoint.adapters)

    def vector(self, name: str, shape: tuple[int, ...]) -> Weight:
        try:
            return floats.read_vector(self._tensors[self.stored_name(name)], shape)
        except CheckpointError as error:
            raise lora.blame(error, name, self.checkpoint.adapters) from None

    @cached_property
    def has_added_ones(self) -> bool:
        """Whether norms that scale by 1 + w are stored as that sum."""
        return mlx.has_added_ones(self._tensors)

    def _quantized(self, module: StoredModule, by_input: bool) -> Weight:
        weight = next(filter(None, (format.read(module) for format in self._formats)), None)
        if weight and not (by_input and weight.type == "e4m3"):
            return weight
        if not module.tensors.keys() & _CODES:
            packed = {"weight_shape": "weight_packed", "qzeros": "qweight"}
            raise module.missing(next((packed[kind] for kind in packed if kind in module.tensors), "weight"))
        if module.tensors.keys() & {"weight_scale_2", "weight_global_scale"}:
            raise CheckpointError(f"{module.name} is NVFP4, which is not supported. {_SUPPORTED}")
        found = ", ".join(f"{kind} as {tensor.dtype}" for kind, tensor in module.tensors.items())
        raise CheckpointError(f"{module.name} is in an unknown format: it has {found:.200}. {_SUPPORTED}")


def _read_settings(checkpoint: Checkpoint) -> list[WeightFormat]:
    """Every format, since they may mix. Each is held to what the config says of it, if it says anything."""
    config = checkpoint.config.text_model()
    stated, own = config.section("quantization_config"), config.section("quantization")
    if not stated.values or stated.values.get("quant_method") == "gptq":
        beside = checkpoint.optional_config("quantize_config.json")  # where AutoGPTQ keeps some or all of it
        if beside.values:
            gptq.require_agreement(stated, beside)
            stated = (stated if stated.values else beside).with_defaults(**{"quant_method": "gptq", **beside.values})
    # MLX and Prism describe themselves under `quantization`, and MLX repeats that, with no method.
    method = stated.text("quant_method", "" if own.values or not stated.values else None).lower()
    if method and method not in _METHODS and (method, stated.values.get("quant_algo")) != ("modelopt", "FP8"):
        algorithm = f"Nor is its {stated.text('quant_algo'):.40}. " if "quant_algo" in stated else ""
        raise stated.unsupported("quant_method", algorithm + _SUPPORTED)

    def of(*methods: str) -> Config:
        return stated if method in methods else Config({}, stated.name)

    compressed = compressed_tensors.CompressedTensorsFormat(of(compressed_tensors.METHOD))
    return [
        Mxfp4Format(),
        compressed,
        Fp8Format(of("fp8", ""), compressed.blocks),
        mlx.MlxFormat(own if "bits" in own else of()),
        gptq.AwqFormat(of("awq")),
        gptq.GptqFormat(of("gptq")),
        StackedInt4Format(
            own.section("routed_experts") if isinstance(own.values.get("routed_experts"), dict) else of()
        ),
    ]
