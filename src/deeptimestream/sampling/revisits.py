"""Negatives from a user's own recent items.

Purchases are mostly of what a user has looked at, and a uniform negative hardly ever is. So a model
that meets only those never learns which of a user's own items comes first. Each logit is corrected
by how likely its item was to be drawn, so that scores mean what they would under uniform negatives.
"""

import numpy as np

from deeptimestream.features.timelines import Timelines
from deeptimestream.ops.cpu.simd import kernel
from deeptimestream.sampling.candidates import Candidates
from deeptimestream.storage.arrays import Array, frozen

SHARE = 0.5  # of the negatives of a user who has any event
RECENT = 256  # events that they are drawn from


def with_revisits(
    rows: Candidates, label: Array, events: Timelines, catalogue: int, random: np.random.Generator
) -> tuple[Candidates, Array]:
    """The rows with some negatives replaced, and what to add to each row's logit in training."""
    low, high = events.windows(rows.user, rows.time)
    low = np.maximum(low, high - RECENT)
    share, item = SHARE * (high > low), rows.item.copy()
    chosen = np.flatnonzero((label == 0) & (random.random(len(label)) < share))
    item[chosen] = events.item[random.integers(low[chosen], high[chosen])]
    visits = _count(events.item, low, high, frozen(item, np.int32))
    likelihood = 1 - share + share * catalogue * visits / np.maximum(high - low, 1)
    return rows._replace(item=item), -np.log(likelihood, dtype=np.float32)[:, None]


@kernel
def _count(items: Array, low: Array, high: Array, wanted: Array) -> Array:
    found = np.zeros(len(wanted), dtype=np.int32)
    for row, item in enumerate(wanted):
        for each in items[low[row] : high[row]]:
            found[row] += each == item
    return found
