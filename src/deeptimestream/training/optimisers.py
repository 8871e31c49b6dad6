"""Row-wise Adagrad, which costs as much as the rows that a batch touches."""

from collections.abc import Iterable

import torch
from torch import Tensor

from deeptimestream.errors import InputError
from deeptimestream.kernels.adagrad import EPSILON, MOST_DECAY, fused_adagrad
from deeptimestream.kernels.checks import (
    expect,
    expect_rows,
    is_traced,
)
from deeptimestream.kernels.launch import fusable
from deeptimestream.nn.embeddings import Table


class RowAdagrad:
    """Adagrad with one accumulator for each row, which the table itself holds.

    Like DIN's mini-batch aware regulariser, `decay` weighs on a row only when it is used.
    """

    def __init__(self, tables: Iterable[Table], rate: float) -> None:
        self.tables, self.rate = list(tables), rate

    @torch.no_grad()
    def step(self, decay: float) -> None:
        """Apply the tables' sparse gradients, and clear them."""
        for table in self.tables:
            if (gradient := table.weight.grad) is not None:
                step = fused_adagrad if fusable(table.weight) else _plain_adagrad
                rows, values = gradient._indices()[0], gradient._values()
                weight, squares = table.weight, table.squares
                if not is_traced():
                    count, size = expect("weight", weight, (None, None), weight)
                    expect("squares", squares, (count,), weight, (weight.dtype,))
                    expect(
                        "values", values, (expect_rows(rows, weight), size), weight, (weight.dtype,)
                    )
                    if not (weight.is_contiguous() and squares.is_contiguous()):
                        raise InputError("`weight` and `squares` must be contiguous.")
                step(weight, squares, rows, values, self.rate, decay)
                table.weight.grad = None


def _plain_adagrad(
    weight: Tensor, squares: Tensor, rows: Tensor, values: Tensor, rate: float, decay: float
) -> None:
    # `coalesce` would make a GPU report how many rows are distinct. Instead every copy of a row
    # is given the row's whole gradient, and all of them write the same result.
    first = torch.searchsorted(rows.sort().values, rows)
    gradient = torch.zeros_like(values).index_add_(0, first, values)[first]
    summed = squares[rows] + gradient.square().mean(1)
    step = rate * (summed[:, None] + EPSILON).rsqrt()
    squares.index_copy_(0, rows, summed)
    kept = 1 - (step * decay).clamp(max=MOST_DECAY)
    weight.index_copy_(0, rows, weight[rows] * kept - gradient * step)
