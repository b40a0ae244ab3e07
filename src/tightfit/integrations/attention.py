"""An attention implementation for transformers that reads encoded KV pages without decoding them.

Importing this module registers it under the name "tightfit".
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from tightfit.errors import TightfitError
from tightfit.integrations.paged_layer import PagedLayer
from tightfit.integrations.rotary import rotate
from tightfit.ops import PAGE_TOKENS

NAME = "tightfit"
BLOCK_PAGES = 16
"""How many pages are unpacked at once. This bounds attention's scratch memory."""


class UncachedStates(NamedTuple):
    """New keys or values, with the layer that `attention` must append them to.

    `TightfitCache.update` returns this where transformers expects all the keys or values so far. It is not a tensor, so
    code that would take it for all of them fails instead of giving a wrong answer.
    """

    layer: PagedLayer
    states: Tensor


class Mask:
    """An attention mask that is built in parts on demand. The whole would grow with the square of the prompt."""

    def __init__(self, **arguments: Any) -> None:
        """Takes the arguments of transformers' `sdpa_mask`."""
        self._arguments = arguments
        padding = arguments.get("attention_mask")
        self.has_padding = padding is not None and not padding.all()

    def whole(self) -> Tensor | None:
        """Returns the mask that `sdpa` attention would have been given."""
        return sdpa_mask(**self._arguments)

    def part(self, queries: range, keys: range) -> Tensor:
        """Returns which keys each query sees, as [batch, 1, queries, keys]. The ranges are positions in the text."""
        arguments: dict[str, Any] = self._arguments | {
            "q_offset": queries.start,
            "q_length": len(queries),
            "kv_offset": keys.start,
            "kv_length": len(keys),
            # With these, the result is never None.
            "allow_is_causal_skip": False,
            "allow_is_bidirectional_skip": False,
        }
        return sdpa_mask(**arguments)  # type: ignore[return-value]


class _OnlineSoftmax:
    """Accumulates softmax(scores) @ values over one block of keys at a time, as FlashAttention does."""

    def __init__(self, rows: Tensor, sink_scores: Tensor | None, softcap: float | None) -> None:
        """`rows` is the queries, [batch, heads, rows, dim]. `sink_scores`, [heads, rows, 1], have no values."""
        self._softcap = softcap
        self._output = rows.new_zeros(())
        if sink_scores is None:
            self._max_score = torch.full_like(rows[..., :1], torch.finfo(rows.dtype).min)
            self._denominator = rows.new_zeros(())
        else:
            self._max_score = sink_scores
            self._denominator = rows.new_ones(())

    def add(self, scores: Tensor, visible: Tensor, sum_values: Callable[[Tensor], Tensor]) -> None:
        """Takes in one block of keys.

        Args:
            scores: [batch, heads, pages, rows, tokens].
            visible: The mask, [batch, 1, queries, pages * tokens], which applies to each query head.
            sum_values: Returns the block's values, summed with weights that are shaped like `scores`.
        """
        if self._softcap is not None:
            scores = self._softcap * torch.tanh(scores / self._softcap)
        if not visible.all():
            scores = _apply_mask(scores, visible)
        page_and_token = (2, 4)
        previous_max = self._max_score
        self._max_score = torch.maximum(previous_max, scores.amax(page_and_token)[..., None])
        rescale = (previous_max - self._max_score).exp()
        weights = (scores - self._max_score[:, :, None]).exp_()
        self._denominator = self._denominator * rescale + weights.sum(page_and_token)[..., None]
        self._output = self._output * rescale + sum_values(weights)

    def result(self) -> Tensor:
        # The denominator is below 1 only for padding, which sees no key.
        return self._output / self._denominator.clamp(min=1)


