"""Item-to-item streams: how often a candidate has stood near a user's recent items in timelines.

No table of pairs is kept. A read finds the newest visits to each of the user's recent items, and
looks at the events around them. So it is exact at any time, its cost is bounded, and an event that
arrives late needs no repair.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from deeptimestream.errors import InputError
from deeptimestream.ops.cpu.simd import (
    WIDE,
    Lanes,
    accumulate,
    exp,
    inline,
    kernel,
    load_wide,
    prefetch,
    store,
)
from deeptimestream.storage.arrays import Array, frozen
from deeptimestream.storage.lazy import lazy
from deeptimestream.units import DAY

_FREE = -1  # a slot of the candidates' hash table
_SLOTS_AN_ITEM = 8  # sparse, so that a miss is a predictable branch
_AHEAD = 8  # visits


@dataclass(frozen=True)
class PairFeature:
    """A weighted count of the times that the candidate was a neighbour of a visit to a source."""

    memory: float  # a source's weight, over that of the next newer one
    before: float = 1  # a neighbour's weight, over that of the next nearer one; with 0, none counts
    after: float = 1
    time_scale: float = np.inf  # of a pair, from its later event
    power: float = 0.5  # of a source's number of visits, by which its count is divided
    overlap: bool = False  # whether a visit counts once for each other source among its neighbours


_SOON, _LATELY, _THIS_MONTH = 1.5 * DAY, 14 * DAY, 30 * DAY
FEATURES = (
    PairFeature(0.8, power=1),  # first, as it is also the chance of `Neighbourhoods.draw`
    *(PairFeature(memory) for memory in (0, 0.5, 0.95)),
    # What comes next, and what came before.
    PairFeature(0, before=0, after=0.3),
    PairFeature(0.6, before=0, after=0.6),
    PairFeature(0.95, before=0),
    PairFeature(0.3, before=0.5, after=0),
    # What goes together now.
    *(PairFeature(m, time_scale=scale) for scale in (_SOON, _THIS_MONTH) for m in (0.5, 0.95)),
    # What people did who had more than one item in common with the user.
    *(PairFeature(memory, overlap=True) for memory in (0.5, 0.95)),
    PairFeature(0.9, time_scale=_LATELY, overlap=True),
    PairFeature(0.3, before=0, after=0.5, overlap=True),
)


@dataclass(frozen=True)
class PairSpec:
    sources: int = 20  # the user's last events
    visits: int = 128  # the newest events on each source's item, by anyone
    reach: int = 5  # places on each side of a visit
    features: tuple[PairFeature, ...] = FEATURES
    repeats: tuple[float, ...] = (0, 0.4, 0.8)  # memories, of counts of the candidate as a source
    scale: float = 8  # of a count, before its log is taken

    def __post_init__(self) -> None:
        if len(self.features) > WIDE:
            raise InputError(f"There are at most {WIDE} features of pairs.")

    @property
    def width(self) -> int:
        return len(self.features) + len(self.repeats)

    def _column(self, name: str) -> Array:
        return np.array([getattr(feature, name) for feature in self.features], dtype=float)

    @lazy
    def weights(self) -> "PairWeights":
        back, steps = np.arange(self.sources)[:, None], np.arange(self.reach)[:, None]
        before, after = (
            side**steps * (side > 0) for side in map(self._column, ("before", "after"))
        )
        tables = (
            self._column("memory") ** back,
            np.maximum(np.arange(self.visits + 1.0), 1)[:, None] ** -self._column("power"),
            np.vstack([before[::-1], 0 * before[:1], after]),
            np.where(self._column("overlap"), np.arange(2 * self.reach + 1)[:, None], 1),
            -1 / self._column("time_scale")[None],
            np.array(self.repeats) ** back,
        )
        return PairWeights(*(frozen(table, np.float32) for table in tables))

    def scaled(self, sums: Array) -> Array:
        return np.log1p(sums * np.float32(self.scale))


class PairWeights(NamedTuple):
    """The factors of a pair's weight, with a column for each feature."""

    by_source: Array  # [sources], newest first
    by_visits: Array  # [visits + 1], by how many a source has
    by_place: Array  # [2 reach + 1], with the visit itself in the middle
    by_overlap: Array  # [2 reach + 1]
    rates: Array  # [1]
    repeats: Array  # [sources], with columns of its own


