"""Live events as a few segments of geometrically falling size, so adding and reading are cheap."""

import logging
import threading
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from deeptimestream.features.counter import NEVER
from deeptimestream.features.entities import Entities
from deeptimestream.features.marks import EventType
from deeptimestream.features.spec import FeatureSpec
from deeptimestream.features.store import FeatureStore
from deeptimestream.features.timelines import EventColumns, Segment, Timelines
from deeptimestream.log import period
from deeptimestream.storage.arrays import Array, ranges
from deeptimestream.storage.disk import store_for
from deeptimestream.storage.lazy import lazy

SIZE_RATIO = 6  # a segment is merged with the newer ones unless it is this many times their size
TINY_ROWS = 256  # rows that cost less to merge again than to read as a segment of their own
INLINE_MERGE_ROWS = 8_192  # rows that are merged on the spot; more go to another thread

Upgraded = dict[int, list[float]]  # new marks of logged impressions, by their place in timelines

logger = logging.getLogger(__name__)


class Arrivals(NamedTuple):
    """Events that are not indexed yet. A late click is in `clicks` alone."""

    clicks: EventColumns
    impressions: EventColumns | None

    @classmethod
    def of(cls, segment: Segment) -> "Arrivals":
        impressions = segment.impressions
        return cls(segment.clicks.columns, None if impressions is None else impressions.columns)

    @property
    def size(self) -> int:
        return sum(len(columns.time) for columns in self if columns is not None)


def index(
    parts: Sequence[Arrivals], entities: Entities, spec: FeatureSpec, personal: bool = False
) -> Segment:
    """One segment of all the parts' events, ready to be read: if `personal`, only by user."""
    impressions = [part.impressions for part in parts if part.impressions is not None]
    clicks = _timelines([part.clicks for part in parts], entities)
    segment = Segment(clicks, _timelines(impressions, entities) if impressions else None)
    for counter in spec.counters:
        if counter.is_personal or not personal:
            segment.of_type(counter.events).counter(counter)
    if spec.pairs and not personal:
        _ = segment.clicks.visits
    _ = segment.history(spec), segment.of_type(spec.feed).in_order  # now, and not in a request
    return segment


def _timelines(parts: Sequence[EventColumns], entities: Entities) -> Timelines:
    events = EventColumns.joined(parts)
    order = entities.timeline_order(*events[:3], events.types(entities))
    store = store_for(len(order))
    return Timelines(events.stored(order, store), entities, store=store)


def _matches(rows: EventColumns, timelines: Timelines, marks: slice) -> tuple[Array, Array]:
    """Pairs of a row and a position in `timelines` that has its user, item, time and `marks`."""
    low, high = (timelines.windows(rows.user, rows.time + step)[1] for step in (0, 1))
    row, position = np.repeat(np.arange(len(low)), high - low), ranges(low, high - low)
    same = timelines.item[position] == rows.item[row]
    if rows.marks is not None and timelines.marks is not None:
        ours, theirs = rows.marks[row, marks], timelines.marks[position, marks]
        same &= np.isclose(ours, theirs, 0, 0, equal_nan=True).all(axis=1)
    return row[same], position[same]


@dataclass(eq=False)
class LiveSegment:
    segment: Segment
    newest: int  # the time of its newest event
    outdated: int = 0  # changes of a key or of marks that its counts do not reflect
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    is_merging: bool = False

    def __len__(self) -> int:
        return Arrivals.of(self.segment).size

    @lazy
    def tail(self) -> Array:
        clicks, events = self.segment.clicks, self.segment.events
        has_others = events is not clicks and clicks.entities.schema.types
        return period.newest(np.append(events.time, clicks.time) if has_others else events.time)


