"""Attention on the codes, which transformers knows as "tightfit" once this module is imported."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from tightfit.errors import TightfitError
from tightfit.integrations.layer import PagedLayer
from tightfit.integrations.rotary import turned
from tightfit.ops import PAGE_TOKENS

NAME = "tightfit"
BLOCK_PAGES = 16
"""Unpacked at once. This bounds attention's scratch memory."""


class Incoming(NamedTuple):
    """What the cache gives a model in place of keys or values. Being no tensor, it cannot be taken for all of them."""

    layer: PagedLayer
    states: Tensor


class Mask:
    """The model's rule for who sees whom. A whole mask would grow with the square of the prompt."""

    def __init__(self, **arguments: Any) -> None:
        self._arguments = arguments
        self.padded = (padding := arguments.get("attention_mask")) is not None and not padding.all()

    def whole(self) -> Tensor | None:
        return sdpa_mask(**self._arguments)

    def part(self, queries: range, keys: range) -> Tensor:
        """[batch, 1, queries, keys], by positions in the text."""
        sizes = {"q_offset": queries.start, "q_length": len(queries), "kv_offset": keys.start, "kv_length": len(keys)}
        skips = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        arguments: dict[str, Any] = self._arguments | sizes | skips
        return sdpa_mask(**arguments)  # type: ignore[return-value]


class _RunningSoftmax:
    def __init__(self, rows: Tensor, sinks: Tensor | None, cap: float | None) -> None:
        """`rows` is [batch, heads, rows, dim]. A sink is a score with no value, [heads, rows, 1]."""
        self.peak = torch.full_like(rows[..., :1], torch.finfo(rows.dtype).min) if sinks is None else sinks
        self.total, self.mixed, self.cap = rows.new_full((), sinks is not None), rows.new_zeros(()), cap

    def add(self, scores: Tensor, visible: Tensor, mix: Callable[[Tensor], Tensor]) -> None:
        """[batch, heads, pages, rows, tokens], with a mask [batch, 1, queries, pages * tokens] for each query head."""
        scores = scores if self.cap is None else self.cap * torch.tanh(scores / self.cap)
        if not visible.all():
            hidden = ~torch.unflatten(visible, -1, (scores.shape[2], -1)).transpose(2, 3)[:, :, :, None]
            scores = torch.unflatten(scores, 3, (-1, visible.shape[2])).masked_fill(hidden, -torch.inf).flatten(3, 4)
        before, self.peak = self.peak, torch.maximum(self.peak, scores.amax((2, 4))[..., None])
        decay, weights = (before - self.peak).exp(), (scores - self.peak[:, :, None]).exp_()
        self.total = self.total * decay + weights.sum((2, 4))[..., None]
        self.mixed = self.mixed * decay + mix(weights)

    def result(self) -> Tensor:
        return self.mixed / self.total.clamp(min=1)  # it is less only for padding, which sees nothing


def attention(
    module: torch.nn.Module, query: Tensor, key: Any, value: Any, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """From queries [batch, heads, tokens, dim] to [batch, tokens, heads, dim]."""
    sinks, cap = options.get("s_aux"), options.get("softcap")
    if not isinstance(key, Incoming):
        if sinks is not None or cap is not None:
            raise TightfitError(f'For this model, "{NAME}" attention needs a TightfitCache(model). Or use "eager".')
        whole = attention_mask.whole() if isinstance(attention_mask, Mask) else attention_mask
        return sdpa_attention_forward(module, query, key, value, whole, **options)
    layer, scale = key.layer, options.get("scaling") or query.shape[-1] ** -0.5
    _check(layer, attention_mask, options)
    outputs = []
    with torch.no_grad(), torch.autocast(query.device.type, enabled=False):
        for piece in layer.extend(key.states, value.states):
            places, last = range(layer.seen - (piece.stop - piece.start), layer.seen), piece.stop == query.shape[2]
            if not last and attention_mask.part(places, range(layer.seen, layer.seen + 1)).any():
                raise TightfitError(f'"{NAME}" attention is causal, and this input looks ahead. Use "sdpa" for it.')
            visible = attention_mask.part(places, range(layer.gone, layer.seen))
            outputs.append(_attend(layer, query[:, :, piece].float() * scale, visible, sinks, cap).to(query.dtype))
    return torch.cat(outputs, 1), None


def _check(layer: PagedLayer, mask: object, options: dict[str, Any]) -> None:
    if not isinstance(mask, Mask):
        raise TightfitError(f'"{NAME}" attention takes a mask of [batch, tokens], not a ready-made one. Use "sdpa".')
    if layer.limit and mask.padded:
        raise TightfitError("kv_limit does not take padding. Give prompts of one length, or one at a time.")
    if options.get("dropout"):
        raise TightfitError("TightfitCache is not for training, and has no dropout. Call model.eval().")
    if options.get("position_bias") is not None or options.get("output_attentions"):
        raise TightfitError(f'"{NAME}" attention has neither position biases nor output_attentions. Use "eager".')


def _attend(layer: PagedLayer, queries: Tensor, visible: Tensor, sinks: Tensor | None, cap: float | None) -> Tensor:
    """The queries of one page, on the table as it stands."""
    (keys, values), (key_codes, value_codes) = layer.exact, layer.middle
    batch, heads, count, dim = queries.shape
    rows = queries.reshape(batch, keys.shape[1], 1, -1, dim)  # all the query heads that share a head of keys
    sinks = None if sinks is None else sinks.float().repeat_interleave(count).view(keys.shape[1], -1, 1)
    softmax = _RunningSoftmax(rows[:, :, 0], sinks, cap)

    def moved(shifts: Tensor) -> Tensor:
        return turned(rows, shifts[:, None, :, None], layer.frequencies) if layer.limit and shifts.any() else rows

    def add_exact(rows: Tensor, tokens: slice, visible: Tensor) -> None:
        if visible.shape[-1]:
            scores = rows @ keys[:, :, None, tokens].float().mT
            softmax.add(scores, visible, lambda weights: weights[:, :, 0] @ values[:, :, tokens].float())

    pinned, encoded = min(layer.pinned, keys.shape[2]), len(key_codes) * PAGE_TOKENS
    add_exact(moved(torch.tensor([[-layer.gone]], device="cpu")), slice(pinned), visible[..., :pinned])
    middle = visible[..., pinned : pinned + encoded]
    for first in range(0, len(key_codes), BLOCK_PAGES):
        pages = slice(first, first + BLOCK_PAGES)
        scores = key_codes.factors(pages).score(moved(layer.shifts[:, pages]))
        softmax.add(scores, middle[..., first * PAGE_TOKENS : pages.stop * PAGE_TOKENS], value_codes.factors(pages).mix)
    add_exact(rows, slice(pinned, None), visible[..., pinned + encoded :])
    return softmax.result().reshape(batch, heads, count, -1).transpose(1, 2)


AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, Mask)
