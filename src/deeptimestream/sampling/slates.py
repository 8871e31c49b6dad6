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
    check_one_time_each(log, log.labels.is_impression)


def check_one_time_each(log: EventLog, among: Array) -> None:
    """A later row's counts would hold an earlier row's label, and the slate would pass it on."""
    if log.request_key is None:
        return
    store = store_for(len(log))
    rows = store.where(lambda chosen, key: chosen & (key != NO_KEY), among, log.request_key)
    if not len(rows):
        return
    rows = store.take(rows, store.order(store.take(log.request_key, rows)))
    key, time = store.take(log.request_key, rows), store.take(log.time, rows)
    if len(split := np.flatnonzero(changes(time) & ~changes(key))):
        first, second = map(format_time, time[split[0] - 1 : split[0] + 1])
        raise InputError(
            f"One {log.schema.columns['request']} has rows at different times, {first} and "
            f"{second}. --slate scores a request at one moment: give all its rows the time at "
            "which it was ranked."
        )
