"""Events indexed for reading by user and by item, before any time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from deeptimestream.features.counter import Counter, Groups
from deeptimestream.ops.cpu.search import bisect_each
from deeptimestream.storage.arrays import Array, frozen
from deeptimestream.storage.columns import ColumnStore, in_memory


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
        store: ColumnStore = in_memory,
    ) -> None:
        self.user, self.item, self.time = user, frozen(item, np.int32), frozen(time, np.int64)
        self.user_time = (
            self.time if tie is None else frozen(store.map(np.add, time, tie), np.int64)
        )
        self.groups = Groups.of(user)
        self._category, self._store = category, store

    def __len__(self) -> int:
        return len(self.time)

    def windows(self, user: Array, before: Array) -> tuple[Array, Array]:
        """Where each user's events start, and where those strictly before `before` end."""
        low, high = self.groups.find(user)
        return low, bisect_each(self.user_time, frozen(before, np.int64), low, high)

    @cached_property
    def in_order(self) -> Array:
        """Every event's time, oldest first."""

        def sort() -> list[Array]:
            times = self._store.copy(self.time)
            times.sort()
            return [times]

        return self._store.indexed("in order", sort)[0]

    @cached_property
    def by_item(self) -> Counter:
        store = self._store.under("by item")

        def sort() -> list[Array]:
            order = store.order(self.item, self.time)
            groups = Groups.of(store.take(self.item, order))
            return [groups.keys, groups.offsets, store.take(self.time, order)]

        keys, offsets, time = store.indexed("events", sort)
        return Counter(Groups(keys, offsets), time, store=store)

    @cached_property
    def by_user(self) -> Counter:
        return Counter(self.groups, self.user_time, store=self._store.under("by user"))

    @cached_property
    def by_user_and_item(self) -> Counter:
        return self._by_user_and("item", lambda item: item)

    @cached_property
    def by_user_and_category(self) -> Counter:
        return self._by_user_and("category", self._category)

    def _by_user_and(self, name: str, subkey_of: Callable[[Array], Array]) -> Counter:
        store = self._store.under(f"by user and {name}")

        def sort(block: slice) -> list[Array]:
            subkey = subkey_of(self.item[block])
            width = np.int64(subkey.max(initial=0)) + 2
            order = store.order(self.user[block] * width + subkey)
            return [self.user_time[block][order], subkey[order]]

        # No event leaves its user's stretch, so a block of whole users is sorted on its own.
        blocks = store.blocks_of_groups(self.user)
        time, subkey = store.indexed("events", lambda: store.join(map(sort, blocks)))
        return Counter(self.groups, time, subkey, store)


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
        store: ColumnStore = in_memory,
    ) -> "Segment":
        everything = Timelines(user, item, time, category, tie, store)
        if label is None:
            return cls(everything, None)

        def clicked() -> list[Array]:
            blocks = store.blocks(len(label))
            return store.join([c[b][label[b] == 1] for c in (user, item, time)] for b in blocks)

        user, item, time = store.indexed("clicks", clicked)
        return cls(Timelines(user, item, time, category, store=store.under("clicks")), everything)

    @property
    def events(self) -> Timelines:
        return self.clicks if self.shown is None else self.shown
