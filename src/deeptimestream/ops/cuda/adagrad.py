"""Row-wise Adagrad with no sort: of the tokens that name a row, any one stands for all."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.graph import increment_version

from deeptimestream.ops.constants import ADAGRAD_EPSILON, MOST_DECAY
from deeptimestream.ops.cuda.tiles import add_tile, load_tile, side, store_tile

_CELLS = 2048  # of a tile
_EPSILON, _MOST_DECAY = tl.constexpr(ADAGRAD_EPSILON), tl.constexpr(MOST_DECAY)


def adagrad_step(
    weight: Tensor, squares: Tensor, rows: Tensor, values: Tensor, rate: float, decay: float
) -> None:
    rows, values, (tokens, size) = rows.contiguous(), values.contiguous(), values.shape
    # Only the places that `rows` names are written or read.
    deputy = torch.empty(len(weight), dtype=torch.int32, device=weight.device)
    summed, height = torch.zeros_like(values), max(_CELLS // side(size), 1)
    grid, shape = (triton.cdiv(tokens, height),), (size, height, side(size))
    _choose[grid](rows, deputy, tokens, height)
    _add_up[grid](rows, deputy, values, summed, tokens, *shape)
    _step[grid](rows, deputy, summed, weight, squares, float(rate), float(decay), tokens, *shape)
    increment_version([weight, squares])  # autograd cannot see a kernel's write


@triton.jit(do_not_specialize=["tokens"])
def _choose(rows: tl.tensor, deputy: tl.tensor, tokens: tl.tensor, HEIGHT: tl.constexpr) -> None:
    token = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)
    tl.store(deputy + tl.load(rows + token, token < tokens, 0), token, token < tokens)


@triton.jit(do_not_specialize=["tokens"])
def _add_up(
    rows: tl.tensor,
    deputy: tl.tensor,
    values: tl.tensor,
    summed: tl.tensor,
    tokens: tl.tensor,
    SIZE: tl.constexpr,
    HEIGHT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, column = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT), tl.arange(0, TILE)
    chosen = tl.load(deputy + tl.load(rows + token, token < tokens, 0), token < tokens, 0)
    value = load_tile(values, token, token < tokens, column, SIZE)
    add_tile(summed, chosen, token < tokens, column, SIZE, value)


@triton.jit(do_not_specialize=["tokens"])
def _step(
    rows: tl.tensor,
    deputy: tl.tensor,
    summed: tl.tensor,
    weight: tl.tensor,
    squares: tl.tensor,
    rate: tl.tensor,
    penalty: tl.tensor,
    tokens: tl.tensor,
    SIZE: tl.constexpr,
    HEIGHT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, column = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT), tl.arange(0, TILE)
    row = tl.load(rows + token, token < tokens, 0)
    is_deputy = tl.load(deputy + row, token < tokens, -1) == token
    gradient = load_tile(summed, token, is_deputy, column, SIZE)
    total = tl.load(squares + row, is_deputy, 0.0) + tl.sum(gradient * gradient, 1) / SIZE
    step = (rate * tl.rsqrt(total + _EPSILON))[:, None]
    kept = 1 - tl.minimum(step * penalty, _MOST_DECAY)
    moved = load_tile(weight, row, is_deputy, column, SIZE) * kept - gradient * step
    tl.debug_barrier()  # several threads read each sum, and one of them writes it
    store_tile(weight, row, is_deputy, column, SIZE, moved)
    tl.store(squares + row, total, is_deputy)
