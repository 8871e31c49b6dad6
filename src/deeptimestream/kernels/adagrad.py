"""One step of row-wise Adagrad, from a gradient that may name a row many times."""

import numpy as np
from torch import Tensor

from deeptimestream.arrays import Array, stable_order
from deeptimestream.kernels.launch import array
from deeptimestream.kernels.pooling import dot
from deeptimestream.kernels.simd import LANES, kernel, load, splat, store

EPSILON = 1e-10
MOST_DECAY = 0.5  # of a row, in one step


def fused_adagrad(
    weight: Tensor, squares: Tensor, rows: Tensor, values: Tensor, rate: float, decay: float
) -> None:
    index = array(rows)
    order = stable_order(index).astype(np.int64)
    _step(array(weight), array(squares), index, order, array(values), rate, decay)


@kernel
def _step(
    weight: Array,
    squares: Array,
    rows: Array,
    order: Array,
    values: Array,
    rate: float,
    decay: float,
) -> None:
    size, low = weight.shape[1], 0
    gradient = np.empty((1, size), dtype=np.float32)
    while low < len(order):
        row, high = rows[order[low]], low + 1
        while high < len(order) and rows[order[high]] == row:
            high += 1
        for column in range(0, size, LANES):
            summed = splat(0)
            for token in range(low, high):
                summed += load(values, order[token], column)
            store(gradient, 0, column, summed)
        squares[row] += dot(gradient, 0, gradient, 0) / size
        step = rate / np.sqrt(squares[row] + EPSILON)
        kept = 1 - min(step * decay, MOST_DECAY)
        for column in range(0, size, LANES):
            moved = load(weight, row, column) * kept - load(gradient, 0, column) * step
            store(weight, row, column, moved)
        low = high
