"""Row-wise Adagrad."""

import torch
from torch import Tensor

from deeptimestream.ops.constants import ADAGRAD_EPSILON, MOST_DECAY


def adagrad_step(
    weight: Tensor, squares: Tensor, rows: Tensor, values: Tensor, rate: float, decay: float
) -> None:
    # `coalesce` would make a GPU report how many rows are distinct. Instead every copy of a row
    # is given the row's whole gradient, and all of them write the same result.
    rows = rows.long()
    first = torch.searchsorted(rows.sort().values, rows)
    gradient = torch.zeros_like(values).index_add_(0, first, values)[first]
    summed = squares[rows] + gradient.square().mean(1)
    step = rate * (summed[:, None] + ADAGRAD_EPSILON).rsqrt()
    squares.index_copy_(0, rows, summed)
    kept = 1 - (step * decay).clamp(max=MOST_DECAY)
    weight.index_copy_(0, rows, weight[rows] * kept - gradient * step)
