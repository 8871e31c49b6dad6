"""Live events as a few segments of geometrically falling size, so adding and reading are cheap."""

import logging
import threading
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from deeptimestream.arrays import Array, ranges
from deeptimestream.counters.counter import NEVER
from deeptimestream.data.entities import Entities
from deeptimestream.data.feed import Feed
from deeptimestream.data.timelines import Segment, Timelines
from deeptimestream.disk import keeper_for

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
    keep = keeper_for(len(rows.time))
    order = entities.timeline_order(*rows)
    user, item, time = (keep.take(column, order) for column in rows)
    timelines = Timelines(user, item, time, entities.category, keep=keep)
    for name in counters:
        # Python 3.11 has one lock for a cached property of all instances, which would make every
        # request wait for a large merge.
        setattr(timelines, name, getattr(Timelines, name).func(timelines))
    return timelines


def _counters_read_by(feed: Feed) -> list[str]:
    if feed.settings.dynamics != "jump":
        return []
    optional = {
        "by_item": feed.settings.item_stream,
        "by_user_and_category": feed.entities.grouping,
    }
    return ["in_order", "by_user", "by_user_and_item", *filter(optional.get, optional)]


def _absent(rows: Columns, logged: Timelines) -> Columns:
    """The rows whose user, item and time are not in `logged`."""
    low, high = (logged.windows(rows.user, rows.time + step)[1] for step in (0, 1))
    row = np.repeat(np.arange(len(low)), high - low)
    is_absent = np.ones(len(low), dtype=bool)
    is_absent[row[logged.item[ranges(low, high - low)] == rows.item[row]]] = False
    return rows.take(is_absent)


@dataclass(eq=False)
class Tier:
    segment: Segment
    newest: int  # the time of its newest event
    outdated: int = 0  # changes of category that its counts do not reflect
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    is_merging: bool = False

    def __len__(self) -> int:
        return _size(self.segment)


def _size(part: Arrivals | Segment) -> int:
    return len(part.clicks.time) + (0 if part.shown is None else len(part.shown.time))


class Tiers:
    """The model's log, then live events. Callers hold `lock`; a `Feed` stays valid without it."""

    def __init__(self, logged: Feed, log_end: int, entities: Entities) -> None:
        self.lock = threading.Condition()
        self._logged, self._log_end = logged.for_items[0], log_end
        self._entities, self._settings = entities, logged.settings
        self._counters = _counters_read_by(logged)
        self._tiers = [Tier(self._logged, log_end)]
        self._buffer: list[Arrivals] = []
        self._buffered = 0
        self._pool = ThreadPoolExecutor(3, "merge")  # so that a huge merge blocks no lesser one

    def add(self, arrivals: Arrivals, oldest: int) -> None:
        if oldest <= self._log_end:  # the model's log may hold some of them already
            clicks, shown = arrivals
            arrivals = Arrivals(
                _absent(clicks, self._logged.clicks),
                None if shown is None else _absent(shown, self._logged.events),
            )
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

    def feed(self) -> Feed:
        self._flush()
        segments = [tier.segment for tier in self._tiers]
        return Feed(segments, segments, self._entities, self._settings)

    def live(self) -> list[Tier]:
        self._flush()
        return self._tiers[1:]

    def restore(self, tiers: list[Tier]) -> None:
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
        chosen: list[Tier] = []
        for tier in reversed(self._tiers[1:]):
            if tier.is_merging or (chosen and len(tier) >= RATIO * sum(map(len, chosen))):
                break
            chosen.insert(0, tier)
        if len(chosen) > 1 and len(chosen[-1]) >= TINY:
            self._replace(chosen)
        for tier in self._tiers.copy():
            if tier.outdated and not tier.is_merging:
                self._replace([tier])

    def _replace(self, tiers: list[Tier]) -> None:
        outdated = sum(tier.outdated for tier in tiers)
        if sum(map(len, tiers)) <= QUICK:
            self._swap(tiers, self._merged([tier.segment for tier in tiers]), outdated)
            return
        for tier in tiers:
            tier.is_merging = True
        self._pool.submit(self._replace_aside, tiers, outdated)

    def _replace_aside(self, tiers: list[Tier], outdated: int) -> None:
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

    def _swap(self, tiers: list[Tier], merged: Tier, outdated_before: int) -> None:
        merged.outdated = sum(tier.outdated for tier in tiers) - outdated_before
        first = self._tiers.index(tiers[0])
        self._tiers[first : first + len(tiers)] = [merged]

    def _merged(self, parts: Sequence[Arrivals | Segment]) -> Tier:
        segment = index(parts, self._entities, self._counters)
        times = segment.clicks.time, segment.events.time
        return Tier(segment, max(int(time.max(initial=-NEVER)) for time in times))
