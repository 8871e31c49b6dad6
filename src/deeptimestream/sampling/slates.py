"""What `--slate` needs of a log, and of the rows that it scores."""

import numpy as np

from deeptimestream.errors import InputError
from deeptimestream.log.event_keys import NO_KEY
from deeptimestream.log.event_log import EventLog
from deeptimestream.storage.arrays import Array, changes
from deeptimestream.storage.disk import store_for
from deeptimestream.units import format_time


def check_slates(log: EventLog) -> None:
    if not log.schema.labelled:
        raise InputError(
            "--slate learns from what was shown, and this log has only clicks. Leave it out."
        )
    if "weight" in log.schema.columns:
        raise InputError(
            "In a down-sampled log, what is left of a request gives its labels away. Leave out "
            "--slate, or sample whole requests and leave out --weight-col."
        )
    check_requests(log, log.labels.is_impression)


def check_requests(log: EventLog, among: Array) -> None:
    """Of the rows that the mask `among` marks."""
    if log.request_key is None:
        return
    store, column = store_for(len(log)), log.schema.columns["request"]

    def is_lone(chosen: Array, key: Array, user: Array) -> Array:
        return chosen & (key == NO_KEY) & (user == log.anonymous)

    if len(lone := store.where(is_lone, among, log.request_key, log.user)):
        raise InputError(
            f"{len(lone):,} rows have neither a user nor a {column}, so --slate cannot tell what "
            f"they were shown with. Give them a {column}."
        )
    rows = store.where(lambda chosen, key: chosen & (key != NO_KEY), among, log.request_key)
    if not len(rows):
        return
    rows = store.take(rows, store.order(store.take(log.request_key, rows)))
    key, time = store.take(log.request_key, rows), store.take(log.time, rows)
    # A later row's counts would hold an earlier row's label, and the slate would pass it on.
    if len(split := np.flatnonzero(changes(time) & ~changes(key))):
        first, second = map(format_time, time[split[0] - 1 : split[0] + 1])
        raise InputError(
            f"One {column} has rows at different times, {first} and "
            f"{second}. --slate scores a request at one moment: give all its rows the time at "
            "which it was ranked."
        )
