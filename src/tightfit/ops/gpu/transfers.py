"""Copies from the host to a card. With CUDA they have a stream of their own, and run beside the arithmetic."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tightfit.errors import TightfitError
from tightfit.ops.gpu_layout import Run
from tightfit.platform.arena import Region
from tightfit.sizes import format_size

_cuda: Any = torch.cuda  # whose streams have no annotations


class Transfer:
    """One that has ended already."""

    def precede(self) -> None:
        """Makes later arithmetic wait for it."""

    def wait(self) -> None:
        """Returns once its source may be overwritten."""


class HostTransfers:
    def __init__(self, gpu: torch.Tensor) -> None:
        self._gpu = self._host = self.page_locked = gpu

    def pin(self, host: NDArray[np.uint8], region: Region) -> None:
        """All copies will come from this region of `host`."""
        self._host = torch.from_numpy(host)
        self.page_locked = self._host[region.start : region.end]

    def upload(self, runs: Sequence[Run]) -> Transfer:
        """It begins once the arithmetic so far has ended, since that may be reading the destination."""
        for at, to, size in runs:
            self._gpu[to : to + size].copy_(self._host[at : at + size], non_blocking=self._gpu.is_cuda)
        return Transfer()

    def drain(self) -> None:
        """Waits for every copy."""

    def close(self) -> None:
        """Before either memory is given back."""


class _CudaTransfer(Transfer):
    def __init__(self, event: Any, device: torch.device) -> None:
        self._event, self._device = event, device

    def precede(self) -> None:
        _cuda.current_stream(self._device).wait_event(self._event)

    def wait(self) -> None:
        self._event.synchronize()


class CudaTransfers(HostTransfers):
    def __init__(self, gpu: torch.Tensor) -> None:
        super().__init__(gpu)
        self._stream, self._pinned = _cuda.Stream(gpu.device), 0

    def pin(self, host: NDArray[np.uint8], region: Region) -> None:
        """torch's own pinned memory comes in powers of two, which no budget could keep to."""
        super().pin(host, region)
        address = self._host.data_ptr() + region.start
        with _cuda.device(self._gpu.device):
            if int(_cuda.cudart().cudaHostRegister(address, region.size, 0)):
                raise TightfitError(f"The system would not pin {format_size(region.size)}. Use a smaller --memory.")
        self._pinned = address

    def upload(self, runs: Sequence[Run]) -> Transfer:
        self._stream.wait_stream(_cuda.current_stream(self._gpu.device))
        with _cuda.device(self._gpu.device), _cuda.stream(self._stream):  # or leaving it would touch card 0
            super().upload(runs)
        return _CudaTransfer(self._stream.record_event(), self._gpu.device)

    def drain(self) -> None:
        self._stream.synchronize()

    def close(self) -> None:
        _cuda.current_stream(self._gpu.device).synchronize()
        self.drain()
        if self._pinned:
            _cuda.cudart().cudaHostUnregister(self._pinned)
            self._pinned = 0
