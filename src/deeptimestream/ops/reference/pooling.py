"""Weighted sums over windows."""

from torch import Tensor

from deeptimestream.ops.history import JaggedHistory


def pool(events: Tensor, history: JaggedHistory, weights: Tensor | None) -> Tensor:
    values = events.index_select(0, history.pairs[1])
    return history.sum(values if weights is None else values * weights[:, None])
