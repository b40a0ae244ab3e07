"""A torch attention layer whose whole memory is one matrix for each head: multi-scale retention (arXiv 2307.08621).

A head's queries and keys are read as complex numbers. Each of those has a step = decay * exp(i * phase), and

    state = step * state + outer(conj(key), value)        output = Re(query @ state)

No absolute position is used, and no power of a step beyond a chunk's length. So nothing grows, or loses precision, as
the text gets longer.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tightfit.errors import TightfitError, check_integer

# log2(1 - decay) of the first and of the last head. The paper has these for 8 heads, and subtracts 1 for each further
# head. That would soon round a decay to 1, so here any number of heads is spread over the same range.
_FIRST_HEAD_LOG2_FORGETTING = -5
_LAST_HEAD_LOG2_FORGETTING = -12
_PHASE_BASE = 10_000
_PROJECTIONS = 4  # queries, keys, values and the gate


class _StepPowers(NamedTuple):
    """The powers of the steps that one chunk needs. A pair is two of a head's dimensions: one complex number."""

    steps: Tensor
    """step ** n, as [heads, chunk + 1, pairs]."""
    phases: Tensor
    """The same without the decay, as [chunk, pairs]."""
    decays: Tensor
    """decay ** (query's position - key's position), and 0 for later keys, as [heads, chunk, chunk]."""


@lru_cache(maxsize=16)  # they are not buffers of the module, since `.half()` would round those
def _step_powers(heads: int, pairs: int, chunk: int, device: torch.device) -> _StepPowers:
    # The cached tensors may be used in training later, so they must not be inference tensors.
    with torch.inference_mode(False), torch.device("cpu"):
        n = torch.arange(chunk + 1, dtype=torch.float64)
        forgetting = torch.linspace(_FIRST_HEAD_LOG2_FORGETTING, _LAST_HEAD_LOG2_FORGETTING, heads, dtype=torch.float64)
        decay = (1 - 2**forgetting)[:, None, None]
        frequencies = _PHASE_BASE ** -(torch.arange(pairs, dtype=torch.float64) / pairs)
        phases = torch.exp(1j * n[:, None] * frequencies)
        steps = decay ** n[:, None] * phases
        distances = (n[:-1, None] - n[:-1]).abs()
        return _StepPowers(
            steps=steps.to(torch.complex64).to(device),
            phases=phases[:-1].to(torch.complex64).to(device),
            decays=(decay**distances).tril().float().to(device),
        )


class PhaseAttention(nn.Module):
    """A causal attention layer of constant memory, for models that are trained with it.

    Its state is complex64 [batch, heads, head_dim / 2, head_dim], whatever the weights' type. `chunk` is how many
    tokens `forward` computes together.
    """

    def __init__(self, hidden_size: int, heads: int, chunk: int = 64) -> None:
        super().__init__()
        self.hidden_size = check_integer("hidden_size", hidden_size, 2)
        self.heads = check_integer("heads", heads, 1)
        self.chunk = check_integer("chunk", chunk, 1)
        self.head_dim = hidden_size // heads
        if hidden_size % (2 * heads):
            raise TightfitError(f"hidden_size ({hidden_size}) must be a multiple of twice the heads ({heads}).")
        self.project = nn.Linear(hidden_size, _PROJECTIONS * hidden_size, bias=False)
        self.out = nn.Linear(hidden_size, hidden_size, bias=False)

    def forward(self, x: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Runs the chunked parallel form on `x`, [batch, tokens, hidden_size].

        Returns an output of the same shape, and the state after the last token.
        """
        self._check_input(x, "batch", "tokens")
        queries, keys, values, gate = self._project_inputs(x)
        state = self._checked_state(x, state)
        steps, phases, decays = self._powers(x.device)
        chunked = [torch.split(part, self.chunk, dim=2) for part in (queries, keys, values)]
        outputs = []
        with torch.autocast(x.device.type, enabled=False):
            for q, k, v in zip(*chunked, strict=True):
                n = q.shape[2]
                scores = _as_real(q * phases[:n]) @ _as_real(k * phases[:n]).mT * decays[:, :n, :n]
                from_this_chunk = scores @ v
                from_earlier_chunks = ((q * steps[:, 1 : n + 1]) @ state).real
                outputs.append(from_this_chunk + from_earlier_chunks)
                keys_at_chunk_end = k.conj() * steps[:, :n].flip(1)
                state = steps[:, n, :, None] * state + keys_at_chunk_end.mT @ v.to(state.dtype)
        return self._project_output(torch.cat(outputs, dim=2), gate), state

    def step(self, x: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Runs the recurrent form on one token `x`, [batch, hidden_size].

        Returns an output of the same shape, and the state after that token.
        """
        self._check_input(x, "batch")
        query, key, value, gate = self._project_inputs(x[:, None])
        one_step = self._powers(x.device).steps[:, 1, :, None]
        state = one_step * self._checked_state(x, state) + key.mH * value
        attended = (query.mT * state).real.sum(dim=2, keepdim=True)
        return self._project_output(attended, gate)[:, 0], state

    def _project_inputs(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns complex queries, complex keys and real values, each [batch, heads, tokens, ...], and the gate."""
        *qkv, gate = self.project(x).chunk(_PROJECTIONS, dim=-1)
        q, k, v = (part.float().unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in qkv)
        return _as_complex(q) * self.head_dim**-0.5, _as_complex(k), v, gate

    def _project_output(self, attended: Tensor, gate: Tensor) -> Tensor:
        """Norms, gates and projects the heads. Each is normed alone, since one that decays slowly sums more tokens."""
        normed = nn.functional.layer_norm(attended, (self.head_dim,)).transpose(1, 2).flatten(2)
        return self.out(nn.functional.silu(gate) * normed.to(gate.dtype))  # type: ignore[no-any-return]

    def _powers(self, device: torch.device) -> _StepPowers:
        return _step_powers(self.heads, self.head_dim // 2, self.chunk, device)

    def _checked_state(self, x: Tensor, state: Tensor | None) -> Tensor:
        """Returns `state` if it suits the batch `x`, or a state of zeros in place of None."""
        shape = len(x), self.heads, self.head_dim // 2, self.head_dim
        if state is None:
            return x.new_zeros(shape, dtype=torch.complex64)
        if state.shape != shape or state.dtype != torch.complex64:
            raise TightfitError(f"The state must be complex64 {list(shape)}, not {state.dtype} {list(state.shape)}.")
        return state

    def _check_input(self, x: Tensor, *leading_dims: str) -> None:
        if x.ndim != len(leading_dims) + 1 or x.shape[-1] != self.hidden_size or not x.numel():
            expected = f"[{', '.join(leading_dims)}, {self.hidden_size}]"
            raise TightfitError(f"The input must be {expected}, not {list(x.shape)}.")


def _as_complex(x: Tensor) -> Tensor:
    """Reads each adjacent pair of numbers as one complex number."""
    return torch.complex(x[..., 0::2], x[..., 1::2])


def _as_real(x: Tensor) -> Tensor:
    """Reverses `_as_complex`. The dot product of two results is Re(a . conj(b))."""
    return torch.view_as_real(x).flatten(-2)
