"""Sums over windows."""

from torch import Tensor

from deeptimestream.nn.windows import Windows


def pool(events: Tensor, windows: Windows, weights: Tensor | None = None) -> Tensor:
    """[events, size] to [moments, size], with an optional weight for each pair."""
    values = events.index_select(0, windows.pairs[1])
    return windows.sum(values if weights is None else values * weights[:, None])
