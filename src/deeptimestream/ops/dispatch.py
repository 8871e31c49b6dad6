"""The one place where a back end is picked.

A back end is a module with the functions of `reference.backend`. To add one, write
`ops/cuda/backend.py`, import from the reference what it lacks, and list it in `BACKENDS`. The
tests in `tests/ops` then hold it to the reference.

`torch.library` would do this job at four times the cost of an `autograd.Function` for each call.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType

import torch
from torch import Tensor

from deeptimestream.ops.cpu import backend as cpu
from deeptimestream.ops.reference import backend as reference

BACKENDS: dict[tuple[str, torch.dtype], ModuleType] = {("cpu", torch.float32): cpu}

_forced = ContextVar("reference_forms", default=False)


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def backend_for(x: Tensor) -> ModuleType:
    if is_traced() or _forced.get():
        return reference
    device = x.device.type
    backend = BACKENDS.get((device, x.dtype))
    return reference if backend is None or torch.is_autocast_enabled(device) else backend


@contextmanager
def reference_forms() -> Iterator[None]:
    """Run plain PyTorch in place of every kernel, on this thread."""
    token = _forced.set(True)
    try:
        yield
    finally:
        _forced.reset(token)
