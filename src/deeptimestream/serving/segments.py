"""Live events as a few segments of geometrically falling size, so adding and reading are cheap."""

import logging
import threading
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from deeptimestream.features.counter import NEVER
from deeptimestream.features.entities import Entities
from deeptimestream.features.store import FeatureStore
from deeptimestream.features.timelines import Segment, Timelines
from deeptimestream.log import period
from deeptimestream.storage.arrays import Array, ranges
from deeptimestream.storage.disk import store_for

RATIO = 6  # a tier is merged with the newer ones unless it is this many times their size
TINY = 256  # rows that cost less to merge again than to read as a segment of their own
QUICK = 8_192  # rows that are merged on the spot; more go to another thread

logger = logging.getLogger(__name__)


class Columns(NamedTuple):
    user: Array
    item: Array
    time: Array

    def take(self, index: Array) -> "Columns":
        return Columns(self.user[index], self.item[index], self.time[index])


Part = Columns | Timelines
NOTHING = Columns(np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0, np.int64))


class Arrivals(NamedTuple):
    """Events that are not indexed yet. A late click is in `clicks` alone."""

    clicks: Columns
    shown: Columns | None


def index(parts: Sequence[Arrivals | Segment], entities: Entities, counters: list[str]) -> Segment:
    """One segment of all the parts' events, with `counters` built."""
    shown = [part.shown for part in parts if part.shown is not None]
    clicks = _timelines([part.clicks for part in parts], entities, counters)
    return Segment(clicks, _timelines(shown, entities, counters) if shown else None)


def _timelines(parts: Sequence[Part], entities: Entities, counters: list[str]) -> Timelines:
    rows = Columns(*(np.concatenate([getattr(p, name) for p in parts]) for name in Columns._fields))
    store = store_for(len(rows.time))
    order = entities.timeline_order(*rows)
    user, item, time = (store.take(column, order) for column in rows)
    timelines = Timelines(user, item, time, entities.category, store=store)
    for name in counters:
        # Python 3.11 has one lock for a cached property of all instances, which would make every
        # request wait for a large merge.
        setattr(timelines, name, getattr(Timelines, name).func(timelines))
    return timelines


def _counters_read_by(feature_store: FeatureStore) -> list[str]:
    if feature_store.settings.dynamics != "jump":
        return []
    optional = {
        "by_item": feature_store.settings.item_stream,
        "by_user_and_category": feature_store.entities.grouping,
    }
    return ["in_order", "by_user", "by_user_and_item", *filter(optional.get, optional)]


def _matches(rows: Columns, timelines: Timelines) -> tuple[Array, Array]:
    """Pairs of a row and a position in `timelines` that has its user, item and time."""
    low, high = (timelines.windows(rows.user, rows.time + step)[1] for step in (0, 1))
    row, position = np.repeat(np.arange(len(low)), high - low), ranges(low, high - low)
    same = timelines.item[position] == rows.item[row]
    return row[same], position[same]


@dataclass(eq=False)
class LiveSegment:
    segment: Segment
    newest: int  # the time of its newest event
    outdated: int = 0  # changes of category that its counts do not reflect
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    is_merging: bool = False

    def __len__(self) -> int:
        return _size(self.segment)

    @cached_property
    def tail(self) -> Array:
        return period.newest(self.segment.events.time)


def _size(part: Arrivals | Segment) -> int:
    return len(part.clicks.time) + (0 if part.shown is None else len(part.shown.time))


