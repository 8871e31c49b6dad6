"""Events indexed for reading by user and by item, before any time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from deeptimestream.arrays import Array, Keep, frozen, in_memory
from deeptimestream.counters.counter import Counter, Groups
from deeptimestream.kernels.search import bisect_each


class Timelines:
    """Events of one kind, clicks or impressions, sorted by user and time.

    A history is a slice of these columns, never a copy. The counters are built when first read.
    Users' streams go by `time + tie`, which lets the paper's protocol order tied events.
    """

    def __init__(
        self,
        user: Array,
        item: Array,
        time: Array,
        category: Callable[[Array], Array],
        tie: Array | None = None,
        keep: Keep = in_memory,
    ) -> None:
        self.user, self.item, self.time = user, frozen(item, np.int32), frozen(time, np.int64)
        self.user_time = self.time if tie is None else frozen(keep.map(np.add, time, tie), np.int64)
        self.groups = Groups(user)
        self._category, self._keep = category, keep

    def __len__(self) -> int:
        return len(self.time)

    def windows(self, user: Array, before: Array) -> tuple[Array, Array]:
        """Where each user's events start, and where those strictly before `before` end."""
        low, high = self.groups.find(user)
        return low, bisect_each(self.user_time, frozen(before, np.int64), low, high)

    @cached_property
    def in_order(self) -> Array:
        """Every event's time, oldest first."""
        times = self._keep.copy(self.time)
        times.sort()
        return times

    @cached_property
    def by_item(self) -> Counter:
        keep, order = self._keep, self._keep.order(self.item, self.time)
        return Counter(Groups(keep.take(self.item, order)), keep.take(self.time, order), keep=keep)

    @cached_property
    def by_user(self) -> Counter:
        return Counter(self.groups, self.user_time, keep=self._keep)

    @cached_property
    def by_user_and_item(self) -> Counter:
        return self._by_user_and(self.item)

    @cached_property
    def by_user_and_category(self) -> Counter:
        return self._by_user_and(self._keep.map(self._category, self.item))

    def _by_user_and(self, subkey: Array) -> Counter:
        keep, width = self._keep, np.int64(subkey.max(initial=0)) + 2
        order = keep.order(keep.map(lambda user, sub: user * width + sub, self.user, subkey))
        return Counter(
            self.groups, keep.take(self.user_time, order), keep.take(subkey, order), keep
        )


@dataclass(frozen=True)
class Segment:
    """A stretch of the event feed. A clicked impression is in both timelines."""

    clicks: Timelines
    shown: Timelines | None  # None in a log of clicks alone

    @classmethod
    def of_sorted(
        cls,
        user: Array,
        item: Array,
        time: Array,
        label: Array | None,
        category: Callable[[Array], Array],
        tie: Array | None = None,
        keep: Keep = in_memory,
    ) -> "Segment":
        everything = Timelines(user, item, time, category, tie, keep)
        if label is None:
            return cls(everything, None)
        clicked = keep.where(lambda label: label == 1, label)
        user, item, time = (keep.take(column, clicked) for column in (user, item, time))
        return cls(Timelines(user, item, time, category, keep=keep), everything)

    @property
    def events(self) -> Timelines:
        return self.clicks if self.shown is None else self.shown
