"""Sums over windows."""

from torch import Tensor

from deeptimestream.kernels.checks import (
    expect,
    expect_history,
    is_traced,
)
from deeptimestream.kernels.launch import fusable
from deeptimestream.kernels.pooling import FusedPool
from deeptimestream.nn.windows import Windows


def pool(events: Tensor, windows: Windows, weights: Tensor | None = None) -> Tensor:
    """[events, size] to [moments, size], with an optional weight for each pair."""
    if not is_traced():
        expect("events", events, (None, None), events)
        expect_history(windows, events)
        if weights is not None:
            expect("weights", weights, (windows.moment_pairs,), events)
    if fusable(events):
        return FusedPool.apply(events, weights, *windows.layout)
    values = events.index_select(0, windows.pairs[1])
    return windows.sum(values if weights is None else values * weights[:, None])
