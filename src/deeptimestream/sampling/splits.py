"""Which events train, validate and test."""

import zlib

import numpy as np
import pyarrow as pa

from deeptimestream.errors import InputError
from deeptimestream.features.counter import NEVER
from deeptimestream.log.event_log import EventLog
from deeptimestream.reading import parse_time
from deeptimestream.settings import Settings
from deeptimestream.storage.arrays import Array
from deeptimestream.storage.columns import ColumnStore, in_memory
from deeptimestream.units import format_time

TRAIN, VALID, TEST = range(3)
PART_NAMES = ("training", "validation", "test")
VALIDATING_USERS = 5  # one in this many


def time_cuts(log: EventLog, settings: Settings) -> tuple[int, int]:
    """When validation and test begin. Times in the settings are read as the log's were."""
    _, start, end = log.period

    def read(option: str, text: str | None) -> int | None:
        if text is None:
            return None
        try:
            time = parse_time(text, log.schema)
        except InputError as error:
            raise InputError(f"{option}: {error}") from None
        if not start < time <= end:
            raise InputError(
                f"{option} is {format_time(time)}, but the log runs from {format_time(start)} to "
                f"{format_time(end)}. Give a time between those."
            )
        return time

    valid, test = read("--valid-from", settings.valid_from), read("--test-from", settings.test_from)
    if valid is not None and test is not None and valid >= test:
        raise InputError("--valid-from must be earlier than --test-from.")
    return log.labels.cuts(valid, test)


def split_by_time(time: Array, cuts: tuple[int, int], store: ColumnStore = in_memory) -> Array:
    valid, test = cuts
    return store.map(lambda time: (time >= valid).astype(np.int8) + (time >= test), time)


def split_by_last(
    user: Array,
    time: Array,
    user_ids: pa.Array,
    store: ColumnStore = in_memory,
    among: Array | None = None,
) -> Array:
    """Test on each user's last timestamp, and for some users validate on the one before.

    Only the times of the events that the mask `among` marks are looked at.
    """
    last, last_but_one = np.full((2, len(user_ids)), np.iinfo(np.int64).min)
    for found, later in (last, np.full_like(last, NEVER)), (last_but_one, last):
        for block in store.blocks(len(user)):
            earlier = (time[block] < later[user[block]]) & (among is None or among[block])
            np.maximum.at(found, user[block][earlier], time[block][earlier])
    # By the id itself, so that the choice does not move when other users come or go.
    hashes = np.array([zlib.crc32(name.encode()) for name in user_ids.to_pylist()])
    validates = hashes % VALIDATING_USERS == 0

    def part(user: Array, time: Array) -> Array:
        held_out = [time >= last[user], (time == last_but_one[user]) & validates[user]]
        return np.select(held_out, [TEST, VALID], TRAIN).astype(np.int8)

    return store.map(part, user, time)
