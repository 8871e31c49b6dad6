"""Weighted sums over windows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from deeptimestream.ops.cpu.autograd import apply, saved
from deeptimestream.ops.cpu.buffers import floats, zeros
from deeptimestream.ops.cpu.launch import array, run, split_windows
from deeptimestream.ops.cpu.simd import LANES, accumulate, dot, kernel, load, splat, store
from deeptimestream.ops.history import JaggedHistory
from deeptimestream.storage.arrays import Array

_ONE = np.float32(1)
_COST = 16  # of an element, in multiply-adds: these loops wait for memory


def pool(events: Tensor, history: JaggedHistory, weights: Tensor | None) -> Tensor:
    return apply(_Pool, events, weights, *history.layout)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, events: Tensor, weights: Tensor | None, *windows: Tensor) -> Tensor:
        """`windows` is their start, length and offset."""
        tensors = events, events.new_empty(0) if weights is None else weights, *windows
        values, scale, start, length, offset = map(array, tensors)
        out = floats(len(start), values.shape[1])
        shares = split_windows(start, length, _COST * values.shape[1], apart=False)
        run(lambda s: _forward(values, scale, start[s], length[s], offset[s], out[s]), shares)
        ctx.save_for_backward(*tensors)
        return torch.from_numpy(out)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, scale, start, length, offset = saved(ctx)
        d_out, d_values, d_scale = array(gradient), zeros(*values.shape), floats(len(scale))

        def work(s: slice) -> None:
            _backward(values, scale, start[s], length[s], offset[s], d_out[s], d_values, d_scale)

        run(work, split_windows(start, length, 2 * _COST * values.shape[1], apart=True))
        d_weights = torch.from_numpy(d_scale) if ctx.needs_input_grad[1] else None
        return torch.from_numpy(d_values), d_weights, None, None, None


@kernel
def _forward(
    values: Array, scale: Array, start: Array, length: Array, offset: Array, out: Array
) -> None:
    for window in range(len(start)):
        first, pair = start[window], offset[window]
        for column in range(0, values.shape[1], LANES):
            pooled = splat(0)
            for i in range(length[window]):
                pooled += load(values, first + i, column) * (
                    scale[pair + i] if len(scale) else _ONE
                )
            store(out, window, column, pooled)


@kernel
def _backward(
    values: Array,
    scale: Array,
    start: Array,
    length: Array,
    offset: Array,
    d_out: Array,
    d_values: Array,
    d_scale: Array,
) -> None:
    for window in range(len(start)):
        first, pair = start[window], offset[window]
        for column in range(0, values.shape[1], LANES):
            d = load(d_out, window, column)
            for i in range(length[window]):
                accumulate(
                    d_values, first + i, column, d * (scale[pair + i] if len(scale) else _ONE)
                )
        for i in range(length[window] if len(scale) else 0):
            d_scale[pair + i] = dot(values, first + i, d_out, window)
