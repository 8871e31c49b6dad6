"""Negatives for a log of clicks alone."""

import math

import numpy as np

from deeptimestream.features.counter import NEVER
from deeptimestream.features.timelines import Timelines
from deeptimestream.ops.cpu.search import bisect, search_sorted
from deeptimestream.ops.cpu.simd import inline, kernel
from deeptimestream.settings import Settings
from deeptimestream.storage.arrays import Array, frozen
from deeptimestream.storage.columns import ColumnStore

NONE_LEFT = -1
CONCURRENT_SHARE = 0.005
_RANDOM_TRIES = 32
_SCANNED_TRIES = 4096


class Negatives:
    """Draws, for a click, an item that the user could have clicked and did not.

    A draw depends on the seed and the click alone, not on what else is drawn with it.
    """

    def __init__(
        self,
        clicks: Timelines,
        first_seen: Array,
        part: Array,
        settings: Settings,
        store: ColumnStore,
    ) -> None:
        self._clicks, self._part, self._store = clicks, part, store
        self.first_seen = frozen(first_seen, np.int64)
        self.is_paper = settings.protocol == "paper"
        self.is_concurrent = settings.negatives == "concurrent"
        catalogue = np.argsort(first_seen, kind="stable")[: (first_seen < NEVER).sum()]
        self._catalogue = frozen(catalogue, np.int32), first_seen[catalogue], np.empty(0, np.int32)
        self.concurrent_clicks = math.ceil(CONCURRENT_SHARE * len(clicks))
        self._pools: dict[int, tuple[Array, Array, Array]] = {}
        # The items to avoid: all the user's under the paper's protocol, else those of that time.
        taken = clicks.item
        if self.is_paper:
            taken = store.take(taken, store.order(clicks.user, taken))
        self.taken = frozen(taken, np.int32)

    def draw(self, events: Array, count: int, seed: int, part: int, as_of: int = NEVER) -> Array:
        """[events, count] items seen before `as_of`, or `NONE_LEFT`. No later `part` is read."""
        user, time = self._clicks.user[events], self._clicks.time[events]
        pool, pool_time, pool_user = self.pool(part)
        low, before = np.zeros(len(events), dtype=np.int64), time
        if self.is_paper:
            before = np.full(len(events), NEVER)
            taken = self._clicks.windows(user, before)
        else:
            taken = self._clicks.windows(user, time)[1], self._clicks.windows(user, time + 1)[1]
        before = np.minimum(before, as_of)
        if self.is_concurrent:
            low = search_sorted(pool_time, time)
            high = np.minimum(low + self.concurrent_clicks, len(pool))
        else:
            high = search_sorted(pool_time, before)
        drawn = np.empty((len(events), count), dtype=np.int32)
        user = self._clicks.entities.user_of(user)  # anonymous clicks are other people's
        bounds = frozen(np.stack([events, user, before, low, high, *taken], axis=1), np.int64)
        _draw(bounds, pool, frozen(pool_user, np.int32), self.first_seen, self.taken, seed, drawn)
        return drawn

    def pool(self, part: int) -> tuple[Array, Array, Array]:
        """What is drawn from, oldest first: the items, their times, and for clicks their users."""
        if not self.is_concurrent:
            return self._catalogue
        if part not in self._pools:
            clicks, store = self._clicks, self._store
            events = store.where(lambda parts: parts <= part, self._part)
            events = store.take(events, store.order(store.take(clicks.time, events)))
            item, time, user = (
                store.take(column, events) for column in (clicks.item, clicks.time, clicks.user)
            )
            self._pools[part] = frozen(item, np.int32), time, user
        return self._pools[part]


@inline
def _mix(value: int) -> int:
    """SplitMix64's finaliser, as a non-negative int64."""
    bits = np.uint64(value) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(1))  # type: ignore[return-value]


@kernel
def _draw(
    bounds: Array,
    pool: Array,
    pool_user: Array,
    first_seen: Array,
    taken: Array,
    seed: int,
    out: Array,
) -> None:
    for row in range(len(bounds)):
        event, user, before, low, high, taken_low, taken_high = bounds[row]
        size, state = high - low, _mix(_mix(seed) + event)
        for column in range(out.shape[1]):
            out[row, column] = NONE_LEFT
            for attempt in range(_RANDOM_TRIES + min(size, _SCANNED_TRIES) if size else 0):
                # Where nearly everything is ruled out, walk through the pool instead.
                state = _mix(state) if attempt < _RANDOM_TRIES else state + 1
                choice = low + state % size
                item = pool[choice]
                place = bisect(taken, item, taken_low, taken_high)
                if place < taken_high and taken[place] == item:
                    continue
                if len(pool_user) == 0 or (pool_user[choice] != user and first_seen[item] < before):
                    out[row, column] = item
                    break
