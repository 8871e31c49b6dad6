"""Point-in-time reads of histories and counts. Training, scoring and serving all ask here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from deeptimestream.features.count_features import (
    AGE_FEATURES,
    write_clock,
    write_features,
)
from deeptimestream.features.counter import NEVER, Reading
from deeptimestream.features.entities import Entities
from deeptimestream.features.pairs import Neighbourhoods, PairSpec
from deeptimestream.features.spec import CounterSpec, FeatureSpec
from deeptimestream.features.timelines import EventColumns, Segment, Timelines
from deeptimestream.features.visits import neighbourhoods
from deeptimestream.log.attributes import BEFORE, ticks
from deeptimestream.ops.cpu.search import bisect, bisect_each
from deeptimestream.ops.cpu.simd import kernel
from deeptimestream.storage.arrays import Array, frozen, ranges
from deeptimestream.storage.lazy import lazy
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

    @lazy
    def on_devices(self) -> dict[object, Any]:
        """Its copies on GPUs. See `features.device`."""
        return {}

    def visible_before(self, is_delayed: bool, time: Array, as_of: Array) -> Array:
        """Up to when a row at `time` sees events. Clicks and outcomes are delayed."""
        return np.minimum(as_of, time - self.spec.feedback_delay) if is_delayed else as_of

    def histories(self, queries: Queries) -> History:
        before = self.visible_before(True, queries.time, queries.as_of) + queries.tie
        user = self.entities.user_of(queries.user)

        def last_clicks(clicks: Timelines) -> History:
            return clicks, *clicks.windows(user, before, self.spec.max_history)

        found = [last_clicks(each.history(self.spec)) for each in self.personal]
        if len(found) == 1:
            return found[0]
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
        before = frozen(before, np.int64)
        feeds = [frozen(each.of_type(self.spec.feed).in_order, np.int64) for each in self.shared]
        if len(feeds) == 1:
            return _watermark(feeds[0], before)
        newest = np.full((len(before), WATERMARK_EVENTS), -NEVER)
        for times in feeds:
            _keep_newest(times, before, newest)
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
        sources, first = _newest_first(timelines.item, low, high, spec.sources)
        before = self.visible_before(True, queries.time, queries.as_of)
        clicks, entities = [segment.clicks for segment in self.shared], self.entities
        return neighbourhoods(clicks, entities, spec, entities.item_of(sources), first, before)

    def counts(
        self,
        queries: Queries,
        history: History,
        query: Array,
        item: Array,
        context: Array | None,
        near: Neighbourhoods | None = None,
    ) -> Counts:
        """Count features. Candidate `i` is `item[i]`, with `context[i]`, in `queries[query[i]]`."""
        spec, (user, time, as_of, tie, _) = self.spec, queries
        seen_until = [self.visible_before(is_delayed, time, as_of) for is_delayed in (False, True)]
        watermark = self.watermark(
            seen_until[self.shared[0].impressions is None or spec.feed == "clicks"]
        )
        timelines, low, high = history
        user_now = _user_now(timelines.time, low, high, time + tie, watermark)
        tick = queries.tick

        def features(counters: list[CounterSpec], width: int, rows: Array | slice) -> Array:
            users, times, ticks, left = user[rows], time[rows], tick[rows], 0
            names = {key for counter in counters for key in counter.keys}
            codes = {
                key: self.entities.key_codes(key, users, item, context, ticks) for key in names
            }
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
        write_clock(frozen(time, np.int64), watermark, by_query)
        by_candidate, sums = features(spec.candidate_counters, candidate_width, query), None
        if pairs := spec.pairs:
            near = near or self.neighbourhoods(queries, history, pairs)
            sums = near.sums(pairs, watermark, query, self.entities.item_of(item))
            pairs.write_features(sums, by_candidate)
        return Counts(by_query, by_candidate, user_now, sums)


@kernel
def _watermark(times: Array, before: Array) -> Array:
    first = np.zeros_like(before)
    found = bisect_each(times, before, first, np.full_like(first, len(times)))
    for query, end in enumerate(found):
        found[query] = times[max(end - WATERMARK_EVENTS, 0)] if end else before[query]
    return found


@kernel
def _keep_newest(times: Array, before: Array, newest: Array) -> None:
    """Merge the sorted `times` into each row of `newest`, which runs from the newest down."""
    for query in range(len(before)):
        end, known, taken = bisect(times, before[query], 0, len(times)), newest[query].copy(), 0
        for place in range(len(known)):
            if end and times[end - 1] > known[taken]:
                newest[query, place], end = times[end - 1], end - 1
            else:
                newest[query, place], taken = known[taken], taken + 1


@kernel
def _user_now(times: Array, low: Array, high: Array, time: Array, watermark: Array) -> Array:
    now = np.empty_like(watermark)
    for query, end in enumerate(high):
        heard = max(watermark[query], times[end - 1]) if end > low[query] else watermark[query]
        now[query] = min(time[query], heard + USER_GRACE)
    return now


@kernel
def _newest_first(items: Array, low: Array, high: Array, most: int) -> tuple[Array, Array]:
    """Up to `most` items of each slice, and where each slice's begin."""
    first = np.zeros(len(low) + 1, dtype=np.int64)
    for query, end in enumerate(high):
        first[query + 1] = first[query] + min(end - low[query], most)
    found = np.empty(first[-1], dtype=np.int32)
    for query, end in enumerate(high):
        for back in range(first[query + 1] - first[query]):
            found[first[query] + back] = items[end - 1 - back]
    return found, first
