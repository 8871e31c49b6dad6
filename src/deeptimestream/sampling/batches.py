"""From candidates to a batch of tensors. Histories that overlap are stored, and embedded, once."""

from typing import Any, NamedTuple

import numpy as np
from torch import from_numpy

from deeptimestream.features.counter import NEVER
from deeptimestream.features.entities import ITEM_TABLES
from deeptimestream.features.pairs import Neighbourhoods
from deeptimestream.features.store import Counts, FeatureStore
from deeptimestream.features.vocabulary import Bags
from deeptimestream.log.attributes import AFTER, ticks
from deeptimestream.nn.batch import Batch, Timing, TokenBags
from deeptimestream.ops.cpu.simd import kernel
from deeptimestream.ops.history import JaggedHistory
from deeptimestream.sampling.candidates import Candidates
from deeptimestream.storage.arrays import Array, changes

_NO_ITEMS = np.empty(0, dtype=np.int32)


class Features(NamedTuple):
    """A `Batch` as it is read, in arrays that training may still change."""

    bags: dict[str, Bags]  # one for each item, run or candidate, with all its fields
    event_time: Array  # [events]
    event_run: Array  # [events]
    time: Array  # [queries]
    run: Array  # [queries]
    start: Array  # [queries]
    length: Array  # [queries]
    query: Array  # [candidates], ascending
    counts: Counts | None
    marks: Array | None  # [events, marks]
    slate: Array | None  # [candidates]


def assemble(store: FeatureStore, candidates: Candidates) -> Batch:
    return as_batch(store, read_features(store, candidates))


def read_features(
    store: FeatureStore,
    candidates: Candidates,
    sampled_negatives: Array = _NO_ITEMS,
    near: Neighbourhoods | None = None,
) -> Features:
    """`sampled_negatives` are items to embed for the auxiliary losses. A caller may have `near`."""
    queries, query = candidates.queries()
    entities, item, context, time = (
        store.entities,
        candidates.item,
        candidates.context,
        queries.time,
    )
    clicks, low, high = history = store.histories(queries)

    opens_run = changes(queries.user) | store.spec.separate_histories
    if (profiles := entities.bags.get("profile")) and profiles.is_dated:
        opens_run |= changes(profiles.slots(queries.user, queries.tick))
    events, event_run, run, start, length = _lay_out_runs(opens_run, low, high)

    event_time, counts = clicks.time[events], None
    items, tick = np.concatenate([clicks.item[events], item, sampled_negatives]), None
    tables = {name: entities.bags[name] for name in ITEM_TABLES if name in entities.bags}
    if any(table.is_dated for table in tables.values()):
        oldest = np.full(len(sampled_negatives), queries.tick.min(initial=NEVER))
        tick = np.concatenate([ticks(event_time, AFTER), queries.tick[query], oldest])
    bags = {name: table.take(items, tick) for name, table in tables.items()}
    if profiles:
        bags["profile"] = profiles.take(queries.user[opens_run], queries.tick[opens_run])
    if context is not None:
        bags["context"] = context

    if store.spec.counters:
        codes = None
        if context is not None and store.spec.keys_of("context"):
            codes = entities.vocabularies["context"].codes(context)
        counts = store.counts(queries, history, query, item, codes, near)
    marks = clicks.marks[events] if store.spec.reads_history_marks else None  # type: ignore[index]
    slate = candidates.requests() if store.spec.slate else None
    return Features(
        bags, event_time, event_run, time, run, start, length, query, counts, marks, slate
    )


@kernel
def _lay_out_runs(opens_run: Array, low: Array, high: Array) -> tuple[Array, ...]:
    """The batch's events and their runs, then each query's run, start and length.

    A query also opens a run, in `opens_run`, unless its slice moves on from the one before.
    """
    run, start, length = np.empty_like(low), np.empty_like(low), np.empty_like(low)
    runs = size = 0
    for query in range(len(low)):
        last = max(query - 1, 0)
        opens_run[query] |= not low[last] <= low[query] <= high[last] <= high[query]
        runs += opens_run[query]
        size += high[query] - (low[query] if opens_run[query] else high[last])
        run[query], length[query] = runs - 1, high[query] - low[query]
        start[query] = size - length[query]
    events, event_run = np.empty(size, dtype=np.int64), np.empty(size, dtype=np.int64)
    filled = 0
    for query in range(len(low)):
        for place in range(filled, start[query] + length[query]):
            events[place], event_run[place] = low[query] + place - start[query], run[query]
        filled = start[query] + length[query]
    return events, event_run, run, start, length


def as_batch(store: FeatureStore, features: Features, clicked: Array | None = None) -> Batch:
    """Tensors on the CPU, which share the arrays' memory."""
    bags, event_time, event_run, time, run, start, length, query, counts, *others = features
    sizes = int(length.max(initial=0)), int(length.sum()), int(length[query].sum())
    timing = [time] if counts is None else [counts.now, counts.query, counts.candidate]
    optional: list[Any] = [None if c is None else from_numpy(c) for c in (clicked, *others)]
    return Batch(
        token_bags(store, bags),
        JaggedHistory(from_numpy(start), from_numpy(length), from_numpy(query), *sizes),
        Timing(*map(from_numpy, [event_time, event_run, time, run, *timing])),
        *optional,
    )


def token_bags(store: FeatureStore, bags: dict[str, Bags]) -> dict[str, TokenBags]:
    if store.spec.separate_fields:
        bags = {name: store.entities.vocabularies[name].by_field(b) for name, b in bags.items()}
    return {name: TokenBags(*map(from_numpy, each)) for name, each in bags.items()}
