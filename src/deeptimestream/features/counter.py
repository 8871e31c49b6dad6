"""Decaying counts of events by key, exact at any time."""

import math
from dataclasses import dataclass

import numpy as np

from deeptimestream.ops.cpu.modes import decay, wave
from deeptimestream.ops.cpu.search import bisect, bisect_each
from deeptimestream.ops.cpu.simd import (
    Lanes,
    accumulate,
    inline,
    kernel,
    load,
    prefetch,
    splat,
    store,
)
from deeptimestream.ops.modes import DEFAULT_MODES
from deeptimestream.storage.arrays import Array, changes, frozen
from deeptimestream.storage.columns import ColumnStore, in_memory

MODES, RATE, TABLE = DEFAULT_MODES.count, DEFAULT_MODES.rates, DEFAULT_MODES.table
STRIDE = 16  # events between checkpoints: a read adds up fewer than this many
_AHEAD = 4  # queries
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

    def __init__(self, keys: Array, offsets: Array) -> None:
        self.keys, self.offsets = frozen(keys, np.int32), frozen(offsets, np.int64)

    @classmethod
    def of(cls, key: Array) -> "Groups":
        if len(key) and key[-1] < 4 * len(key):  # a slot for every key spares the search
            keys = np.arange(key[-1] + 1, dtype=key.dtype)
        else:
            keys = key[changes(key)]
        return cls(keys, np.append(np.searchsorted(key, keys), len(key)))

    def find(self, key: Array) -> tuple[Array, Array]:
        """Where each key's rows start and end."""
        return _find_groups(self.keys, self.offsets, frozen(key, np.int32))


@kernel
def _find_groups(keys: Array, offsets: Array, wanted: Array) -> tuple[Array, Array]:
    low, high = np.zeros(len(wanted), dtype=np.int64), np.zeros(len(wanted), dtype=np.int64)
    is_dense = len(keys) == 0 or keys[-1] == len(keys) - 1
    for query, key in enumerate(wanted):
        slot = key if is_dense else bisect(keys, key, 0, len(keys))
        if 0 <= slot < len(keys) and (is_dense or keys[slot] == key):
            low[query], high[query] = offsets[slot], offsets[slot + 1]
    return low, high


class Counter:
    """Events sorted by key, subkey and time, with the state saved at every 16th."""

    def __init__(
        self, groups: Groups, time: Array, subkey: Array = NO_SUBKEY, store: ColumnStore = in_memory
    ) -> None:
        self.groups = groups
        self.time, self.subkey = frozen(time, np.int64), frozen(subkey, np.int32)

        def fill() -> list[Array]:
            checkpoints = store.zeros(len(time) // STRIDE, np.float32, MODES)
            _fill_checkpoints(groups.offsets, self.subkey, self.time, checkpoints)
            return [checkpoints]

        self.checkpoints = frozen(store.indexed("checkpoints", fill)[0], np.float32)

    def read(self, key: Array, subkey: Array, before: Array, now: Array, into: Reading) -> None:
        """Add the events strictly before `before`, as they have decayed by `now`."""
        low, high = self.groups.find(key)
        if len(self.subkey):
            _narrow(self.subkey, frozen(subkey, np.int32), low, high)
        high = bisect_each(self.time, frozen(before, np.int64), low, high)
        now = frozen(now, np.int64)
        _add(self.time, self.checkpoints, low, high, now, into.sums, into.first, into.last)


@inline
def _state(time: Array, checkpoints: Array, low: int, high: int, now: int) -> Lanes:
    """Events `low` to `high`, newest first, until a checkpoint can stand for the rest."""
    state = splat(0)
    for event in range(high - 1, low - 1, -1):
        age = now - time[event]
        if event % STRIDE == STRIDE - 1 and age >= 0:
            return state + decay(TABLE, age) * load(checkpoints, event // STRIDE, 0)
        state += decay(TABLE, age) * wave(TABLE, time[event])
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
            store(checkpoints, row, 0, block + wave(TABLE, now))
            for mode in range(MODES):
                if event - STRIDE < low:
                    carry[mode] = 0
                else:
                    carry[mode] *= math.exp((time[event - STRIDE] - now) * RATE[mode])
                carry[mode] += checkpoints[row, mode]
                checkpoints[row, mode] = carry[mode]


@kernel
def _narrow(subkeys: Array, wanted: Array, low: Array, high: Array) -> None:
    """To the rows with the wanted subkey. A negative one stands for unknown, and matches none."""
    for query, subkey in enumerate(wanted):
        end = high[query]
        low[query] = high[query] = start = bisect(subkeys, subkey, low[query], end)
        if start < end and subkeys[start] == subkey and subkey >= 0:
            high[query] = bisect(subkeys, subkey + 1, start, end)


@kernel
def _add(
    time: Array,
    checkpoints: Array,
    low: Array,
    high: Array,
    now: Array,
    sums: Array,
    first: Array,
    last: Array,
) -> None:
    for query in range(len(low)):  # apart from the sums, so that the cache misses overlap
        if high[query] > low[query]:
            first[query] = min(first[query], time[low[query]])
            last[query] = max(last[query], time[high[query] - 1])
    for query in range(len(low)):
        prefetch(checkpoints, high[min(query + _AHEAD, len(low) - 1)] // STRIDE - 1, 0)
        if high[query] > low[query]:
            accumulate(
                sums, query, 0, _state(time, checkpoints, low[query], high[query], now[query])
            )