class Neighbourhoods(NamedTuple):
    """The visits to some queries' sources. Each source has a slice of `visit`, oldest first."""

    user: Array  # of events in timeline order
    item: Array
    time: Array
    visit: Array  # positions among those events
    source: Array  # [sources], their items
    low: Array  # [sources]
    high: Array
    first_source: Array  # [queries + 1]; a query's sources come newest first
    before: Array  # [queries]; events from here on are hidden

    def sums(self, spec: PairSpec, now: Array, query: Array, item: Array) -> Array:
        """[candidates, width], as decayed by `now`. Candidate `i` is `item[i]` in `query[i]`."""
        sums = np.zeros((len(item), spec.width), dtype=np.float32)
        first = np.searchsorted(query, np.arange(len(self.before) + 1))
        most = max(int(np.diff(first).max(initial=0)), spec.sources)
        tables = np.empty((4, 1 << (most * _SLOTS_AN_ITEM).bit_length()), dtype=np.int32)
        now, item = frozen(now, np.int64), frozen(item, np.int32)
        _add_pairs(self, spec.weights, now, first, item, tables, sums)
        return sums

    def draw(self, spec: PairSpec, query: Array, random: np.random.Generator) -> Array:
        """For each of `query`, a random neighbour of a random visit, or -1 if that place is empty.

        An item's chance is the first of its `sums`, times `chance_scale`.
        """
        draws, total = random.random((3, len(query))), self._total(spec)[query]
        back = np.searchsorted(
            np.cumsum(spec.weights.by_source[:, 0], dtype=float), draws[0] * total
        )
        if not len(self.low) or not len(self.visit):
            return np.full(len(query), -1)
        source = np.minimum(self.first_source[query] + back, len(self.low) - 1)
        low, visits = self.low[source], (self.high - self.low)[source]
        at = self.visit.take(low + (draws[1] * visits).astype(int), mode="clip")
        step = (draws[2] * 2 * spec.reach).astype(int) - spec.reach
        other = at + step + (step >= 0)
        inside = other.clip(0, len(self.item) - 1)
        is_pair = (total > 0) & (visits > 0) & (other == inside)
        is_pair &= (self.user[inside] == self.user[at]) & (self.time[inside] < self.before[query])
        return np.where(is_pair, self.item[inside], -1)

    def chance_scale(self, spec: PairSpec) -> Array:
        return 1 / (2 * spec.reach * np.maximum(self._total(spec), 1))

    def _total(self, spec: PairSpec) -> Array:
        running = np.append(0, np.cumsum(spec.weights.by_source[:, 0], dtype=float))
        return running[np.diff(self.first_source)]


@inline
def _slot(keys: Array, item: int) -> int:
    """Where `item` is in the hash table, or else the free slot that it would take."""
    mask = len(keys) - 1
    slot = item * 0x9E3779B1 >> 12 & mask
    while keys[np.uint64(slot)] != _FREE and keys[np.uint64(slot)] != item:
        slot = (slot + 1) & mask
    return np.uint64(slot)  # type: ignore[return-value]


@inline
def _fill(keys: Array, owner: Array, items: Array, low: int, high: int) -> None:
    """A hash table of `items[low:high]`, with the last place of each."""
    keys[:] = _FREE
    for place in range(low, high):
        if items[place] >= 0:
            slot = _slot(keys, items[place])
            keys[slot], owner[slot] = items[place], place


@inline
def _overlap(near: Neighbourhoods, at: int, reach: int, before: int, sources: Array) -> int:
    """How many of a visit's neighbours are on another item that is in the table `sources`."""
    count = 0
    for other in range(max(at - reach, 0), min(at + reach + 1, len(near.item))):
        if sources[_slot(sources, near.item[other])] != _FREE:
            is_seen = near.user[other] == near.user[at] and near.time[other] < before
            count += is_seen and near.item[other] != near.item[at]
    return count


@inline
def _add_visit(
    near: Neighbourhoods,
    weights: PairWeights,
    tables: Array,
    at: int,
    weight: Lanes,
    before: int,
    now: int,
    sums: Array,
) -> None:
    reach, overlap = len(weights.by_place) // 2, -1
    keys, user, item, time = tables[0], near.user, near.item, near.time
    for other in range(max(at - reach, 0), min(at + reach + 1, len(item))):
        slot = _slot(keys, item[np.uint64(other)])
        if keys[slot] == _FREE or other == at or user[other] != user[at] or time[other] >= before:
            continue
        if overlap < 0:  # most visits have no candidate near them, and never need it
            overlap = _overlap(near, at, reach, before, tables[2])
        decayed = exp(load_wide(weights.rates, 0, 0) * max(now - time[max(at, other)], 0))
        pair = load_wide(weights.by_place, other - at + reach, 0) * load_wide(
            weights.by_overlap, overlap, 0
        )
        accumulate(sums, tables[1, slot], 0, weight * pair * decayed)


@kernel
def _add_pairs(
    near: Neighbourhoods,
    weights: PairWeights,
    now: Array,
    first: Array,  # [queries + 1], of the candidates
    candidates: Array,
    tables: Array,  # [4, slots]: the keys and places of a query's candidates, and of its sources
    sums: Array,
) -> None:
    keys, owner, rows = tables[0], tables[1], near.item.reshape(-1, 1)
    for query, before in enumerate(near.before):
        newest, end = near.first_source[query], near.first_source[query + 1]
        _fill(keys, owner, candidates, first[query], first[query + 1])
        _fill(tables[2], tables[3], near.source, newest, end)
        for source in range(newest, end):
            slot, back = _slot(keys, near.source[source]), source - newest
            if keys[slot] != _FREE:
                accumulate(
                    sums, owner[slot], weights.rates.shape[1], load_wide(weights.repeats, back, 0)
                )
            low, high = near.low[source], near.high[source]
            weight = load_wide(weights.by_source, back, 0) * load_wide(
                weights.by_visits, high - low, 0
            )
            for each in range(low, high):
                prefetch(rows, near.visit[min(each + _AHEAD, len(near.visit) - 1)], 0)
                at = np.int64(near.visit[each])
                _add_visit(near, weights, tables, at, weight, before, now[query], sums)
        for candidate in range(first[query], first[query + 1]):  # one that repeats was summed once
            if candidates[candidate] >= 0:
                summed = owner[_slot(keys, candidates[candidate])]
                for column in range(0, sums.shape[1], WIDE):
                    store(sums, candidate, column, load_wide(sums, summed, column))
