"""The one place where a back end is picked.

A back end is a module with the functions of `reference.backend`, and the tests in `tests/ops` hold
it to the reference. The CPU's kernels serve float32. A GPU's serve it within `gpu_kernels`, which
training and scoring enter once they have seen them agree with the reference on that machine.

`torch.library` would do this job at four times the cost of an `autograd.Function` for each call.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from deeptimestream.ops.cpu import backend as cpu
from deeptimestream.ops.reference import backend as reference
from deeptimestream.ops.reference import lookups as reference_lookups

_chosen: ContextVar[ModuleType | None] = ContextVar("backend", default=None)


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def backend_for(x: Tensor) -> ModuleType:
    if is_traced() or x.dtype is not torch.float32:
        return reference
    backend = _chosen.get() or (cpu if x.is_cpu else reference)
    device = "cpu" if x.is_cpu else "cuda"
    return reference if backend is reference or torch.is_autocast_enabled(device) else backend


def lookups() -> ModuleType:
    return getattr(_chosen.get(), "lookups", reference_lookups)


def reference_forms() -> AbstractContextManager[None]:
    """Run plain PyTorch in place of every kernel, on this thread."""
    return _using(reference)


def gpu_kernels() -> AbstractContextManager[None]:
    """Run the Triton kernels, on this thread. With `TRITON_INTERPRET=1` they take CPU tensors."""
    return _using(import_module("deeptimestream.ops.cuda.backend"))


@contextmanager
def _using(backend: ModuleType) -> Iterator[None]:
    token = _chosen.set(backend)
    try:
        yield
    finally:
        _chosen.reset(token)
