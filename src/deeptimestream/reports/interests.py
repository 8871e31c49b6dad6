"""One user's interests as a model sees them, over a day and over weeks: the paper's Figure 1."""

from datetime import UTC, datetime, timedelta

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel

from deeptimestream.evaluation.slices import sample_rows
from deeptimestream.features.ids import UNKNOWN
from deeptimestream.nn.network import Network
from deeptimestream.reading.parsing.times import zone
from deeptimestream.sampling.candidates import Candidates
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.scoring.scores import score_rows
from deeptimestream.storage.arrays import Array
from deeptimestream.units import DAY, HOUR, WEEK

TOPICS = 4
ITEMS_A_TOPIC = 8
SPAN, DAYS_SHOWN = 8 * WEEK, 28
HOURS_AVERAGED = np.array([3, 9, 15, 21]) * HOUR
CLICKS_SHOWN = 300
CLICKS_COUNTED = 200_000  # to find each topic's popular items
_EPOCH, _MICROSECOND = datetime(1970, 1, 1), timedelta(microseconds=1)


class Topic(BaseModel):
    name: str
    by_hour: list[float]  # its share of the scores, at each of `Interests.hours`
    by_day: list[float]
    clicks: list[int]  # when the user really clicked on it


class Interests(BaseModel):
    """Times are microseconds since 1970 UTC. Days begin at midnight in `timezone`."""

    user: str
    grouping: str | None  # the attribute whose values are the topics; None if items are
    hours: list[int]
    days: list[int]
    topics: list[Topic]
    timezone: str = "UTC"

    @property
    def whole_days(self) -> bool:
        """Whether the clicks have dates alone: all at midnight, in UTC or in `timezone`."""
        clicks = np.concatenate([topic.clicks for topic in self.topics])
        return not ((clicks % DAY).any() and (to_local(clicks, self.timezone) % DAY).any())


def to_local(times: ArrayLike, timezone: str) -> Array:
    """What the clocks of `timezone` show at each time, as microseconds since they showed 1970."""
    local = (each.replace(tzinfo=UTC).astimezone(zone(timezone)) for each in _datetimes(times))
    return np.array([(each.replace(tzinfo=None) - _EPOCH) // _MICROSECOND for each in local], int)


def _from_local(times: ArrayLike, timezone: str) -> Array:
    local = (each.replace(tzinfo=zone(timezone)) for each in _datetimes(times))
    return np.array([(each - _EPOCH.replace(tzinfo=UTC)) // _MICROSECOND for each in local], int)


def _datetimes(times: ArrayLike) -> list[datetime]:
    return np.asarray(times, dtype="datetime64[us]").ravel().tolist()


def trace_interests(network: Network, dataset: Dataset) -> Interests | None:
    """The interests of the user with the most clicks. None if there are fewer than two."""
    clicks = dataset.segment.clicks
    if not len(clicks):
        return None
    sizes = np.diff(clicks.groups.offsets) * (clicks.groups.keys != dataset.log.anonymous)
    if not sizes[busiest := sizes.argmax()]:
        return None
    clicked = slice(*clicks.groups.offsets[busiest : busiest + 2])
    user, item, time = clicks.groups.keys[busiest], clicks.item[clicked], clicks.time[clicked]

    grouping = dataset.entities.grouping
    if len(_commonest(dataset.entities.category(item), 2)) < 2:
        grouping = None
    topic_of = dataset.entities.category if grouping else np.asarray
    topics = _commonest(topic_of(item), TOPICS)
    if len(topics) < 2:
        return None
    seen = np.append(clicks.item[sample_rows(len(clicks), CLICKS_COUNTED)], item)
    members = [_commonest(seen[topic_of(seen) == topic], ITEMS_A_TOPIC) for topic in topics]

    # From here on, the user has a history and every topic has an item.
    start = max(time[0], *(dataset.first_seen[items].min() for items in members))
    timezone = dataset.log.schema.timezone
    first_day, last_day = to_local([start, time[-1]], timezone) // DAY + [1, -1]
    last_day = max(last_day, first_day)
    days = np.linspace(max(first_day, last_day - SPAN // DAY), last_day, DAYS_SHOWN)
    days = np.unique(days.round().astype(np.int64)) * DAY
    midnight, next_midnight = _from_local([last_day * DAY, (last_day + 1) * DAY], timezone)
    hours = np.arange(midnight, next_midnight + 1, HOUR // 2)
    by_hour = _shares(network, dataset, user, members, hours)
    averaged = _from_local(days[:, None] + HOURS_AVERAGED, timezone)
    by_day = _shares(network, dataset, user, members, averaged)
    by_day = by_day.reshape(len(topics), len(days), -1).mean(axis=2)
    return Interests(
        user=dataset.log.user_ids[user].as_py(),
        grouping=grouping,
        hours=hours.tolist(),
        days=_from_local(days, timezone).tolist(),
        timezone=timezone,
        topics=[
            Topic(
                name=_name(dataset, grouping, members[number][0]),
                by_hour=by_hour[number].tolist(),
                by_day=by_day[number].tolist(),
                clicks=time[topic_of(item) == topic][-CLICKS_SHOWN:].tolist(),
            )
            for number, topic in enumerate(topics)
        ],
    )


def _commonest(codes: Array, count: int) -> Array:
    distinct, counts = np.unique(codes[codes != UNKNOWN], return_counts=True)
    return distinct[np.argsort(-counts, kind="stable")[:count]]


def _shares(
    network: Network, dataset: Dataset, user: int, members: list[Array], times: Array
) -> Array:  # [topics, times]
    """Each topic's mean score, over those of its items that exist by then, as a share of all."""
    items = np.concatenate(members)
    item, time = np.tile(items, len(times)), np.repeat(times, len(items))
    context = None
    if (vocabulary := dataset.vocabularies.get("context")) is not None:
        context = vocabulary.encode(vocabulary.missing(len(item)))
    rows = Candidates(np.full(len(item), user), item, time, context)
    scores = score_rows(network, dataset.feature_store(network.spec), rows).reshape(len(times), -1)

    exists = dataset.first_seen[items] < times[:, None]
    in_topic = np.repeat(np.eye(len(members)), list(map(len, members)), axis=0)
    means = (scores * exists) @ in_topic / np.maximum(exists @ in_topic, 1)
    return means.T / np.maximum(means.sum(axis=1), np.finfo(float).tiny)


def _name(dataset: Dataset, grouping: str | None, item: int) -> str:
    entities, code = dataset.entities, np.array([item])
    return (
        entities.categories.names(entities.category(code))
        if grouping
        else entities.item_names(code)
    )[0]
