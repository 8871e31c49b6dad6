"""Which samples each step of training sees. A step is a function of the seed and its number."""

from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from deeptimestream.features.ids import UNKNOWN
from deeptimestream.features.spec import FeatureSpec
from deeptimestream.features.store import Queries
from deeptimestream.nn.batch import Batch
from deeptimestream.nn.network import needs_of
from deeptimestream.ops.devices import memory_share, to_device
from deeptimestream.sampling.batches import Features, as_batch, read_features
from deeptimestream.sampling.candidates import Candidates, Samples
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.sampling.hard_negatives import HardNegatives
from deeptimestream.settings import Settings
from deeptimestream.storage.arrays import Array, changes, ranges
from deeptimestream.storage.lazy import lazy
from deeptimestream.units import MINUTE, WEEK

RUN = 32  # samples in a row from one user: they share embedded events
STEPS_AN_EPOCH = 128  # the default batch size aims for at least this many
LEAST_BATCH = 128
NEGATIVES, MOST_NEGATIVES = 4, 15  # for each click by default, and for a rare target
RECENCY, STEADY_RECENCY = 3, 1  # by default; the second for impressions of a steady catalogue
MOST_SAMPLES = {"cpu": 8192, "cuda": 65_536}
MOST_PAIRS = {"cpu": 400_000, "cuda": 3_000_000}  # of a sample and an event, which bound memory
SAMPLE_COST = 20  # apart from its history, in pairs

# So that a large log is not read at random, an epoch goes through it a window at a time.
WINDOW = 1 << 22  # events of the log, in blocks from all over it
BLOCKS_A_WINDOW = 128  # at the least
LONGEST_BLOCK = 1 << 12  # runs

SAMPLED_NEGATIVES = 256  # for the auxiliary losses, shared by a batch
POPULAR = 1 << 21  # events that they are drawn from: a large log is not read at random for them
HISTORY_DROPOUT = 0.02  # runs shown with no past, which is how an empty history gets trained
STALE = 0.1  # runs shown with a feed that stopped some time before
SHORTEST_STALENESS = 10 * MINUTE
LONGEST_SILENCE = 64  # weeks
RARE, UNSEEN = 0.2, 0.15  # of the least clicked share of candidates, this share is shown as unseen

_RECENCY_LEVELS = 33  # quantiles of time, between which weights are interpolated
_TIMES_SAMPLED, _HISTORIES_SAMPLED = 100_000, 4096  # events, to estimate quantiles and lengths
_STATISTICS_SAMPLES = 16_384


Numbers = TypeVar("Numbers", Array, Tensor)


class Step(NamedTuple):
    batch: Batch
    label: Tensor  # [candidates, objectives]
    weight: Tensor  # [candidates, objectives or 1], in the loss
    offset: Tensor | None = None  # added to the logits
    position: Tensor | None = None  # [candidates]

    def to(self, device: torch.device) -> "Step":
        rest = (None if each is None else to_device(each, device) for each in self[1:])
        return Step._make([self.batch.to(device), *rest])


