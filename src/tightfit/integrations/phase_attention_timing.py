"""Times one layer of phase attention against one of standard attention, both in float32, for `bench --phase`."""

from collections.abc import Callable, Sequence
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

from tightfit.errors import check_integer
from tightfit.optional_dependencies import needs_extra

with needs_extra("Profiling phase attention"):
    import torch
    from torch import Tensor, nn

    from tightfit.integrations.phase_attention import PhaseAttention

CONTEXTS = (1_000, 4_000, 16_000, 32_000, 64_000, 128_000)
HIDDEN_SIZE = 256
HEADS = 4
SCRATCH_BYTES = 16_000_000
"""Memory for the weights, and for one chunk of the prompt on its way through a layer."""

_CHUNK_TOKENS = 256
_DECODE_STEPS = 16
_WARM_UP_CONTEXTS = (_CHUNK_TOKENS, 1024, 4096)
_MAX_PREFILL_SECONDS = 15
_FLOAT_BYTES = 4
# Standard attention's memory, in tensors of [context, HIDDEN_SIZE].
_DECODE_TENSORS = 2  # keys and values
_PREFILL_TENSORS = 4.1  # queries, keys, values and outputs, and a margin


class _AttentionFigures(NamedTuple):
    """What is measured for one layer at one context length. The fields' names are JSON keys of `bench --phase`."""

    state_bytes: int | None = None
    prefill_seconds: float | None = None
    seconds_per_token: float | None = None


def profile(contexts: Sequence[int] | None, threads: int | None, available_bytes: int) -> list[dict[str, Any]]:
    """Returns two rows for each context: one for phase attention, and one for standard attention.

    A figure is None if measuring it would need more than `available_bytes`, or would take too long.
    """
    contexts = [check_integer("A context", context, 1) for context in contexts or CONTEXTS]
    previous_threads = torch.get_num_threads()
    torch.set_num_threads(previous_threads if threads is None else check_integer("--threads", threads, 1))
    rows = []
    try:
        with torch.inference_mode(), torch.random.fork_rng(devices=[]):
            profiler = _AttentionProfiler(available_bytes - SCRATCH_BYTES)
            measurers = {"phase": profiler.measure_phase, "standard": profiler.measure_standard}
            for context in contexts:
                for name, measure in measurers.items():
                    rows.append({"context": context, "attention": name, **measure(context)._asdict()})
    finally:
        torch.set_num_threads(previous_threads)
    return rows


class _AttentionProfiler:
    """One layer of each kind of attention, with random weights, and the means to time them."""

    def __init__(self, available_bytes: int) -> None:
        self._available_bytes = available_bytes
        self._phase = PhaseAttention(HIDDEN_SIZE, HEADS)
        self._qkv_proj = nn.Linear(HIDDEN_SIZE, 3 * HIDDEN_SIZE, bias=False)
        self._out_proj = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE, bias=False)
        # Every chunk of the prompt is this one, since the time does not depend on the numbers.
        self._chunk = torch.randn(1, _CHUNK_TOKENS, HIDDEN_SIZE)
        self._prefill_seconds_per_token_pair = 0.0
        self._warm_up()

    def measure_phase(self, context: int) -> _AttentionFigures:
        if self._available_bytes < 0:
            return _AttentionFigures()
        state = None
        start = perf_counter()
        for first in range(0, context, _CHUNK_TOKENS):
            _, state = self._phase(self._chunk[:, : context - first], state)
        prefill_seconds = perf_counter() - start

        final_state = torch.as_tensor(state)
        seconds_per_token = _median_seconds(lambda: self._phase.step(self._chunk[:, 0], final_state))
        return _AttentionFigures(final_state.nbytes, prefill_seconds, seconds_per_token)

    def measure_standard(self, context: int) -> _AttentionFigures:
        """Measures decoding even where prefill is skipped, since one layer's cache does not depend on its outputs."""
        tensor_bytes = context * HIDDEN_SIZE * _FLOAT_BYTES
        if _DECODE_TENSORS * tensor_bytes > self._available_bytes:
            return _AttentionFigures()
        prefill_fits = _PREFILL_TENSORS * tensor_bytes <= self._available_bytes
        prefill_is_quick = self._prefill_seconds_per_token_pair * context**2 <= _MAX_PREFILL_SECONDS
        runs_prefill = prefill_fits and prefill_is_quick

        # The last two tensors are the keys and the values, with a slot for the decoded token. Prefill needs the
        # queries too, which come first.
        num_stored = 3 if runs_prefill else 2
        start = perf_counter()
        stored = torch.empty(num_stored, 1, HEADS, context + 1, HIDDEN_SIZE // HEADS)
        for first in range(0, context, _CHUNK_TOKENS):
            x = self._chunk[:, : context - first]
            stored[..., first : first + x.shape[1], :] = self._project_qkv(x)[-num_stored:]
        prefill_seconds = None
        if runs_prefill:
            queries, keys, values = stored[..., :context, :]
            attended = nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
            for chunk in torch.split(attended, _CHUNK_TOKENS, dim=2):
                self._project_output(chunk)
            prefill_seconds = perf_counter() - start

        kv_cache = stored[-2:]
        seconds_per_token = _median_seconds(lambda: self._decode_standard(kv_cache))
        return _AttentionFigures(kv_cache[..., :context, :].nbytes, prefill_seconds, seconds_per_token)

    def _warm_up(self) -> None:
        """Makes the slow first calls. The longest prefill among them predicts which later ones would take too long."""
        self.measure_phase(_CHUNK_TOKENS)
        for context in _WARM_UP_CONTEXTS:
            seconds = self.measure_standard(context).prefill_seconds
            if seconds is not None:
                self._prefill_seconds_per_token_pair = seconds / context**2

    def _decode_standard(self, kv_cache: Tensor) -> None:
        """Runs one token through standard attention. Its key and value overwrite the last slot of `kv_cache`."""
        qkv = self._project_qkv(self._chunk[:, :1])
        kv_cache[..., -1:, :] = qkv[1:]
        self._project_output(nn.functional.scaled_dot_product_attention(qkv[0], kv_cache[0], kv_cache[1]))

    def _project_qkv(self, x: Tensor) -> Tensor:
        """Returns the queries, keys and values of `x`, as [3, 1, heads, tokens, head_dim]."""
        projected: Tensor = self._qkv_proj(x)
        return projected.view(1, x.shape[1], 3, HEADS, -1).permute(2, 0, 3, 1, 4)

    def _project_output(self, attended: Tensor) -> None:
        self._out_proj(attended.transpose(1, 2).flatten(2))


def _median_seconds(step: Callable[[], object]) -> float:
    times = []
    for _ in range(_DECODE_STEPS):
        start = perf_counter()
        step()
        times.append(perf_counter() - start)
    return median(times)
