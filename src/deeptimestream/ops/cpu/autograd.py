"""Between autograd and the kernels."""

from typing import Any

import torch

from deeptimestream.ops.cpu.launch import array
from deeptimestream.storage.arrays import Array


def apply(function: type[torch.autograd.Function], *arguments: Any) -> Any:
    """`function.apply`, less its bookkeeping when gradients are off, which a request would feel."""
    if torch.is_grad_enabled():
        return function.apply(*arguments)
    return function.forward(_NoBackward(), *arguments)


def saved(ctx: Any) -> list[Array]:
    """The tensors given to `save_for_backward`. Autograd raises if one has changed in place."""
    return [array(tensor) for tensor in ctx.saved_tensors]


class _NoBackward(torch.autograd.function.FunctionCtx):
    """A context that nobody reads."""

    needs_input_grad = ()
