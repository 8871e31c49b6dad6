"""Where a model is good and where it is not: test rows, grouped by what was known about them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from deeptimestream.evaluation.metrics import auc, gauc
from deeptimestream.features.counter import NEVER
from deeptimestream.sampling.candidates import Samples
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.storage.arrays import Array, ranges
from deeptimestream.units import DAY, HOUR, MINUTE, WEEK

BLOCK = 128  # even, so that a click stays with its negative

# Each group's name, and the least value that falls in it.
LENGTHS = {"0": 0, "1–2": 1, "3–5": 3, "6–10": 6, "11–30": 11, "31–100": 31, "over 100": 101}
GAPS = {
    "under 10 min": 0,
    "10–60 min": 10 * MINUTE,
    "1–24 h": HOUR,
    "1–7 days": DAY,
    "7–30 days": WEEK,
    "over 30 days": 30 * DAY,
    "no click yet": NEVER,
}
ITEMS = {"known": 0, "new": 1}

RowGroups = dict[str, Array]  # the rows of each group that has any


class Slices(NamedTuple):
    by_history_length: RowGroups
    by_time_since_last_click: RowGroups
    by_item_novelty: RowGroups


def sample_rows(size: int, limit: int) -> Array:
    """At most `limit` of `size` positions, in blocks, so that most users' rows stay together."""
    if size <= limit:
        return np.arange(size)
    blocks = np.random.default_rng(0).choice(size // BLOCK, limit // BLOCK, replace=False)
    return ranges(np.sort(blocks) * BLOCK, np.full(len(blocks), BLOCK))


def slices(dataset: Dataset, samples: Samples, new_after: int | None = None) -> Slices:
    """An item is new if it has no embedding, or else if it was first seen after `new_after`."""
    rows, clicks = samples.rows, dataset.segment.clicks
    low, high = clicks.windows(rows.user, rows.time if rows.tie is None else rows.time + rows.tie)
    gap, has_history = np.full(len(low), NEVER), high > low
    gap[has_history] = rows.time[has_history] - clicks.time[high[has_history] - 1]

    item = clicked_items(dataset, samples)
    if new_after is None:
        is_new = dataset.entities.bags["item_id"].take(item).rows == 0
    else:
        is_new = dataset.first_seen[item] > new_after
    return Slices(_group(high - low, LENGTHS), _group(gap, GAPS), _group(is_new, ITEMS))


def clicked_items(dataset: Dataset, samples: Samples) -> Array:
    """Each row's item. A sampled negative goes with the click that it was drawn for."""
    item = samples.rows.item
    if dataset.label is not None:
        return item
    return item[np.maximum.accumulate(np.arange(len(item)) * (samples.label == 1))]


def _group(values: Array, lowest: dict[str, int]) -> RowGroups:
    group = np.searchsorted(list(lowest.values()), values, side="right") - 1
    groups = {name: np.flatnonzero(group == number) for number, name in enumerate(lowest)}
    return {name: rows for name, rows in groups.items() if len(rows)}


def accuracy(
    samples: Samples, seeds: Sequence[Array], rows: Array, within_users: bool
) -> float | None:
    """GAUC or AUC over `rows`, averaged over the scores of each seed."""
    user, label = samples.rows.user[rows], samples.label[rows]
    weight = None if samples.weight is None else samples.weight[rows]
    values = [
        gauc(user, label, scores[rows], weight)
        if within_users
        else auc(label, scores[rows], weight)
        for scores in seeds
    ]
    return mean(values)


def mean(values: Sequence[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return sum(defined) / len(defined) if defined else None