def attention(
    module: torch.nn.Module, query: Tensor, key: Any, value: Any, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Appends the new keys and values to their `TightfitCache` layer, and attends, one page of queries at a time.

    `query` is [batch, heads, tokens, dim], and the output is [batch, tokens, heads, dim]. With any other cache, or
    none, this hands over to `sdpa`.
    """
    sink_scores = options.get("s_aux")
    softcap = options.get("softcap")
    if not isinstance(key, UncachedStates):
        if sink_scores is not None or softcap is not None:
            raise TightfitError(f'For this model, "{NAME}" attention needs a TightfitCache(model). Or use "eager".')
        whole_mask = attention_mask.whole() if isinstance(attention_mask, Mask) else attention_mask
        return sdpa_attention_forward(module, query, key, value, whole_mask, **options)

    layer = key.layer
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    _refuse_unsupported(layer, attention_mask, options)
    outputs = []
    with torch.no_grad(), torch.autocast(query.device.type, enabled=False):
        for chunk in layer.append_by_page(key.states, value.states):
            end = layer.seen_tokens
            positions = range(end - (chunk.stop - chunk.start), end)
            more_follow = chunk.stop < query.shape[2]
            if more_follow and attention_mask.part(positions, range(end, end + 1)).any():
                raise TightfitError(f'"{NAME}" attention is causal, and this input looks ahead. Use "sdpa" for it.')
            visible = attention_mask.part(positions, range(layer.evicted_tokens, end))
            queries = query[:, :, chunk].float() * scale
            output = _attend_to_layer(layer, queries, visible, sink_scores=sink_scores, softcap=softcap)
            outputs.append(output.to(query.dtype))
    return torch.cat(outputs, dim=1), None


def _refuse_unsupported(layer: PagedLayer, mask: object, options: dict[str, Any]) -> None:
    if not isinstance(mask, Mask):
        raise TightfitError(f'"{NAME}" attention takes a mask of [batch, tokens], not a ready-made one. Use "sdpa".')
    if layer.limit and mask.has_padding:
        raise TightfitError("kv_limit does not take padding. Give prompts of one length, or one at a time.")
    if options.get("dropout"):
        raise TightfitError("TightfitCache is not for training, and has no dropout. Call model.eval().")
    if options.get("position_bias") is not None or options.get("output_attentions"):
        raise TightfitError(f'"{NAME}" attention has neither position biases nor output_attentions. Use "eager".')


def _attend_to_layer(
    layer: PagedLayer, queries: Tensor, visible: Tensor, *, sink_scores: Tensor | None, softcap: float | None
) -> Tensor:
    """Attends from the scaled queries of one page to the layer's sink, middle and recent pages as they are now."""
    exact_keys, exact_values = layer.exact
    encoded_keys, encoded_values = layer.encoded
    batch, num_heads, num_queries, head_dim = queries.shape
    num_kv_heads = exact_keys.shape[1]
    # A KV head's rows are the queries of all the heads that share it. The dimension of size 1 is for pages.
    rows = queries.reshape(batch, num_kv_heads, 1, -1, head_dim)
    if sink_scores is not None:
        sink_scores = sink_scores.float().repeat_interleave(num_queries).view(num_kv_heads, -1, 1)
    softmax = _OnlineSoftmax(rows[:, :, 0], sink_scores, softcap)

    def shifted_rows(shifts: Tensor) -> Tensor:
        """Returns the rows, rotated for each page by its position shift, [batch, pages]."""
        if layer.limit and shifts.any():
            return rotate(rows, shifts[:, None, :, None], layer.frequencies)
        return rows

    def add_exact(query_rows: Tensor, tokens: slice, mask: Tensor) -> None:
        if mask.shape[-1]:
            scores = query_rows @ exact_keys[:, :, None, tokens].float().mT
            softmax.add(scores, mask, lambda weights: weights[:, :, 0] @ exact_values[:, :, tokens].float())

    sink_end = min(layer.sink_tokens, exact_keys.shape[2])
    middle_end = sink_end + len(encoded_keys) * PAGE_TOKENS

    sink_shift = torch.tensor([[-layer.evicted_tokens]], device="cpu")
    add_exact(shifted_rows(sink_shift), slice(sink_end), visible[..., :sink_end])

    visible_in_middle = visible[..., sink_end:middle_end]
    for first_page in range(0, len(encoded_keys), BLOCK_PAGES):
        pages = slice(first_page, first_page + BLOCK_PAGES)
        scores = encoded_keys.factors(pages).score(shifted_rows(layer.position_shifts[:, pages]))
        mask = visible_in_middle[..., pages.start * PAGE_TOKENS : pages.stop * PAGE_TOKENS]
        softmax.add(scores, mask, encoded_values.factors(pages).mix)

    add_exact(rows, slice(sink_end, None), visible[..., middle_end:])
    return softmax.result().reshape(batch, num_heads, num_queries, -1).transpose(1, 2)


def _apply_mask(scores: Tensor, visible: Tensor) -> Tensor:
    """Returns `scores` with -inf for the keys that are not visible. The shapes are those of `_OnlineSoftmax.add`."""
    num_pages = scores.shape[2]
    num_queries = visible.shape[2]
    visible = torch.unflatten(visible, -1, (num_pages, -1)).transpose(2, 3)  # [batch, 1, pages, queries, tokens]
    scores = torch.unflatten(scores, 3, (-1, num_queries))  # [batch, KV heads, pages, query heads, queries, tokens]
    return scores.masked_fill(~visible[:, :, :, None], -torch.inf).flatten(3, 4)


AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, Mask)
