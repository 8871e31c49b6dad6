"""One step of row-wise Adagrad, from a gradient that may name a row many times."""

import numpy as np
from torch import Tensor
from torch.autograd.graph import increment_version

from deeptimestream.ops.constants import ADAGRAD_EPSILON, MOST_DECAY
from deeptimestream.ops.cpu.launch import array, run, split_rows
from deeptimestream.ops.cpu.simd import LANES, dot, kernel, load, prefetch, splat, store
from deeptimestream.storage.arrays import Array, stable_order

_COST = 4000  # of a token, in multiply-adds: it waits for memory
_AHEAD = 16  # tokens


def adagrad_step(
    weight: Tensor, squares: Tensor, rows: Tensor, values: Tensor, rate: float, decay: float
) -> None:
    table, index, gradient = (array(weight), array(squares)), array(rows), array(values)
    parts = len(split_rows(len(index), _COST))

    def work(share: slice) -> None:
        # Threads share out the table's rows, in stretches, rather than the tokens.
        places = np.flatnonzero((index >> 6) % parts == share.start)
        _step(
            *table, index, places[stable_order(index[places])], gradient, float(rate), float(decay)
        )

    run(work, [slice(part, part + 1) for part in range(parts)])
    increment_version([weight, squares])  # autograd cannot see a write through NumPy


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
        soon = order[min(low + _AHEAD, len(order) - 1)]
        for column in 0, size - 1:
            prefetch(weight, rows[soon], column)
            prefetch(values, soon, column)
        while high < len(order) and rows[order[high]] == row:
            high += 1
        for column in range(0, size, LANES):
            summed = splat(0)
            for token in range(low, high):
                summed += load(values, order[token], column)
            store(gradient, 0, column, summed)
        squares[row] += dot(gradient, 0, gradient, 0) / size
        step = rate / np.sqrt(squares[row] + ADAGRAD_EPSILON)
        kept = 1 - min(step * decay, MOST_DECAY)
        for column in range(0, size, LANES):
            moved = load(weight, row, column) * kept - load(gradient, 0, column) * step
            store(weight, row, column, moved)
        low = high
