"""Simulated logs with planted structure, and the true probabilities that a model should find.

A user picks a topic (a category), then an item in it in proportion to the item's appeal at that
moment. In a log of impressions, a feed shows items without regard to the user, and the odds of a
click are in proportion to the chance that the user would have picked the item.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

from deeptimestream.errors import InputError
from deeptimestream.log.event_log import EventLog
from deeptimestream.log.schema import Schema
from deeptimestream.units import DAY, HOUR, SECOND

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

END = int(datetime(2026, 12, 31, tzinfo=UTC).timestamp()) * SECOND
TOPICS = ("news", "music", "sport", "films", "cooking", "travel", "games", "science")
DRIFTS = 4  # passing interests that a user goes through in a log
LIFE = (0.3, 1.0, 0.6, 0.3, 0.1, 0.02)  # an item's appeal at each stage; the last never ends
STAGES = 20  # stages of an item's life that fit in a log
CLICK_ODDS = 0.1  # of an item that is no likelier a choice than the average
CHUNK = 1_000_000  # events made at a time

# Sizes for benchmarks, as in `simulate(**ELECTRONICS)`. The first two are those of the paper's
# logs, but for the industrial log's 1.7 billion samples.
ELECTRONICS: dict[str, Any] = {
    "users": 192_403,
    "items": 63_001,
    "categories": 801,
    "events": 1_689_188,
    "days": 5_000,
    "min_events": 5,
    "user_skew": 1.1,
    "item_skew": 1.0,
}
INDUSTRIAL: dict[str, Any] = {
    "users": 1_400_000,
    "items": 6_300_000,
    "categories": 278_604,
    "events": 100_000_000,
    "days": 90,
    "min_events": 5,
    "user_skew": 1.0,
    "item_skew": 1.5,
}
LONG_HISTORIES: dict[str, Any] = {
    "users": 2_500,
    "items": 63_001,
    "categories": 801,
    "events": 1_000_000,
    "days": 365,
    "min_events": 120,
    "user_skew": 0.5,
    "item_skew": 1.0,
}


def simulate(
    users: int = 1_000,
    items: int = 400,
    categories: int = 4,
    events: int = 60_000,
    days: int = 60,
    *,
    rhythm: float = 1.0,
    drift: float = 0.25,
    trends: float = 1.0,
    noise: float = 0.02,
    impressions: bool = False,
    min_events: int = 1,
    user_skew: float = 0.0,
    item_skew: float = 0.0,
    seed: int = 0,
) -> "Simulation":
    """Simulate a log. With `rhythm`, `drift`, `trends` and `item_skew` at 0, it holds no signal.

    Args:
        rhythm: Weight of a user's day topic from 6:00 to 18:00 in their own time zone, and of
            their night topic in the other hours.
        drift: Weight of a passing topic, which slowly gives way to the next.
        trends: How sharply items rise and fade after their release. At 0, all are always there.
        noise: Weight of picking a topic at random. The three weights are relative to one another.
        impressions: Log what was shown, with a label, rather than clicks alone.
        min_events: The fewest events that a user has.
        user_skew: The σ of users' log-normal activity.
        item_skew: The σ of items' log-normal popularity.
    """
    if not 2 <= categories <= items:
        raise InputError(f"`categories` must be from 2 to `items` ({items}), not {categories}.")
    if min(users, days, min_events) < 1 or noise <= 0:
        raise InputError("`users`, `days`, `min_events` and `noise` must be positive.")
    if events < users * min_events:
        raise InputError(f"{users} users need at least {users * min_events} events, not {events}.")
    if min(rhythm, drift, trends, user_skew, item_skew) < 0:
        raise InputError("`rhythm`, `drift`, `trends` and the skews cannot be negative.")

    rng, span = np.random.default_rng(seed), days * DAY
    activity = rng.lognormal(0, user_skew, users)
    counts = min_events + rng.multinomial(events - users * min_events, activity / activity.sum())
    return Simulation(
        People(rng, users, categories, span),
        Catalogue(rng, items, categories, span, trends, item_skew),
        counts,
        np.array([rhythm, drift, noise]) / (rhythm + drift + noise),
        span,
        impressions,
        seed,
    )


class People:
    """The topics that each user cares for, at any time."""

    def __init__(self, rng: Generator, users: int, topics: int, span: int) -> None:
        self.ids = _numbered("u", users).sort()
        self.day_topic = rng.integers(topics, size=users)
        self.night_topic = (self.day_topic + rng.integers(1, topics, users)) % topics
        self.utc_offset = rng.integers(-11, 13, users) * HOUR
        self.passing_topics = rng.integers(topics, size=(users, DRIFTS + 2))
        self.head_start = rng.random(users)  # so that users do not all move on together
        self.span = span

    def habit(self, user: Ints, time: Ints) -> Ints:
        is_day = (time + self.utc_offset[user] - 6 * HOUR) % DAY < 12 * HOUR
        return np.where(is_day, self.day_topic[user], self.night_topic[user])

    def passing(self, user: Ints, time: Ints) -> tuple[Ints, Ints, Floats]:
        """The waning topic, the waxing one, and the share that the waxing one has reached."""
        elapsed = (1 + (time - END) / self.span).clip(0, 1)
        share, whole = np.modf(elapsed * DRIFTS + self.head_start[user])
        turn = whole.astype(np.int64)
        return self.passing_topics[user, turn], self.passing_topics[user, turn + 1], share


class Catalogue:
    """Items, whose appeal is their popularity times a step function of their age.

    Sorted by topic and release, a topic's items at one stage of life are a run, so running sums of
    popularity give exact draws and probabilities with no pass over the items.
    """

    def __init__(
        self, rng: Generator, items: int, topics: int, span: int, trends: float, skew: float
    ) -> None:
        self.ids = _numbered("i", items).sort()
        self.topic_names = pa.concat_arrays(
            [pa.array(TOPICS[:topics]), _numbered("topic", topics)[len(TOPICS) :]]
        )
        self.topic = np.arange(items) % topics
        self.topic_share = np.bincount(self.topic) / items
        self.popularity = rng.lognormal(0, skew, items)
        self.life = np.array(LIFE) ** trends if trends else np.ones(1)
        self.start, self.stage = END - span, span // STAGES // SECOND * SECOND
        earliest = self.start - len(LIFE) * self.stage
        self.release = rng.integers(earliest // SECOND, END // SECOND, items) * SECOND
        self.release[: topics if trends else items] = earliest  # no topic is ever empty

        keys = self._key(self.topic, self.release)
        self._order = keys.argsort(kind="stable")
        self._keys = keys[self._order]
        self._running = np.append(0, self.popularity[self._order].cumsum())
        self._first = np.append(0, np.bincount(self.topic).cumsum())

    def draw(self, rng: Generator, topic: Ints, time: Ints) -> Ints:
        edges, appeal = self._stages(topic, time)
        stage = (appeal.cumsum(0)[:-1] <= rng.random(len(topic)) * appeal.sum(0)).sum(0)
        high, low = np.take_along_axis(edges, np.stack([stage, stage + 1]), axis=0)
        return self._order[self._running.searchsorted(rng.uniform(low, high), "right") - 1]

    def share_of_topic(self, item: Ints, time: Ints) -> Floats:
        time = np.maximum(time, self.start)
        stage = (time - self.release[item]) // self.stage
        appeal = self.popularity[item] * self.life[stage.clip(0, len(self.life) - 1)] * (stage >= 0)
        return appeal / self._stages(self.topic[item], time)[1].sum(0)

    def _stages(self, topic: Ints, time: Ints) -> tuple[Floats, Floats]:  # [S + 1, N], [S, N]
        """Running popularity at the edges of each stage's run, youngest first, and its appeal."""
        order = self._key(topic, time).argsort()  # sorted searches stay in the cache
        released_by = time[order] - np.arange(len(self.life))[:, None] * self.stage
        stops = np.empty_like(released_by)
        stops[:, order] = self._keys.searchsorted(self._key(topic[order], released_by), "right")
        edges = self._running[np.vstack([stops, self._first[topic]])]
        return edges, -np.diff(edges, axis=0) * self.life[:, None]

    @staticmethod
    def _key(topic: Ints, time: Ints) -> Ints:
        return (topic << 40) + time // SECOND


