"""When a log begins and ends, leaving aside strays: the few events that a wrong clock dated."""

from typing import NamedTuple

import numpy as np

from deeptimestream.storage.arrays import Array
from deeptimestream.storage.columns import ColumnStore, in_memory
from deeptimestream.units import DAY, HOUR

SPLIT_SHARES = (0.8, 0.9)  # of the events come before validation, and before test
TAIL = 25_000  # the newest events, from which the end is found
# At each end, one event in 100 may be a stray: within these bounds, and never over a quarter.
_EVENTS_PER_STRAY, _FEW_STRAYS, _MAX_STRAYS = 100, 16, 5_000
_EVENTS_PER_DENSE_STRAY = 1_000  # more late events than one in these must be sparse to be strays
# A lull is the time that a run of events takes.
_MIN_RUN = 8  # events
_MIN_RECENT_LULLS = 200  # from which the usual one is found
_USUAL_LULL_QUANTILE = 0.98
_SHORTEST_LULL = 36 * HOUR  # that can separate strays from the other events
_LULL_RATIO = 3  # of such a lull to the usual one
_BLOCK = 1 << 20


class Period(NamedTuple):
    """Events before `floor` or after `end` are strays."""

    floor: int  # as long before the start as the log lasts
    start: int
    end: int

    @classmethod
    def of(cls, time: Array) -> "Period":
        if not len(time):
            return cls(0, 0, 0)
        end, oldest = feed_end(newest(time), len(time)), _lowest(time, 1)
        surely_begun = int(oldest[_most_strays(len(time))])
        floor = surely_begun - max(end - surely_begun, DAY)
        return cls(floor, int(oldest[oldest >= floor][0]), end)

    def is_stray(self, time: Array) -> Array:
        return (time < self.floor) | (time > self.end)


def newest(time: Array) -> Array:
    """The `TAIL` latest times, in order."""
    return -_lowest(time[::-1], -1)[::-1]


def feed_end(tail: Array, events: int) -> int:
    """The time of the last event that is no stray, given a log's `newest` times and its size.

    Strays come after a lull far longer than the feed's usual ones, and are few or sparse.
    """
    most = _most_strays(events)
    if not most:
        return int(tail[-1])
    step = max(most // 4, _MIN_RUN)
    lull = tail - tail[np.maximum(np.arange(len(tail)) - step, 0)]  # the time for `step` events
    settled = len(tail) - most
    recent = lull[:settled][-max(events // 4, _MIN_RECENT_LULLS) :]
    typical, usual = np.quantile(recent, [0.5, _USUAL_LULL_QUANTILE])
    far = np.flatnonzero(lull[settled:] > max(_LULL_RATIO * usual, _SHORTEST_LULL))
    if not len(far):
        return int(tail[-1])
    first = settled + far[0]
    later = lull[first + step :]
    if len(tail) - first > max(_FEW_STRAYS, events // _EVENTS_PER_DENSE_STRAY) and len(later):
        pace = np.median(later)
        if pace <= usual and (pace or not typical):  # as busy as before: the feed has resumed
            return feed_end(tail[first:], len(tail) - first)
    while first > settled and lull[first - 1] > _LULL_RATIO * usual:  # a trail of late events
        first -= 1
    return int(tail[first - 1])


def _most_strays(events: int) -> int:
    return min(max(events // _EVENTS_PER_STRAY, _FEW_STRAYS), _MAX_STRAYS, events // 4)


def _lowest(time: Array, sign: int) -> Array:
    """The `TAIL` lowest of `sign * time`, in order. Quickest if they come first."""
    found = np.empty(0, dtype=np.int64)
    for low in range(0, len(time), _BLOCK):
        block = sign * time[low : low + _BLOCK]
        found = np.append(found, block[block < found[-1]] if len(found) == TAIL else block)
        found = np.sort(np.partition(found, TAIL)[:TAIL] if len(found) > TAIL else found)
    return found


def time_cuts(
    time: Array, store: ColumnStore = in_memory, shares: tuple[float, float] = SPLIT_SHARES
) -> tuple[int, int]:
    """When validation and test begin under a split by time. Ties stay together."""
    places, times = [int(len(time) * share) for share in shares], store.copy(time)
    times.partition(places)
    valid, test = times[places]
    return int(valid), int(test)
