"""The arena in GPU memory, and helpers to upload small tables and to report that the GPU is out of memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from tightfit.errors import TightfitError
from tightfit.ops.device import Gpu
from tightfit.sizes import format_size

BLOCK_FLOATS = 1 << 21
"""The most floats in one of eager torch's temporaries, so that a dozen of them fit the workspace."""
DTYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "e8m0": torch.uint8,
    "e4m3": torch.uint8,
    "i32": torch.int32,
    "float32": torch.float32,
    "uint8": torch.uint8,
}


@contextmanager
def explain_out_of_memory(gpu: Gpu) -> Iterator[None]:
    """Converts torch's out-of-memory error, inside this block, to one that names the budget and the remedy."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise TightfitError(
            f"{gpu.label} has run out of memory, with a budget of {format_size(gpu.budget)}. "
            "If other programs use it, stop them or use a smaller --gpu-memory."
        ) from error


def to_device(values: ArrayLike, type: type[np.number[Any]], device: torch.device) -> Tensor:
    """Returns a copy of `values` on the device.

    With CUDA it does not wait for the GPU. That is safe, because the driver has taken the bytes when this returns.
    """
    on_host = torch.from_numpy(np.array(values, type, order="C"))
    return on_host.to(device, non_blocking=device.type == "cuda")


def empty_cache(device: torch.device) -> None:
    """Returns to the driver the memory that torch's allocator has freed but kept."""
    if device.type != "cpu":
        getattr(torch, device.type).empty_cache()


def rows_per_block(width: int) -> int:
    """Returns how many rows of this width fit one temporary, and at least 1."""
    return max(1, BLOCK_FLOATS // width)


class GpuArena:
    """One allocation of GPU memory, which holds the weights, the KV cache and the activations."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        self.device = torch.device(gpu.name)
        with explain_out_of_memory(gpu):
            self.bytes = torch.empty(size, dtype=torch.uint8, device=self.device)
        self.typed = {name: self.bytes.view(dtype) for name, dtype in DTYPES.items()}
        """The whole arena as each type, by the type's name."""

    def view(self, offset: int, shape: tuple[int, ...], type: str) -> Tensor:
        """Returns a view from the byte `offset` on, which must be aligned for the type."""
        elements = self.typed[type]
        first = offset // elements.itemsize
        return elements[first : first + prod(shape)].view(shape)

    def release(self) -> None:
        """Frees the arena at once, even if views of it remain. On `mps` it is freed only with the last view."""
        if self.device.type == "mps":  # whose storage cannot be resized
            for tensor in (self.bytes, *self.typed.values()):
                tensor.set_()  # type: ignore[call-overload]
        else:
            self.bytes.untyped_storage().resize_(0)
        empty_cache(self.device)
