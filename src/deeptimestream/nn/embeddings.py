"""Embedding tables with sparse gradients."""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

INITIAL_SPREAD = 0.01  # small, so that a row that is seldom trained says little


class Table(nn.Module):
    """`squares` is Adagrad's sum for each row. It is saved, so that training can carry on."""

    squares: Tensor

    def __init__(self, rows: int, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, size).normal_(std=INITIAL_SPREAD))
        self.register_buffer("squares", torch.zeros(rows))

    def forward(self, offsets: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of each bag's rows. `offsets` ends with the number of rows."""
        return embedding_bag(
            rows,
            self.weight,
            offsets,
            mode="sum",
            sparse=True,
            per_sample_weights=weights,
            include_last_offset=True,
        )

    def rearrange(self, source: Tensor) -> None:
        """Make row `i` a copy of row `source[i]`. Second copies start Adagrad afresh."""
        is_new = source <= torch.cat([source.new_full((1,), -1), source.cummax(0).values[:-1]])
        self.weight = nn.Parameter(self.weight.detach()[source])
        self.squares = self.squares[source].masked_fill(is_new, 0)
