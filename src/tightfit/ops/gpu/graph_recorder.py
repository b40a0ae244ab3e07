"""Records the launches of a decode step. With CUDA, they become a CUDA graph when they are first replayed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

Step = Callable[[], object]
"""A launch with all its arguments bound."""

_cuda: Any = torch.cuda  # whose streams and graphs have no annotations


class GraphRecorder:
    """The one way by which the Triton back end starts work on the GPU, so that a recorded step misses none of it."""

    def __init__(self, device: torch.device) -> None:
        self.shift = torch.zeros(1, dtype=torch.int32, device=device)
        """Kernels add it to every position. It is 0 except during a replay."""
        self._recorded_steps: list[Step] | None = None
        self._last_graph: Any = None
        self._capture_stream = _cuda.Stream(device) if device.type == "cuda" else None

    def run(self, step: Step) -> None:
        """Runs a step, and records it inside `record`. A step may neither wait for the GPU nor upload anything."""
        step()
        if self._recorded_steps is not None:
            self._recorded_steps.append(step)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **keywords: object) -> None:
        """Runs a Triton kernel as a step. `keywords` are its constexpr arguments and Triton's launch options."""
        self.run(partial(kernel[grid], *arguments, enable_fp_fusion=True, **keywords))

    def record(self, work: Callable[[], None]) -> Callable[[int], None]:
        """Runs `work`, and returns a function that replays its steps for tokens that are `shift` positions later."""
        steps: list[Step] = []
        self._recorded_steps = steps
        try:
            work()
        finally:
            self._recorded_steps = None
        graph = None

        def replay(shift: int) -> None:
            nonlocal graph
            if not graph and self._capture_stream:
                graph = self._capture(steps)
            try:
                self.shift.fill_(shift)
                if graph:
                    graph.replay()
                else:
                    for step in steps:
                        step()
            finally:
                self.shift.zero_()

        return replay

    def close(self) -> None:
        self._last_graph = None

    def _capture(self, steps: list[Step]) -> Any:
        """Returns a CUDA graph of the steps. It shares the last graph's memory pool, and so reuses its temporaries."""
        graph = _cuda.CUDAGraph()
        pool = self._last_graph.pool() if self._last_graph else None
        _cuda.current_blas_handle()  # each thread has its own, which cannot be made during a capture
        with _cuda.stream(self._capture_stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                for step in steps:
                    step()
            finally:
                graph.capture_end()
        self._last_graph = graph
        return graph
