"""Gated DeltaNet in eager torch, a chunk of tokens at a time. csrc/delta_net.cpp does the same a token at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu, softplus

from tightfit.ops._native import DeltaHeads
from tightfit.ops.backend import StateSpan
from tightfit.ops.linalg import blocks

_CHUNK_TOKENS = 64
_L2_NORM_EPS = 1e-6


def delta_net(
    x: Tensor,
    heads: DeltaHeads,
    vectors: Sequence[Tensor],
    pool: Tensor,
    spans: Sequence[StateSpan],
    layer: int,
    out: Tensor,
) -> None:
    """Runs each sequence's rows of `x`, and advances its state in `pool` [slots, layers, floats]."""

    def run(rows: slice, state: Tensor) -> None:
        for chunk in blocks(rows.stop - rows.start, _CHUNK_TOKENS):
            out[rows][chunk] = _run_chunk(x[rows][chunk], heads, vectors, state)

    first = 0
    for rows, position, slot, tentative in spans:
        state = x.new_empty(heads.state_bytes // 4) if slot is None else pool[slot, layer]
        if position == 0:
            state.zero_()
        end = first + rows
        run(slice(first, end - tentative), state)
        if tentative:
            run(slice(end - tentative, end), state.clone())
        first = end


def _run_chunk(x: Tensor, heads: DeltaHeads, vectors: Sequence[Tensor], state: Tensor) -> Tensor:
    """Returns a chunk's output, and advances `state`: the convolution's last inputs, and then each head's matrix."""
    convolution, log_decay, step_bias, norm = vectors
    tokens = len(x)
    value_heads = heads.value_heads
    key_width = heads.key_heads * heads.key_dim
    value_width = heads.outputs
    channels = 2 * key_width + value_width
    past_inputs = state[: (heads.taps - 1) * channels].view(-1, channels)
    matrices = state[past_inputs.numel() :][: heads.key_dim * value_width].view(value_heads, heads.key_dim, -1)

    qkv, gates, rates, steps = x.split_with_sizes([channels, value_width, value_heads, value_heads], dim=1)
    inputs = torch.cat([past_inputs, qkv])
    past_inputs[:] = inputs[tokens:]
    qkv = silu((inputs.unfold(0, heads.taps, 1) * convolution.view(channels, -1)).sum(-1))

    qk = qkv[:, : 2 * key_width].view(tokens, 2, heads.key_heads, -1)
    qk = qk * (qk.square().sum(-1, keepdim=True) + _L2_NORM_EPS).rsqrt()
    copies = [qk] * (value_heads // heads.key_heads)  # one for each value head
    qk = torch.stack(copies, dim=2 if heads.tiled else 3).flatten(2, 3)
    q, k = qk.permute(1, 2, 0, 3)
    v = qkv[:, 2 * key_width :].view(tokens, value_heads, -1).transpose(0, 1)
    rate = rates.sigmoid().T[..., None]
    decay = (-log_decay.exp() * softplus(steps + step_bias)).cumsum(0).T[..., None]

    by_head = _delta_rule(q * heads.key_dim**-0.5, k, v, rate, decay, state=matrices)
    normed = rms_norm(by_head.transpose(0, 1), [heads.value_dim], norm[0], heads.eps)
    return normed.flatten(1) * silu(gates)


def _delta_rule(q: Tensor, k: Tensor, v: Tensor, rate: Tensor, decay: Tensor, state: Tensor) -> Tensor:
    """Applies the delta rule to a chunk, advances `state`, and returns the output.

    The inputs are [heads, tokens, ...]. `decay` is the log of the total decay since the chunk began.

    A token adds k' u to the state, where u = rate * (v - k @ state). Each u depends on those before it, which makes a
    triangular system.
    """
    since_start = decay.exp()
    between_tokens = (decay - decay.mT).clamp_(max=0).exp_().tril_()
    updates = rate * (v - since_start * (k @ state))
    if k.shape[1] > 1:
        system = rate * between_tokens * (k @ k.mT)
        updates = torch.linalg.solve_triangular(system, updates, upper=False, unitriangular=True)
    out = since_start * (q @ state) + (between_tokens * (q @ k.mT)) @ updates
    until_end = (decay[:, -1:] - decay).exp()
    state.mul_(since_start[:, -1:]).baddbmm_((k * until_end).mT, updates)
    return out
