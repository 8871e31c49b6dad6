"""Finding the newest visits to items, and the events around them, in one segment or in several."""

from collections.abc import Sequence

import numpy as np

from deeptimestream.features.entities import Entities
from deeptimestream.features.pairs import Neighbourhoods, PairSpec
from deeptimestream.features.timelines import EventColumns, Timelines
from deeptimestream.storage.arrays import Array, frozen, offsets_of, ranges


def neighbourhoods(
    segments: Sequence[Timelines],
    entities: Entities,
    spec: PairSpec,
    sources: Array,
    first: Array,
    before: Array,
) -> Neighbourhoods:
    """Query `q` has the `sources` from `first[q]` on, and sees events before `before[q]`."""
    segments = [each for each in segments if len(each)] or segments[:1]
    until = before.repeat(first[1:] - first[:-1])
    slices = [each.visits.newest(sources, until, spec.visits) for each in segments]
    if len(segments) == 1:
        events, visit, (low, high) = segments[0].columns, segments[0].visits.position, slices[0]
    else:
        events, visit, low, high = _merged(segments, slices, entities, spec)
    return Neighbourhoods(
        frozen(events.user, np.int32),
        frozen(events.item, np.int32),
        frozen(events.time, np.int64),
        frozen(visit, np.int32 if len(events.time) < 2**31 else np.int64),
        frozen(sources, np.int32),
        low,
        high,
        first,
        frozen(before, np.int64),
    )


def _merged(
    segments: Sequence[Timelines],
    slices: list[tuple[Array, Array]],
    entities: Entities,
    spec: PairSpec,
) -> tuple[EventColumns, Array, Array, Array]:
    """The newest visits of all the segments, within as much of their timelines as is in reach."""
    sources = np.arange(len(slices[0][0]))
    found = [
        each.visits.position[ranges(low, high - low)]
        for each, (low, high) in zip(segments, slices, strict=True)
    ]
    visits = EventColumns.joined(
        [s.columns.take(at) for s, at in zip(segments, found, strict=True)]
    )
    source = np.concatenate([np.repeat(sources, high - low) for low, high in slices])
    order = entities.visit_order(visits.user, source, visits.time, visits.types(entities))
    ends = np.cumsum(totals := np.bincount(source, minlength=len(sources)))
    lengths = np.minimum(totals, spec.visits)
    newest = order[ranges(ends - lengths, lengths)]
    user, time = visits.user[newest], visits.time[newest]

    parts, places, taken = [], [], 0
    for each, at in zip(segments, found, strict=True):
        start, end = each.groups.find(user)
        low = np.maximum(each.windows(user, time)[1] - spec.reach, start)
        high = np.minimum(each.windows(user, time + 1)[1] + spec.reach, end)
        near = _covered(low, high)
        parts.append(each.columns.take(near))
        places.append(taken + np.searchsorted(near, at))  # right for the `newest` of them
        taken += len(near)
    events = EventColumns.joined(parts)
    order = entities.timeline_order(*events[:3], events.types(entities))
    position = np.empty_like(order)
    position[order] = np.arange(len(order))
    offsets = offsets_of(lengths)
    return events.take(order), position[np.concatenate(places)[newest]], offsets[:-1], offsets[1:]


def _covered(low: Array, high: Array) -> Array:
    """The positions within any of these slices, in order. Slices may be long and overlap."""
    low, high = np.sort(low), np.sort(high)
    low[1:] = np.maximum(low[1:], high[:-1])
    return ranges(low, high - low)
