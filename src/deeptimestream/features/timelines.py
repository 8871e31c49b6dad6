"""Events indexed for reading by user, or by a counter's keys, before any time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from deeptimestream.features.counter import NEVER, Counter, Groups
from deeptimestream.features.entities import Entities
from deeptimestream.features.marks import EventType, Factor
from deeptimestream.features.spec import CounterSpec, FeatureSpec
from deeptimestream.log.attributes import AFTER, ticks
from deeptimestream.ops.modes import DEFAULT_MODES
from deeptimestream.storage.arrays import Array, digest, frozen
from deeptimestream.storage.columns import ColumnStore, in_memory
from deeptimestream.storage.lazy import lazy

_Sorted = tuple[Groups, Array, Array | None, Array | None]  # and the time, subkey and weight


class EventColumns(NamedTuple):
    user: Array
    item: Array
    time: Array
    context: Array | None = None  # [events, fields] codes, if some counter goes by context
    marks: Array | None = None  # [events, marks]

    def take(self, index: Array | slice) -> "EventColumns":
        return EventColumns._make(None if column is None else column[index] for column in self)

    def types(self, entities: Entities) -> Array | None:
        return self.marks[:, 0] if self.marks is not None and entities.schema.types else None

    def stored(self, index: Array, store: ColumnStore) -> "EventColumns":
        """`take` for columns that may be as long as a log."""
        return EventColumns._make(None if c is None else store.take(c, index) for c in self)

    def where(self, mask: Array, store: ColumnStore, name: str) -> "EventColumns":
        """The rows that `mask` marks. The log's index keeps them under `name`."""

        def select(column: Array) -> Array:
            return store.join([column[b][mask[b] != 0]] for b in store.blocks(len(mask)))[0]

        user, item, time = store.indexed(name, lambda: list(map(select, self[:3])))
        context, marks = (None if column is None else select(column) for column in self[3:])
        return EventColumns(user, item, time, context, marks)

    @classmethod
    def joined(cls, parts: Sequence["EventColumns"]) -> "EventColumns":
        columns = zip(*parts, strict=True)
        return cls._make(None if each[0] is None else np.concatenate(each) for each in columns)


class Visits:
    """Events by item and time, as positions in their timelines. Anonymous ones are left out."""

    def __init__(self, groups: Groups, time: Array, position: Array) -> None:
        self.groups, self.time, self.position = groups, frozen(time, np.int64), position

    def newest(self, item: Array, before: Array, most: int) -> tuple[Array, Array]:
        """The slice of each item's last visits strictly before `before`."""
        return self.groups.newest(item, self.time, before, most)


