"""Which samples each step of training sees. A step is a function of the seed and its number."""

import os
from typing import NamedTuple

import numpy as np

from deeptimestream.arrays import Array, changes, ranges
from deeptimestream.data.batches import Batch, Rows, assemble
from deeptimestream.data.dataset import Dataset
from deeptimestream.data.entities import UNKNOWN
from deeptimestream.settings import Settings
from deeptimestream.units import MINUTE

X = lambda k, d: type(d)(os.environ.get(k, d))

RUN = X("RUN", 32)  # samples in a row from one user: they share embedded events
NOISE = X("NOISE", 256)  # negatives of the auxiliary losses, shared by a batch
STEPS_AN_EPOCH = 128  # the default batch size aims for at least this many
STRANGERS = 0.02  # runs shown with no past, which is how an empty history gets trained
STALE = X("STALE", 0.1)  # runs shown with a feed that stopped some time before
SHORTEST_STALENESS = 10 * MINUTE


class Step(NamedTuple):
    batch: Batch
    label: Array
    clicked: Array


class Plan:
    def __init__(self, dataset: Dataset, settings: Settings, events: Array) -> None:
        self.dataset, self.settings, self.events = dataset, settings, events
        self._part = int(dataset.part[events].max())
        self.feed = dataset.feed(settings)
        per_event = 1 if dataset.negatives is None else 1 + settings.train_negatives
        self.samples = len(events) * per_event
        batch_size = settings.batch_size or int(np.clip(self.samples // STEPS_AN_EPOCH, 128, 4096))
        self.steps = -(-self.samples // batch_size)

        firsts = np.flatnonzero(changes(dataset.user[events]))
        run = max(min(RUN, batch_size) // per_event, 1)
        runs_by_user = -(-np.diff(firsts, append=len(events)) // run)
        self._starts = np.repeat(firsts, runs_by_user) + run * ranges(0 * firsts, runs_by_user)
        self._lengths = np.diff(self._starts, append=len(events))
        self.steps = min(self.steps, len(self._starts))
        time = dataset.time[events]
        self.span = int(time.min()), int(time.max())

    def epoch(self, epoch: int) -> list[Array]:
        """The runs of each step."""
        random = np.random.default_rng([self.settings.seed, epoch])
        return np.array_split(random.permutation(len(self._starts)), self.steps)

    def step(self, runs: Array, number: int) -> Step:
        dataset, settings = self.dataset, self.settings
        random = np.random.default_rng([self.settings.seed, number, int(runs[0])])
        runs = np.sort(runs)
        events = self.events[ranges(self._starts[runs], self._lengths[runs])]
        seed = int(random.integers(2**62))
        rows, label = dataset.samples(events, self._part, settings.train_negatives, seed)
        noise = dataset.item[self.events[random.integers(len(self.events), size=NOISE)]]
        u = X("UNI", 0.5)
        if u:
            noise[: int(u * NOISE)] = random.integers(len(dataset.born), size=int(u * NOISE))
            random.shuffle(noise)
        batch = assemble(self.feed, self._weaken(rows, random), noise)
        for name, bags in batch.bags.items():
            dataset.vocabularies[name].forget(
                bags, settings.id_dropout if name == "item_id" else X("ADROP", 0.05), random
            )
        return Step(batch, label.astype(np.float32), np.flatnonzero(label))

    def _weaken(self, rows: Rows, random: np.random.Generator) -> Rows:
        """Show the model what production will: strangers, and feeds that have stopped."""
        run = np.cumsum(changes(rows.user)) - 1
        fate, staleness = random.random((2, len(run)))
        rows = rows._replace(user=np.where(fate[run] < STRANGERS, UNKNOWN, rows.user))
        if self.settings.dynamics != "jump":
            return rows
        longest = max((self.span[1] - self.span[0]) / 2, SHORTEST_STALENESS)
        lag = SHORTEST_STALENESS * (longest / SHORTEST_STALENESS) ** staleness
        lag = np.where(fate > 1 - STALE, lag, 0).astype(np.int64)
        return rows._replace(known_until=rows.time - lag[run])
