"""As `sampling.batches`, on a device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deeptimestream.features.device.attributes import DeviceBags, Tokens
from deeptimestream.features.device.store import Context, DeviceCounts, DeviceQueries, DeviceStore
from deeptimestream.features.entities import ITEM_TABLES
from deeptimestream.log.attributes import AFTER
from deeptimestream.nn.batch import Batch, Kept, Timing, TokenBags
from deeptimestream.ops.history import FixedCapacity
from deeptimestream.ops.parameters import Sources
from deeptimestream.sampling.candidates import Candidates


class Capacity(NamedTuple):
    events: int
    pairs: int  # of a query and an event
    candidate_pairs: int


class Runs(NamedTuple):
    """Where the queries' histories lie, in the log and end to end in a batch."""

    low: Tensor  # [queries]
    high: Tensor
    run: Tensor
    end: Tensor

    @classmethod
    def of(cls, store: DeviceStore, queries: DeviceQueries) -> "Runs":
        low, high = store.histories(queries)
        last_low, last_high = low.roll(1), high.roll(1)
        goes_on = (last_low <= low) & (low <= last_high) & (last_high <= high)
        goes_on &= queries.user == queries.user.roll(1)
        goes_on &= torch.arange(len(low), device=low.device) > 0
        if (profiles := store.attributes.get("profile")) and profiles.is_dated:
            slots = profiles.slots(queries.user, queries.tick)
            goes_on &= slots == slots.roll(1)
        if store.spec.separate_histories:
            goes_on = torch.zeros_like(goes_on)
        end = (high - torch.where(goes_on, last_high, low)).cumsum(0)
        return cls(low, high, (~goes_on).cumsum(0) - 1, end)

    def needed(self, query: Tensor) -> Capacity:
        """This makes the host wait."""
        length = self.high - self.low
        sizes = torch.stack([self.end[-1], length.sum(), length[query].sum()]).tolist()
        return Capacity(*(size + 1 for size in sizes))


class DeviceFeatures(NamedTuple):
    """As `Features`."""

    tokens: dict[str, tuple[DeviceBags, Tokens]]
    history: FixedCapacity
    timing: Timing  # without the counts
    counts: DeviceCounts | None
    marks: Tensor | None
    fits: Tensor  # [queries]; the others have lost their history


def assemble(store: DeviceStore, candidates: Candidates) -> Batch:
    def moved(column: np.ndarray) -> Tensor:
        return torch.tensor(column, dtype=torch.int64, device=store.device)

    (user, time, as_of, tie, phase), numbers = candidates.queries()
    ties = tie if isinstance(tie, int) else moved(tie)
    queries = DeviceQueries(moved(user), moved(time), moved(as_of), ties, phase)
    query = moved(numbers)
    runs, context = Runs.of(store, queries), None
    if candidates.context is not None:
        bags = DeviceBags(store.entities.vocabularies["context"], candidates.context, store.device)
        context = bags, bags.take(torch.arange(len(query), device=store.device))
    near, item = store.neighbourhoods(queries, runs[:2]), moved(candidates.item)
    features = read_features(
        store, queries, runs, runs.needed(query), near, query, item, context, item[:0]
    )
    slate = moved(candidates.requests()) if store.spec.slate else None
    return as_batch(store, features)._replace(slate=slate)


def read_features(
    store: DeviceStore,
    queries: DeviceQueries,
    runs: Runs,
    capacity: Capacity,
    near: Sources | None,
    query: Tensor,
    item: Tensor,
    context: Context | None,
    sampled_negatives: Tensor,
) -> DeviceFeatures:
    spec, timelines, (low, high, run, end), size = store.spec, store.history, runs, len(runs.run)
    fits = (end < capacity.events) & ((high - low).cumsum(0) < capacity.pairs)
    length = (high - low) * fits
    history = FixedCapacity((end - length) * fits, length, query, spec.max_history, *capacity[1:])

    place, total = torch.arange(capacity.events, device=store.device), (end * fits).max()
    # Spare events repeat the batch's own, so that no other embedding decays for being used.
    is_real, copied = place < total, place % total.clamp(min=1)
    owner = torch.searchsorted(end, copied, right=True).clamp(max=size - 1)
    event = high[owner] - end[owner] + copied
    # No spare event follows one of its own run, so no auxiliary loss takes it for a next click.
    spare_run = ((run[owner] * is_real).max() + 1 + place % 2) % size
    event_time, tick = timelines.time[event], queries.tick
    timing = Timing(
        event_time, torch.where(is_real, run[owner], spare_run), queries.time, run, queries.time
    )

    items = torch.cat([timelines.item[event].long(), item, sampled_negatives])
    ticks = torch.cat(
        [AFTER * event_time + AFTER, tick[query], tick.min().expand(len(sampled_negatives))]
    )
    wanted = dict.fromkeys(ITEM_TABLES, (items, ticks))
    opener = torch.searchsorted(run, torch.arange(size, device=store.device)).clamp(max=size - 1)
    wanted["profile"] = queries.user[opener], tick[opener]
    tokens = {
        name: (each.bags, each.take(*wanted[name])) for name, each in store.attributes.items()
    }
    if context is not None:
        tokens["context"] = context
    counts = (
        store.counts(queries, (low, high), near, query, item, context) if spec.counters else None
    )
    marks = timelines.marks[event] if spec.reads_history_marks else None  # type: ignore[index]
    return DeviceFeatures(tokens, history, timing, counts, marks, fits)


def as_batch(
    store: DeviceStore,
    features: DeviceFeatures,
    clicked: Tensor | None = None,
    kept: Kept | None = None,
) -> Batch:
    tokens, history, timing, counts, marks, _ = features
    if counts is not None:
        timing = timing._replace(
            now=counts.now, query_counts=counts.query, candidate_counts=counts.candidate
        )
    bags = {name: _token_bags(*each, store.spec.separate_fields) for name, each in tokens.items()}
    return Batch(bags, history, timing, clicked, marks, None, kept)


def _token_bags(table: DeviceBags, tokens: Tokens, by_field: bool) -> TokenBags:
    (bags, width), weights = tokens.rows.shape, tokens.weights
    offsets = width * torch.arange(bags + 1, device=weights.device)
    if by_field:  # as `Vocabulary.by_field`
        offsets = (offsets[:, None] + table.firsts).flatten()[: bags * table.fields + 1]
        weights = weights * table.fields**0.5
    return TokenBags(offsets, tokens.rows.flatten(), weights.flatten())
