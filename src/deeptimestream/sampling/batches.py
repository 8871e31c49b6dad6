"""From rows to what the network takes. Histories that overlap are stored, and embedded, once."""

from typing import NamedTuple

import numpy as np

from deeptimestream.features.counter import NEVER
from deeptimestream.features.entities import ITEM_TABLES
from deeptimestream.features.store import Counts, FeatureStore, Queries
from deeptimestream.features.vocabulary import Bags
from deeptimestream.storage.arrays import Array, changes, offsets_of, ranges

_NO_ITEMS = np.empty(0, dtype=np.int32)


class Candidates(NamedTuple):
    """Candidates to score. Neighbours with the same user and time share their work."""

    user: Array
    item: Array
    time: Array
    context: Bags | None = None
    as_of: Array | None = None  # see `Queries`
    tie: Array | None = None

    def take(self, index: Array) -> "Candidates":
        return Candidates(*(None if column is None else column.take(index) for column in self))  # type: ignore[arg-type]


class Batch(NamedTuple):
    """Runs of consecutive clicks, moments whose histories are windows on them, and candidates."""

    bags: dict[str, Bags]  # by table; items are the events, then the candidates, then the noise
    event_time: Array  # [events]
    event_run: Array  # [events]
    time: Array  # [moments]
    run: Array  # [moments]
    start: Array  # [moments]
    length: Array  # [moments]
    moment: Array  # [candidates], ascending
    counts: Counts | None


def assemble(feature_store: FeatureStore, rows: Candidates, noise: Array = _NO_ITEMS) -> Batch:
    """`noise` holds items to embed as negatives for the auxiliary losses."""
    as_of = rows.time if rows.as_of is None else rows.as_of
    ties = [] if rows.tie is None else [rows.tie]
    is_first = changes(rows.user, rows.time, as_of, *ties)
    first, moment = np.flatnonzero(is_first), np.cumsum(is_first) - 1
    moments = Queries(*(column[first] for column in (rows.user, rows.time, as_of, *ties)))
    clicks, low, high = feature_store.histories(moments)

    opens_run = changes(moments.user)
    opens_run[1:] |= (low[1:] > high[:-1]) | (low[1:] < low[:-1]) | (high[1:] < high[:-1])
    if (
        feature_store.settings.dynamics == "fixed-step"
    ):  # an event's state depends on its place in a window
        opens_run[:] = True
    opener, run = np.flatnonzero(opens_run), np.cumsum(opens_run) - 1
    run_low = low[opener]
    run_length = high[np.append(opener, len(run))[1:] - 1] - run_low
    events = ranges(run_low, run_length)
    start, length = low + (offsets_of(run_length)[:-1] - run_low)[run], high - low

    entities = feature_store.entities
    items = np.concatenate([clicks.item[events], rows.item, noise])
    bags = {name: entities.bags[name].take(items) for name in ITEM_TABLES if name in entities.bags}
    if "profile" in entities.bags:
        bags["profile"] = entities.bags["profile"].take(moments.user[opener])
    if rows.context is not None:
        bags["context"] = rows.context

    event_time, counts = clicks.time[events], None
    if feature_store.settings.dynamics == "jump":
        last_click = np.append(event_time, -NEVER)[np.where(length > 0, start + length - 1, -1)]
        counts = feature_store.counts(moments, rows.item, moment, last_click)
    event_run = np.repeat(np.arange(len(opener)), run_length)
    return Batch(bags, event_time, event_run, moments.time, run, start, length, moment, counts)
