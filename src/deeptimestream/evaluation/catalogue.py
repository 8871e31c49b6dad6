"""Where clicked items rank in the whole catalogue of their moment, without scoring all of it.

A click first meets a shortlist of its likeliest rivals, and then the other items in a fixed random
order. Once ten have beaten it, the rest cannot change NDCG@10 or Recall@10, so those are exact.
For MRR, a rank below the tenth is estimated from the items met so far.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from deeptimestream.evaluation.metrics import TOP, rank_metrics
from deeptimestream.evaluation.record import CATALOGUE_FIGURES, SHORTLIST_NDCG, Metrics
from deeptimestream.features.counter import NEVER
from deeptimestream.features.store import FeatureStore
from deeptimestream.nn.network import feature_spec
from deeptimestream.sampling.candidates import Candidates, Samples
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.sampling.hard_negatives import CLICKS_KEPT, NOTHING, HardNegatives, Shares
from deeptimestream.settings import Settings
from deeptimestream.storage.arrays import Array, ranges

Score = Callable[[Candidates], Array]  # one for each row

MOST_CLICKS, FEWEST_CLICKS = 2_000, 100
# Bounds on clicks × items, to keep the cost below training's. A large log needs few epochs.
_ROWS_AN_EVENT, _ROWS_AN_EVENT_IF_LARGE, _ROWS_FOR_ANY_LOG = 120, 4, 25_000_000
SHORTLIST = 100
_DRAWS, _SHARES = 1024, Shares(trending=0.3, own=0.1, paired=0.6)  # the commonest are the shortlist
_FIRST_ITEMS = 64  # of the others; each round then doubles their number
_ROWS = 1 << 20  # scored at a time


@dataclass(frozen=True)
class CatalogueRanking:
    """A sample of clicks, which depends on the data alone."""

    clicks: Candidates
    weight: Array | None
    known_before: Array  # [clicks]; the catalogue is the items with an event before this
    first_seen: Array  # [items]
    shortlist: Array  # keys of a click and an item, in order
    is_whole: bool  # or else the catalogue is too large, and only the shortlist is ranked

    @classmethod
    def of(cls, dataset: Dataset, samples: Samples) -> "CatalogueRanking":
        """From clicks with sampled negatives."""
        random, first_seen = np.random.default_rng(0), dataset.first_seen
        events, items = len(dataset.log), int((first_seen < NEVER).sum())
        affordable = (_ROWS_FOR_ANY_LOG + _ROWS_AN_EVENT_IF_LARGE * events) // items
        size = min(max(_ROWS_AN_EVENT * events // items, FEWEST_CLICKS), affordable, MOST_CLICKS)
        size = size if (is_whole := size >= FEWEST_CLICKS) else MOST_CLICKS
        rows = np.flatnonzero(samples.label)
        rows = np.sort(random.choice(rows, min(size, len(rows)), replace=False))
        clicks, _, weight, *_ = samples.take(rows)
        before = clicks.time if clicks.as_of is None else clicks.as_of
        if dataset.settings.protocol == "paper":
            before = np.full(len(rows), NEVER)
        return cls(
            clicks, weight, before, first_seen, _shortlist(dataset, clicks, random), is_whole
        )

    def shortlist_metrics(self, score: Score) -> Metrics:
        """NDCG@10 if only the shortlist were scored: cheap enough for every epoch.

        A click that is not on it is a miss, or a model would gain by favouring all such items.
        """
        clicked = np.arange(len(self.clicks.item)) * len(self.first_seen) + self.clicks.item
        is_listed = np.isin(clicked, self.shortlist)
        listed = self.shortlist[is_listed[self.shortlist // len(self.first_seen)]]
        above, tied = self._meet(score, score(self.clicks), listed)
        metrics = rank_metrics(np.where(is_listed, above, TOP), tied, self.weight)
        return {SHORTLIST_NDCG: metrics["ndcg_at_10"]}

    def metrics(self, score: Score) -> Metrics:
        if self.is_whole:
            figures = rank_metrics(*self.ranks(score), self.weight)
        else:
            figures = dict.fromkeys(CATALOGUE_FIGURES) | self.shortlist_metrics(score)
        return figures | {"ranked_clicks": len(self.clicks.user)}

    def ranks(self, score: Score) -> tuple[Array, Array]:
        """For each click, how many other items score above it, and how many tie with it."""
        size, items, own = len(self.clicks.user), len(self.first_seen), score(self.clicks)
        listed, others = self._meet(score, own, self.shortlist), np.zeros((2, size))
        order = np.random.default_rng(0).permutation(np.flatnonzero(self.first_seen < NEVER))
        active, met, scale = np.arange(size), 0, np.ones(size)
        while len(active) and met < len(order):
            chunk = order[met : met + min(max(met, _FIRST_ITEMS), _ROWS)]
            for some in np.array_split(active, -(-len(active) * len(chunk) // _ROWS)):
                keys = (some[:, None] * items + chunk).ravel()
                others += self._meet(score, own, keys[~np.isin(keys, self.shortlist)])
            met += len(chunk)
            # Each item met stands for `step`. A rank is settled once it is no less than that.
            step, above = len(order) / met, (listed[0] + others[0])[active]
            is_settled = (above >= TOP) & (above + others[0, active] * step >= step)
            scale[active[is_settled]], active = step, active[~is_settled]
        above, tied = (listed + others * scale).round().astype(np.int64)
        return above, tied

    def _meet(self, score: Score, own: Array, keys: Array) -> Array:
        """[2, clicks]: how many of these items are above each click's `own` score, and equal it."""
        click, item = np.divmod(keys, len(self.first_seen))
        is_known = self.first_seen[item] < self.known_before[click]
        is_rival = is_known & (item != self.clicks.item[click])
        click, item = click[is_rival], item[is_rival].astype(np.int32)
        lead = score(self.clicks.take(click)._replace(item=item)) - own[click]
        return np.stack(
            [np.bincount(click[it], minlength=len(own)) for it in (lead > 0, lead == 0)]
        )


def default_store(dataset: Dataset) -> FeatureStore:
    """With the features of a default model, whichever models are being measured."""
    settings = Settings.of(feedback_delay=dataset.settings.feedback_delay)
    labelled, marks = dataset.label is not None, dataset.mark_spec
    return dataset.feature_store(
        feature_spec(settings, dataset.vocabularies, labelled, marks=marks)
    )


def _shortlist(dataset: Dataset, clicks: Candidates, random: np.random.Generator) -> Array:
    events = np.arange(0, len(dataset.time), max(len(dataset.time) // CLICKS_KEPT, 1))
    source = HardNegatives(dataset, default_store(dataset), events, _DRAWS, _SHARES)
    click = np.repeat(np.arange(len(clicks.user)), _DRAWS)
    proposal = source.for_rows(clicks, clicks.time)
    item, items = (
        proposal.draw(click, np.full(len(click), NOTHING), random),
        len(dataset.first_seen),
    )
    keys, draws = np.unique((click * items + item)[item != NOTHING], return_counts=True)
    order = np.lexsort([-draws, keys // items])
    starts = np.searchsorted(keys, np.arange(len(clicks.user) + 1) * items)
    return np.sort(keys[order[ranges(starts[:-1], np.minimum(np.diff(starts), SHORTLIST))]])
