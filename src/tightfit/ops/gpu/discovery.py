"""The torch back end. Only this package and `integrations` import torch."""

from typing import TYPE_CHECKING

import psutil
import torch

from tightfit.errors import TightfitError
from tightfit.ops.cpu import CpuBackend
from tightfit.ops.device import STAND_IN, Gpu
from tightfit.sizes import KIB, MB

if TYPE_CHECKING:
    from tightfit.ops.gpu.torch_backend import TorchBackend

_OLDEST = (8, 0)  # the first with bfloat16 products
_DRIVER = 450 * MB  # and a stack for each thread that the card can hold
_LEFT_FREE = 0.02  # of the card, for a desktop that grows
_CUDA_LIBRARIES, _CUDA_GROWTH = 800 * MB, 1200 * MB
_PLAIN_LIBRARIES, _PLAIN_GROWTH = 250 * MB, 100 * MB
_OTHERWISE = "Or use --device cpu."


def find_gpu(name: str, asked: int | None) -> Gpu:
    if name.startswith("cuda"):
        return _nvidia(int(name.partition(":")[2] or 0), asked)
    if name == STAND_IN:
        memory = psutil.virtual_memory()
        return Gpu("cpu", "The stand-in", memory.total, memory.available, asked, 0, _PLAIN_LIBRARIES, _PLAIN_GROWTH)
    if not torch.backends.mps.is_available():
        raise TightfitError(f"--device mps needs a Mac with Apple silicon, and torch finds none. {_OTHERWISE}")
    total = torch.mps.recommended_max_memory()
    free = total - torch.mps.driver_allocated_memory()
    return Gpu("mps", "The Apple GPU", total, free, asked, 0, _PLAIN_LIBRARIES, _CUDA_GROWTH)


def cap_allocator(gpu: Gpu) -> None:
    """Makes any allocation fail that would take the process past its budget. The driver's share is outside torch."""
    if gpu.name.startswith("cuda"):
        torch.cuda.set_per_process_memory_fraction(max(0, gpu.budget - gpu.driver) / gpu.total, gpu.name)


def open_backend(gpu: Gpu, size: int, host: CpuBackend) -> "TorchBackend":
    """With an arena of so many bytes."""
    from tightfit.ops.gpu.torch_backend import TorchBackend

    if gpu.name.startswith("cuda"):
        from tightfit.ops.gpu.triton_backend import TritonBackend

        return TritonBackend(gpu, size, host)
    return TorchBackend(gpu, size, host)


def peak_bytes(gpu: Gpu) -> int | None:
    return gpu.driver + torch.cuda.max_memory_reserved(gpu.name) if gpu.name.startswith("cuda") else None


def _nvidia(index: int, asked: int | None) -> Gpu:
    if torch.version.cuda is None:
        raise TightfitError(
            f"torch {torch.__version__} was built without CUDA. Install a CUDA build of it, as "
            f"https://pytorch.org/get-started/locally/ shows. {_OTHERWISE}"
        )
    if not torch.cuda.is_available():
        raise TightfitError(
            "torch finds no NVIDIA GPU. See that nvidia-smi shows one, that its driver is new enough for CUDA "
            f"{torch.version.cuda}, and that CUDA_VISIBLE_DEVICES does not hide it. {_OTHERWISE}"
        )
    if index >= (count := torch.cuda.device_count()):
        raise TightfitError(f"There is no cuda:{index}. There are: {', '.join(f'cuda:{n}' for n in range(count))}.")
    import triton  # noqa: F401  (so that its absence is reported now)

    found = torch.cuda.get_device_properties(index)
    if (found.major, found.minor) < _OLDEST:
        raise TightfitError(f"{found.name} is too old: the kernels need an RTX 30, an A100 or later. {_OTHERWISE}")
    try:
        free, total = torch.cuda.mem_get_info(index)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise TightfitError(
            f"{found.name} cannot be used ({cause}). Stop the other programs that use it. {_OTHERWISE}"
        ) from error
    driver = _DRIVER + KIB * found.multi_processor_count * found.max_threads_per_multi_processor
    idle = torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index)
    available = min(total, driver + free + idle) - int(_LEFT_FREE * total)
    return Gpu(f"cuda:{index}", found.name, total, max(0, available), asked, driver, _CUDA_LIBRARIES, _CUDA_GROWTH)