class SegmentStore:
    """Levels of segments: the model's log, then live events.

    Callers hold `lock`. A `FeatureStore` from here stays valid without it.
    """

    def __init__(self, logged: FeatureStore, entities: Entities) -> None:
        self.lock = threading.Condition()
        self._logged = logged.shared[0]
        self._labelled = self._logged.impressions is not None
        self._entities, self._spec, self._floor = entities, logged.spec, logged.floor
        self._levels = [LiveSegment(self._logged, _newest(self._logged))]
        self._type = slice(bool(entities.schema.types))  # among the marks
        self.upgraded: Upgraded = {}  # replaced and never changed, since other threads read it
        self._buffer: list[Arrivals] = []
        self._buffered = 0
        self._pool = ThreadPoolExecutor(3, "merge")  # so that a huge merge blocks no lesser one

    def apply(self, rows: EventColumns, changes: Array, others: Array) -> None:
        """`changes` is [2, rows]: the clicks, then the impressions, that each row adds or removes.

        A change is void if the model's log has more copies of the event than the live `others`.
        """
        types: list[EventType] = ["clicks", "impressions"] if self._labelled else ["clicks"]
        if rows.time.min() <= self._levels[0].newest:
            for number, events in enumerate(types):
                logged = _matches(rows, self._logged.of_type(events), self._type)[0]
                changes[number] *= np.bincount(logged, minlength=len(rows.time)) <= others[number]
            if self._labelled and rows.marks is not None and not self._entities.schema.types:
                self._upgrade_logged(rows.take((changes[0] > 0) & (changes[1] == 0)))
        self._add(self._arrivals(rows, changes))
        for events, change in zip(types, changes, strict=False):
            for row in np.flatnonzero(change < 0):
                self._remove(events, rows.take(np.array([row])))

    def _upgrade_logged(self, clicks: EventColumns) -> None:
        """Give the log's impressions the weights and outcomes that their late clicks bring."""
        shown, upgraded = self._logged.events, dict[int, list[float]]()
        assert clicks.marks is not None and shown.marks is not None
        row, position = _matches(clicks, shown, self._type)
        clicked = _matches(clicks, self._logged.clicks, self._type)[0]
        for each in np.unique(row):
            copies, marks = position[row == each].tolist(), clicks.marks[each]
            skipped = copies[: len(copies) - (clicked == each).sum()]  # they sort before the clicks
            free = [at for at in skipped if at not in self.upgraded and at not in upgraded]
            if free and not np.array_equal(shown.marks[free[-1]], marks, equal_nan=True):
                upgraded[free[-1]] = marks.tolist()
        self.upgrade(upgraded)

    def upgrade(self, upgraded: Upgraded) -> None:
        if upgraded:
            self.upgraded = self.upgraded | upgraded
            self._levels[0].outdated += 1
            self._compact()

    def _parts(self, levels: list[LiveSegment]) -> list[Arrivals]:
        """The events to index anew. The model's log is never merged with another level."""
        if levels[0] is not self._levels[0] or not (upgraded := self.upgraded):
            return [Arrivals.of(level.segment) for level in levels]
        clicks, shown = Arrivals.of(self._logged)
        assert shown is not None and shown.marks is not None
        marks = store_for(len(shown.marks)).copy(shown.marks)
        marks[list(upgraded)] = list(upgraded.values())
        return [Arrivals(clicks, shown._replace(marks=marks))]

    def _arrivals(self, rows: EventColumns, changes: Array) -> Arrivals:
        clicks, impressions = (rows.take(change > 0) for change in changes)
        return Arrivals(clicks, impressions if self._labelled else None)

    def _remove(self, events: EventType, row: EventColumns) -> None:
        """Rebuilds the level that holds the row. That is rare, and it is usually a small one."""
        while True:
            found = (
                (level, _matches(row, level.segment.of_type(events), marks)[1])
                for marks in (slice(None), self._type)
                for level in self.live()[::-1]
            )
            level, positions = next((s, at) for s, at in found if len(at))
            if not level.is_merging:
                break
            self.lock.wait()
        timelines = level.segment.of_type(events)
        rest = {events: timelines.columns.take(np.arange(len(timelines)) != positions[0])}
        rebuilt = self._merged([Arrivals.of(level.segment)._replace(**rest)])
        self._swap([level], rebuilt, level.outdated)

    def _add(self, arrivals: Arrivals) -> None:
        if size := arrivals.size:
            self._buffer.append(arrivals)
            self._buffered += size
        if self._buffered >= INLINE_MERGE_ROWS // 4:
            self._flush()

    def outdate(self, since: int) -> None:
        """A user or item with events from `since` on has changed a key: count them again."""
        if since != NEVER:
            for level in self._levels:
                level.outdated += level.newest >= since
            self._compact()

    def feature_store(self) -> FeatureStore:
        self._flush()
        segments = [level.segment for level in self._levels]
        return FeatureStore(segments, segments, self._entities, self._spec, self._floor)

    def feed_end(self) -> int:
        """The time of the newest event that is no stray."""
        self._flush()
        tail = period.newest(np.concatenate([level.tail for level in self._levels]))
        return period.feed_end(tail, sum(len(level.segment.events) for level in self._levels))

    def live(self) -> list[LiveSegment]:
        self._flush()
        return self._levels[1:]

    def restore(self, levels: list[LiveSegment]) -> None:
        self._levels += levels
        self._compact()

    def empty_segment(self) -> Segment:
        nothing = self._logged.events.columns.take(slice(0))
        return self._merged([self._arrivals(nothing, np.zeros((2, 0)))]).segment

    def personal_segment(self, rows: EventColumns, changes: Array, entities: Entities) -> Segment:
        """A segment for the history sent with a request. `changes` are as for `apply`."""
        return index([self._arrivals(rows, changes)], entities, self._spec, personal=True)

    def settle(self) -> None:
        self.lock.wait_for(lambda: not any(level.is_merging for level in self._levels))

    def close(self) -> None:
        self._pool.shutdown()

    def _flush(self) -> None:
        if not self._buffer:
            return
        last = self._levels[-1]
        absorbs = len(self._levels) > 1 and len(last) < TINY_ROWS and not last.is_merging
        level = self._merged(self._buffer + [Arrivals.of(last.segment)] * absorbs)
        self._levels[len(self._levels) - absorbs :] = [level]
        self._buffer, self._buffered = [], 0
        self._compact()

    def _compact(self) -> None:
        chosen: list[LiveSegment] = []
        for level in reversed(self._levels[1:]):
            if level.is_merging or (chosen and len(level) >= SIZE_RATIO * sum(map(len, chosen))):
                break
            chosen.insert(0, level)
        if len(chosen) > 1 and len(chosen[-1]) >= TINY_ROWS:
            self._rebuild(chosen)
        for level in self._levels.copy():
            if level.outdated and not level.is_merging:
                self._rebuild([level])

    def _rebuild(self, levels: list[LiveSegment]) -> None:
        outdated = sum(level.outdated for level in levels)
        if sum(map(len, levels)) <= INLINE_MERGE_ROWS:
            self._swap(levels, self._merged(self._parts(levels)), outdated)
            return
        for level in levels:
            level.is_merging = True
        self._pool.submit(self._rebuild_in_background, levels, outdated)

    def _rebuild_in_background(self, levels: list[LiveSegment], outdated: int) -> None:
        try:
            merged = self._merged(self._parts(levels))
            with self.lock:
                self._swap(levels, merged, outdated)
                self._compact()
        except Exception:
            logger.exception("Could not merge live events. They still count; reads are slower.")
        finally:
            with self.lock:
                for level in levels:
                    level.is_merging = False
                self.lock.notify_all()

    def _swap(self, levels: list[LiveSegment], merged: LiveSegment, outdated_before: int) -> None:
        merged.outdated = sum(level.outdated for level in levels) - outdated_before
        first = self._levels.index(levels[0])
        self._levels[first : first + len(levels)] = [merged]

    def _merged(self, parts: Sequence[Arrivals]) -> LiveSegment:
        segment = index(parts, self._entities, self._spec)
        return LiveSegment(segment, _newest(segment))


def _newest(segment: Segment) -> int:
    times = segment.clicks.time, segment.events.time
    return max(int(time.max(initial=-NEVER)) for time in times)
