"""Attention whose whole memory is one matrix a head: multi-scale retention (arXiv 2307.08621).

A head's queries and keys are read as complex numbers. With a step = decay * exp(i * phase) for each of them,

    state = step * state + conj(key) (x) value        output = Re(query @ state)

No position enters, and no power of a step beyond a chunk's length, so nothing grows or loses digits with the text.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tightfit.errors import TightfitError, check_integer

_FORGETTING = (-5, -12)
"""log2(1 - decay) of the first and last head: the paper's for 8 heads. Going on by ones, a decay would round to 1."""
_PHASE_BASE = 10_000


class _Powers(NamedTuple):
    steps: Tensor
    """[heads, chunk + 1, pairs]: step ** n"""
    phases: Tensor
    """[chunk, pairs]: the same without the decay."""
    decays: Tensor
    """[heads, chunk, chunk]: decay ** (query - key), and 0 for later keys."""


@lru_cache(16)  # not buffers, which `.half()` would round
def _powers(heads: int, pairs: int, chunk: int, device: torch.device) -> _Powers:
    with torch.inference_mode(False), torch.device("cpu"):  # they may be used in training later
        n = torch.arange(chunk + 1, dtype=torch.float64)
        decays = (1 - 2 ** torch.linspace(*_FORGETTING, heads, dtype=torch.float64))[:, None, None]
        phases = torch.exp(1j * n[:, None] * _PHASE_BASE ** -(torch.arange(pairs, dtype=torch.float64) / pairs))
        steps, between = decays ** n[:, None] * phases, (decays ** (n[:-1, None] - n[:-1]).abs()).tril()
        steps, phases = (each.to(torch.complex64).to(device) for each in (steps, phases[:-1]))
        return _Powers(steps, phases, between.float().to(device))


class PhaseAttention(nn.Module):
    """A causal layer. Its state is complex64 [batch, heads, head_dim / 2, head_dim], whatever the weights' type."""

    def __init__(self, hidden_size: int, heads: int, chunk: int = 64) -> None:
        super().__init__()
        self.hidden_size, self.heads = check_integer("hidden_size", hidden_size, 2), check_integer("heads", heads, 1)
        self.chunk, self.head_dim = check_integer("chunk", chunk, 1), hidden_size // heads
        if hidden_size % (2 * heads):
            raise TightfitError(f"hidden_size ({hidden_size}) must be a multiple of twice the heads ({heads}).")
        self.project = nn.Linear(hidden_size, 4 * hidden_size, bias=False)
        """Queries, keys, values and the gate."""
        self.out = nn.Linear(hidden_size, hidden_size, bias=False)

    def forward(self, x: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The chunked parallel form. `x` is [batch, tokens, hidden_size]. Gives the like, and the state after it."""
        self._check(x, "batch", "tokens")
        queries, keys, values, gate = self._inputs(x)
        state, (steps, phases, decays), outputs = self._state(x, state), self._powers(x), []
        with torch.autocast(x.device.type, enabled=False):
            for q, k, v in zip(*(torch.split(each, self.chunk, 2) for each in (queries, keys, values)), strict=True):
                n = q.shape[2]
                scores = _real(q * phases[:n]) @ _real(k * phases[:n]).mT * decays[:, :n, :n]
                outputs.append(scores @ v + ((q * steps[:, 1 : n + 1]) @ state).real)
                state = steps[:, n, :, None] * state + (k.conj() * steps[:, :n].flip(1)).mT @ v.to(state.dtype)
        return self._output(torch.cat(outputs, 2), gate), state

    def step(self, x: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The recurrent form. `x` is one token, [batch, hidden_size]. Gives the like, and the state after it."""
        self._check(x, "batch")
        query, key, value, gate = self._inputs(x[:, None])
        state = self._powers(x).steps[:, 1, :, None] * self._state(x, state) + key.mH * value
        return self._output((query.mT * state).real.sum(2, keepdim=True), gate)[:, 0], state

    def _inputs(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Queries, keys and values are [batch, heads, tokens, ...]."""
        *parts, gate = self.project(x).chunk(4, -1)
        q, k, v = (part.float().unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        return _complex(q) * self.head_dim**-0.5, _complex(k), v, gate

    def _output(self, mixed: Tensor, gate: Tensor) -> Tensor:
        """Each head is normed alone, since one that forgets slowly sums many more tokens."""
        normed = nn.functional.layer_norm(mixed, (self.head_dim,)).transpose(1, 2).flatten(2)
        return self.out(nn.functional.silu(gate) * normed.to(gate.dtype))  # type: ignore[no-any-return]

    def _powers(self, x: Tensor) -> _Powers:
        return _powers(self.heads, self.head_dim // 2, self.chunk, x.device)

    def _state(self, x: Tensor, state: Tensor | None) -> Tensor:
        shape = len(x), self.heads, self.head_dim // 2, self.head_dim
        if state is None:
            return x.new_zeros(shape, dtype=torch.complex64)
        if state.shape != shape or state.dtype != torch.complex64:
            raise TightfitError(f"The state must be complex64 {list(shape)}, not {state.dtype} {list(state.shape)}.")
        return state

    def _check(self, x: Tensor, *leading: str) -> None:
        if x.ndim != len(leading) + 1 or x.shape[-1] != self.hidden_size or not x.numel():
            raise TightfitError(f"The input must be [{', '.join(leading)}, {self.hidden_size}], not {list(x.shape)}.")


def _complex(x: Tensor) -> Tensor:
    return torch.complex(x[..., 0::2], x[..., 1::2])


def _real(x: Tensor) -> Tensor:
    """Such that the dot product of two is Re(a . conj(b))."""
    return torch.view_as_real(x).flatten(-2)