class BatchSampler:
    def __init__(
        self,
        dataset: Dataset,
        settings: Settings,
        spec: FeatureSpec,
        events: Array,
        device: str = "cpu",
    ) -> None:
        self.dataset, self.settings, self.spec, self.events = dataset, settings, spec, events
        store = dataset.store
        blocks = [events[block] for block in store.blocks(len(events))]
        self.part = max(int(dataset.part[block].max()) for block in blocks)
        self.feature_store = dataset.feature_store(spec)
        self.negatives = settings.train_negatives or self._default_negatives()
        per_event = 1 if dataset.negatives is None else 1 + self.negatives
        self.samples = len(events) * per_event
        self.batch_size = size = settings.batch_size or self._default_batch_size(device)

        run = max(min(RUN, size) // per_event, 1)
        by_user = np.searchsorted(events, dataset.groups.offsets)
        self.starts, self.lengths = store.join(
            _runs(by_user[users.start : users.stop + 1], run)
            for users in store.blocks(len(by_user) - 1)
        )
        if spec.slate:  # no run may split a request
            self.starts = np.unique(np.searchsorted(events, dataset.moments(events[self.starts])))
            self.lengths = np.diff(self.starts, append=len(events))
        self.steps = min(-(-self.samples // size), len(self.starts))

        ends = [(time.min(), time.max()) for time in map(dataset.time.take, blocks)]
        _, start, end = dataset.log.period
        self.span = max(int(np.min(ends)), start), min(int(np.max(ends)), end)
        self.catalogue = np.flatnonzero(dataset.first_seen <= self.span[1])
        self.popular = dataset.item[events[:: max(len(events) // POPULAR, 1)]]
        self.hard = None
        if dataset.label is None and settings.ranks_catalogue and self.negatives > 1:
            self.hard = HardNegatives(dataset, self.feature_store, events, self.negatives)
        # The future is most like the recent past, so under a split by time newer rows weigh more.
        levels = np.linspace(0, 1, _RECENCY_LEVELS)
        if (recency := settings.recency) is None:
            is_steady = dataset.label is not None and not dataset.items_turn_over
            recency = STEADY_RECENCY if is_steady else RECENCY
        weights = np.exp(recency * settings.has_test_period * levels)
        ages = np.quantile(dataset.time[events[:: max(len(events) // _TIMES_SAMPLED, 1)]], levels)
        self._class_weights = self._mean_weights()
        self._weight_by_time = ages, weights / weights.mean()

    def _mean_weights(self) -> Array:
        """[2, objectives]: of the rows with a label of 0, and of those with 1."""
        dataset, objectives = self.dataset, self.spec.marks.objectives
        means = np.ones((2, objectives), dtype=np.float32)
        if (weight := dataset.log.mark("weight")) is not None:
            rows = dataset.order[self.events[:: max(len(self.events) // _TIMES_SAMPLED, 1)]]
            weight, bits = weight[rows], dataset.log.labels.bits[rows]
            means[:] = weight.mean() or 1
            for label, number in np.ndindex(means.shape) if dataset.label is not None else ():
                if (chosen := weight[bits >> number & 1 == label]).any():
                    means[label, number] = chosen.mean()
        return means

    def _default_negatives(self) -> int:
        """A rare target gets more, so that an epoch has a sample for every event."""
        usual = NEGATIVES if self.dataset.label is None and self.settings.ranks_catalogue else 1
        if (bits := self.dataset.bits) is None:
            return usual
        return min(max(len(bits) // max(int(np.count_nonzero(bits)), 1), usual), MOST_NEGATIVES)

    @lazy
    def pairs(self) -> float:
        """Of the average sample, in DIN's: it stands for a step's memory, and for its time."""
        some = self.events[:: max(len(self.events) // _HISTORIES_SAMPLED, 1)]
        return float(1 + self._history_lengths(some).mean()) * needs_of(self.settings).memory

    def _default_batch_size(self, device: str) -> int:
        most = int(
            min(MOST_SAMPLES[device], MOST_PAIRS[device] / self.pairs) * memory_share(device)
        )
        return max(min(self.samples // STEPS_AN_EPOCH, most), LEAST_BATCH)

    def _history_lengths(self, events: Array) -> Array:
        time = self.dataset.time[events]
        _, low, high = self.feature_store.histories(Queries(self.dataset.user[events], time, time))
        return high - low

    def rounds(self, processes: int) -> int:
        """In an epoch. In a round, each process takes a step."""
        return -(-self.steps // processes)

    def epoch(self, epoch: int, processes: int = 1) -> list[Array]:
        """The runs of each round."""
        random = np.random.default_rng([self.settings.seed, epoch])
        runs, windows = len(self.starts), max(len(self.dataset.log) // WINDOW, 1)
        size = LONGEST_BLOCK
        if windows > 1:
            size = min(-(-runs // (windows * BLOCKS_A_WINDOW)), size)
        blocks = random.permutation(-(-runs // size)) * size
        (order,) = self.dataset.store.join(
            [random.permutation(ranges(window, np.minimum(runs - window, size)))]
            for window in np.array_split(blocks, windows)
        )
        return np.array_split(order, self.rounds(processes))

    def shares(self, runs: Array, processes: int) -> list[Array]:
        """Each process's runs of a round. All wait for the slowest, so the work is dealt evenly."""
        if processes == 1:
            return [runs]
        lengths = self.lengths[runs]
        middles = self.events[self.starts[runs] + lengths // 2]
        cost = lengths * (SAMPLE_COST + self._history_lengths(middles))
        lap, seat = np.divmod(np.arange(len(runs)), processes)
        dealt_to = np.where(lap % 2, processes - 1 - seat, seat)  # there and back again
        runs = runs[np.argsort(-cost, kind="stable")]
        return [runs[dealt_to == rank] for rank in range(processes)]

    def step(self, runs: Array, number: int) -> Step:
        dataset, settings = self.dataset, self.settings
        random = np.random.default_rng([settings.seed, number, int(runs[0])])
        runs = np.sort(runs)
        events = self.events[ranges(self.starts[runs], self.lengths[runs])]
        seed = int(random.integers(2**62))
        samples = dataset.samples(events, self.part, self.negatives, seed)
        logged_time, near = samples.rows.time, None
        samples = samples._replace(rows=self._augment(samples.rows, random))
        if proposal := self.hard and self.hard.for_rows(samples.rows, logged_time):
            samples, kept = proposal.applied(samples, random)
            logged_time, near = logged_time[kept], proposal.near  # every query keeps its click
        negatives = random.choice(self.catalogue, SAMPLED_NEGATIVES)
        negatives[::2] = random.choice(self.popular, SAMPLED_NEGATIVES // 2)  # half by popularity
        features = read_features(self.feature_store, samples.rows, negatives, near)
        label, weight, offset = self.targets(samples, logged_time)
        if proposal:
            pair_sums = None if features.counts is None else features.counts.pair_sums
            drawn = proposal.offsets(kept, samples.rows.item, pair_sums)
            offset = drawn if offset is None else offset + drawn
        for name, bags in features.bags.items():
            dataset.vocabularies[name].drop_ids(bags, settings.id_dropout, random)
        self._teach_unseen_items(features, weight, random)
        batch = as_batch(self.feature_store, features, np.flatnonzero(label.any(axis=1)))
        columns = label, weight, offset, samples.position
        return Step._make([batch, *(None if c is None else torch.from_numpy(c) for c in columns)])

    def targets(self, samples: Samples, logged_time: Array) -> tuple[Array, Array, Array | None]:
        """The `label` and `weight` of a `Step`, and the offset that all its rows share."""
        weight = np.interp(logged_time, *self._weight_by_time).astype(np.float32)
        (label, weight), offset = self._by_objective(samples, weight[:, None]), None
        if samples.weight is not None:
            # What a label's rows weigh on average goes into the logit instead. That has the same
            # optimum and less noise, since a few heavy non-clicks no longer drown the clicks.
            of_others, of_clicks = self._class_weights
            weight = weight * samples.weight[:, None] / np.where(label, of_clicks, of_others)
            offset = np.log(of_others / of_clicks)
        return label.astype(np.float32), weight, offset

    def _by_objective(self, samples: Samples, weight: Array) -> tuple[Array, Array]:
        """Labels and weights. A sampled negative teaches only the objective of its click."""
        if samples.bits is None:
            return samples.label[:, None], weight
        bits = samples.bits[:, None] >> np.arange(self.spec.marks.objectives, dtype=np.uint8) & 1
        if self.dataset.label is not None:
            return bits, weight
        return bits * samples.label[:, None], bits * weight

    @lazy
    def item_columns(self) -> tuple[list[int], Array]:
        """Among a candidate's counts: those of all its item's clicks, and a mask of all that an
        item with no events lacks. There are none of the first if unseen items are not taught."""
        spec, (_, width) = self.spec, self.spec.count_widths
        slowest, about_item = [], np.arange(width) >= width - spec.pair_width
        for counter, at in spec.candidate_columns():
            about_item[at] = "item" in counter.keys
            if counter.keys == ("item",):
                slowest.append(at.start + int(np.argmax(counter.modes.time_scales)))
        is_taught = self.dataset.label is None and self.settings.protocol != "paper"
        return slowest * is_taught, about_item

    def _teach_unseen_items(
        self, features: Features, weight: Array, random: np.random.Generator
    ) -> None:
        """Make an item with no events look like one with few, whether it is the click or not.

        Otherwise only a stale feed shows such items, which are then mostly the clicks. The paper's
        protocol samples them as negatives too.
        """
        slowest, about_item = self.item_columns
        if not slowest or features.counts is None or not len(weight):
            return
        counts = features.counts.candidate
        clicks = counts[:, slowest].sum(axis=1)
        weight *= clicks[:, None] > 0
        rare = np.flatnonzero(clicks <= np.partition(clicks, n := int(RARE * len(clicks)))[n])
        hidden = rare[random.random(len(rare)) < UNSEEN]
        features.bags["item_id"].rows[len(features.event_time) + hidden] = 0
        counts[hidden] *= ~about_item

    def sample(self) -> Step:
        """A few steps' worth from all over the log, to take statistics from."""
        runs = len(self.starts)
        return self.step(np.arange(0, runs, max(self.samples // _STATISTICS_SAMPLES, 1)), 0)

    def _augment(self, rows: Candidates, random: np.random.Generator) -> Candidates:
        """Show the model what production will: unknown ids, and feeds that have stopped."""
        # A request with no user has a code for each row, and must fare as one.
        user = np.maximum(rows.user, UNKNOWN) if self.spec.slate else rows.user
        run = np.cumsum(changes(user)) - 1
        draw, staleness, weeks = random.random((3, run.max(initial=0) + 1))
        if self.spec.slate:  # or the requests of two users who become unknown might merge
            rows = rows.with_request_keys()
        rows = rows._replace(user=np.where(draw[run] < HISTORY_DROPOUT, UNKNOWN, rows.user))
        if not self.spec.counters:
            return rows
        lag, later = (each.astype(np.int64) for each in self.stoppage(draw, staleness, weeks))
        return rows._replace(time=rows.time + later[run] * WEEK, as_of=rows.time - lag[run])

    def stoppage(
        self, draw: Numbers, staleness: Numbers, weeks: Numbers
    ) -> tuple[Numbers, Numbers]:
        """From uniform draws: how long before a run the feed stops, and how many weeks on it is."""
        longest = max((self.span[1] - self.span[0]) / 2, SHORTEST_STALENESS)
        lag = SHORTEST_STALENESS * (longest / SHORTEST_STALENESS) ** staleness * (draw > 1 - STALE)
        # A feed can stop for longer than the log lasts. Whole weeks on, every phase is the same.
        return lag, (LONGEST_SILENCE**weeks - 1) * (lag > longest / 4)


def _runs(offsets: Array, longest: int) -> tuple[Array, Array]:
    """The starts and lengths of runs that cover each stretch between `offsets`."""
    counts = -(-np.diff(offsets) // longest)
    starts = np.repeat(offsets[:-1], counts) + longest * ranges(0 * counts, counts)
    return starts, np.diff(starts, append=offsets[-1])
