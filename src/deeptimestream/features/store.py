"""What was known at a given moment: histories and counts. Training and serving both ask here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from deeptimestream.features.count_features import FEATURES, write_features
from deeptimestream.features.counter import NEVER, NO_SUBKEY, Reading
from deeptimestream.features.entities import Entities
from deeptimestream.features.timelines import Segment, Timelines
from deeptimestream.ops.cpu.search import search_sorted
from deeptimestream.settings import Settings
from deeptimestream.storage.arrays import Array, ranges
from deeptimestream.units import DAY, MINUTE, SECOND

# A feed that has stopped is not a catalogue gone quiet. Items' counts decay only up to the feed's
# 64th newest event, so that a few stray events do not restart the clock either. Users' counts decay
# for a day more. The model is told how long the silence has lasted.
WATERMARK_EVENTS = 64
USER_GRACE = DAY
SILENCES = (120, 2 * 24 * 60)  # minutes, at which each feature of the silence is a half
CLOCK_FEATURES = 4


class Queries(NamedTuple):
    """Users at points in time. Each moment has one history and any number of candidates."""

    user: Array
    time: Array
    as_of: Array  # events from here on are hidden: `time`, unless the feed is stale
    tie: Array | int = 0  # see `Timelines`


class Counts(NamedTuple):
    moment: Array  # [moments, features]
    candidate: Array  # [candidates, features]
    now: Array  # [moments], the time to which the user's state has decayed


def count_sizes(settings: Settings, labelled: bool, grouped: bool) -> tuple[int, int]:
    """The widths of `Counts.moment` and `Counts.candidate`."""
    each = FEATURES * (1 + labelled)
    return each + CLOCK_FEATURES, each * (1 + grouped + settings.item_stream)


@dataclass(frozen=True)
class FeatureStore:
    """Segments of events, which may overlap in time.

    Users' streams and items' streams read the same segments, unless a caller brings a history.
    """

    for_users: Sequence[Segment]
    for_items: Sequence[Segment]
    entities: Entities
    settings: Settings

    def _clicks_before(self, until: Array, time: Array) -> Array:
        return np.minimum(until, time - round(self.settings.feedback_delay * SECOND))

    def histories(self, moments: Queries) -> tuple[Timelines, Array, Array]:
        """Timelines, and the slice of them that is each moment's history."""
        before = self._clicks_before(moments.as_of, moments.time) + moments.tie
        found = []
        for segment in self.for_users:
            low, high = segment.clicks.windows(moments.user, before)
            found.append((segment.clicks, np.maximum(low, high - self.settings.max_history), high))
        filled = [(clicks, low, high) for clicks, low, high in found if (high > low).any()]
        if len(filled) < 2:
            return (filled or found)[0]
        merged = self._merge(filled)
        low, high = merged.windows(moments.user, before)
        return merged, np.maximum(low, high - self.settings.max_history), high

    def _merge(self, slices: list[tuple[Timelines, Array, Array]]) -> Timelines:
        parts = []
        for clicks, low, high in slices:
            rows = np.unique(ranges(low, high - low))
            parts.append((clicks.user[rows], clicks.item[rows], clicks.time[rows]))
        user, item, time = map(np.concatenate, zip(*parts, strict=True))
        order = self.entities.timeline_order(user, item, time)
        return Timelines(user[order], item[order], time[order], self.entities.category)

    def watermark(self, before: Array) -> Array:
        """The time up to which the feed was last seen flowing."""
        streams = [times for segment in self.for_items if len(times := segment.events.in_order)]
        if len(streams) == 1:
            end = search_sorted(streams[0], before)
            return np.where(end > 0, streams[0][np.maximum(end - WATERMARK_EVENTS, 0)], before)
        rows = [
            np.searchsorted(times, before)[:, None] - 1 - np.arange(WATERMARK_EVENTS)
            for times in streams
        ]
        recent = [
            np.where(row >= 0, times[np.maximum(row, 0)], -NEVER)
            for times, row in zip(streams, rows, strict=True)
        ]
        newest = np.sort(np.hstack(recent))[:, -WATERMARK_EVENTS:]
        return np.where(newest == -NEVER, before[:, None], newest).min(axis=1)

    def counts(self, moments: Queries, item: Array, moment: Array, last_click: Array) -> Counts:
        """Count features, where candidate `i` is `item[i]` at `moments[moment[i]]`."""
        cutoffs = {"clicks": self._clicks_before(moments.as_of, moments.time)}
        labelled, grouped = self.for_items[0].shown is not None, self.entities.grouping is not None
        if labelled:
            cutoffs["shown"] = moments.as_of
        watermark = self.watermark(cutoffs["shown" if labelled else "clicks"])
        now = np.minimum(moments.time + moments.tie, np.maximum(watermark, last_click) + USER_GRACE)
        moment_size, candidate_size = count_sizes(self.settings, labelled, grouped)
        by_moment = _Columns(moments.time, moment_size)
        by_candidate = _Columns(moments.time[moment], candidate_size)

        user, user_now = moments.user[moment], now[moment]
        subkeys = {"by_user_and_item": item}
        if grouped:
            subkeys["by_user_and_category"] = self.entities.category(item)
        for kind, before in cutoffs.items():
            own = [getattr(segment, kind) for segment in self.for_users]
            own_before = before + moments.tie
            by_moment.add(own, "by_user", moments.user, NO_SUBKEY, own_before, now)
            for counter, subkey in subkeys.items():
                by_candidate.add(own, counter, user, subkey, own_before[moment], user_now)
            if self.settings.item_stream:
                everyone = [getattr(segment, kind) for segment in self.for_items]
                by_candidate.add(
                    everyone, "by_item", item, NO_SUBKEY, before[moment], watermark[moment]
                )

        by_moment.values[:, -CLOCK_FEATURES:] = _clock_features(moments.time, watermark)
        return Counts(by_moment.values, by_candidate.values, now)


def _clock_features(time: Array, watermark: Array) -> Array:
    silence = ((time - watermark) / MINUTE).astype(np.float32)
    hour = (time % DAY * (2 * np.pi / DAY)).astype(np.float32)
    # Bounded, so that a year of silence looks like the longest that training has seen.
    hours, days = (silence / (silence + half) for half in SILENCES)
    return np.stack([hours, days, np.cos(hour), np.sin(hour)], axis=1)


class _Columns:
    """A feature matrix, filled from the left with one counter after another."""

    def __init__(self, time: Array, width: int) -> None:
        self.values = np.zeros((len(time), width), dtype=np.float32)
        self._time, self._filled = time, 0

    def add(
        self,
        sources: list[Timelines],
        counter: str,
        key: Array,
        subkey: Array,
        before: Array,
        now: Array,
    ) -> None:
        reading = Reading.empty(len(key))
        for timelines in sources:
            getattr(timelines, counter).read(key, subkey, before, now, reading)
        write_features(reading, now, self._time, self.values, self._filled)
        self._filled += FEATURES