class SegmentStore:
    """The model's log, then live events. Callers hold `lock`; a `FeatureStore` stays valid without it."""

    def __init__(self, logged: FeatureStore, entities: Entities) -> None:
        self.lock = threading.Condition()
        self._logged = logged.for_items[0]
        self._entities, self._settings = entities, logged.settings
        self._counters = _counters_read_by(logged)
        self._tiers = [LiveSegment(self._logged, int(self._logged.events.time.max()))]
        self._buffer: list[Arrivals] = []
        self._buffered = 0
        self._pool = ThreadPoolExecutor(3, "merge")  # so that a huge merge blocks no lesser one

    def apply(self, rows: Columns, changes: Array, others: Array) -> None:
        """`changes` is [2, rows]: the clicks, then the impressions, that each row adds or removes.

        A change is void if the model's log has more copies of the event than the feed's `others`.
        """
        kinds = ["clicks"] if self._logged.shown is None else ["clicks", "shown"]
        if rows.time.min() <= self._tiers[0].newest:
            for number, kind in enumerate(kinds):
                logged = _matches(rows, getattr(self._logged, kind))[0]
                changes[number] *= np.bincount(logged, minlength=len(rows.time)) <= others[number]
        clicks, shown = (rows.take(change > 0) for change in changes)
        self._add(Arrivals(clicks, shown if "shown" in kinds else None))
        for kind, change in zip(kinds, changes, strict=False):
            for row in np.flatnonzero(change < 0):
                self._remove(kind, rows.take(np.array([row])))

    def _remove(self, kind: str, row: Columns) -> None:
        """Rebuilds the tier that holds the row. That is rare, and the tier is usually a new one."""
        while True:
            found = ((t, _matches(row, getattr(t.segment, kind))[1]) for t in self.live()[::-1])
            tier, positions = next((t, at) for t, at in found if len(at))
            if not tier.is_merging:
                break
            self.lock.wait()
        own = getattr(tier.segment, kind)
        rest = Columns(*(np.delete(c, positions[0]) for c in (own.user, own.item, own.time)))
        parts = Arrivals(tier.segment.clicks, tier.segment.shown)._replace(**{kind: rest})  # type: ignore[arg-type]
        self._swap([tier], self._merged([parts]), tier.outdated)

    def _add(self, arrivals: Arrivals) -> None:
        if size := _size(arrivals):
            self._buffer.append(arrivals)
            self._buffered += size
        if self._buffered >= QUICK // 4:
            self._flush()

    def outdate(self, since: int) -> None:
        """An item with events from `since` on has changed category: count them again."""
        if since != NEVER and "by_user_and_category" in self._counters:
            for tier in self._tiers:
                tier.outdated += tier.newest >= since
            self._tidy()

    def feature_store(self) -> FeatureStore:
        self._flush()
        segments = [tier.segment for tier in self._tiers]
        return FeatureStore(segments, segments, self._entities, self._settings)

    def feed_end(self) -> int:
        """The time of the newest event that is no stray."""
        self._flush()
        tail = period.newest(np.concatenate([tier.tail for tier in self._tiers]))
        return period.feed_end(tail, sum(len(tier.segment.events) for tier in self._tiers))

    def live(self) -> list[LiveSegment]:
        self._flush()
        return self._tiers[1:]

    def restore(self, tiers: list[LiveSegment]) -> None:
        self._tiers += tiers
        self._tidy()

    def empty_segment(self) -> Segment:
        shown = None if self._logged.shown is None else NOTHING
        return index([Arrivals(NOTHING, shown)], self._entities, self._counters)

    def segment_of(self, arrivals: Arrivals, entities: Entities) -> Segment:
        return index([arrivals], entities, self._counters)

    def settle(self) -> None:
        self.lock.wait_for(lambda: not any(tier.is_merging for tier in self._tiers))

    def close(self) -> None:
        self._pool.shutdown()

    def _flush(self) -> None:
        if not self._buffer:
            return
        parts: list[Arrivals | Segment] = [*self._buffer]
        last = self._tiers[-1]
        absorbs = len(self._tiers) > 1 and len(last) < TINY and not last.is_merging
        tier = self._merged(parts + [last.segment] * absorbs)
        self._tiers[len(self._tiers) - absorbs :] = [tier]
        self._buffer, self._buffered = [], 0
        self._tidy()

    def _tidy(self) -> None:
        chosen: list[LiveSegment] = []
        for tier in reversed(self._tiers[1:]):
            if tier.is_merging or (chosen and len(tier) >= RATIO * sum(map(len, chosen))):
                break
            chosen.insert(0, tier)
        if len(chosen) > 1 and len(chosen[-1]) >= TINY:
            self._replace(chosen)
        for tier in self._tiers.copy():
            if tier.outdated and not tier.is_merging:
                self._replace([tier])

    def _replace(self, tiers: list[LiveSegment]) -> None:
        outdated = sum(tier.outdated for tier in tiers)
        if sum(map(len, tiers)) <= QUICK:
            self._swap(tiers, self._merged([tier.segment for tier in tiers]), outdated)
            return
        for tier in tiers:
            tier.is_merging = True
        self._pool.submit(self._replace_aside, tiers, outdated)

    def _replace_aside(self, tiers: list[LiveSegment], outdated: int) -> None:
        try:
            merged = self._merged([tier.segment for tier in tiers])
            with self.lock:
                self._swap(tiers, merged, outdated)
                self._tidy()
        except Exception:
            logger.exception("Could not merge live events. They still count; reads are slower.")
        finally:
            with self.lock:
                for tier in tiers:
                    tier.is_merging = False
                self.lock.notify_all()

    def _swap(self, tiers: list[LiveSegment], merged: LiveSegment, outdated_before: int) -> None:
        merged.outdated = sum(tier.outdated for tier in tiers) - outdated_before
        first = self._tiers.index(tiers[0])
        self._tiers[first : first + len(tiers)] = [merged]

    def _merged(self, parts: Sequence[Arrivals | Segment]) -> LiveSegment:
        segment = index(parts, self._entities, self._counters)
        times = segment.clicks.time, segment.events.time
        return LiveSegment(segment, max(int(time.max(initial=-NEVER)) for time in times))
