"""The one rule for repeated events.

An event is a user, an item and a time. Rows that agree in all three are one event, which is a click
if any of them is. So order, resending and splitting change nothing, and no click is lost.
Rows that have an `event_id` go by that instead. Rows of different types are different events.

A clock of whole hours or days cannot tell a second visit from a resent row. If the training log has
such a clock and identical rows, copies within one file all count, and an event that several files
hold has the most copies, and the most clicks, that any one of them gives it. The same goes
for anonymous rows under any clock, since they may be different people's.
"""

from collections.abc import Sequence

import numpy as np

from deeptimestream.log.event_log import EventLog
from deeptimestream.ops.cpu.search import search_sorted
from deeptimestream.ops.cpu.simd import kernel
from deeptimestream.storage.arrays import Array, changes, frozen
from deeptimestream.storage.columns import ColumnStore
from deeptimestream.storage.disk import store_for
from deeptimestream.units import HOUR

_CLOCK_SAMPLE = 10_000  # events
_ON_THE_HOUR = 0.9  # of the events of a coarse clock; the rest may be strays
MAX_TYPES = 32
_ODD = MAX_TYPES + 1  # so that no bit of a hash is lost
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def needs_copies_counted(log: EventLog) -> bool:
    """Whether a training log has a clock of whole hours or days, and identical rows."""
    past_the_hour = log.time[:: max(len(log) // _CLOCK_SAMPLE, 1)] % HOUR
    if np.unique(past_the_hour, return_counts=True)[1].max() < _ON_THE_HOUR * len(past_the_hour):
        return False
    store = store_for(len(log))
    rows = _possible_repeats(log.user, typed_items(log, store), log.time, store)
    return bool((log.user[rows] != log.anonymous).any())


def typed(key: Array, types: Array | None) -> Array:
    """An item's code or an event's key, made to differ from one type to another."""
    return key if types is None else key.astype(np.int64) * _ODD + types.astype(np.int64)


def typed_items(log: EventLog, store: ColumnStore) -> Array:
    types = log.mark("type")
    return log.item if types is None else store.map(typed, log.item, types)


def upgraded_marks(impression: Array, click: Array) -> Array:
    """A late click brings its weight and outcomes. What it lacks, such as the position, stays."""
    return np.where(np.isnan(click), impression, click)


def resolve_repeats(columns: Sequence[Array], source: Array | None, store: ColumnStore) -> Array:
    """A mask of the rows to keep, given their user, item, time and any label.

    `source` numbers the file of each row, and copies within a file all count. With no `source`, no
    copy does. Among rows that would serve equally, the first is kept.
    """
    user, item, time, *label = columns
    kept, rows = np.ones(len(user), dtype=bool), _possible_repeats(user, item, time, store)
    if not len(rows):
        return kept
    keys = [store.take(column, rows) for column in (user, time, item)]
    file = rows if source is None else store.take(source, rows)
    order, is_first = store.order(*keys, file), np.zeros(len(rows), dtype=bool)
    for column in keys:  # one at a time, as each is read at random
        for block in store.blocks(len(order)):
            before = min(block.start, 1)
            is_first[block] |= changes(column[order[block.start - before : block.stop]])[before:]
    labels = frozen(label[0] if label else np.ones(len(user), np.int8), np.int8)
    rows, file = (frozen(store.take(column, order), np.int64) for column in (rows, file))
    _choose(rows, file, is_first, labels, kept)
    return kept


def hashed(user: Array, item: Array, time: Array) -> Array:
    pair = (user.astype(np.uint64) << np.uint64(32) ^ item.astype(np.uint64)) * _HASH_MULTIPLIER
    mixed = (pair ^ pair >> np.uint64(29)) * _HASH_MULTIPLIER
    return (mixed + time.view(np.uint64)).view(np.int64)


def _possible_repeats(user: Array, item: Array, time: Array, store: ColumnStore) -> Array:
    """The rows whose hash repeats. Sorting hashes is far quicker than sorting by three columns."""
    hashes = store.map(hashed, user, item, time)
    hashes.sort()
    repeated = store.take(hashes, store.where(np.equal, hashes[1:], hashes[:-1]))
    if not len(repeated):
        return repeated

    def repeats(*columns: Array) -> Array:
        row_hashes = hashed(*columns)
        return repeated.take(search_sorted(repeated, row_hashes), mode="clip") == row_hashes

    return store.where(repeats, user, item, time)


@kernel
def _choose(rows: Array, file: Array, is_first: Array, label: Array, kept: Array) -> None:
    low = 0
    for high in range(1, len(rows) + 1):
        if high < len(rows) and not is_first[high]:
            continue
        impressions = clicks = impressions_in_file = clicks_in_file = 0
        for place in range(low, high):
            if place > low and file[place] != file[place - 1]:
                impressions_in_file = clicks_in_file = 0
            impressions_in_file += 1
            clicks_in_file += label[rows[place]]
            impressions, clicks = max(impressions, impressions_in_file), max(clicks, clicks_in_file)
        copies, low = rows[low:high], high
        non_clicks = impressions - clicks
        for row in copies:
            clicks, non_clicks = clicks - label[row], non_clicks - (1 - label[row])
            kept[row] = (clicks if label[row] else non_clicks) >= 0
