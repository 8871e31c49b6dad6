"""Weighted bags of embedding rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag


def embedding_bags(tables: Sequence[Tensor], bags: Sequence[Sequence[Tensor]]) -> Tensor:
    options: dict[str, Any] = {"mode": "sum", "sparse": True, "include_last_offset": True}
    sums = [
        embedding_bag(rows, table, offsets, per_sample_weights=weights.to(table.dtype), **options)
        for table, (offsets, rows, weights) in zip(tables, bags, strict=True)
    ]
    return torch.cat(sums, dim=1)
