"""Attaches LoRA terms to a weight of any format: y = W x + scale * B (A x).

An adapter's tensors are added to the checkpoint's index, as MODULE.a0 and MODULE.b0 for the first adapter. They are
then found, sliced and streamed just as the module's scales are.
"""

from collections.abc import Callable, Iterator, Sequence

from tightfit.checkpoint.adapter import Adapter
from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.checkpoint.safetensors import TensorInfo
from tightfit.checkpoint.tensor_index import TensorIndex
from tightfit.errors import CheckpointError
from tightfit.formats import adapter_layout
from tightfit.formats.stored_module import StoredModule, tensors_of
from tightfit.formats.weight import EVERY_ROW, MAX_LORA_RANK, Weight

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"
# The kinds of the tensors that encode a module's matrix begin with one of these.
_MATRIX_KIND_PREFIXES = ("weight", "qweight", "qzeros", "g_idx", "scales", "biases")


def overlay_adapters(checkpoint: Checkpoint, stored_name: Callable[[str], str]) -> Checkpoint:
    """Returns a view of the checkpoint with its adapters' tensors. `stored_name` translates canonical names."""
    config = checkpoint.config.text_model()
    is_tied = config.flag("tie_word_embeddings")
    for number, adapter in enumerate(checkpoint.adapters):
        replaced_names = {tensor.name for tensor in adapter.replaced}
        if is_tied and _EMBEDDING in replaced_names and _HEAD not in replaced_names:
            raise CheckpointError(f"{adapter.name} replaces a tied embedding but not the head, which is not supported.")
        if checkpoint.gguf:
            checkpoint = adapter_layout.unstack_experts(checkpoint, adapter)
        added = list(_low_rank_tensors(adapter, number, stored_name))
        added += _replacement_tensors(adapter, checkpoint.tensors, stored_name)
        removed = list(_superseded_names(adapter, checkpoint.tensors, stored_name))
        transpositions = list(adapter_layout.transpositions(adapter, config))
        checkpoint = checkpoint.with_overlay(
            added, adapter.source, [adapter.file], removed=removed, transpositions=transpositions
        )
    return checkpoint


def _low_rank_tensors(adapter: Adapter, number: int, stored_name: Callable[[str], str]) -> Iterator[TensorInfo]:
    """Yields each module's A and B, under the names that they get in the index."""
    for module, (a, b) in adapter.pairs.items():
        yield a._replace(name=f"{stored_name(module)}.a{number}")
        yield b._replace(name=f"{stored_name(module)}.b{number}")


def _replacement_tensors(
    adapter: Adapter, index: TensorIndex, stored_name: Callable[[str], str]
) -> Iterator[TensorInfo]:
    """Yields the adapter's full tensors under their stored names. Each must be for a module that the model has."""
    for tensor in adapter.replaced:
        name = stored_name(tensor.name)
        module, _, _ = name.rpartition(".")
        if tensor.name != _HEAD and not index.has_prefix(f"{module}."):  # a tied model stores no head
            raise unknown_tensor_error(adapter, tensor.name)
        yield tensor._replace(name=name)


def _superseded_names(adapter: Adapter, index: TensorIndex, stored_name: Callable[[str], str]) -> Iterator[str]:
    """Yields the names of the codes and scales of each module whose weight the adapter replaces."""
    for replacement in adapter.replaced:
        if not replacement.name.endswith(".weight"):
            continue
        module = stored_name(replacement.name.removesuffix(".weight"))
        for kind, tensor in tensors_of(index, module).items():
            if kind.startswith(_MATRIX_KIND_PREFIXES):
                yield tensor.name


def add_terms(weight: Weight, module: StoredModule, name: str, adapters: Sequence[Adapter]) -> Weight:
    """Returns the weight with a LoRA term for each adapter that has one for it. `name` is its canonical name."""
    for number, adapter in enumerate(adapters):
        if name not in adapter.pairs:
            continue
        a, b = adapter.pairs[name]
        rank = a.shape[-2]
        if not 0 < rank <= MAX_LORA_RANK:
            raise CheckpointError(f"{adapter.name} has a rank of {rank}, and the limit is {MAX_LORA_RANK}.")
        term = len(weight.adapters)  # it is below `number` if an earlier adapter skips this module
        try:
            tables = {
                f"a{term}": module.table(f"a{number}", (rank, weight.columns), span=EVERY_ROW),
                f"b{term}": module.table(f"b{number}", (weight.rows, rank)),
            }
        except CheckpointError:
            raise CheckpointError(
                f"{adapter.name} does not fit this model: for {name}, which is [{weight.rows}, {weight.columns}], "
                f"it has A as {a.dtype} {list(a.shape)} and B as {b.dtype} {list(b.shape)}."
            ) from None
        terms = (*weight.adapters, (rank, adapter.scales[name]))
        weight = weight._replace(tables={**weight.tables, **tables}, adapters=terms)
    return weight


def blame_adapter(error: CheckpointError, name: str, adapters: Sequence[Adapter]) -> CheckpointError:
    """Returns an error about a module or a tensor, with the name of the adapter that replaced it, if one did."""
    for adapter in reversed(adapters):
        for tensor in adapter.replaced:
            module, _, _ = tensor.name.rpartition(".")
            if name in (tensor.name, module):
                return CheckpointError(f"{adapter.name} does not fit this model: {error}")
    return error


def unknown_tensor_error(adapter: Adapter, name: str) -> CheckpointError:
    """Returns the error for an adapter that changes a module or a tensor which the model does not have."""
    return CheckpointError(
        f"{adapter.name} changes {name}, which this model does not have. Use the model that it was trained for."
    )
