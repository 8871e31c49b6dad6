"""Embedding tables with sparse gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from deeptimestream.ops.functional import embedding_bags

INITIAL_SPREAD = 0.01  # small, so that a row that is seldom trained says little


class EmbeddingTable(nn.Module):
    """`squares` is Adagrad's sum for each row. It is saved, so that training can carry on."""

    squares: Tensor

    def __init__(self, rows: int, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, size).normal_(std=INITIAL_SPREAD))
        self.register_buffer("squares", torch.zeros(rows))

    def rearrange(self, source: Tensor) -> None:
        """Make row `i` a copy of row `source[i]`. Second copies start Adagrad afresh."""
        is_new = source <= torch.cat([source.new_full((1,), -1), source.cummax(0).values[:-1]])
        self.weight = nn.Parameter(self.weight.detach()[source])
        self.squares = self.squares[source].masked_fill(is_new, 0)


def embed(tables: Sequence[EmbeddingTable], bags: Sequence[Sequence[Tensor]]) -> Tensor:
    """The weighted sum of each bag's rows, with the tables side by side.

    `bags` has, for each table, the offsets, rows and weights of `data.vocabulary.Bags`.
    """
    return embedding_bags([table.weight for table in tables], bags)
