"""The entry points for reading a log's index that is held in tensors. Positions are int64.

The CPU reads the same index from NumPy, in `features`, and the tests hold these to that.
"""

import torch
from torch import Tensor

from deeptimestream.ops.dispatch import lookups
from deeptimestream.ops.parameters import CounterColumns, PairTables, Sources


def bisect(values: Tensor, wanted: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The first position in each `values[low:high]` that is not below `wanted`. All broadcast."""
    return lookups().bisect(values, *torch.broadcast_tensors(wanted, low, high))


def counter_sums(counter: CounterColumns, low: Tensor, high: Tensor, now: Tensor) -> Tensor:
    """[queries, modes]: the events from `low` to `high`, as they have decayed by `now`."""
    return lookups().counter_sums(counter, low, high, now)


def pair_sums(
    near: Sources, tables: PairTables, now: Tensor, query: Tensor, item: Tensor
) -> Tensor:
    """[candidates, features]. Candidate `i` is `item[i]` in `query[i]`, which ascends."""
    return lookups().pair_sums(near, tables, now, query, item)
