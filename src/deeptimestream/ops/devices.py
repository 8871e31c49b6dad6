"""Where the network runs."""

import math
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch
from torch import Tensor

from deeptimestream.errors import InputError, SlowPathWarning
from deeptimestream.ops.dispatch import gpu_kernels

_ROOMY = 15 << 30  # bytes


def find_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() and _gpu_works() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"There is no device {str(name)!r}. Use auto, cpu, cuda or cuda:N.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"PyTorch finds no GPU {str(name)!r} here. Use --device cpu.")
    return device


def _gpu_works() -> bool:
    """A card may be full, or too old for this build of PyTorch."""
    try:  # under torchrun, that would put every process on the first GPU
        return "LOCAL_RANK" in os.environ or bool(torch.ones(1, device="cuda").add(1))
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        warnings.warn(f"The GPU cannot be used, so the CPU is. {cause}", SlowPathWarning, 2)
        return False


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """If it is not there, from the CPU. The host does not wait for a GPU to take the copy."""
    if tensor.device.type == device.type:
        return tensor
    pinned = torch.empty_like(tensor, pin_memory=True)
    pinned.numpy()[...] = tensor.numpy()  # PyTorch's own copy would wake all its threads
    return pinned.to(device, non_blocking=True)


def free_memory(device: torch.device) -> float:
    """In bytes. Other devices stand in for a GPU in the tests."""
    if device.type != "cuda":
        return math.inf
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle


def memory_share(device: str) -> float:
    """How much of the largest batch a device has room for: less than all on a small GPU."""
    if device != "cuda" or not torch.cuda.is_available():
        return 1
    return min(torch.cuda.get_device_properties().total_memory / _ROOMY, 1)


def has_kernels(device: torch.device) -> bool:
    """Whether Triton, which comes with PyTorch on Linux, can compile for it."""
    is_nvidia = device.type == "cuda" and torch.version.cuda is not None
    return (
        is_nvidia
        and bool(find_spec("triton"))
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


@contextmanager
def kernels_on(device: torch.device) -> Iterator[None]:
    """Triton launches on the current GPU, wherever its arguments are."""
    with gpu_kernels(), torch.cuda.device(device if device.type == "cuda" else -1):
        yield


def passes(check: Callable[[], None]) -> bool:
    """Whether the GPU's kernels compile here and give the reference's results, as `check` asserts.

    That depends on the card, its driver, Triton's version and a C compiler. None is a reason to
    fail a run that plain PyTorch can do.
    """
    try:
        check()
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        warnings.warn(f"The GPU's kernels are off, so this is slower. {cause}", SlowPathWarning, 2)
        return False
    return True
