"""Low-rank terms beside a weight of any format: y = W x + scale * B (A x).

An adapter's tensors are laid over the checkpoint's, as MODULE.a0 and MODULE.b0 for the first, and so are found, cut
and streamed like the module's scales.
"""

from collections.abc import Callable, Iterator, Sequence

from tightfit.checkpoint.adapter import Adapter
from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.checkpoint.safetensors import TensorInfo
from tightfit.errors import CheckpointError
from tightfit.formats.stored_module import StoredModule, tensors_of
from tightfit.formats.weight import EVERY_ROW, LARGEST_RANK, Weight

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_WEIGHT_KINDS = ("weight", "qweight", "qzeros", "g_idx", "scales", "biases")


def lay_over(checkpoint: Checkpoint, stored_name: Callable[[str], str]) -> Checkpoint:
    tied = checkpoint.config.text_model().flag("tie_word_embeddings")

    def tensors(number: int, adapter: Adapter) -> Iterator[TensorInfo]:
        for module, pair in adapter.pairs.items():
            for half, tensor in zip("ab", pair, strict=True):
                yield tensor._replace(name=f"{stored_name(module)}.{half}{number}")
        names = {tensor.name for tensor in adapter.replaced}
        if tied and _EMBEDDING in names and _HEAD not in names:
            raise CheckpointError(f"{adapter.name} replaces a tied embedding but not the head, which is not supported.")
        for tensor in adapter.replaced:
            stored = stored_name(tensor.name)
            if tensor.name != _HEAD and not checkpoint.tensors.has_starting(stored.rpartition(".")[0] + "."):
                raise stranger(adapter, tensor.name)
            yield tensor._replace(name=stored)

    def superseded(adapter: Adapter) -> Iterator[str]:
        """Yields the codes and scales of each module whose weight the adapter replaces."""
        for tensor in adapter.replaced:
            if tensor.name.endswith(".weight"):
                own = tensors_of(checkpoint.tensors, stored_name(tensor.name.removesuffix(".weight")))
                yield from (each.name for kind, each in own.items() if kind.startswith(_WEIGHT_KINDS))

    for number, adapter in enumerate(checkpoint.adapters):
        added = list(tensors(number, adapter))
        checkpoint = checkpoint.with_overlay(added, adapter.source, [adapter.file], removed=list(superseded(adapter)))
    return checkpoint


def adapt(weight: Weight, module: StoredModule, name: str, adapters: Sequence[Adapter]) -> Weight:
    """`name` is the module's in a plain model."""
    for number, adapter in enumerate(adapters):
        if name not in adapter.pairs:
            continue
        a, b = adapter.pairs[name]
        if not 0 < (rank := a.shape[-2]) <= LARGEST_RANK:
            raise CheckpointError(f"{adapter.name} has a rank of {rank}, and the limit is {LARGEST_RANK}.")
        try:
            tables = {
                f"a{len(weight.adapters)}": module.table(f"a{number}", (rank, weight.columns), span=EVERY_ROW),
                f"b{len(weight.adapters)}": module.table(f"b{number}", (weight.rows, rank)),
            }
        except CheckpointError:
            raise CheckpointError(
                f"{adapter.name} does not fit this model: for {name}, which is [{weight.rows}, {weight.columns}], "
                f"it has A as {a.dtype} {list(a.shape)} and B as {b.dtype} {list(b.shape)}."
            ) from None
        terms = (*weight.adapters, (rank, adapter.scales[name]))
        weight = weight._replace(tables={**weight.tables, **tables}, adapters=terms)
    return weight


def blame(error: CheckpointError, name: str, adapters: Sequence[Adapter]) -> CheckpointError:
    """Returns an error about a module or a tensor, with the name of the adapter that replaced it, if one did."""
    for adapter in reversed(adapters):
        if any(name in (tensor.name, tensor.name.rpartition(".")[0]) for tensor in adapter.replaced):
            return CheckpointError(f"{adapter.name} does not fit this model: {error}")
    return error


def stranger(adapter: Adapter, name: str) -> CheckpointError:
    return CheckpointError(f"{adapter.name} changes {name}, which this model does not have. Is it for another model?")
