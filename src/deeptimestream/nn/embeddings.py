"""Embedding tables with sparse gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from deeptimestream.errors import InputError
from deeptimestream.kernels.checks import (
    FLOAT,
    expect,
    expect_offsets,
    expect_rows,
    is_traced,
)
from deeptimestream.kernels.embeddings import FusedBags
from deeptimestream.kernels.launch import fusable

INITIAL_SPREAD = 0.01  # small, so that a row that is seldom trained says little


class Table(nn.Module):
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


def embed(embeddings: Sequence[Table], bags: Sequence[Sequence[Tensor]]) -> Tensor:
    """The weighted sum of each bag's rows, with the tables side by side.

    `bags` has, for each table, the offsets, rows and weights of `data.vocabulary.Bags`.
    """
    tables = [table.weight for table in embeddings]
    if not is_traced():
        if len(tables) != len(bags) or not tables:
            raise InputError(
                f"Give bags for each of the {len(tables)} tables, not for {len(bags)}."
            )
        for table, (offsets, rows, weights) in zip(tables, bags, strict=True):
            expect("table", table, (None, None), tables[0])
            expect("weights", weights, (expect_rows(rows, table),), table, FLOAT)
            expect_offsets(offsets, bags[0][0].numel() - 1, rows)
            if weights.requires_grad:
                raise InputError("A bag's `weights` get no gradient. Detach them.")
    if fusable(tables[0]):
        return FusedBags.apply(bags, *tables)
    options: dict[str, Any] = {"mode": "sum", "sparse": True, "include_last_offset": True}
    sums = [
        embedding_bag(rows, weight, offsets, per_sample_weights=scale.to(weight.dtype), **options)
        for weight, (offsets, rows, scale) in zip(tables, bags, strict=True)
    ]
    return torch.cat(sums, dim=1)
