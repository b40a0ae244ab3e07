"""The operations that treat each token alone, in eager torch. Each takes the rows in blocks that fit the workspace."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tightfit.ops._native import Gate, GateKind
from tightfit.ops.gpu.arena import rows_per_block
from tightfit.ops.linalg import blocks

_FUNCTIONS: dict[GateKind, Callable[[Tensor], Tensor]] = {
    GateKind.silu: functional.silu,
    GateKind.gelu: partial(functional.gelu, approximate="tanh"),
    GateKind.sigmoid: torch.sigmoid,
    GateKind.exact_gelu: functional.gelu,
    GateKind.relu: torch.relu,
    GateKind.relu2: lambda x: x.relu().square(),
    GateKind.signed_sqrt: lambda x: x.sign() * x.abs().clamp(min=1e-6).sqrt(),
}


def row_blocks(x: Tensor) -> Iterator[slice]:
    """Divides the rows of `x` into blocks whose temporaries fit the workspace."""
    return blocks(len(x), rows_per_block(x.shape[1]))


def multiply(y: Tensor, x: Tensor) -> None:
    y.view(len(y), x.shape[1], -1).mul_(x[..., None])


def soft_cap(x: Tensor, cap: float) -> None:
    x.div_(cap).tanh_().mul_(cap)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, size: int, stride: int, out: Tensor) -> None:
    def by_head(rows: Tensor) -> Tensor:
        return rows.view(len(rows), -1, stride)[..., :size]

    if weight is not None and weight.shape[1] != size:
        weight = by_head(weight)
    for rows in row_blocks(x):
        normed = functional.rms_norm(by_head(x[rows]), [size], None, eps)
        by_head(out[rows])[:] = normed if weight is None else normed * weight


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, out: Tensor) -> None:
    for rows in row_blocks(x):
        out[rows] = functional.layer_norm(x[rows], [x.shape[1]], weight[0], None if bias is None else bias[0], eps)


def softmax(x: Tensor) -> None:
    for rows in row_blocks(x):
        x[rows] = x[rows].softmax(1)


def gate(x: Tensor, how: Gate, interleaved: bool) -> None:
    for rows in row_blocks(x):
        block = x[rows]
        if not how.gated:
            result = activated(how, block, up=None)
        elif interleaved:
            result = activated(how, block[:, ::2], block[:, 1::2])
        else:
            result = activated(how, *block.chunk(2, dim=1))
        block[:, : result.shape[1]] = result


def activated(how: Gate, gates: Tensor, up: Tensor | None) -> Tensor:
    """Returns f(gates) * up, or f(gates) if there is no `up`."""
    limit = how.limit
    if up is None:
        up = gates.new_ones(())
    elif limit:
        up = limit * (up / limit).tanh() if how.kind == GateKind.situ else up.clamp(-limit, limit)
    if how.kind == GateKind.situ:
        return how.sharpness * (gates / how.sharpness).tanh() * gates.sigmoid() * up
    if limit:
        gates = gates.clamp(max=limit)
    if how.kind == GateKind.clamped:
        return gates * (how.sharpness * gates).sigmoid() * (up + 1)
    return _FUNCTIONS[how.kind](gates) * up


def sum_streams(x: Tensor, weights: Tensor | None, scale: float, out: Tensor) -> None:
    for rows in row_blocks(x):
        streams = torch.unflatten(x[rows], 1, (-1, out.shape[1]))
        out[rows] = scale * (streams if weights is None else streams * weights[rows, :, None]).sum(1)


def dot_streams(a: Tensor, b: Tensor, scale: float, out: Tensor) -> None:
    for rows in row_blocks(a):
        out[rows] = scale * torch.unflatten(a[rows] * b[rows], 1, (out.shape[1], -1)).sum(2)


def add_to_streams(y: Tensor, x: Tensor, weights: Tensor, mixing: Tensor | None) -> None:
    count = weights.shape[1]
    for rows in row_blocks(y):
        streams = torch.unflatten(y[rows], 1, (count, -1))
        if mixing is not None:
            streams[:] = mixing[rows].view(-1, count, count).mT @ streams
        streams.addcmul_(weights[rows, :, None], x[rows, None])


def hyper_weights(x: Tensor, base: Tensor, scales: Tensor, streams: int, iterations: int, eps: float) -> None:
    def logits(part: int, columns: slice) -> Tensor:
        return x[:, columns] * scales[0, part] + base[:, columns]

    x[:, :streams] = logits(0, slice(streams)).sigmoid() + eps
    if x.shape[1] == streams:
        return
    x[:, streams : 2 * streams] = 2 * logits(1, slice(streams, 2 * streams)).sigmoid()
    mixing = logits(2, slice(2 * streams, None)).view(-1, streams, streams).softmax(-1) + eps
    mixing /= mixing.sum(-2, keepdim=True) + eps
    for _ in range(iterations - 1):
        mixing /= mixing.sum(-1, keepdim=True) + eps
        mixing /= mixing.sum(-2, keepdim=True) + eps
    x[:, 2 * streams :] = mixing.flatten(1)
