"""Gated DeltaNet in plain torch, a chunk of tokens at a time. csrc/recurrence.cpp does the same a token at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu, softplus

from tightfit.ops._native import DeltaHeads
from tightfit.ops.backend import Stretch
from tightfit.ops.linalg import blocks

_CHUNK = 64


def delta_net(
    x: Tensor,
    heads: DeltaHeads,
    vectors: Sequence[Tensor],
    pool: Tensor,
    stretches: Sequence[Stretch],
    layer: int,
    out: Tensor,
) -> None:
    first = 0
    for rows, position, slot, tentative in stretches:
        state = x.new_empty(heads.state_bytes // 4) if slot is None else pool[slot, layer]
        if not position:
            state.zero_()
        for count in filter(None, (rows - tentative, tentative)):
            for chunk in blocks(count, _CHUNK):
                out[first:][chunk] = _advance(x[first:][chunk], heads, vectors, state)
            first, state = first + count, state.clone() if tentative else state


def _advance(x: Tensor, heads: DeltaHeads, vectors: Sequence[Tensor], state: Tensor) -> Tensor:
    """`state` has the convolution's last inputs, and then each head's matrix."""
    (convolution, log_decay, step_bias, norm), tokens, count = vectors, len(x), heads.value_heads
    keys, values = heads.key_heads * heads.key_dim, heads.outputs
    channels = 2 * keys + values
    past = state[: (heads.taps - 1) * channels].view(-1, channels)
    matrices = state[past.numel() :][: heads.key_dim * values].view(count, heads.key_dim, -1)

    mixed, gates, rates, steps = x.split_with_sizes([channels, values, count, count], 1)
    inputs = torch.cat([past, mixed])
    past[:] = inputs[tokens:]
    mixed = silu((inputs.unfold(0, heads.taps, 1) * convolution.view(channels, -1)).sum(-1))
    both = mixed[:, : 2 * keys].view(tokens, 2, heads.key_heads, 1, -1)
    both = both * (both.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    q, k = both.expand(-1, -1, -1, count // heads.key_heads, -1).flatten(2, 3).permute(1, 2, 0, 3)
    v = mixed[:, 2 * keys :].view(tokens, count, -1).transpose(0, 1)
    decay = (-log_decay.exp() * softplus(steps + step_bias)).cumsum(0).T[..., None]
    found = _delta_rule(q * heads.key_dim**-0.5, k, v, rates.sigmoid().T[..., None], decay, matrices)
    return rms_norm(found.transpose(0, 1), [heads.value_dim], norm[0], heads.eps).flatten(1) * silu(gates)


def _delta_rule(q: Tensor, k: Tensor, v: Tensor, rate: Tensor, decay: Tensor, state: Tensor) -> Tensor:
    """All are [heads, tokens, ...], and `decay` is the log of all that there has been since the chunk began.

    A token adds k' u to the state, where u = rate * (v - k @ state). Each u depends on those before it, which makes a
    triangular system.
    """
    since, between = decay.exp(), (decay - decay.mT).clamp_(max=0).exp_().tril_()
    updates = rate * (v - since * (k @ state))
    if k.shape[1] > 1:
        updates = torch.linalg.solve_triangular(rate * between * (k @ k.mT), updates, upper=False, unitriangular=True)
    out = since * (q @ state) + (between * (q @ k.mT)) @ updates
    state.mul_(since[:, -1:]).baddbmm_((k * (decay[:, -1:] - decay).exp()).mT, updates)
    return out
