"""Which events train, validate and test."""

import zlib

import numpy as np
import pyarrow as pa

from deeptimestream.arrays import Array, Keep, in_memory

TRAIN, VALID, TEST = range(3)
PART_NAMES = ("training", "validation", "test")
VALIDATING_USERS = 5  # one in this many


def time_cuts(time: Array, keep: Keep = in_memory) -> tuple[int, int]:
    """When validation and test begin: at 80% and 90% of the events. Ties stay together."""
    places, times = [int(len(time) * share) for share in (0.8, 0.9)], keep.copy(time)
    times.partition(places)
    valid, test = times[places]
    return int(valid), int(test)


def split_by_time(time: Array, keep: Keep = in_memory) -> Array:
    valid, test = time_cuts(time, keep)
    return keep.map(lambda time: (time >= valid).astype(np.int8) + (time >= test), time)


def split_by_last(user: Array, time: Array, user_ids: pa.Array, keep: Keep = in_memory) -> Array:
    """Each user's last moment tests. For some users, the one before it validates."""
    last, last_but_one = np.full((2, len(user_ids)), np.iinfo(np.int64).min)
    np.maximum.at(last, user, time)
    for block in keep.blocks(len(user)):
        earlier = time[block] < last[user[block]]
        np.maximum.at(last_but_one, user[block][earlier], time[block][earlier])
    # By the id itself, so that the choice does not move when other users come or go.
    hashes = np.array([zlib.crc32(name.encode()) for name in user_ids.to_pylist()])
    validates = hashes % VALIDATING_USERS == 0

    def part(user: Array, time: Array) -> Array:
        held_out = [time == last[user], (time == last_but_one[user]) & validates[user]]
        return np.select(held_out, [TEST, VALID], TRAIN).astype(np.int8)

    return keep.map(part, user, time)
