"""Finds the tensors of a text model that its forward pass would leave out."""

import re
from collections.abc import Collection, Iterator, Sequence

from tightfit.errors import CheckpointError
from tightfit.formats import lora
from tightfit.formats.resolver import WeightResolver

# These add nothing to what the config and the other tensors say. Activations and the KV cache are not rounded as the
# checkpoint's writer would round them, so their scales have nothing to undo.
_REDUNDANT = re.compile(
    r".*[._](?:"
    r"rotary_emb\.(?:inv_freq|original_inv_freq|cos_cached|sin_cached)|embed_scale|weight_shape"
    r"|(?:input|output|activation)_(?:scale|global_scale|scale_ub|zero_point)"
    r")|.*\.(?:q|k|v|kv|prob)_(?:scale|zero_point)"
)
# A format that reads the tensor on the right has decided from the config whether it needs the one on the left.
_OPTIONAL_BESIDE = {"qzeros": "qweight", "weight_zero_point": "weight_scale"}
_OTHER_PART = re.compile(r"vision|visual|image|video|audio|speech|projector|mm_|mtp|nextn|head|score|pooler|classifier")
_PREDICTION_LAYER_MODULES = ("eh_proj.", "enorm.", "hnorm.")


def refuse_unused(formats: WeightResolver, *, layers: int, used: Collection[str], skipped: Sequence[str]) -> None:
    """Raises for the first tensor of the text model that is not `used`.

    `skipped` has the prefixes of tensors that need no check, since they are like others that get one.
    """
    for name in _text_tensors(formats, layers, skipped):
        module, _, kind = name.rpartition(".")
        if name in used or _REDUNDANT.fullmatch(name):
            continue
        if kind in _OPTIONAL_BESIDE and f"{module}.{_OPTIONAL_BESIDE[kind]}" in used:
            continue
        if name == formats.stored_name("lm_head.weight_scale") and not formats.has("lm_head"):
            continue  # a tied head's copy of the embedding's scales
        checkpoint = formats.checkpoint
        for adapter in checkpoint.adapters:
            for tensor in adapter.replaced:
                if formats.stored_name(tensor.name) == name:
                    raise lora.stranger(adapter, tensor.name)
        raise CheckpointError(
            f"{checkpoint.source.name} has the tensor {name}, which the {checkpoint.config.text('model_type')} model "
            f"of {layers} layers that its config.json describes would leave out."
        )


def _text_tensors(formats: WeightResolver, layers: int, skipped: Sequence[str]) -> Iterator[str]:
    """Yields the names in the text model and its head, without those of layers that predict further tokens."""
    index, body = formats.checkpoint.tensors, formats.stored_name("model.")
    declared = formats.checkpoint.config.text_model().integer("num_nextn_predict_layers", 0, least=0)
    skipped = list(skipped)
    number = layers
    while index.has_starting(prefix := formats.stored_name(f"model.layers.{number}.")):
        if number < layers + declared or any(index.has_starting(prefix + name) for name in _PREDICTION_LAYER_MODULES):
            skipped.append(prefix)
        number += 1

    for name in index.names(body, without=skipped):
        part = name.removeprefix(body).partition(".")[0]
        # Without a prefix of its own, the text model cannot be told from a head for another task.
        if part in ("layers", "blocks", "embed_tokens", "norm") or (body and not _OTHER_PART.search(part)):
            yield name
    yield from index.names(formats.stored_name("lm_head."))
