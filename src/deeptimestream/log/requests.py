"""An event stays in its request whichever of its copies is kept, or that would tell its label."""

from dataclasses import replace

import numpy as np

from deeptimestream.errors import InputError
from deeptimestream.log.event_keys import NO_KEY
from deeptimestream.log.event_log import EventLog
from deeptimestream.log.repeats import hashed, typed
from deeptimestream.storage.arrays import Array
from deeptimestream.storage.columns import ColumnStore
from deeptimestream.units import format_time


def with_requests_of(
    log: EventLog, user: Array, item: Array, time: Array, key: Array, store: ColumnStore
) -> EventLog:
    """`log`, where a row with no request takes that of a copy of it among these left-out rows."""
    if log.request_key is None or not (has_key := key != NO_KEY).any():
        return log
    copies = hashed(user[has_key], item[has_key], time[has_key])
    order = copies.argsort()
    copies, key = copies[order], key[has_key][order]

    def has_copy(*columns: Array) -> Array:
        return np.isin(hashed(*columns), copies)

    rows, keys = store.where(has_copy, log.user, log.item, log.time), store.copy(log.request_key)
    events = hashed(log.user[rows], log.item[rows], log.time[rows])
    keys[rows] = np.where(keys[rows] == NO_KEY, key[np.searchsorted(copies, events)], keys[rows])
    is_lost = np.isin(copies, events) & ~np.isin(typed(copies, key), typed(events, keys[rows]))
    if is_lost.any():
        row = rows[np.argmax(events == copies[is_lost.argmax()])]
        raise InputError(
            f"User {log.user_ids[log.user[row]].as_py()!r} has item "
            f"{log.item_ids[log.item[row]].as_py()!r} at {format_time(log.time[row])} under two "
            f"values of {log.schema.columns['request']}, and those rows would count as one. If it "
            "was shown twice, give each impression an event_id."
        )
    return replace(log, request_key=keys)
