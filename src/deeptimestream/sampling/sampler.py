"""Which samples each step of training sees. A step is a function of the seed and its number."""

from typing import NamedTuple

import numpy as np

from deeptimestream.features.entities import UNKNOWN
from deeptimestream.features.store import Queries
from deeptimestream.sampling.batches import Batch, Candidates, assemble
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.settings import Settings
from deeptimestream.storage.arrays import Array, changes, ranges
from deeptimestream.units import MINUTE, WEEK

RUN = 32  # samples in a row from one user: they share embedded events
STEPS_AN_EPOCH = 128  # the default batch size aims for at least this many
LEAST_BATCH = 128
MOST_SAMPLES = {"cpu": 8192, "cuda": 65_536}
MOST_PAIRS = {"cpu": 400_000, "cuda": 3_000_000}  # of a sample and an event, which bound memory
SAMPLE_COST = 20  # apart from its history, in pairs

# So that a large log is not read at random, an epoch goes through it a window at a time.
WINDOW = 1 << 22  # events of the log, in blocks from all over it
BLOCKS_A_WINDOW = 128  # at the least
LONGEST_BLOCK = 1 << 12  # runs

SAMPLED_NEGATIVES = 256  # negatives of the auxiliary losses, shared by a batch
POPULAR = 1 << 21  # events that they are drawn from: a large log is not read at random for them
HISTORY_DROPOUT = 0.02  # runs shown with no past, which is how an empty history gets trained
STALE = 0.1  # runs shown with a feed that stopped some time before
SHORTEST_STALENESS = 10 * MINUTE
LONGEST_SILENCE = 64  # weeks


class Step(NamedTuple):
    batch: Batch
    label: Array
    weight: Array  # of each sample in the loss
    clicked: Array


class BatchSampler:
    def __init__(
        self, dataset: Dataset, settings: Settings, events: Array, device: str = "cpu"
    ) -> None:
        self.dataset, self.settings, self.events = dataset, settings, events
        store = dataset.store
        blocks = [events[block] for block in store.blocks(len(events))]
        self._part = max(int(dataset.part[block].max()) for block in blocks)
        self.feature_store = dataset.feature_store(settings)
        per_event = 1 if dataset.negatives is None else 1 + settings.train_negatives
        self.samples = len(events) * per_event
        self.batch_size = size = settings.batch_size or self._default_batch_size(device)

        run = max(min(RUN, size) // per_event, 1)
        by_user = np.searchsorted(events, dataset.segment.events.groups.offsets)
        self._starts, self._lengths = store.join(
            _runs(by_user[users.start : users.stop + 1], run)
            for users in store.blocks(len(by_user) - 1)
        )
        self.steps = min(-(-self.samples // size), len(self._starts))

        ends = [(time.min(), time.max()) for time in map(dataset.time.take, blocks)]
        _, start, end = dataset.log.period
        self.span = max(int(np.min(ends)), start), min(int(np.max(ends)), end)
        self._catalogue = np.flatnonzero(dataset.first_seen <= self.span[1])
        self._popular = dataset.item[events[:: max(len(events) // POPULAR, 1)]]
        # The future is most like the recent past, so under a split by time newer rows weigh more.
        levels = np.linspace(0, 1, 33)
        weights = np.exp(settings.recency * settings.has_test_period * levels)
        ages = np.quantile(dataset.time[events[:: max(len(events) // 100_000, 1)]], levels)
        self._weight_by_time = ages, weights / weights.mean()

    def _default_batch_size(self, device: str) -> int:
        some = self.events[:: max(len(self.events) // 4096, 1)]
        states = 4 if self.settings.base == "dien" else 1
        pairs = (1 + self._history_lengths(some).mean()) * states
        most = min(MOST_SAMPLES[device], int(MOST_PAIRS[device] / pairs))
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
        runs, windows = len(self._starts), max(len(self.dataset.log) // WINDOW, 1)
        size = LONGEST_BLOCK
        if windows > 1:
            size = min(-(-runs // (windows * BLOCKS_A_WINDOW)), size)
        blocks = random.permutation(-(-runs // size)) * size
        (order,) = self.dataset.store.join(
            [random.permutation(ranges(window, np.minimum(runs - window, size)))]
            for window in np.array_split(blocks, windows)
        )
        return np.array_split(order, self.rounds(processes))

    def share(self, runs: Array, rank: int, processes: int) -> Array:
        """One process's runs of a round. All wait for the slowest, so the work is dealt evenly."""
        if processes == 1:
            return runs
        lengths = self._lengths[runs]
        middles = self.events[self._starts[runs] + lengths // 2]
        cost = lengths * (SAMPLE_COST + self._history_lengths(middles))
        lap, seat = np.divmod(np.arange(len(runs)), processes)
        dealt_to = np.where(lap % 2, processes - 1 - seat, seat)  # there and back again
        return runs[np.argsort(-cost, kind="stable")[dealt_to == rank]]

    def step(self, runs: Array, number: int) -> Step:
        dataset, settings = self.dataset, self.settings
        random = np.random.default_rng([settings.seed, number, int(runs[0])])
        runs = np.sort(runs)
        events = self.events[ranges(self._starts[runs], self._lengths[runs])]
        seed = int(random.integers(2**62))
        rows, label = dataset.samples(events, self._part, settings.train_negatives, seed)
        noise = random.choice(self._catalogue, SAMPLED_NEGATIVES)
        noise[::2] = random.choice(self._popular, SAMPLED_NEGATIVES // 2)  # half go by popularity
        batch = assemble(self.feature_store, self._augment(rows, random), noise)
        for name, bags in batch.bags.items():
            dataset.vocabularies[name].drop_ids(bags, settings.id_dropout, random)
        weight = np.interp(rows.time, *self._weight_by_time).astype(np.float32)
        return Step(batch, label.astype(np.float32), weight, np.flatnonzero(label))

    def sample(self) -> Step:
        """A few steps' worth from all over the log, to take statistics from."""
        runs = len(self._starts)
        return self.step(np.arange(0, runs, max(self.samples // 16_384, 1)), 0)

    def _augment(self, rows: Candidates, random: np.random.Generator) -> Candidates:
        """Show the model what production will: strangers, and feeds that have stopped."""
        run = np.cumsum(changes(rows.user)) - 1
        fate, staleness, weeks = random.random((3, run.max(initial=0) + 1))
        rows = rows._replace(user=np.where(fate[run] < HISTORY_DROPOUT, UNKNOWN, rows.user))
        if self.settings.dynamics != "jump":
            return rows
        longest = max((self.span[1] - self.span[0]) / 2, SHORTEST_STALENESS)
        lag = SHORTEST_STALENESS * (longest / SHORTEST_STALENESS) ** staleness
        lag = np.where(fate > 1 - STALE, lag, 0).astype(np.int64)
        # A feed can stop for longer than the log lasts. Whole weeks on, every phase is the same.
        later = np.where(lag > longest / 4, (LONGEST_SILENCE**weeks).astype(np.int64) - 1, 0) * WEEK
        return rows._replace(time=rows.time + later[run], as_of=rows.time - lag[run])


def _runs(offsets: Array, longest: int) -> tuple[Array, Array]:
    """The starts and lengths of runs that cover each stretch between `offsets`."""
    counts = -(-np.diff(offsets) // longest)
    starts = np.repeat(offsets[:-1], counts) + longest * ranges(0 * counts, counts)
    return starts, np.diff(starts, append=offsets[-1])
