"""Row-wise Adagrad, which costs as much as the rows that a batch touches."""

from collections.abc import Iterable

import torch
from torch import Tensor

from deeptimestream.nn.embeddings import EmbeddingTable
from deeptimestream.ops.functional import adagrad_step


class RowAdagrad:
    """Adagrad with one accumulator for each row, which the table itself holds.

    Like DIN's mini-batch aware regulariser, `decay` weighs on a row only when it is used.
    """

    def __init__(self, tables: Iterable[EmbeddingTable], rate: float, decay: float) -> None:
        self.tables, self.rate, self.decay = list(tables), rate, decay

    def step(self) -> None:
        """Apply the tables' sparse gradients, and clear them."""
        for table in self.tables:
            if (gradient := table.weight.grad) is not None:
                # The public `indices` needs `coalesce`, which sorts, and makes the host wait.
                self.apply(table, gradient._indices()[0], gradient._values())
                table.weight.grad = None

    @torch.no_grad()
    def apply(self, table: EmbeddingTable, rows: Tensor, values: Tensor) -> None:
        adagrad_step(table.weight, table.squares, rows, values, self.rate, self.decay)
