"""Launches as they were made. With CUDA, the first time that they are wanted again they become a graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

Step = Callable[[], object]
_cuda: Any = torch.cuda


class GraphRecorder:
    def __init__(self, device: torch.device) -> None:
        self.shift = torch.zeros(1, dtype=torch.int32, device=device)
        """Kernels add it to every position. It is 0 but for while a tape plays."""
        self._steps: list[Step] | None = None
        self._graph: Any = None
        self._stream = _cuda.Stream(device) if device.type == "cuda" else None

    def do(self, step: Step) -> None:
        """A step may neither wait for the card nor upload anything."""
        step()
        if self._steps is not None:
            self._steps.append(step)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **options: int) -> None:
        self.do(partial(kernel[grid], *arguments, enable_fp_fusion=True, **options))

    def record(self, work: Callable[[], None]) -> Callable[[int], None]:
        steps = self._steps = list[Step]()
        try:
            work()
        finally:
            self._steps = None
        graph = None

        def play(shift: int) -> None:
            nonlocal graph
            graph = graph or (self._capture(steps) if self._stream else None)
            try:
                self.shift.fill_(shift)
                for step in [graph.replay] if graph else steps:
                    step()
            finally:
                self.shift.zero_()

        return play

    def close(self) -> None:
        self._graph = None

    def _capture(self, steps: list[Step]) -> Any:
        """Each graph takes over the last one's temporaries."""
        graph, pool = _cuda.CUDAGraph(), self._graph and self._graph.pool()
        _cuda.current_blas_handle()  # each thread has its own, which cannot be made during a capture
        with _cuda.stream(self._stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                for step in steps:
                    step()
            finally:
                graph.capture_end()
        self._graph = graph
        return graph
