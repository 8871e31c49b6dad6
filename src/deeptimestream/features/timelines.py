"""Events indexed for reading by user, or by a counter's keys, before any time."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from deeptimestream.features.counter import Counter, Groups
from deeptimestream.features.entities import Entities
from deeptimestream.features.spec import CounterSpec, EventType
from deeptimestream.ops.cpu.search import bisect_each
from deeptimestream.ops.modes import DEFAULT_MODES
from deeptimestream.storage.arrays import Array, frozen
from deeptimestream.storage.columns import ColumnStore, in_memory
from deeptimestream.storage.lazy import lazy


class EventColumns(NamedTuple):
    user: Array
    item: Array
    time: Array
    context: Array | None = None  # [events, fields] codes, if some counter goes by context

    def take(self, index: Array | slice) -> "EventColumns":
        context = None if self.context is None else self.context[index]
        return EventColumns(self.user[index], self.item[index], self.time[index], context)


class Timelines:
    """Events of one type, sorted by user and time.

    A history is a slice of these columns, never a copy. Counters are built when first read.
    Users' own events go by `time + tie`, which lets the paper's protocol order tied events.
    """

    def __init__(
        self,
        events: EventColumns,
        entities: Entities,
        tie: Array | None = None,
        store: ColumnStore = in_memory,
    ) -> None:
        self.user, item, time, self.context = events
        self.item, self.time = frozen(item, np.int32), frozen(time, np.int64)
        self.user_time = (
            self.time if tie is None else frozen(store.map(np.add, time, tie), np.int64)
        )
        self.groups = Groups.of(self.user)
        self.counters: dict[CounterSpec, Counter] = {}
        self._entities, self._store = entities, store

    def __len__(self) -> int:
        return len(self.time)

    @property
    def columns(self) -> EventColumns:
        return EventColumns(self.user, self.item, self.time, self.context)

    def windows(self, user: Array, before: Array) -> tuple[Array, Array]:
        """Where each user's events start, and where those strictly before `before` end."""
        low, high = self.groups.find(user)
        return low, bisect_each(self.user_time, frozen(before, np.int64), low, high)

    @lazy
    def in_order(self) -> Array:
        """Every event's time, oldest first."""

        def sort() -> list[Array]:
            times = self._store.copy(self.time)
            times.sort()
            return [times]

        return self._store.indexed("in order", sort)[0]

    def counter(self, spec: CounterSpec) -> Counter:
        if (counter := self.counters.get(spec)) is None:
            name = "by " + " and ".join(map(self._entities.index_name, spec.keys))
            store = self._store.under(
                name if spec.modes == DEFAULT_MODES else f"{name} {spec.modes}"
            )
            index = self._by_user if spec.is_personal else self._by_other_keys
            counter = self.counters[spec] = Counter(*index(spec.keys, store), spec.modes, store)
        return counter

    def _codes(self, key: str, block: slice) -> Array:
        user, item, _, context = self.columns.take(block)
        return self._entities.key_codes(key, user, item, context)

    def _by_user(
        self, keys: tuple[str, ...], store: ColumnStore
    ) -> tuple[Groups, Array, Array | None]:
        if len(keys) == 1:
            return self.groups, self.user_time, None

        def sort(block: slice) -> list[Array]:
            subkey = self._codes(keys[1], block)
            width = np.int64(subkey.max(initial=0)) + 2
            order = store.order(self.user[block] * width + subkey)
            return [self.user_time[block][order], subkey[order]]

        # No event leaves its user's rows, so a block of whole users is sorted on its own.
        blocks = store.blocks_of_groups(self.user)
        time, subkey = store.indexed("events", lambda: store.join(map(sort, blocks)))
        return self.groups, time, subkey

    def _by_other_keys(
        self, keys: tuple[str, ...], store: ColumnStore
    ) -> tuple[Groups, Array, Array | None]:
        def column(key: str) -> Array:
            if key == "item":
                return self.item
            return store.join([self._codes(key, block)] for block in store.blocks(len(self)))[0]

        def sort() -> list[Array]:
            key, *subkey = map(column, keys)
            order = store.order(key, *subkey, self.time)
            groups = Groups.of(store.take(key, order))
            rest = (store.take(each, order) for each in (self.time, *subkey))
            return [groups.keys, groups.offsets, *rest]

        distinct, offsets, time, *subkey = store.indexed("events", sort)
        return Groups(distinct, offsets), time, subkey[0] if subkey else None


@dataclass(frozen=True)
class Segment:
    """A part of the event feed. A clicked impression is in both timelines."""

    clicks: Timelines
    impressions: Timelines | None  # None in a log of clicks alone

    @classmethod
    def of_sorted(
        cls,
        events: EventColumns,
        label: Array | None,
        entities: Entities,
        tie: Array | None = None,
        store: ColumnStore = in_memory,
    ) -> "Segment":
        everything = Timelines(events._replace(context=None), entities, tie, store)
        segment = cls(everything, None)
        if label is not None:
            user, item, time = store.indexed("clicks", lambda: _clicked(events[:3], label, store))
            clicks = Timelines(
                EventColumns(user, item, time), entities, store=store.under("clicks")
            )
            segment = cls(clicks, everything)
        if events.context is not None:
            segment.add_context(events.context, label, store)
        return segment

    def add_context(self, context: Array, label: Array | None, store: ColumnStore) -> None:
        """Both arrays have a row for each of `events`."""
        self.events.context = context
        if label is not None:
            (self.clicks.context,) = _clicked((context,), label, store)

    @property
    def events(self) -> Timelines:
        return self.clicks if self.impressions is None else self.impressions

    def of_type(self, events: EventType) -> Timelines:
        return self.clicks if events == "clicks" else self.events


def _clicked(columns: tuple[Array, ...], label: Array, store: ColumnStore) -> list[Array]:
    return store.join([c[b][label[b] == 1] for c in columns] for b in store.blocks(len(label)))
