"""Point-in-time reads of histories and counts. Training, scoring and serving all ask here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from deeptimestream.features.count_features import (
    AGE_FEATURES,
    CLOCK_FEATURES,
    clock_features,
    write_features,
)
from deeptimestream.features.counter import NEVER, Reading
from deeptimestream.features.entities import Entities
from deeptimestream.features.pairs import Neighbourhoods, PairSpec
from deeptimestream.features.spec import CounterSpec, FeatureSpec
from deeptimestream.features.timelines import EventColumns, Segment, Timelines
from deeptimestream.features.visits import neighbourhoods
from deeptimestream.log.attributes import BEFORE, ticks
from deeptimestream.ops.cpu.search import search_sorted
from deeptimestream.storage.arrays import Array, ranges
from deeptimestream.units import DAY

# A feed that has stopped is not a catalogue gone quiet. Shared counts decay only up to the
# watermark, the feed's 64th newest event, so that a few stray events do not restart the clock
# either. A user's counts decay for a day more. The model is told how long the silence has lasted.
WATERMARK_EVENTS = 64
USER_GRACE = DAY

History = tuple[Timelines, Array, Array]  # and the slice of them that each query sees


class Queries(NamedTuple):
    """Users at points in time. Each query has one history and any number of candidates."""

    user: Array
    time: Array
    as_of: Array  # events from here on are hidden: `time`, unless the feed is stale
    tie: Array | int = 0  # see `Timelines`
    phase: int = BEFORE  # see `log.attributes`

    @property
    def tick(self) -> Array:
        """The time as of which attributes are read."""
        return ticks(np.minimum(self.time, self.as_of), self.phase)


class Counts(NamedTuple):
    query: Array  # [queries, features]
    candidate: Array  # [candidates, features]
    now: Array  # [queries], the time to which the user's state has decayed
    pair_sums: Array | None = None  # [candidates, features], before their logs are taken


@dataclass(frozen=True)
class FeatureStore:
    """Reads what `spec` lists from segments of events, which may overlap in time."""

    personal: Sequence[Segment]  # for a user's own events: `shared`, unless a caller brings them
    shared: Sequence[Segment]
    entities: Entities
    spec: FeatureSpec
    floor: int  # events dated before this are strays, and age no item

    def visible_before(self, is_delayed: bool, time: Array, as_of: Array) -> Array:
        """Up to when a row at `time` sees events. Clicks and outcomes are delayed."""
        return np.minimum(as_of, time - self.spec.feedback_delay) if is_delayed else as_of

    def histories(self, queries: Queries) -> History:
        before = self.visible_before(True, queries.time, queries.as_of) + queries.tie
        user = self.entities.user_of(queries.user)

        def last_clicks(clicks: Timelines) -> History:
            low, high = clicks.windows(user, before)
            return clicks, np.maximum(low, high - self.spec.max_history), high

        found = [last_clicks(each.history(self.spec)) for each in self.personal]
        filled = [(clicks, low, high) for clicks, low, high in found if (high > low).any()]
        return last_clicks(self._merge(filled)) if len(filled) > 1 else (filled or found)[0]

    def _merge(self, slices: list[History]) -> Timelines:
        parts = [c.columns.take(np.unique(ranges(low, high - low))) for c, low, high in slices]
        user, item, time, _, marks = events = EventColumns.joined(parts)
        types = marks[:, 0] if marks is not None and "type" in self.spec.history_marks else None
        order = self.entities.timeline_order(user, item, time, types)
        return Timelines(events.take(order), self.entities)

    def watermark(self, before: Array) -> Array:
        """The time up to which the feed was last seen flowing."""
        feeds = (segment.of_type(self.spec.feed).in_order for segment in self.shared)
        streams = [times for times in feeds if len(times)] or [np.array([NEVER])]
        if len(streams) == 1:
            end = search_sorted(streams[0], before)
            return np.where(end > 0, streams[0][np.maximum(end - WATERMARK_EVENTS, 0)], before)
        back = 1 + np.arange(WATERMARK_EVENTS)
        rows = [np.searchsorted(times, before)[:, None] - back for times in streams]
        recent = [
            np.where(row >= 0, times[np.maximum(row, 0)], -NEVER)
            for times, row in zip(streams, rows, strict=True)
        ]
        newest = np.sort(np.hstack(recent))[:, -WATERMARK_EVENTS:]
        return np.where(newest == -NEVER, before[:, None], newest).min(axis=1)

    def read(
        self, counter: CounterSpec, keys: Sequence[Array], before: Array, now: Array
    ) -> Reading:
        """The events strictly before `before` under these codes, as they have decayed by `now`."""
        reading = Reading.empty(len(now), counter.strays)
        segments, floor = (
            (self.personal, -NEVER) if counter.is_personal else (self.shared, self.floor)
        )
        for segment in segments:
            segment.of_type(counter.events).counter(counter).read(keys, before, now, reading, floor)
        return reading

    def neighbourhoods(self, queries: Queries, history: History, spec: PairSpec) -> Neighbourhoods:
        """Of the last items of each query's `history`."""
        timelines, low, high = history
        counts = np.minimum(high - low, spec.sources)
        sources = self.entities.item_of(timelines.item[-ranges(1 - high, counts)])
        before = self.visible_before(True, queries.time, queries.as_of)
        clicks = [segment.clicks for segment in self.shared]
        return neighbourhoods(clicks, self.entities, spec, sources, counts, before)

    def counts(
        self, queries: Queries, history: History, query: Array, item: Array, context: Array | None
    ) -> Counts:
        """Count features. Candidate `i` is `item[i]`, with `context[i]`, in `queries[query[i]]`."""
        spec, (user, time, as_of, tie, _) = self.spec, queries
        seen_until = [self.visible_before(is_delayed, time, as_of) for is_delayed in (False, True)]
        watermark = self.watermark(
            seen_until[self.shared[0].impressions is None or spec.feed == "clicks"]
        )
        timelines, low, high = history
        last_click = np.full(len(time), -NEVER)
        last_click[high > low] = timelines.time[high[high > low] - 1]
        user_now = np.minimum(time + tie, np.maximum(watermark, last_click) + USER_GRACE)

        def features(counters: list[CounterSpec], width: int, rows: Array | slice) -> Array:
            users, times, tick, left = user[rows], time[rows], queries.tick[rows], 0
            names = {key for counter in counters for key in counter.keys}
            codes = {key: self.entities.key_codes(key, users, item, context, tick) for key in names}
            values = np.zeros((len(times), width), dtype=np.float32)
            for counter in counters:
                before, now = seen_until[counter.is_delayed], watermark
                if counter.is_personal:
                    before, now = before + tie, user_now
                keys = [codes[key] for key in counter.keys]
                reading = self.read(counter, keys, before[rows], now := now[rows])
                write_features(reading, counter.modes, now, times, values, left)
                left += counter.width
                if not counter.ages:
                    values[:, left - AGE_FEATURES : left] = 0
            return values

        query_width, candidate_width = spec.count_widths
        by_query = features(spec.query_counters, query_width, slice(None))
        by_query[:, -CLOCK_FEATURES:] = clock_features(time, watermark)
        by_candidate, sums = features(spec.candidate_counters, candidate_width, query), None
        if pairs := spec.pairs:
            near = self.neighbourhoods(queries, history, pairs)
            sums = near.sums(pairs, watermark, query, self.entities.item_of(item))
            by_candidate[:, -pairs.width :] = pairs.scaled(sums)
        return Counts(by_query, by_candidate, user_now, sums)
