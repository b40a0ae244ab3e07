"""Refuses a checkpoint whose text model has a tensor that the forward pass would ignore."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import count

from tightfit.errors import CheckpointError
from tightfit.formats import lora
from tightfit.formats.resolver import WeightResolver

# These add nothing to what the config and the other tensors say. Activations and the KV cache are not rounded as the
# checkpoint's writer would round them, so their scales have nothing to undo.
_REDUNDANT = re.compile(
    r".*[._](?:"
    r"rotary_emb\.(?:inv_freq|original_inv_freq|cos_cached|sin_cached)|embed_scale|weight_shape|position_ids|token_type_ids"
    r"|(?:input|output|activation)_(?:scale|global_scale|scale_ub|zero_point)"
    r")|.*\.(?:q|k|v|kv|prob)_(?:scale|zero_point)"
)
# A key here may go unused if its value is used: the format has decided from the config that it is not needed.
_OPTIONAL_BESIDE = {"qzeros": "qweight", "weight_zero_point": "weight_scale"}
# Parts that are not the text model: other modalities, multi-token prediction, and heads for other tasks.
_OTHER_PART = re.compile(r"vision|visual|image|video|audio|speech|projector|mm_|mtp|nextn|head|score|pooler|classifier")
_TEXT_MODEL_PARTS = ("layers", "blocks", "embed_tokens", "embed", "norm", "embeddings", "encoder")
_MTP_MODULES = ("eh_proj.", "enorm.", "hnorm.")  # only a multi-token prediction layer has these


def refuse_unused(formats: WeightResolver, *, layers: int, used: Collection[str], skipped: Sequence[str]) -> None:
    """Raises for the first tensor of the text model that is not in `used` and could change the answer.

    `skipped` has the prefixes of tensors that need no check, since they are like others that get one.
    """
    for name in _text_model_tensors(formats, layers, skipped):
        if name not in used and not _is_harmless(name, formats, used):
            raise _unused_error(name, formats, layers)


def _is_harmless(name: str, resolver: WeightResolver, used: Collection[str]) -> bool:
    """Returns whether the answer is right without this tensor."""
    if _REDUNDANT.fullmatch(name):
        return True
    module, _, kind = name.rpartition(".")
    if kind in _OPTIONAL_BESIDE and f"{module}.{_OPTIONAL_BESIDE[kind]}" in used:
        return True
    # A tied head may have a copy of the embedding's scales.
    return name == resolver.stored_name("lm_head.weight_scale") and not resolver.has("lm_head")


def _unused_error(name: str, resolver: WeightResolver, layers: int) -> CheckpointError:
    """Returns the error for an unused tensor, which names the adapter that it came from, if any."""
    checkpoint = resolver.checkpoint
    for adapter in checkpoint.adapters:
        for tensor in adapter.replaced:
            if resolver.stored_name(tensor.name) == name:
                return lora.unknown_tensor_error(adapter, tensor.name)
    return CheckpointError(
        f"{checkpoint.source.name} has the tensor {name}, which the {checkpoint.config.text('model_type')} model "
        f"of {layers} layers that its config describes would leave out."
    )


def _text_model_tensors(resolver: WeightResolver, layers: int, skipped: Sequence[str]) -> Iterator[str]:
    """Yields the names of the tensors in the text model and its head, without multi-token prediction layers."""
    index = resolver.checkpoint.tensors
    model_prefix = resolver.stored_name("model.")
    for name in index.names(model_prefix, without=[*skipped, *_mtp_layer_prefixes(resolver, layers)]):
        part, _, _ = name.removeprefix(model_prefix).partition(".")
        # Without a prefix of its own, the text model cannot be told from a head for another task, so only the known
        # parts are checked.
        if part in _TEXT_MODEL_PARTS or (model_prefix and not _OTHER_PART.search(part)):
            yield name
    if not index.has_prefix(model_prefix + "encoder."):  # an encoder's is a head for masked tokens
        yield from index.names(resolver.stored_name("lm_head."))


def _mtp_layer_prefixes(resolver: WeightResolver, layers: int) -> Iterator[str]:
    """Yields the prefixes of the multi-token prediction layers, which are numbered after the model's own."""
    index = resolver.checkpoint.tensors
    declared = resolver.checkpoint.config.text_model().integer("num_nextn_predict_layers", 0, least=0)
    for number in count(layers):
        prefix = resolver.stored_name(f"model.layers.{number}.")
        if not index.has_prefix(prefix):
            return
        if number < layers + declared or any(index.has_prefix(prefix + module) for module in _MTP_MODULES):
            yield prefix
