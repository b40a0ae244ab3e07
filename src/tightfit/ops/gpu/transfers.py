"""Copies of weights from the host to a GPU. With CUDA they have their own stream, and overlap the computation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tightfit.errors import TightfitError
from tightfit.ops.gpu_layout import CopyRange
from tightfit.platform.arena import Region
from tightfit.sizes import format_size

_cuda: Any = torch.cuda  # whose streams have no annotations


class Transfer:
    """A copy to the GPU. This base class stands for a synchronous copy, which has ended already."""

    def wait_on_gpu(self) -> None:
        """Makes later computation on the GPU wait for the copy. The host does not wait."""

    def wait_on_host(self) -> None:
        """Blocks the host until the copy's source may be overwritten."""


class HostTransfers:
    """Copies from the host's arena to the GPU's. This base class copies synchronously, and works on any device."""

    def __init__(self, gpu_bytes: torch.Tensor) -> None:
        self._gpu_bytes = gpu_bytes
        # These two are placeholders until the host's memory is page-locked.
        self._host_bytes = gpu_bytes
        self.page_locked = gpu_bytes

    def page_lock(self, host: NDArray[np.uint8], region: Region) -> None:
        """Declares that all copies will come from this region of `host`, and page-locks it if the device needs that."""
        self._host_bytes = torch.from_numpy(host)
        self.page_locked = self._host_bytes[region.start : region.end]

    def upload(self, runs: Sequence[CopyRange]) -> Transfer:
        """Starts copies. They begin once the computation so far has ended, since it may be reading the destination."""
        for source, destination, size in runs:
            on_host = self._host_bytes[source : source + size]
            self._gpu_bytes[destination : destination + size].copy_(on_host, non_blocking=self._gpu_bytes.is_cuda)
        return Transfer()

    def drain(self) -> None:
        """Waits for every copy."""

    def close(self) -> None:
        """Waits for the GPU, and unlocks the host's memory. Call it before either arena is freed."""


class _CudaTransfer(Transfer):
    """A copy on the transfer stream, whose end a CUDA event marks."""

    def __init__(self, event: Any, device: torch.device) -> None:
        self._event = event
        self._device = device

    def wait_on_gpu(self) -> None:
        _cuda.current_stream(self._device).wait_event(self._event)

    def wait_on_host(self) -> None:
        self._event.synchronize()


class CudaTransfers(HostTransfers):
    """Asynchronous copies from page-locked memory, on a CUDA stream of their own."""

    def __init__(self, gpu_bytes: torch.Tensor) -> None:
        super().__init__(gpu_bytes)
        self._device = gpu_bytes.device
        self._stream = _cuda.Stream(self._device)
        self._locked_address = 0

    def page_lock(self, host: NDArray[np.uint8], region: Region) -> None:
        """Page-locks the region in place. torch's own pinned memory comes in powers of two, which break a budget."""
        super().page_lock(host, region)
        address = self._host_bytes.data_ptr() + region.start
        with _cuda.device(self._device):
            error_code = int(_cuda.cudart().cudaHostRegister(address, region.size, 0))
        if error_code:
            raise TightfitError(
                f"The system would not page-lock {format_size(region.size)} of memory. Use a smaller --memory."
            )
        self._locked_address = address

    def upload(self, runs: Sequence[CopyRange]) -> Transfer:
        self._stream.wait_stream(_cuda.current_stream(self._device))
        # Without the device's context, leaving the stream's would touch GPU 0.
        with _cuda.device(self._device), _cuda.stream(self._stream):
            super().upload(runs)
        return _CudaTransfer(self._stream.record_event(), self._device)

    def drain(self) -> None:
        self._stream.synchronize()

    def close(self) -> None:
        _cuda.current_stream(self._device).synchronize()
        self.drain()
        if self._locked_address:
            _cuda.cudart().cudaHostUnregister(self._locked_address)
            self._locked_address = 0
