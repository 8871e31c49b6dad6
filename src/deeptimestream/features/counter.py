"""Decaying counts of events by key, exact at any time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from deeptimestream.ops.cpu.modes import decay, wave
from deeptimestream.ops.cpu.search import bisect, bisect_each
from deeptimestream.ops.cpu.simd import (
    WIDE,
    Lanes,
    accumulate,
    inline,
    kernel,
    load_wide,
    prefetch,
    splat_wide,
    store,
)
from deeptimestream.ops.modes import DEFAULT_MODES, Modes
from deeptimestream.storage.arrays import Array, changes, frozen
from deeptimestream.storage.columns import ColumnStore, in_memory

STATE_WIDTH = WIDE  # of a counter's sums: a mode in each lane, and then zeros
STRIDE = 16  # events between checkpoints: a read adds up fewer than this many
NEVER = np.iinfo(np.int64).max
_AHEAD = 4  # queries
_NO_SUBKEY = frozen(np.empty(0), np.int32)
_NO_WEIGHT = frozen(np.empty(0), np.float32)
EVENTS_A_STRAY = 4  # that a key needs, for each one that its age disregards


class Reading(NamedTuple):
    """Counts for some queries. Counters add into it, so they merge in any order."""

    sums: Array  # [queries, STATE_WIDTH]
    events: Array  # [queries]
    oldest: Array  # [queries, 1 + strays], the times of the first events, in order
    last: Array  # [queries]

    @classmethod
    def empty(cls, size: int, strays: int = 0) -> "Reading":
        return cls(*_empty(size, strays))

    @property
    def first(self) -> Array:
        """The time from which age is counted, or `NEVER`. A few mis-dated events hardly move it."""
        return first_times(self.oldest, self.events)


@kernel
def _empty(size: int, strays: int) -> tuple[Array, Array, Array, Array]:
    sums, events = np.zeros((size, STATE_WIDTH), np.float32), np.zeros(size, np.int64)
    return sums, events, np.full((size, 1 + strays), NEVER), np.full(size, -NEVER)


@kernel
def first_times(oldest: Array, events: Array) -> Array:
    first = np.empty_like(events)
    for query, count in enumerate(events):
        first[query] = oldest[query, min(max(count - 1, 0) // EVENTS_A_STRAY, oldest.shape[1] - 1)]
    return first


class Groups:
    """Where each key's rows lie in a column that is sorted by key. An unknown key has none."""

    def __init__(self, keys: Array, offsets: Array) -> None:
        self.keys, self.offsets = frozen(keys, np.int32), frozen(offsets, np.int64)

    @classmethod
    def of(cls, key: Array) -> "Groups":
        if len(key) and key[-1] < 4 * len(key):  # a slot for every key spares the search
            keys = np.arange(key[-1] + 1, dtype=key.dtype)
        else:
            keys = key[changes(key) & (key >= 0)]
        return cls(keys, np.append(np.searchsorted(key, keys), len(key)))

    def find(self, key: Array) -> tuple[Array, Array]:
        """Where each key's rows start and end."""
        return _find_groups(self.keys, self.offsets, frozen(key, np.int32))

    def newest(self, key: Array, time: Array, before: Array, most: int) -> tuple[Array, Array]:
        """The slice of each key's `most` last rows whose `time` is strictly before `before`."""
        wanted = frozen(key, np.int32), frozen(before, np.int64)
        return _newest(self.keys, self.offsets, frozen(time, np.int64), *wanted, most)


