"""Measures one layer of phase attention against one of standard attention, both in float32."""

from collections.abc import Callable, Sequence
from statistics import median
from time import perf_counter
from typing import Any

from tightfit.errors import check_integer
from tightfit.extras import needs_extra

with needs_extra("Profiling phase attention"):
    import torch
    from torch import Tensor, nn

    from tightfit.integrations.phase import PhaseAttention

CONTEXTS = (1_000, 4_000, 16_000, 32_000, 64_000, 128_000)
HIDDEN_SIZE, HEADS = 256, 4
SCRATCH_BYTES = 16_000_000
"""The weights, and a piece of the prompt on its way through a layer."""
_PIECE = 256  # tokens
_STEPS = 16
_TRIAL_TOKENS = 4096
_PATIENCE_SECONDS = 15
_FIGURES = ("state_bytes", "prefill_seconds", "seconds_per_token")

Figures = tuple[int | None, float | None, float | None]


def profile(contexts: Sequence[int] | None, threads: int | None, room_bytes: int) -> list[dict[str, Any]]:
    """Two rows for each context. A figure is None where it needs more than `room_bytes`, or too long, to measure."""
    contexts = [check_integer("A context", context, 1) for context in contexts or CONTEXTS]
    before, rows = torch.get_num_threads(), []
    torch.set_num_threads(before if threads is None else check_integer("--threads", threads, 1))
    try:
        with torch.inference_mode(), torch.random.fork_rng([]):
            layers = _Layers(room_bytes - SCRATCH_BYTES)
            for context in contexts:
                for name, measure in {"phase": layers.phase, "standard": layers.standard}.items():
                    figures = dict(zip(_FIGURES, measure(context), strict=True))
                    rows.append({"context": context, "attention": name, **figures})
    finally:
        torch.set_num_threads(before)
    return rows


class _Layers:
    def __init__(self, room_bytes: int) -> None:
        self._room, self._phase = room_bytes, PhaseAttention(HIDDEN_SIZE, HEADS)
        self._project = nn.Linear(HIDDEN_SIZE, 3 * HIDDEN_SIZE, bias=False)
        self._out = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE, bias=False)
        self._x = torch.randn(1, _PIECE, HIDDEN_SIZE)  # every piece is the same: time does not depend on the numbers
        self._seconds_per_pair = 0.0
        # First calls are slow. The last of these also tells which prefills are not worth waiting for.
        self.phase(_PIECE)
        for tokens in (_PIECE, _TRIAL_TOKENS // 4, _TRIAL_TOKENS):
            if (seconds := self.standard(tokens)[1]) is not None:
                self._seconds_per_pair = seconds / tokens**2

    def phase(self, context: int) -> Figures:
        if self._room < 0:
            return None, None, None
        state, start = None, perf_counter()
        for first in range(0, context, _PIECE):
            _, state = self._phase(self._x[:, : context - first], state)
        seconds, last = perf_counter() - start, torch.as_tensor(state)
        return last.nbytes, seconds, _median_seconds(lambda: self._phase.step(self._x[:, 0], last))

    def standard(self, context: int) -> Figures:
        """One layer's cache does not depend on its outputs, so decoding is measured even where prefill is not."""
        each = context * HIDDEN_SIZE * 4  # of the queries, keys, values and outputs
        if 2 * each > self._room:
            return None, None, None
        prefills = 4.1 * each <= self._room and self._seconds_per_pair * context**2 <= _PATIENCE_SECONDS
        start = perf_counter()
        held = torch.empty(2 + prefills, 1, HEADS, context + 1, HIDDEN_SIZE // HEADS)
        for first in range(0, context, _PIECE):
            x = self._x[:, : context - first]
            held[..., first : first + x.shape[1], :] = self._inputs(x)[-len(held) :]
        seconds = None
        if prefills:
            queries, keys, values = held[..., :context, :]
            mixed = nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
            for piece in torch.split(mixed, _PIECE, 2):
                self._out(piece.transpose(1, 2).flatten(2))
            seconds = perf_counter() - start
        return held[-2:, ..., :context, :].nbytes, seconds, _median_seconds(lambda: self._step(held[-2:]))

    def _step(self, cache: Tensor) -> None:
        new = self._inputs(self._x[:, :1])
        cache[..., -1:, :] = new[1:]
        self._out(nn.functional.scaled_dot_product_attention(new[0], cache[0], cache[1]).transpose(1, 2).flatten(2))

    def _inputs(self, x: Tensor) -> Tensor:
        """[3, 1, heads, tokens, head_dim]"""
        projected: Tensor = self._project(x)
        return projected.view(1, x.shape[1], 3, HEADS, -1).permute(2, 0, 3, 1, 4)


def _median_seconds(step: Callable[[], object]) -> float:
    times = []
    for _ in range(_STEPS):
        start = perf_counter()
        step()
        times.append(perf_counter() - start)
    return median(times)
