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
    LANES,
    WIDE,
    Lanes,
    accumulate,
    exp,
    inline,
    kernel,
    load,
    load_wide,
    log,
    lowest_bit,
    prefetch,
    store,
)
from deeptimestream.storage.arrays import Array, frozen
from deeptimestream.storage.lazy import lazy
from deeptimestream.units import DAY

_NONE = -1  # the end of a list of candidates
_SLOTS_AN_ITEM, _FEWEST_SLOTS = 16, 4096  # sparse, so that few items are taken for a candidate
_MOST_REACH = 15  # a visit's neighbours are bits of a word
_AHEAD = 12  # visits
_AT, _SOURCE, _BITS = range(3)  # the rows of a table of visits
_Lists = tuple[
    Array, Array, Array
]  # the candidates, the last in each slot, and the one before each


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
        if self.reach > _MOST_REACH:
            raise InputError(f"Pairs reach at most {_MOST_REACH} places.")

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

    @lazy
    def steps(self) -> tuple[int, ...]:
        """From a visit to each place in reach. A loop over a tuple is unrolled."""
        return tuple(range(-self.reach, self.reach + 1))

    def write_features(self, sums: Array, out: Array) -> None:
        """Into the last columns."""
        _write_logs(sums, float(self.scale), out)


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
        now, item = frozen(now, np.int64), frozen(item, np.int32)
        _add_pairs(self, spec.weights, spec.steps, now, frozen(query, np.int64), item, sums)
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


@kernel
def _write_logs(sums: Array, scale: float, out: Array) -> None:
    left = out.shape[1] - sums.shape[1]
    for row in range(len(sums)):
        for column in range(0, sums.shape[1], LANES):
            store(out, row, left + column, log(1 + load(sums, row, column) * scale))


@inline
def _slot(table: Array, item: int) -> int:
    return np.uint64(item & (len(table) - 1))  # type: ignore[return-value]


@inline
def _flagged(item: Array, at: int, steps: tuple[int, ...], flags: Array) -> int:
    """A bit for each neighbour of `at` whose slot is flagged. At a column's ends, for all."""
    reach, bits = len(steps) // 2, 0
    if reach <= at < len(item) - reach:
        for place in range(len(steps)):
            bits += int(flags[_slot(flags, item[np.uint64(at - reach + place)])]) << place
    else:
        for place in range(len(steps)):
            bits += int(0 <= at - reach + place < len(item)) << place
    return bits & ~(1 << reach)


@inline
def _sift(
    near: Neighbourhoods, query: int, steps: tuple[int, ...], flags: Array, found: Array
) -> int:
    """Fill `found` with the query's visits that may have a candidate in reach, and count them.

    Most have none. No branch here depends on which, so the cache misses overlap.
    """
    visits, count, items = 0, 0, near.item[:, None]
    for source in range(near.first_source[query], near.first_source[query + 1]):
        for each in range(near.low[source], near.high[source]):
            found[_AT, np.uint64(visits)] = near.visit[np.uint64(each)]
            found[_SOURCE, np.uint64(visits)] = source
            visits += 1
    for each in range(visits):
        soon = found[_AT, np.uint64(min(each + _AHEAD, visits - 1))]
        prefetch(items, soon + steps[0], 0)
        prefetch(items, soon + steps[-1], 0)
        at, source, kept = found[_AT, each], found[_SOURCE, each], np.uint64(count)
        bits = _flagged(near.item, at, steps, flags)
        found[_AT, kept], found[_SOURCE, kept], found[_BITS, kept] = at, source, bits
        count += bits != 0
    return count


@inline
def _is_paired(near: Neighbourhoods, at: int, other: int, query: int) -> bool:
    is_own = near.user[np.uint64(other)] == near.user[np.uint64(at)]
    return is_own & (near.time[np.uint64(other)] < near.before[query])


