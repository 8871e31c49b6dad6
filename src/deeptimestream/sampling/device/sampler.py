"""As `BatchSampler`, on a device and with the same shapes at every step.

An epoch's runs are laid end to end, and each step takes the next so many events, so no row is
padding. A row that the host would leave out stays, with no weight.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from deeptimestream.features.device.attributes import DeviceBags
from deeptimestream.features.device.columns import NotResidentError
from deeptimestream.features.device.store import DeviceQueries, DeviceStore
from deeptimestream.features.ids import UNKNOWN
from deeptimestream.nn.batch import Kept
from deeptimestream.sampling.device.batches import (
    Capacity,
    DeviceFeatures,
    Runs,
    as_batch,
    read_features,
)
from deeptimestream.sampling.device.negatives import DeviceHardNegatives, DeviceNegatives
from deeptimestream.sampling.device.noise import Noise
from deeptimestream.sampling.hard_negatives import NOTHING
from deeptimestream.sampling.sampler import (
    HISTORY_DROPOUT,
    RARE,
    SAMPLED_NEGATIVES,
    UNSEEN,
    BatchSampler,
    Step,
)
from deeptimestream.storage.arrays import Array
from deeptimestream.units import WEEK

FEWEST_QUERIES = 8
# Room for histories is the most that some steps need, and then some. A query past it sits out.
_STEPS_MEASURED, _MARGIN, _SPARE_HISTORIES = 16, 1.1, 16


class DeviceSampler:
    def __init__(self, host: BatchSampler, store: DeviceStore, processes: int = 1) -> None:
        self._host, self._store, dataset, device = host, store, host.dataset, store.device
        self._events, self._steps = len(host.events), host.rounds(processes) * processes
        self._queries = -(-self._events // self._steps)
        if host.spec.slate or self._queries < FEWEST_QUERIES:
            raise NotResidentError("its steps are whole requests, or very small")
        samples = dataset.samples(host.events, host.part, 0, store=dataset.store)
        if len(samples.label) < self._events:
            raise NotResidentError("some of its items have only mis-dated events")

        def moved(column: Array | None) -> Tensor | None:
            return None if column is None else torch.tensor(column, device=device)

        rows, self._phase = samples.rows, samples.rows.phase
        label, weight, offset = host.targets(samples, rows.time)
        columns = (
            np.maximum(rows.user, UNKNOWN),
            rows.item,
            rows.time,
            label,
            weight.astype(np.float32),
        )
        self._user, self._item, self._time, self._label, self._weight = (
            torch.tensor(c, device=device) for c in columns
        )
        self._tie, self._position, self._offset = map(moved, (rows.tie, samples.position, offset))
        self._context = rows.context and DeviceBags(
            dataset.vocabularies["context"], rows.context, device
        )
        self._negatives = dataset.negatives and DeviceNegatives(dataset.negatives, host.part, store)
        self._hard = host.hard and DeviceHardNegatives(host.hard, store)
        self._catalogue, self._popular, self._about_item = (
            torch.tensor(each, device=device)
            for each in (host.catalogue, host.popular, host.item_columns[1])
        )
        self._width = 1 + host.negatives * (self._negatives is not None)  # candidates of a query
        self._query = torch.arange(self._queries * self._width, device=device) // self._width

        # What changes from step to step. It is written in place, where a replayed step will look.
        self._noise, self._first = Noise(device), torch.zeros(1, dtype=torch.int64, device=device)
        self._ends, self._shifts = (self._first.new_zeros(len(host.starts)) for _ in range(2))
        self._capacity = self._measured_capacity()

    def begin_epoch(self, rounds: Sequence[Array]) -> None:
        runs = np.concatenate(rounds)
        ends = (lengths := self._host.lengths[runs]).cumsum()
        self._ends.copy_(torch.from_numpy(ends))
        self._shifts.copy_(torch.from_numpy(self._host.starts[runs] - (ends - lengths)))

    def choose(self, step: int, number: int) -> None:
        """Make `step` of this epoch the next. Its `number` is among all the epochs'."""
        self._first.fill_(step * self._queries)
        self._noise.draw(self._host.settings.seed, number)

    def step(self) -> tuple[Step, Tensor]:
        """The step that was chosen, and how many of its rows are samples."""
        store, noise, width = self._store, self._noise, self._width
        sample, queries = self._next_queries()
        runs, item, offsets = Runs.of(store, queries), self._item[sample].long()[:, None], None
        near, kept = (
            store.neighbourhoods(queries, runs[:2]),
            torch.ones_like(item, dtype=torch.bool),
        )
        if self._negatives:
            user, time = self._user[sample].long(), self._time[sample]
            drawn = self._negatives.draw(user, item[:, 0], time, width - 1, noise)
            kept = (drawn != NOTHING).all(dim=1, keepdim=True)
            if self._hard:
                drawn, offsets = self._hard.draw(queries, time, near, drawn, noise)
            kept = torch.cat([kept, kept & (drawn != NOTHING)], dim=1)
            item = torch.cat([item, torch.where(drawn == NOTHING, item, drawn)], dim=1)

        each, context = sample[self._query], None
        if self._context:
            context = self._context, self._context.take(each)
        rows = near, self._query, item.flatten(), context, self._sampled_negatives()
        features = read_features(store, queries, runs, self._capacity, *rows)
        kept, offset = kept & features.fits[:, None], self._offset
        if offsets:
            drawn = offsets(item, features.counts and features.counts.pair_sums).view(-1, 1)
            offset = drawn if offset is None else offset + drawn
        features, is_taught = self._with_unseen_items(self._without_ids(features), kept.flatten())

        samples, is_first = kept.sum(), torch.arange(len(each), device=each.device) % width == 0
        scale = len(each) / samples.clamp(min=1)  # the loss is a mean over the rows
        weight = self._weight[each] * (is_taught * scale)[:, None]
        clicks = Kept(self._label[sample].any(dim=1) & kept[:, 0], samples.clamp(min=1))
        batch = as_batch(store, features, width * self._query[::width], clicks)
        position = None if self._position is None else self._position[each]
        return Step(batch, self._label[each] * is_first[:, None], weight, offset, position), samples

    def _next_queries(self) -> tuple[Tensor, DeviceQueries]:
        """Which of the host's events, and their queries after `BatchSampler._augment`."""
        place = (
            self._first + torch.arange(self._queries, device=self._first.device)
        ) % self._events
        run = torch.searchsorted(self._ends, place, right=True)
        sample, own = place + self._shifts[run], (run != run.roll(1)).cumsum(0) % self._queries
        draw, staleness, weeks = self._noise("runs", 3, self._queries)[:, own]
        user = self._user[sample].long().masked_fill(draw < HISTORY_DROPOUT, UNKNOWN)
        time = as_of = self._time[sample]
        if self._host.spec.counters:
            lag, later = self._host.stoppage(draw, staleness, weeks)
            time, as_of = time + later.long() * WEEK, time - lag.long()
        tie = 0 if self._tie is None else self._tie[sample]
        return sample, DeviceQueries(user, time, as_of, tie, self._phase)

    def _sampled_negatives(self) -> Tensor:
        halves = [
            items[self._noise.below(name, len(items), SAMPLED_NEGATIVES // 2)].long()
            for name, items in {"popular": self._popular, "any": self._catalogue}.items()
        ]
        return torch.stack(halves, dim=1).flatten()

    def _without_ids(self, features: DeviceFeatures) -> DeviceFeatures:
        share, tokens = self._host.settings.id_dropout, {}
        for name, (table, own) in features.tokens.items():
            tokens[name] = table, table.without_ids(own, self._noise(name, *own.rows.shape) < share)
        return features._replace(tokens=tokens)

    def _with_unseen_items(
        self, features: DeviceFeatures, kept: Tensor
    ) -> tuple[DeviceFeatures, Tensor]:
        """As `BatchSampler._teach_unseen_items`. Also returns the rows that keep their weight."""
        slowest, counts = self._host.item_columns[0], features.counts
        if not slowest or counts is None:
            return features, kept
        clicks = torch.stack([counts.candidate[:, column] for column in slowest]).sum(0)
        ordered = clicks.masked_fill(~kept, torch.inf).sort().values
        is_rare = clicks <= ordered[(RARE * kept.sum(0, keepdim=True)).long()]
        hidden = (is_rare & (self._noise("unseen", len(kept)) < UNSEEN))[:, None]
        first = self._capacity.events
        features.tokens["item_id"][1].rows[first : first + len(kept)].masked_fill_(hidden, 0)
        counts.candidate.masked_fill_(hidden & self._about_item, 0)
        return features, kept & (clicks > 0)

    def _measured_capacity(self) -> Capacity:
        self.begin_epoch(self._host.epoch(1))
        needs, longest = [], self._host.spec.max_history
        for step in np.unique(np.linspace(0, self._steps - 1, _STEPS_MEASURED, dtype=int)).tolist():
            self._next_queries()  # so that its noise exists, and is drawn from the seed
            self.choose(step, step)
            needs.append(Runs.of(self._store, self._next_queries()[1]).needed(self._query))
        room = np.max(needs, axis=0) * _MARGIN + _SPARE_HISTORIES * longest
        events, pairs, _ = np.minimum(room, self._queries * longest + 1).astype(int).tolist()
        return Capacity(events, pairs, pairs * self._width)
