"""Where the network runs."""

import torch
from torch import Tensor

from deeptimestream.errors import InputError


def find_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"There is no device {str(name)!r}. Use auto, cpu, cuda or cuda:N.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"PyTorch finds no GPU {str(name)!r} here. Use --device cpu.")
    return device


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """From the CPU. The host does not wait for a GPU to take the copy."""
    if device.type == "cpu":
        return tensor
    pinned = torch.empty_like(tensor, pin_memory=True)
    pinned.numpy()[...] = tensor.numpy()  # PyTorch's own copy would wake all its threads
    return pinned.to(device, non_blocking=True)
