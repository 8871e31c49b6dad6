"""Weighted sums over windows: a program for each window and stretch of columns."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from deeptimestream.ops.cuda.tiles import (
    WIDEST,
    add_tile,
    layout_of,
    load_tile,
    side,
)
from deeptimestream.ops.history import JaggedHistory

_ROWS = 16


def pool(events: Tensor, history: JaggedHistory, weights: Tensor | None) -> Tensor:
    weights = None if weights is None else weights.contiguous()
    return _Pool.apply(events.contiguous(), weights, *layout_of(history))


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, events: Tensor, weights: Tensor | None, *windows: Tensor) -> Tensor:
        ctx.save_for_backward(events, weights, *windows)
        out = events.new_empty(len(windows[0]), events.shape[1])
        _launch(_forward, out, events, weights, *windows)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        events, weights, *windows = ctx.saved_tensors
        d_events = torch.zeros_like(events)
        d_weights = torch.zeros_like(weights) if ctx.needs_input_grad[1] else None
        _launch(_backward, gradient.contiguous(), events, weights, *windows, d_events, d_weights)
        return d_events, d_weights, None, None, None


def _launch(kernel: Any, by_window: Tensor, *tensors: Tensor | None) -> None:
    windows, size = by_window.shape
    columns = min(side(size), WIDEST)
    grid = windows, triton.cdiv(size, columns)
    kernel[grid](by_window, *tensors, size, _ROWS, columns, num_warps=1)


@triton.jit
def _forward(
    out: tl.tensor,
    events: tl.tensor,
    weights: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    offset: tl.tensor,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    window, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    first, size = tl.load(start + window), tl.load(length + window).to(tl.int32)
    pooled = tl.zeros((ROWS, COLUMNS), tl.float32)
    for top in range(0, size, ROWS):
        row = top + tl.arange(0, ROWS)
        tile = load_tile(events, first + row, row < size, column, SIZE)
        if weights is not None:
            tile *= tl.load(weights + tl.load(offset + window) + row, row < size, 0.0)[:, None]
        pooled += tile
    tl.store(out + window.to(tl.int64) * SIZE + column, tl.sum(pooled, 0), column < SIZE)


@triton.jit
def _backward(
    d_out: tl.tensor,
    events: tl.tensor,
    weights: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    offset: tl.tensor,
    d_events: tl.tensor,
    d_weights: tl.tensor,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    window, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    first, size = tl.load(start + window), tl.load(length + window).to(tl.int32)
    d = tl.load(d_out + window.to(tl.int64) * SIZE + column, column < SIZE, 0.0)[None, :]
    for top in range(0, size, ROWS):
        row = top + tl.arange(0, ROWS)
        pair, scale = tl.load(offset + window) + row, tl.full((ROWS,), 1.0, tl.float32)
        if weights is not None:
            scale = tl.load(weights + pair, row < size, 0.0)
        add_tile(d_events, first + row, row < size, column, SIZE, d * scale[:, None])
        if d_weights is not None:
            tile = load_tile(events, first + row, row < size, column, SIZE)
            tl.atomic_add(d_weights + pair, tl.sum(tile * d, 1), row < size, sem="relaxed")
