"""Row-wise Adagrad, which costs as much as the rows that a batch touches."""

import os
from collections.abc import Iterable

import torch

from deeptimestream.nn.embeddings import Table

EPSILON = float(os.environ.get("ACC", 1e-10))
WD = float(os.environ.get("WD", 0))


class RowAdagrad:
    """Adagrad with one accumulator for each row, which the table itself holds."""

    def __init__(self, tables: Iterable[Table], rate: float) -> None:
        self.tables, self.rate = list(tables), rate

    @torch.no_grad()
    def step(self) -> None:
        for table in self.tables:
            if table.weight.grad is None:
                continue
            gradient = table.weight.grad.coalesce()
            rows, values = gradient.indices()[0], gradient.values()
            table.squares.index_add_(0, rows, values.square().mean(1))
            rate = (table.squares[rows, None] + EPSILON).rsqrt() * self.rate
            table.weight.index_add_(
                0,
                rows,
                values * rate + (table.weight[rows] * (rate * WD).clamp(max=0.5) if WD else 0),
                alpha=-1,
            )
            table.weight.grad = None
