"""Finds a GPU, measures how much of its memory this process can use, and opens the back end that suits it."""

import psutil
import torch

from tightfit.errors import TightfitError
from tightfit.ops.cpu import CpuBackend
from tightfit.ops.device import STAND_IN, Gpu
from tightfit.ops.gpu.torch_backend import TorchBackend
from tightfit.sizes import KIB, MB

_MIN_CAPABILITY = (8, 0)  # the first with bfloat16 matmuls
# The driver takes a fixed amount of GPU memory, and a stack for each thread that the GPU can hold.
_DRIVER_BYTES = 450 * MB
_THREAD_STACK_BYTES = KIB
_SHARE_LEFT_FREE = 0.02  # of the GPU's memory, for a desktop that grows
# The host memory that the libraries take at first, and what they add as kernels are loaded.
_CUDA_LIBRARY_BYTES = 800 * MB
_CUDA_GROWTH_BYTES = 1200 * MB
_TORCH_LIBRARY_BYTES = 250 * MB
_TORCH_GROWTH_BYTES = 100 * MB
_OR_USE_CPU = "Or use --device cpu."


def find_gpu(name: str, requested_bytes: int | None) -> Gpu:
    """Returns the GPU that is called `cuda`, `cuda:N`, `mps` or `stand-in`, or says why it cannot be used."""
    if name.startswith("cuda"):
        _, _, index = name.partition(":")
        return _find_nvidia(int(index or 0), requested_bytes)
    if name == STAND_IN:
        return _stand_in(requested_bytes)
    return _find_apple(requested_bytes)


def cap_allocator(gpu: Gpu) -> None:
    """Makes any allocation fail that would take the process past its budget. The driver's share is outside torch."""
    if gpu.name.startswith("cuda"):
        torch_bytes = max(0, gpu.budget - gpu.driver)
        torch.cuda.set_per_process_memory_fraction(torch_bytes / gpu.total, gpu.name)


def open_backend(gpu: Gpu, size: int, host: CpuBackend) -> TorchBackend:
    """Returns a back end with an arena of `size` bytes: Triton's on an NVIDIA GPU, and eager torch's on any other."""
    if gpu.name.startswith("cuda"):
        from tightfit.ops.gpu.triton_backend import TritonBackend

        return TritonBackend(gpu, size, host)
    return TorchBackend(gpu, size, host)


def _stand_in(requested_bytes: int | None) -> Gpu:
    memory = psutil.virtual_memory()
    return Gpu(
        name="cpu",
        label="The stand-in",
        total=memory.total,
        available=memory.available,
        requested_bytes=requested_bytes,
        driver=0,
        host_library_bytes=_TORCH_LIBRARY_BYTES,
        host_growth_bytes=_TORCH_GROWTH_BYTES,
    )


def _find_apple(requested_bytes: int | None) -> Gpu:
    if not torch.backends.mps.is_available():
        raise TightfitError(f"--device mps needs a Mac with Apple silicon, and torch finds none. {_OR_USE_CPU}")
    total = torch.mps.recommended_max_memory()
    return Gpu(
        name="mps",
        label="The Apple GPU",
        total=total,
        available=total - torch.mps.driver_allocated_memory(),
        requested_bytes=requested_bytes,
        driver=0,
        host_library_bytes=_TORCH_LIBRARY_BYTES,
        host_growth_bytes=_CUDA_GROWTH_BYTES,
    )


def _find_nvidia(index: int, requested_bytes: int | None) -> Gpu:
    if torch.version.cuda is None:
        raise TightfitError(
            f"torch {torch.__version__} was built without CUDA. Install a CUDA build of it, as "
            f"https://pytorch.org/get-started/locally/ shows. {_OR_USE_CPU}"
        )
    if not torch.cuda.is_available():
        raise TightfitError(
            "torch finds no NVIDIA GPU. See that nvidia-smi shows one, that its driver is new enough for CUDA "
            f"{torch.version.cuda}, and that CUDA_VISIBLE_DEVICES does not hide it. {_OR_USE_CPU}"
        )
    count = torch.cuda.device_count()
    if index >= count:
        names = ", ".join(f"cuda:{number}" for number in range(count))
        raise TightfitError(f"There is no cuda:{index}. There are: {names}.")
    import triton  # noqa: F401  (so that its absence is reported now)

    properties = torch.cuda.get_device_properties(index)
    if (properties.major, properties.minor) < _MIN_CAPABILITY:
        raise TightfitError(
            f"{properties.name} is too old: the kernels need an RTX 30, an A100 or later. {_OR_USE_CPU}"
        )
    try:
        free, total = torch.cuda.mem_get_info(index)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise TightfitError(
            f"{properties.name} cannot be used ({cause}). Stop the other programs that use it. {_OR_USE_CPU}"
        ) from error

    max_threads = properties.multi_processor_count * properties.max_threads_per_multi_processor
    driver = _DRIVER_BYTES + _THREAD_STACK_BYTES * max_threads
    cached_by_torch = torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index)
    available = min(total, driver + free + cached_by_torch) - int(_SHARE_LEFT_FREE * total)
    return Gpu(
        name=f"cuda:{index}",
        label=properties.name,
        total=total,
        available=max(0, available),
        requested_bytes=requested_bytes,
        driver=driver,
        host_library_bytes=_CUDA_LIBRARY_BYTES,
        host_growth_bytes=_CUDA_GROWTH_BYTES,
        allocator_peak=torch.cuda.max_memory_reserved,
    )
