"""The recurrent layers in eager torch, a chunk of tokens at a time. csrc/recurrence.cpp takes a token at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad, rms_norm, silu, softplus

from tightfit.ops._native import Convolution, DeltaHeads, Gate, MambaHeads, Pooling
from tightfit.ops.gpu.torch_rowwise import activated
from tightfit.ops.linalg import blocks
from tightfit.ops.operands import RecurrentShape, StateSpan

_CHUNK_TOKENS = 64
_BY_CHANNEL_CHUNK_TOKENS = 16  # each pair of a chunk's tokens has a decay for each channel
_L2_NORM_EPS = 1e-6


def recur(
    x: Tensor,
    shape: RecurrentShape,
    vectors: Sequence[Tensor],
    pool: Tensor,
    spans: Sequence[StateSpan],
    layer: int,
    out: Tensor,
) -> None:
    """Runs each sequence's rows of `x`, and advances its state in `pool` [slots, layers, floats]."""
    by_channel = isinstance(shape, DeltaHeads) and shape.by_channel

    def run(rows: slice, position: int, state: Tensor) -> None:
        for chunk in blocks(rows.stop - rows.start, _BY_CHANNEL_CHUNK_TOKENS if by_channel else _CHUNK_TOKENS):
            out[rows][chunk] = _run_chunk(x[rows][chunk], shape, vectors, position + chunk.start, state)

    first = 0
    for rows, position, slot, tentative in spans:
        state = x.new_empty(shape.state_bytes // 4) if slot is None else pool[slot, layer]
        if position == 0:
            state.zero_()
        end = first + rows
        run(slice(first, end - tentative), position, state)
        if tentative:
            run(slice(end - tentative, end), position + rows - tentative, state.clone())
        first = end


def _run_chunk(x: Tensor, shape: RecurrentShape, vectors: Sequence[Tensor], position: int, state: Tensor) -> Tensor:
    """Returns a chunk's output, and advances `state`."""
    match shape:
        case DeltaHeads():
            return _delta_net(x, shape, vectors, state)
        case MambaHeads():
            return _mamba(x, shape, vectors, state)
        case Convolution():
            convolved, _ = _convolve(x, vectors[0], state, dilation=shape.dilation)
            return convolved
        case Pooling():
            return _pool(x, shape, vectors[0] if vectors else None, position, state)


def _convolve(
    x: Tensor, weight: Tensor, state: Tensor, *, bias: Tensor | float = 0, dilation: int = 1
) -> tuple[Tensor, Tensor]:
    """Returns the convolution's SiLU, and the rest of `state`, which begins with the convolution's last inputs."""
    tokens, channels = x.shape
    weight = weight.view(channels, -1)
    past = (weight.shape[1] - 1) * dilation
    past_inputs = state[: past * channels].view(past, channels)
    inputs = torch.cat([past_inputs, x])
    past_inputs[:] = inputs[tokens:]
    windows = inputs.unfold(0, past + 1, 1)[..., ::dilation]
    return silu((windows * weight).sum(-1) + bias), state[past * channels :]


def _gather_parts(x: Tensor, groups: int, widths: list[int]) -> list[Tensor]:
    """Splits columns that are `groups` groups of parts of these widths into one tensor for each part."""
    return [part.flatten(1) for part in torch.unflatten(x, 1, (groups, -1)).split_with_sizes(widths, dim=2)]


def _delta_net(x: Tensor, heads: DeltaHeads, vectors: Sequence[Tensor], state: Tensor) -> Tensor:
    convolution, log_decay, step_bias, norm = vectors
    tokens = len(x)
    value_heads = heads.value_heads
    key_width = heads.key_heads * heads.key_dim
    value_width = heads.outputs
    groups = heads.key_heads if heads.interleaved else 1
    widths = [width // groups for width in (key_width, key_width, value_width, value_width)]
    *projections, gates = _gather_parts(x[:, : groups * sum(widths)], groups, widths)
    rates, steps = _gather_parts(
        x[:, groups * sum(widths) :], groups, [value_heads // groups, step_bias.shape[1] // groups]
    )
    qkv, rest = _convolve(torch.hstack(projections), convolution, state)
    matrices = rest[: heads.key_dim * value_width].view(value_heads, heads.key_dim, -1)

    qk = qkv[:, : 2 * key_width].view(tokens, 2, heads.key_heads, -1)
    qk = qk * (qk.square().sum(-1, keepdim=True) + _L2_NORM_EPS).rsqrt()
    copies = [qk] * (value_heads // heads.key_heads)  # one for each value head
    qk = torch.stack(copies, dim=2 if heads.tiled else 3).flatten(2, 3)
    q, k = qk.permute(1, 2, 0, 3)
    v = qkv[:, 2 * key_width :].view(tokens, value_heads, -1).transpose(0, 1)
    rate = rates.sigmoid().T[..., None]
    speed = log_decay.exp()[..., None]
    steps = (steps + step_bias).view(tokens, value_heads, -1)
    log_decays = heads.lower_bound * (speed * steps).sigmoid() if heads.lower_bound else -speed * softplus(steps)
    decay = log_decays.cumsum(0).transpose(0, 1)

    # A token adds k' u to the state, where u = rate * (v - k @ state). Each u depends on those before it, which makes a
    # triangular system.
    updates = rate * (v - (k * decay.exp()) @ matrices)
    if tokens > 1:
        system = rate * _decayed_products(k, k, decay)
        updates = torch.linalg.solve_triangular(system, updates, upper=False, unitriangular=True)
    by_head = _scan(q * heads.key_dim**-0.5, k, updates, decay, state=matrices)
    normed = rms_norm(by_head.transpose(0, 1), [heads.value_dim], norm[0], heads.eps)
    return activated(Gate(heads.output_gate), gates, normed.flatten(1))


def _mamba(x: Tensor, heads: MambaHeads, vectors: Sequence[Tensor], state: Tensor) -> Tensor:
    convolution, log_decay, step_bias, norm, skips, *bias = vectors
    tokens = len(x)
    width = heads.outputs
    convolved, rest = _convolve(x[:, width : -heads.heads], convolution, state, bias=bias[0] if bias else 0)
    matrices = rest[: heads.state_dim * width].view(heads.heads, heads.state_dim, -1)
    values = convolved[:, :width].view(tokens, heads.heads, -1).transpose(0, 1)
    by_group = convolved[:, width:].view(tokens, 2, heads.groups, 1, -1)
    keys, queries = by_group.expand(-1, -1, -1, heads.heads // heads.groups, -1).flatten(2, 3).permute(1, 2, 0, 3)
    steps = softplus(x[:, -heads.heads :] + step_bias).clamp(heads.min_step, heads.max_step)
    decay = (-log_decay.exp() * steps).cumsum(0).T[..., None]

    by_head = _scan(queries, keys, steps.T[..., None] * values, decay, state=matrices) + skips.T[..., None] * values
    gated = by_head.transpose(0, 1).flatten(1) * silu(x[:, :width])
    return rms_norm(gated.view(tokens, heads.groups, -1), [width // heads.groups], None, heads.eps).flatten(1) * norm


def _scan(q: Tensor, k: Tensor, updates: Tensor, decay: Tensor, state: Tensor) -> Tensor:
    """For each token of a chunk, decays `state` and adds k' update to it. Returns each token's q @ state.

    The inputs are [heads, tokens, ...]. `decay` is the log of the total decay since the chunk began, for each dimension
    of the keys or for all.
    """
    out = (q * decay.exp()) @ state + _decayed_products(q, k, decay) @ updates
    until_end = (decay[:, -1:] - decay).exp()
    state.mul_(decay[:, -1:].exp().mT).baddbmm_((k * until_end).mT, updates)
    return out


def _decayed_products(q: Tensor, k: Tensor, decay: Tensor) -> Tensor:
    """Returns each query's dot product with each key up to its own, decayed over the tokens between them."""
    between_tokens = (decay[:, :, None] - decay[:, None]).clamp_(max=0).exp_()
    if decay.shape[2] == 1:
        return (between_tokens[..., 0] * (q @ k.mT)).tril_()
    return between_tokens.mul_(q[:, :, None]).mul_(k[:, None]).sum(-1).tril_()


def _pool(x: Tensor, shape: Pooling, bias: Tensor | None, position: int, state: Tensor) -> Tensor:
    """Pools a chunk's groups side by side. With an overlap, the first `dim` channels count towards the next group."""
    tokens = len(x)
    dim = shape.dim
    width = 2 * dim if shape.overlap else dim
    skipped = position % shape.ratio
    padding = (0, 0, skipped, -(skipped + tokens) % shape.ratio)
    gates = x[:, width:] if shape.gated else torch.zeros_like(x)
    logits = pad(gates, padding, value=-torch.inf).view(-1, shape.ratio, width)
    if bias is not None:
        logits += bias.view(shape.ratio, width)
    values = pad(x[:, :width], padding).view_as(logits)

    # Each group goes on from a softmax: the state's, that of the group before, or an empty one.
    carried = state[: 3 * width].view(3, width)
    starts = x.new_zeros(3, len(logits), width)
    if skipped:
        starts[:, 0] = carried
    elif shape.overlap:
        starts[:, 0, dim:] = carried[:, :dim]
    if shape.overlap:
        starts[:, 1:, dim:] = _running_softmaxes(logits, values, starts)[:, :-1, -1, :dim]
    running = _running_softmaxes(logits, values, starts).flatten(1, 2)[:, skipped : skipped + tokens]
    carried[:] = running[:, -1]
    _, totals, sums = running[..., -dim:].unbind()
    return sums / totals.clamp(min=torch.finfo(totals.dtype).tiny)


def _running_softmaxes(logits: Tensor, values: Tensor, starts: Tensor) -> Tensor:
    """Returns the peak, the total and the weighted sum after each token, as [3, groups, tokens, channels].

    `starts` has those three before each group's first token. A total of 0 stands for no tokens.
    """
    start_peaks, start_totals, start_sums = starts[:, :, None]
    start_peaks = start_peaks.where(start_totals != 0, -torch.inf)
    peaks = torch.maximum(start_peaks, logits.amax(1, keepdim=True))
    weights = (logits - peaks).exp()
    rescale = (start_peaks - peaks).exp()
    totals = start_totals * rescale + weights.cumsum(1)
    sums = start_sums * rescale + (weights * values).cumsum(1)
    return torch.stack([peaks.expand_as(totals), totals, sums])
