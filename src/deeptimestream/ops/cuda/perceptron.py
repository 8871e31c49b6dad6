"""Dice in one pass each way. The products are PyTorch's, in float32."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from deeptimestream.ops.constants import DICE_EPSILON
from deeptimestream.ops.cuda.tiles import (
    load_tile,
    store_tile,
)
from deeptimestream.ops.parameters import Gate, Layer
from deeptimestream.ops.reference.perceptron import perceptron as reference

_ROWS, _COLUMNS = 64, 32
_EPSILON = tl.constexpr(DICE_EPSILON)


def perceptron(
    x: Tensor, layers: Sequence[Layer], gates: Sequence[Gate], adapting: bool
) -> tuple[Tensor, list[Tensor]]:
    return reference(x, layers, gates, adapting, _dice)


def _dice(x: Tensor, gate: Gate, adapting: bool) -> Tensor:
    return _Dice.apply(x.contiguous(), adapting, *gate)


class _Dice(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, adapting: bool, *gate: Tensor) -> Tensor:
        # A copy, since the running figures move on before the backward pass.
        ctx.adapting, ctx.gate, out = adapting, torch.stack(gate), torch.empty_like(x)
        ctx.save_for_backward(x)
        _launch(_forward, x, ctx.gate, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        d_x, d_gate = torch.empty_like(x), x.new_zeros(2, x.shape[1])
        _launch(_backward, x, ctx.gate, gradient.contiguous(), d_x, d_gate)
        if ctx.adapting:
            d_x.add_(d_gate[1], alpha=1 / max(len(x), 1))
        return d_x, None, d_gate[0], None, None


def _launch(kernel: Any, x: Tensor, *others: Tensor) -> None:
    rows, size = x.shape
    grid = triton.cdiv(rows, _ROWS), triton.cdiv(size, _COLUMNS)
    kernel[grid](x, *others, rows, size, _ROWS, _COLUMNS)


@triton.jit
def _opening(
    z: tl.tensor, gate: tl.tensor, column: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Alpha, the scale that standardises, and how far the gate is open."""
    alpha = tl.load(gate + column, column < SIZE, 0.0)[None, :]
    mean = tl.load(gate + SIZE + column, column < SIZE, 0.0)[None, :]
    scale = tl.rsqrt(tl.load(gate + 2 * SIZE + column, column < SIZE, 1.0) + _EPSILON)[None, :]
    return alpha, scale, tl.sigmoid((z - mean) * scale)


@triton.jit(do_not_specialize=["rows"])
def _forward(
    x: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    z = load_tile(x, row, row < rows, column, SIZE)
    alpha, _scale, on = _opening(z, gate, column, SIZE)
    store_tile(out, row, row < rows, column, SIZE, z * (alpha + (1 - alpha) * on))


@triton.jit(do_not_specialize=["rows"])
def _backward(
    x: tl.tensor,
    gate: tl.tensor,
    d_out: tl.tensor,
    d_x: tl.tensor,
    d_gate: tl.tensor,
    rows: tl.tensor,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    z = load_tile(x, row, row < rows, column, SIZE)
    d = load_tile(d_out, row, row < rows, column, SIZE)
    alpha, scale, on = _opening(z, gate, column, SIZE)
    d_off = d * (1 - on) * z
    through_gate = d_off * (1 - alpha) * on * scale
    store_tile(d_x, row, row < rows, column, SIZE, d * (alpha + (1 - alpha) * on) + through_gate)
    tl.atomic_add(d_gate + column, tl.sum(d_off, 0), column < SIZE, sem="relaxed")
    tl.atomic_add(d_gate + SIZE + column, -tl.sum(through_gate, 0), column < SIZE, sem="relaxed")
