"""Decaying counts of events by key, exact at any time."""

import math
from dataclasses import dataclass

import numpy as np

from deeptimestream.arrays import Array, Keep, bisect, changes, frozen, in_memory
from deeptimestream.counters.modes import MODES, RATE, decay, wave
from deeptimestream.kernels.simd import Lanes, inline, kernel, load, splat, store

STRIDE = 16  # events between checkpoints: a read adds up fewer than this many
NEVER = np.iinfo(np.int64).max
NO_SUBKEY = frozen(np.empty(0), np.int32)


@dataclass(frozen=True)
class Reading:
    """Counts for some queries. Counters add into it, so they merge in any order."""

    sums: Array  # [queries, modes]
    first: Array  # [queries], the time of the oldest event counted
    last: Array

    @classmethod
    def empty(cls, size: int) -> "Reading":
        sums = np.zeros((size, MODES), dtype=np.float32)
        return cls(sums, np.full(size, NEVER), np.full(size, -NEVER))


class Groups:
    """Where each key's rows lie in a column that is sorted by key."""

    def __init__(self, key: Array) -> None:
        if len(key) and key[-1] < 4 * len(key):  # a slot for every key spares the search
            keys = np.arange(key[-1] + 1, dtype=key.dtype)
        else:
            keys = key[changes(key)]
        self.keys = frozen(keys, np.int32)
        self.offsets = frozen(np.append(np.searchsorted(key, keys), len(key)), np.int64)


@inline
def find_group(keys: Array, offsets: Array, key: int) -> tuple[int, int]:
    slot = key if 0 <= key < len(keys) and keys[key] == key else bisect(keys, key, 0, len(keys))
    if slot < len(keys) and keys[slot] == key:
        return offsets[slot], offsets[slot + 1]
    return 0, 0


class Counter:
    """Events sorted by key, subkey and time, with the state saved at every 16th."""

    def __init__(
        self, groups: Groups, time: Array, subkey: Array = NO_SUBKEY, keep: Keep = in_memory
    ) -> None:
        self.groups = groups
        self.time = frozen(keep(time), np.int64)
        self.subkey = frozen(keep(subkey), np.int32)
        checkpoints = np.zeros((len(time) // STRIDE, MODES), dtype=np.float32)
        _fill_checkpoints(groups.offsets, self.subkey, self.time, checkpoints)
        self.checkpoints = frozen(keep(checkpoints), np.float32)

    def read(self, key: Array, subkey: Array, before: Array, now: Array, into: Reading) -> None:
        """Add the events strictly before `before`, as they have decayed by `now`."""
        index = self.groups.keys, self.groups.offsets, self.subkey, self.time, self.checkpoints
        queries = frozen(key, np.int32), frozen(subkey, np.int32)
        times = frozen(before, np.int64), frozen(now, np.int64)
        _read(*index, *queries, *times, into.sums, into.first, into.last)


@inline
def _state(time: Array, checkpoints: Array, low: int, high: int, now: int) -> Lanes:
    """Events `low` to `high`, newest first, until a checkpoint can stand for the rest."""
    state = splat(0)
    for event in range(high - 1, low - 1, -1):
        age = now - time[event]
        if event % STRIDE == STRIDE - 1 and age >= 0:
            return state + decay(age) * load(checkpoints, event // STRIDE, 0)
        state += decay(age) * wave(time[event])
    return state


@kernel
def _fill_checkpoints(offsets: Array, subkey: Array, time: Array, checkpoints: Array) -> None:
    carry = np.zeros(MODES)  # float64, or a busy key's slow modes would drift
    for group in range(len(offsets) - 1):
        low = offsets[group]
        for event in range(low, offsets[group + 1]):
            if len(subkey) and subkey[event] != subkey[low]:
                low = event
            if event % STRIDE != STRIDE - 1:
                continue
            row, now = event // STRIDE, time[event]
            block = _state(time, checkpoints, max(low, event + 1 - STRIDE), event, now)
            store(checkpoints, row, 0, block + wave(now))
            for mode in range(MODES):
                if event - STRIDE < low:
                    carry[mode] = 0
                else:
                    carry[mode] *= math.exp((time[event - STRIDE] - now) * RATE[mode])
                carry[mode] += checkpoints[row, mode]
                checkpoints[row, mode] = carry[mode]


@kernel
def _read(
    keys: Array,
    offsets: Array,
    subkeys: Array,
    time: Array,
    checkpoints: Array,
    key: Array,
    subkey: Array,
    before: Array,
    now: Array,
    sums: Array,
    first: Array,
    last: Array,
) -> None:
    for query in range(len(key)):
        low, high = find_group(keys, offsets, key[query])
        if len(subkeys):
            low = bisect(subkeys, subkey[query], low, high)
            if low == high or subkeys[low] != subkey[query] or subkey[query] < 0:
                continue
            high = bisect(subkeys, subkey[query] + 1, low, high)
        high = bisect(time, before[query], low, high)
        if high > low:
            state = _state(time, checkpoints, low, high, now[query])
            store(sums, query, 0, load(sums, query, 0) + state)
            first[query] = min(first[query], time[low])
            last[query] = max(last[query], time[high - 1])
