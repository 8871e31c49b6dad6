"""Which events train, validate and test."""

import zlib

import numpy as np
import pyarrow as pa

from deeptimestream.arrays import Array, changes

TRAIN, VALID, TEST = range(3)
PART_NAMES = ("training", "validation", "test")
VALIDATING_USERS = 5  # one in this many


def time_cuts(time: Array) -> tuple[int, int]:
    """When validation and test begin: at 80% and 90% of the events. Ties stay together."""
    places = [int(len(time) * share) for share in (0.8, 0.9)]
    valid, test = np.partition(time, places)[places]
    return int(valid), int(test)


def split_by_time(time: Array) -> Array:
    valid, test = time_cuts(time)
    return (time >= valid).astype(np.int8) + (time >= test)


def split_by_last(user: Array, time: Array, user_ids: pa.Array) -> Array:
    """Each user's last moment tests. For some users, the one before it validates.

    The events are sorted by user and time.
    """
    moment = np.cumsum(changes(user, time))
    last = np.append(np.flatnonzero(changes(user))[1:], len(user)) - 1
    final = np.zeros(len(user_ids), dtype=moment.dtype)
    final[user[last]] = moment[last]
    from_end = final[user] - moment
    # By the id itself, so that the choice does not move when other users come or go.
    hashes = np.array([zlib.crc32(name.encode()) for name in user_ids.to_pylist()])
    validates = (from_end == 1) & (hashes % VALIDATING_USERS == 0)[user]
    return np.select([from_end == 0, validates], [TEST, VALID], TRAIN).astype(np.int8)
