"""The graph's codes for items: their own, then one for each dated version of their attributes."""

from typing import NamedTuple, Self

import numpy as np

from deeptimestream.features.counter import NEVER
from deeptimestream.features.ids import UNKNOWN
from deeptimestream.log.attributes import AFTER, versions_of
from deeptimestream.model.model import Model
from deeptimestream.ops.cpu.search import bisect_each
from deeptimestream.storage.arrays import Array, frozen


class ItemCodes(NamedTuple):
    """An item's own code stands for its values before any change."""

    items: int
    item: Array  # of each version, ascending
    since: Array  # the tick from which each version holds

    @classmethod
    def of(cls, model: Model) -> Self:
        log, none = model.log, np.empty(0, dtype=np.int64)
        item, since, *_ = versions_of("item", log.item_attributes, log.changes) or (none, none)
        return cls(len(log.item_ids), item, since)

    def meanings(self) -> tuple[Array, Array]:
        """The item and the tick that each code stands for, and last those of a new item."""
        return (
            np.concatenate([np.arange(self.items), self.item, [UNKNOWN]]),
            np.concatenate([np.full(self.items, -NEVER), self.since, [-NEVER]]),
        )

    @property
    def times(self) -> Array:
        """The first time at which a candidate has each version."""
        return -(-self.since // AFTER)

    def at(self, item: Array, tick: Array) -> Array:
        low, high = (np.searchsorted(self.item, item, side) for side in ("left", "right"))
        after = frozen(np.broadcast_to(tick + 1, item.shape).copy(), np.int64)
        end = bisect_each(frozen(self.since, np.int64), after, low, high)
        return np.where(end > low, self.items + end - 1, item)
