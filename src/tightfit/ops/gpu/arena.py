"""A card's arena, and the small tables that tell kernels where things are."""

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
"""The most in one of plain torch's temporaries, so that a dozen of them fit the workspace."""
DTYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "e8m0": torch.uint8,
    "i32": torch.int32,
    "float32": torch.float32,
    "uint8": torch.uint8,
}


@contextmanager
def room_on(gpu: Gpu) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise TightfitError(
            f"{gpu.label} has run out of memory, with a budget of {format_size(gpu.budget)}. "
            "If other programs use it, stop them or use a smaller --gpu-memory."
        ) from error


def uploaded(values: ArrayLike, type: type[np.number[Any]], device: torch.device) -> Tensor:
    """The driver has taken the bytes by the time that this returns, so it need not wait for the card."""
    return torch.from_numpy(np.array(values, type, order="C")).to(device, non_blocking=device.type == "cuda")


def give_back(device: torch.device) -> None:
    """What torch has freed, but kept."""
    if device.type != "cpu":
        getattr(torch, device.type).empty_cache()


class GpuArena:
    def __init__(self, gpu: Gpu, size: int) -> None:
        self.device = torch.device(gpu.name)
        with room_on(gpu):
            self.bytes = torch.empty(size, dtype=torch.uint8, device=self.device)
        self.typed = {name: self.bytes.view(dtype) for name, dtype in DTYPES.items()}

    def view(self, offset: int, shape: tuple[int, ...], type: str) -> Tensor:
        whole = self.typed[type]
        first = offset // whole.itemsize
        return whole[first : first + prod(shape)].view(shape)

    def release(self) -> None:
        """Frees the arena at once, whoever still holds a view. On `mps` it goes with the last view."""
        if self.device.type == "mps":  # whose storage cannot be resized
            for whole in (self.bytes, *self.typed.values()):
                whole.set_()  # type: ignore[call-overload]
        else:
            self.bytes.untyped_storage().resize_(0)
        give_back(self.device)