@kernel
def _newest(
    keys: Array, offsets: Array, time: Array, wanted: Array, before: Array, most: int
) -> tuple[Array, Array]:
    low, high = _find_groups(keys, offsets, wanted)
    high = bisect_each(time, before, low, high)
    for query, end in enumerate(high):
        low[query] = max(low[query], end - most)
    return low, high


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
    """Events sorted by key, any subkey, and time, with the state saved at every 16th."""

    def __init__(
        self,
        groups: Groups,
        time: Array,
        subkey: Array | None = None,
        modes: Modes = DEFAULT_MODES,
        columns: ColumnStore = in_memory,
        weight: Array | None = None,
    ) -> None:
        self.groups, self.time, self._modes = groups, frozen(time, np.int64), modes
        self.subkey = _NO_SUBKEY if subkey is None else frozen(subkey, np.int32)
        self.weight = _NO_WEIGHT if weight is None else frozen(weight, np.float32)

        def fill() -> list[Array]:
            checkpoints = columns.zeros(len(time) // STRIDE, np.float32, modes.count)
            events = groups.offsets, self.subkey, self.time, self.weight
            _fill_checkpoints(*events, modes.table, modes.rates, checkpoints)
            return [checkpoints]

        self.checkpoints = frozen(columns.indexed("checkpoints", fill)[0], np.float32)

    def read(
        self, keys: Sequence[Array], before: Array, now: Array, into: Reading, floor: int = -NEVER
    ) -> None:
        """Add the events strictly before `before`, as they have decayed by `now`.

        `keys` has the key and any subkey of each query. Events before `floor` have no age.
        """
        key = frozen(keys[0], np.int32)
        subkey = frozen(keys[1], np.int32) if len(self.subkey) else key
        wanted = key, subkey, frozen(before, np.int64), frozen(now, np.int64), floor
        events = self.groups.keys, self.groups.offsets, self.subkey, self.time, self.weight
        _read(*events, self._modes.table, self.checkpoints, *wanted, *into)

    def distinct_keys(self) -> list[Array]:
        """Each known key, or key and subkey, that has events, in order."""
        groups = self.groups
        keys = [np.repeat(groups.keys, np.diff(groups.offsets))]
        keys += [self.subkey[groups.offsets[0] :]] if len(self.subkey) else []
        return [each[changes(*keys) & (keys[-1] >= 0)] for each in keys]


@inline
def _jump(time: Array, weight: Array, table: Array, event: int) -> Lanes:
    return wave(table, time[event]) * (weight[event] if len(weight) else np.float32(1))


@inline
def _state(
    time: Array, weight: Array, table: Array, checkpoints: Array, low: int, high: int, now: int
) -> Lanes:
    """Events `low` to `high`, newest first, until a checkpoint can stand for the rest."""
    state = splat_wide(0)
    for event in range(high - 1, low - 1, -1):
        age = now - time[event]
        if event % STRIDE == STRIDE - 1 and age >= 0:
            return state + decay(table, age) * load_wide(checkpoints, event // STRIDE, 0)
        state += decay(table, age) * _jump(time, weight, table, event)
    return state


@kernel
def _fill_checkpoints(
    offsets: Array,
    subkey: Array,
    time: Array,
    weight: Array,
    table: Array,
    rates: Array,
    checkpoints: Array,
) -> None:
    carry = np.zeros(len(rates))  # float64, or a busy key's slow modes would drift
    for group in range(len(offsets) - 1):
        low = offsets[group]
        for event in range(low, offsets[group + 1]):
            if len(subkey) and subkey[event] != subkey[low]:
                low = event
            if event % STRIDE != STRIDE - 1:
                continue
            row, now = event // STRIDE, time[event]
            block = _state(
                time, weight, table, checkpoints, max(low, event + 1 - STRIDE), event, now
            )
            store(checkpoints, row, 0, block + _jump(time, weight, table, event))
            for mode, rate in enumerate(rates):
                if event - STRIDE < low:
                    carry[mode] = 0
                else:
                    carry[mode] *= math.exp((time[event - STRIDE] - now) * rate)
                carry[mode] += checkpoints[row, mode]
                checkpoints[row, mode] = carry[mode]


@kernel
def _read(
    keys: Array,
    offsets: Array,
    subkeys: Array,
    time: Array,
    weight: Array,
    table: Array,
    checkpoints: Array,
    key: Array,
    subkey: Array,
    before: Array,
    now: Array,
    floor: int,
    sums: Array,
    events: Array,
    oldest: Array,
    last: Array,
) -> None:
    low, high = _find_groups(keys, offsets, key)
    if len(subkeys):
        _narrow(subkeys, subkey, low, high)
    high = bisect_each(time, before, low, high)
    _note_ends(time, low, high, floor, events, oldest, last)
    _add(time, weight, table, checkpoints, low, high, now, sums)


@kernel
def _narrow(subkeys: Array, wanted: Array, low: Array, high: Array) -> None:
    """To the rows with the wanted subkey. A negative one stands for unknown, and matches none."""
    for query, subkey in enumerate(wanted):
        end = high[query]
        low[query] = high[query] = start = bisect(subkeys, subkey, low[query], end)
        if start < end and subkeys[start] == subkey and subkey >= 0:
            high[query] = bisect(subkeys, subkey + 1, start, end)


@kernel
def _note_ends(
    time: Array, low: Array, high: Array, floor: int, events: Array, oldest: Array, last: Array
) -> None:
    """A pass of its own, so that its cache misses overlap."""
    for query in range(len(low)):
        start, end = low[query], high[query]
        if start < end and time[start] < floor:
            start = bisect(time, floor, start, end)
        if start < end:
            events[query] += end - start
            last[query] = max(last[query], time[end - 1])
        for event in range(start, min(end, start + oldest.shape[1])):
            later = time[event]
            for place in range(oldest.shape[1]):  # an insertion, in order
                known = oldest[query, place]
                oldest[query, place], later = min(known, later), max(known, later)


@kernel
def _add(
    time: Array,
    weight: Array,
    table: Array,
    checkpoints: Array,
    low: Array,
    high: Array,
    now: Array,
    sums: Array,
) -> None:
    for query in range(len(low)):
        prefetch(checkpoints, high[min(query + _AHEAD, len(low) - 1)] // STRIDE - 1, 0)
        if high[query] > low[query]:
            state = _state(time, weight, table, checkpoints, low[query], high[query], now[query])
            accumulate(sums, query, 0, state)