class Timelines:
    """Events, sorted by user and time.

    A history is a slice of these columns, never a copy. Counters are built when first read.
    Users' own events go by `time + tie`, which lets the paper's protocol order tied events.
    """

    def __init__(
        self,
        events: EventColumns,
        entities: Entities,
        tie: Array | None = None,
        store: ColumnStore = in_memory,
        weight: Array | None = None,  # of each event, in counts
    ) -> None:
        self.user, item, time, self.context, self.marks = events
        self.item, self.time = frozen(item, np.int32), frozen(time, np.int64)
        self.user_time = (
            self.time if tie is None else frozen(store.map(np.add, time, tie), np.int64)
        )
        self.groups = Groups.of(self.user)
        self.counters: dict[CounterSpec, Counter] = {}
        self.entities, self.store, self._tie, self._weight = entities, store, tie, weight
        self._subsets: dict[tuple[str | None, tuple[Factor, ...]], Timelines] = {}

    def __len__(self) -> int:
        return len(self.time)

    @property
    def columns(self) -> EventColumns:
        return EventColumns(self.user, self.item, self.time, self.context, self.marks)

    def windows(self, user: Array, before: Array, most: int = NEVER) -> tuple[Array, Array]:
        """The slice of each user's events strictly before `before`, or of the `most` last."""
        return self.groups.newest(user, self.user_time, before, most)

    @lazy
    def in_order(self) -> Array:
        """Every event's time, oldest first."""

        def sort() -> list[Array]:
            times = self.store.copy(self.time)
            times.sort()
            return [times]

        return self.store.indexed("in order", sort)[0]

    @lazy
    def visits(self) -> Visits:
        entities, store = self.entities, self.store

        def sort() -> list[Array]:
            item = store.map(
                lambda user, item: np.where(entities.user_of(user) < 0, -1, item),
                self.user,
                self.item,
            )
            if self.user.max(initial=0) < entities.users.logged:  # their codes sort as their ids do
                order = store.order(item, self.time)
            else:
                order = entities.visit_order(self.user, item, self.time, None)
            groups = Groups.of(store.take(item, order))
            return [groups.keys, groups.offsets, store.take(self.time, order), order]

        keys, offsets, time, position = store.indexed("visits", sort)
        return Visits(Groups(keys, offsets), time, position)

    def counter(self, spec: CounterSpec) -> Counter:
        if (counter := self.counters.get(spec)) is None:
            events = self._subset(spec.type, spec.factors)
            name = "by " + " and ".join(map(self.entities.index_name, spec.keys))
            store = events.store.under(
                name if spec.modes == DEFAULT_MODES else f"{name} {spec.modes}"
            )
            index = events._by_user if spec.is_personal else events._by_other_keys
            groups, time, subkey, weight = index(spec.keys, store)
            counter = self.counters[spec] = Counter(groups, time, subkey, spec.modes, store, weight)
        return counter

    def _subset(self, type_: str | None, factors: tuple[Factor, ...]) -> "Timelines":
        """The events of a type, weighted by the factors, without those that count for nothing."""
        if type_ is None and not factors:
            return self
        if (type_, factors) not in self._subsets:
            assert self.marks is not None
            schema = self.entities.schema
            store = self.store.under(digest(np.array(repr((type_, factors)).encode())))

            def weigh(marks: Array) -> Array:
                weight = np.ones(len(marks), dtype=np.float32)
                weight *= type_ is None or marks[:, 0] == schema.types.index(type_)
                for factor in factors:
                    weight *= factor(marks[:, schema.marks.index(factor.mark)])
                return weight

            def select() -> list[Array]:
                weight = store.map(weigh, self.marks)  # type: ignore[arg-type]
                return [rows := store.where(np.asarray, weight), store.take(weight, rows)]

            rows, weight = store.indexed("rows", select)
            events = self.columns._replace(marks=None).stored(rows, store)
            tie = None if self._tie is None else store.take(self._tie, rows)
            self._subsets[type_, factors] = Timelines(
                events, self.entities, tie, store, weight if factors else None
            )
        return self._subsets[type_, factors]

    def _codes(self, key: str, block: slice) -> Array:
        user, item, time, context, _ = self.columns.take(block)
        return self.entities.key_codes(key, user, item, context, ticks(time, AFTER))

    def _by_user(self, keys: tuple[str, ...], store: ColumnStore) -> _Sorted:
        if len(keys) == 1:
            return self.groups, self.user_time, None, self._weight

        def sort(block: slice) -> list[Array]:
            subkey = self._codes(keys[1], block)
            width = np.int64(subkey.max(initial=0)) + 2
            order = store.order(self.user[block] * width + subkey)
            weight = [] if self._weight is None else [self._weight[block][order]]
            return [self.user_time[block][order], subkey[order], *weight]

        # No event leaves its user's rows, so a block of whole users is sorted on its own.
        blocks = store.blocks_of_groups(self.user)
        time, subkey, *weight = store.indexed("events", lambda: store.join(map(sort, blocks)))
        return self.groups, time, subkey, weight[0] if weight else None

    def _by_other_keys(self, keys: tuple[str, ...], store: ColumnStore) -> _Sorted:
        def column(key: str) -> Array:
            if key == "item":
                return self.item
            return store.join([self._codes(key, block)] for block in store.blocks(len(self)))[0]

        def sort() -> list[Array]:
            key, *subkey = map(column, keys)
            order = store.order(key, *subkey, self.time)
            groups = Groups.of(store.take(key, order))
            weight = [] if self._weight is None else [self._weight]
            rest = (store.take(each, order) for each in (self.time, *subkey, *weight))
            return [groups.keys, groups.offsets, *rest]

        distinct, offsets, time, *rest = store.indexed("events", sort)
        subkey, weight = rest[0] if keys[1:] else None, None if self._weight is None else rest[-1]
        return Groups(distinct, offsets), time, subkey, weight


@dataclass(frozen=True)
class Segment:
    """A part of the event feed. An impression with a label of 1 is in both timelines."""

    clicks: Timelines  # or typed events, impressions aside
    impressions: Timelines | None  # None in a log that has none

    @classmethod
    def of_sorted(
        cls,
        events: EventColumns,
        is_click: Array | None,  # None in a log with no impressions
        entities: Entities,
        tie: Array | None = None,
        store: ColumnStore = in_memory,
    ) -> "Segment":
        if is_click is None:
            return cls(Timelines(events, entities, tie, store), None)
        clicks = events.where(is_click, store, "clicks")
        if entities.schema.types:
            events = events.where(store.map(np.logical_not, is_click), store, "impressions")
        return cls(
            Timelines(clicks, entities, store=store.under("clicks")),
            Timelines(events, entities, store=store),
        )

    @property
    def events(self) -> Timelines:
        return self.clicks if self.impressions is None else self.impressions

    def of_type(self, events: EventType) -> Timelines:
        return self.clicks if events == "clicks" else self.events

    def history(self, spec: FeatureSpec) -> Timelines:
        return self.shown if spec.history == "shown" else self.clicks

    @lazy
    def shown(self) -> Timelines:
        """Both timelines in one. If they have no types, a click gets 0 and an impression 1."""
        entities, store = self.events.entities, self.events.store.under("shown")

        def piece(code: int, timelines: Timelines, block: slice) -> list[Array]:
            user, item, time, _, marks = timelines.columns.take(block)
            parts = [] if entities.schema.types else [np.full((len(user), 1), code, np.float32)]
            return [user, item, time, np.hstack([*parts, *([] if marks is None else [marks])])]

        def merge() -> list[Array]:
            both = enumerate([self.clicks, self.events])
            columns = store.join(piece(n, t, b) for n, t in both for b in store.blocks(len(t)))
            user, item, time, marks = columns
            types = store.map(lambda marks: marks[:, 0].astype(np.int8), marks)
            order = store.order(user, time, entities.item_ranks(item), types)
            return [store.take(column, order) for column in columns]

        user, item, time, marks = store.indexed("events", merge)
        return Timelines(EventColumns(user, item, time, None, marks), entities, store=store)
