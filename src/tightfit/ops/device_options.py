"""Checks `--device` and `--gpu-memory`, and opens the GPU that they name. Only a GPU makes it import torch."""

import re

from tightfit.errors import TightfitError
from tightfit.ops.device import STAND_IN, Gpu
from tightfit.sizes import parse_size

_DEVICE_NAME = rf"cpu|mps|cuda(:[0-9]{{1,2}})?|{STAND_IN}"


def open_gpu(
    device: str | None, memory: int | str | None, cluster: str | None = None, *, whole_process: bool = False
) -> Gpu | None:
    """Opens the GPU that `--device` and `--gpu-memory` ask for. Returns None for the CPU.

    A command owns the `whole_process`, so there torch's allocator is also made to refuse what would pass the budget.
    """
    name = "cpu" if device is None else str(device).strip().lower()
    requested_bytes = None if memory is None else parse_size(memory)
    if not re.fullmatch(_DEVICE_NAME, name):
        raise TightfitError(f"There is no device {name!r:.40}. There are: cpu, cuda, cuda:N and mps.")
    if name == "cpu":
        if memory is not None:
            raise TightfitError("--gpu-memory is for a GPU. Add --device cuda, or leave it out.")
        return None
    if cluster is not None:
        raise TightfitError("A cluster's workers compute on their CPUs. Leave out --device, or the cluster.")
    try:
        from tightfit.ops.gpu.discovery import cap_allocator, find_gpu

        gpu = find_gpu(name, requested_bytes)
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "triton"):
            raise
        raise TightfitError(f"--device {name} needs {error.name}: pip install {error.name}") from error
    if whole_process:
        cap_allocator(gpu)
    return gpu
