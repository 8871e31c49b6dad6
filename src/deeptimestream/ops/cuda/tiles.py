"""What the kernels share. A tile's sides are powers of two, so its edges are masked."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from deeptimestream.ops.constants import EXP_LIMIT
from deeptimestream.ops.history import JaggedHistory
from deeptimestream.units import WEEK

WIDEST = 64  # of an event, for the kernels that keep a layer's weights on the chip
EXACT = "bf16x3"  # 16 bits. With tf32x3, the weights would outgrow most cards' shared memory
_WEEK, _EXP_LIMIT, _TURN = map(tl.constexpr, (WEEK, EXP_LIMIT, 2 * math.pi))


def side(size: int) -> int:
    """Of a tile that holds `size`, and that the tensor cores take."""
    return max(triton.next_power_of_2(size), 16)


def layout_of(history: JaggedHistory) -> list[Tensor]:
    return [each.long().contiguous() for each in history.layout]


def processors(device: torch.device) -> int:
    """Triton's interpreter runs on the CPU, one program after another."""
    is_gpu = device.type == "cuda"
    return torch.cuda.get_device_properties(device).multi_processor_count if is_gpu else 3


def precision_on(x: Tensor, wanted: str) -> str:
    """For `dot`. The interpreter has no bfloat16."""
    return "ieee" if x.is_cpu else wanted


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Sums are in float32, whatever the factors are rounded to."""
    if PRECISION == "bf16":
        product = tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16))
    else:
        product = tl.dot(a, b, input_precision=PRECISION)
    return product


@triton.jit
def cells(
    row: tl.tensor, is_row: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The places of these rows and columns in a contiguous matrix, and which of them exist."""
    place = row.to(tl.int64)[:, None] * WIDTH + column[None, :]
    return place, is_row[:, None] & (column < WIDTH)[None, :]


@triton.jit
def load_tile(
    matrix: tl.tensor, row: tl.tensor, is_row: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    place, exists = cells(row, is_row, column, WIDTH)
    return tl.load(matrix + place, exists, 0.0)


@triton.jit
def store_tile(
    matrix: tl.tensor,
    row: tl.tensor,
    is_row: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    tile: tl.tensor,
) -> None:
    place, exists = cells(row, is_row, column, WIDTH)
    tl.store(matrix + place, tile, exists)


@triton.jit
def add_tile(
    matrix: tl.tensor,
    row: tl.tensor,
    is_row: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    tile: tl.tensor,
) -> None:
    place, exists = cells(row, is_row, column, WIDTH)
    tl.atomic_add(matrix + place, tile, exists, sem="relaxed")


@triton.jit
def decay(rates: tl.tensor, age: tl.tensor) -> tl.tensor:
    """[ages, rates], as `reference.modes.decay`."""
    exponent = tl.maximum(age.to(tl.float32), 0.0)[:, None] * rates[None, :]
    return tl.exp(tl.maximum(exponent, -_EXP_LIMIT))


@triton.jit
def wave(table: tl.tensor, time: tl.tensor, mode: tl.tensor, MODES: tl.constexpr) -> tl.tensor:
    """[times, modes], as `reference.modes.wave`, and zero past the last mode."""
    turns = tl.load(table + MODES + mode, mode < MODES, 0.0)
    phase = tl.load(table + 2 * MODES + mode, mode < MODES, 0.0)
    weeks = (time % _WEEK).to(tl.float32) * (1 / _WEEK)
    angle = _TURN * (weeks[:, None] * turns[None, :] - phase[None, :])
    return tl.where((mode < MODES)[None, :], tl.cos(angle), 0.0)