class SimulatedEvents(NamedTuple):
    user: Ints
    item: Ints
    time: Ints
    label: NDArray[np.int8]


@dataclass(frozen=True, eq=False)
class Simulation:
    """A simulated world. Its events are made on demand, and are the same in every form."""

    people: People
    catalogue: Catalogue
    counts: Ints  # events of each user
    mixture: Floats  # shares of rhythm, drift and noise
    span: int
    impressions: bool
    seed: int

    @cached_property
    def log(self) -> EventLog:
        events, catalogue = self.events, self.catalogue
        return EventLog(
            user_ids=self.people.ids,
            item_ids=catalogue.ids,
            user=events.user.astype(np.int32),
            item=events.item.astype(np.int32),
            time=events.time,
            label=events.label if self.impressions else None,
            context=_no_columns(len(events.time)),
            user_attributes=_no_columns(len(self.counts)),
            item_attributes=pa.table({"category": catalogue.topic_names.take(catalogue.topic)}),
            schema=Schema(labelled=self.impressions, item_attributes={"category": "categorical"}),
        )

    def table(self) -> pa.Table:
        """The events in order of time, as they would be in a file."""
        return self._table(self.events)

    def write_parquet(self, folder: str | Path) -> list[Path]:
        """Write a file for each chunk of users, holding only one chunk's events in memory."""
        folder, paths = Path(folder), []
        if any(folder.glob("*.parquet")):
            raise InputError(f"{folder} already holds Parquet files. Choose an empty folder.")
        folder.mkdir(parents=True, exist_ok=True)
        for number, events in enumerate(self._chunks()):
            paths.append(folder / f"events-{number:05}.parquet")
            pq.write_table(self._table(events), paths[-1], compression="zstd")
        return paths

    def probability(self, user: ArrayLike, item: ArrayLike, time: ArrayLike) -> Floats:
        """The true chance of a click on an impression, or else of the item being the one picked.

        Users and items are the codes of `log`, times are microseconds, and the three broadcast.
        """
        columns = np.broadcast_arrays(*(np.asarray(one, np.int64) for one in (user, item, time)))
        chance = self._choice_probability(*(column.ravel() for column in columns))
        if self.impressions:
            odds = CLICK_ODDS * len(self.catalogue.ids) * chance
            chance = odds / (1 + odds)
        return chance.reshape(columns[0].shape)

    def time_blind_probability(self, user: ArrayLike, item: ArrayLike) -> Floats:
        """`probability` averaged over the log's span: what is left to know without a clock."""
        grid = np.arange(1, 4 * STAGES, 2) * (self.span // (4 * STAGES))
        times = END - np.append(grid, (grid + 12 * HOUR) % self.span)  # as many nights as days
        total = sum(self.probability(user, item, each) for each in times)
        return np.asarray(total) / len(times)

    def _choice_probability(self, user: Ints, item: Ints, time: Ints) -> Floats:
        topic = self.catalogue.topic[item]
        waning, waxing, share = self.people.passing(user, time)
        rhythm, drift, noise = self.mixture
        return self.catalogue.share_of_topic(item, time) * (
            rhythm * (topic == self.people.habit(user, time))
            + drift * ((1 - share) * (topic == waning) + share * (topic == waxing))
            + noise * self.catalogue.topic_share[topic]
        )

    def _draw(self, rng: Generator, user: Ints) -> SimulatedEvents:
        size = len(user)
        time = END - rng.integers(1, self.span // SECOND + 1, size) * SECOND
        any_topic = rng.choice(self.catalogue.topic, size)
        if self.impressions:
            item = self.catalogue.draw(rng, any_topic, time)
            label = rng.random(size) < self.probability(user, item, time)
            return SimulatedEvents(user, item, time, label.astype(np.int8))
        waning, waxing, share = self.people.passing(user, time)
        passing = np.where(rng.random(size) < share, waxing, waning)
        motive = rng.choice(3, size, p=self.mixture)
        topic = np.choose(motive, [self.people.habit(user, time), passing, any_topic])
        return SimulatedEvents(
            user, self.catalogue.draw(rng, topic, time), time, np.ones(size, np.int8)
        )

    def _chunks(self) -> Iterator[SimulatedEvents]:
        _, firsts = np.unique((self.counts.cumsum() - 1) // CHUNK, return_index=True)
        for first, stop in pairwise([*firsts, len(self.counts)]):
            user = np.repeat(np.arange(first, stop), self.counts[first:stop])
            yield self._draw(np.random.default_rng([self.seed, stop]), user)

    @cached_property
    def events(self) -> SimulatedEvents:
        events = SimulatedEvents._make(map(np.concatenate, zip(*self._chunks(), strict=True)))
        order = events.time.argsort(kind="stable")
        return SimulatedEvents._make(column[order] for column in events)

    def _table(self, events: SimulatedEvents) -> pa.Table:
        columns = {
            "user_id": self.people.ids.take(events.user),
            "item_id": self.catalogue.ids.take(events.item),
            "timestamp": pa.array(events.time, pa.timestamp("us", "UTC")),
            "category": self.catalogue.topic_names.take(self.catalogue.topic[events.item]),
        }
        return pa.table(columns | {"label": events.label} if self.impressions else columns)


def _numbered(prefix: str, count: int) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pa.array(np.arange(count)).cast(pa.string()), "")


def _no_columns(rows: int) -> pa.Table:
    return pa.table({"": pa.nulls(rows)}).select([])