@inline
def _overlap(near: Neighbourhoods, at: int, first: int, bits: int, query: int) -> int:
    """How many of a visit's flagged neighbours, from `first` on, are on another of the sources."""
    count = 0
    while bits:
        other, bits = first + lowest_bit(bits), bits & (bits - 1)
        item, is_source = near.item[np.uint64(other)], False
        for source in range(near.first_source[query], near.first_source[query + 1]):
            is_source |= near.source[np.uint64(source)] == item
        is_other = is_source & (item != near.item[np.uint64(at)])
        count += is_other & _is_paired(near, at, other, query)
    return count


@inline
def _add_to(sums: Array, column: int, value: Lanes, item: int, lists: _Lists) -> None:
    """To each candidate that is `item`."""
    candidates, heads, links = lists
    candidate = heads[_slot(heads, item)]
    while candidate != _NONE:
        if candidates[np.uint64(candidate)] == item:
            accumulate(sums, candidate, column, value)
        candidate = links[np.uint64(candidate)]


@inline
def _add_visits(
    near: Neighbourhoods,
    weights: PairWeights,
    steps: tuple[int, ...],
    query: int,
    now: int,
    found: Array,
    count: int,
    is_source: Array,
    lists: _Lists,
    sums: Array,
) -> None:
    users, times = near.user[:, None], near.time[:, None]
    for each in range(count):
        soon = found[_AT, min(each + _AHEAD, count - 1)]
        prefetch(users, soon, 0)
        prefetch(times, soon + steps[0] // 2, 0)
        prefetch(times, soon + steps[-1] // 2, 0)
        at, source, bits = found[_AT, each], found[_SOURCE, each], found[_BITS, each]
        sources = _flagged(near.item, at, steps, is_source)
        overlap = _overlap(near, at, at + steps[0], sources, query)
        weight = load_wide(weights.by_source, source - near.first_source[query], 0)
        weight *= load_wide(weights.by_visits, near.high[source] - near.low[source], 0)
        weight *= load_wide(weights.by_overlap, overlap, 0)
        while bits:
            place, bits = lowest_bit(bits), bits & (bits - 1)
            other = at + steps[0] + place
            if _is_paired(near, at, other, query):
                age = max(now - near.time[np.uint64(max(at, other))], 0)
                pair = exp(load_wide(weights.rates, 0, 0) * age) * weight
                pair *= load_wide(weights.by_place, place, 0)
                _add_to(sums, 0, pair, near.item[np.uint64(other)], lists)


@kernel
def _add_pairs(
    near: Neighbourhoods,
    weights: PairWeights,
    steps: tuple[int, ...],
    now: Array,
    query_of: Array,
    candidates: Array,
    sums: Array,
) -> None:
    first, slots = np.zeros(len(now) + 1, dtype=np.int64), _FEWEST_SLOTS
    for query in query_of:
        first[query + 1] += 1
    for query in range(len(now)):
        while slots < _SLOTS_AN_ITEM * first[query + 1]:
            slots *= 2
        first[query + 1] += first[query]
    heads, links = np.full(slots, _NONE, dtype=np.int32), np.empty(len(candidates), dtype=np.int32)
    is_candidate, is_source = np.zeros(slots, np.uint8), np.zeros(_FEWEST_SLOTS, np.uint8)
    found = np.empty((3, len(weights.by_source) * len(weights.by_visits)), dtype=np.int64)
    lists = candidates, heads, links
    for query in range(len(now)):
        newest, end = near.first_source[query], near.first_source[query + 1]
        for candidate in range(first[query], first[query + 1]):
            if candidates[candidate] >= 0:
                slot = _slot(heads, candidates[candidate])
                links[candidate], heads[slot], is_candidate[slot] = heads[slot], candidate, 1
        for source in range(newest, end):
            is_source[_slot(is_source, near.source[source])] = 1
            repeat = load_wide(weights.repeats, source - newest, 0)
            _add_to(sums, weights.rates.shape[1], repeat, near.source[source], lists)
        count = _sift(near, query, steps, is_candidate, found)
        _add_visits(near, weights, steps, query, now[query], found, count, is_source, lists, sums)
        for candidate in range(first[query], first[query + 1]):
            slot = _slot(heads, candidates[candidate])
            heads[slot], is_candidate[slot] = _NONE, 0
        for source in range(newest, end):
            is_source[_slot(is_source, near.source[source])] = 0
