"""Negatives from among the items that compete for the top of a user's list.

A uniform negative is hardly ever one of those, so a model that meets no others never learns their
order. Each logit is corrected by how often its item was expected to be drawn, so that scores mean
what they would against one uniform negative.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from deeptimestream.features.counter import Groups
from deeptimestream.features.pairs import Neighbourhoods
from deeptimestream.features.store import FeatureStore
from deeptimestream.ops.cpu.search import bisect_each, search_sorted
from deeptimestream.ops.cpu.simd import kernel
from deeptimestream.sampling.candidates import Candidates, Samples
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.storage.arrays import Array, frozen, stable_order

OWN_EVENTS = 256  # the user's last, that their own items are drawn from
TREND = 0.02  # of the clicks: the newest, that trending items are drawn from
CLICKS_KEPT = 1 << 21  # for that: a large log is not read at random
NOTHING = -1


class Shares(NamedTuple):
    """Of the draws. The rest are uniform, as are those from a source that has no item at all."""

    trending: float
    own: float
    paired: float  # near the user's recent items, in anyone's timeline


SHARES = Shares(trending=0.3, own=0.15, paired=0.4)


class HardNegatives:
    def __init__(
        self,
        dataset: Dataset,
        store: FeatureStore,
        events: Array,
        draws: int,
        shares: Shares = SHARES,
    ) -> None:
        """Of a click's `draws`, one's worth is always uniform. Trends are those among `events`."""
        self.draws, self.shares = draws, np.multiply(shares, 1 - 1 / draws)
        self.store, self.clicks = store, dataset.segment.clicks
        events = events[:: max(len(events) // CLICKS_KEPT, 1)]
        events = events[np.argsort(dataset.time[events], kind="stable")]
        self.trend_item, self.trend_time = dataset.item[events], dataset.time[events]
        self.trend_places = frozen(stable_order(self.trend_item), np.int64)  # item by item
        self.trend_groups = Groups.of(self.trend_item[self.trend_places])
        self.first_seen = np.sort(dataset.first_seen)

    def for_rows(self, rows: Candidates, logged_time: Array) -> "Proposal":
        """`logged_time` is each row's own, which training may have moved."""
        store, (queries, query) = self.store, rows.queries()
        time = np.empty_like(queries.time)
        time[query] = logged_time
        trend_end = search_sorted(self.trend_time, time)
        trend_start = np.maximum(trend_end - int(np.ceil(TREND * len(self.trend_time))), 0)
        before = store.visible_before(True, queries.time, queries.as_of)
        low, high = own = self.clicks.windows(
            store.entities.user_of(queries.user), before, OWN_EVENTS
        )
        near = None
        if pairs := store.spec.pairs:
            near = store.neighbourhoods(queries, store.histories(queries), pairs)
        has_items = np.column_stack([trend_end > 0, high > low, (high > low) & (near is not None)])
        catalogue = search_sorted(self.first_seen, time)
        return Proposal(
            self, query, has_items * self.shares, catalogue, (trend_start, trend_end), own, near
        )


@dataclass(frozen=True)
class Proposal:
    """A mixture of sources of items, for each query of some rows."""

    source: HardNegatives
    query: Array  # of each row
    shares: Array  # [queries, sources]
    catalogue: Array  # [queries], its size
    trend: tuple[Array, Array]
    own: tuple[Array, Array]
    near: Neighbourhoods | None

    def applied(self, samples: Samples, random: np.random.Generator) -> tuple[Samples, Array]:
        """`samples` with their uniform negatives drawn anew, and which of their rows are left."""
        item, drawn = samples.rows.item.copy(), np.flatnonzero(samples.label == 0)
        item[drawn] = self.draw(drawn, item[drawn], random)
        kept = np.flatnonzero(item != NOTHING)
        return samples._replace(rows=samples.rows._replace(item=item)).take(kept), kept

    def draw(self, rows: Array, uniform: Array, random: np.random.Generator) -> Array:
        """An item for each of these rows, or `NOTHING`. `uniform` has a uniform draw for each."""
        source, query, item = self.source, self.query[rows], uniform.copy()
        which = (random.random((len(rows), 1)) >= self.shares.cumsum(axis=1)[query]).sum(axis=1)
        slices = (source.trend_item, *self.trend), (source.clicks.item, *self.own)
        for number, (items, low, high) in enumerate(slices):
            chosen = query[which == number]
            item[which == number] = items[random.integers(low[chosen], high[chosen])]
        if self.near is not None and (pairs := source.store.spec.pairs):
            item[which == len(slices)] = self.near.draw(pairs, query[which == len(slices)], random)
        return item

    def offsets(self, rows: Array, item: Array, pair_sums: Array | None) -> Array:
        """[rows, 1], to add to the logits of these items in these rows."""
        source, query = self.source, self.query[rows]
        shares, (start, end) = self.shares[query], (each[query] for each in self.trend)
        low, high = source.trend_groups.find(item)
        last = bisect_each(source.trend_places, frozen(end, np.int64), low, high)
        first = bisect_each(source.trend_places, frozen(start, np.int64), low, last)
        chance = shares[:, 0] * (last - first) / np.maximum(end - start, 1)
        low, high = (each[query] for each in self.own)
        own = _count(source.clicks.item, low, high, frozen(item, np.int32))
        chance += shares[:, 1] * own / np.maximum(high - low, 1)
        if self.near is not None and pair_sums is not None and (pairs := source.store.spec.pairs):
            chance += shares[:, 2] * pair_sums[:, 0] * self.near.chance_scale(pairs)[query]
        over_uniform = 1 - shares.sum(axis=1) + chance * self.catalogue[query]
        return -np.log(source.draws * over_uniform, dtype=np.float32)[:, None]


@kernel
def _count(items: Array, low: Array, high: Array, wanted: Array) -> Array:
    found = np.zeros(len(wanted), dtype=np.int32)
    for row, item in enumerate(wanted):
        for each in items[low[row] : high[row]]:
            found[row] += each == item
    return found
