"""Which impression each click or purchase belongs to, where they are rows of their own.

A target labels the impression with its `event_id`, or else the latest of its user and item within
the attribution window. The target stays an event at its own time, and is evidence only from then.
"""

from typing import NamedTuple

import numpy as np

from deeptimestream.log.event_keys import NO_KEY
from deeptimestream.log.schema import Schema
from deeptimestream.ops.cpu.simd import kernel
from deeptimestream.storage.arrays import Array, frozen
from deeptimestream.storage.columns import ColumnStore

UNATTRIBUTED = -1
_ANY_DELAY = np.iinfo(np.int64).max


class Events(NamedTuple):
    """The parts of an `EventLog` that decide its labels."""

    user: Array
    item: Array
    time: Array
    label: Array | None
    types: Array | None
    event_key: Array | None
    anonymous: int | None
    schema: Schema


def attribute(log: Events, store: ColumnStore) -> Array:
    """For each event, the row of the impression that it labels, or `UNATTRIBUTED`."""
    schema, types = log.schema, log.types
    assert types is not None and schema.impression_type is not None
    types = frozen(store.map(lambda code: code.astype(np.int8), types), np.int8)
    impression_of = store.map(lambda code: np.full(len(code), UNATTRIBUTED), types)
    anonymous = -1 if log.anonymous is None else log.anonymous

    def pair(user: Array, item: Array) -> Array:
        return user.astype(np.int64) << 32 | item

    passes = [(store.map(pair, log.user, log.item), schema.attribution_window, False)]
    if log.event_key is not None:  # a row that is sent again with a new label may be any later
        window = _ANY_DELAY if schema.has_several_labels else schema.attribution_window
        passes.insert(0, (log.event_key, window, True))
    for group, window, by_id in passes:
        order = store.order(group, log.time)
        columns = (frozen(each, np.int64) for each in (order, group, log.time))
        rules = schema.impression_type, window, by_id, anonymous
        _attribute(*columns, frozen(log.user, np.int32), types, *rules, impression_of)
    return impression_of


def label_bits(log: Events, impression_of: Array, store: ColumnStore) -> Array:
    """For each event, a bit for each target that labels it."""
    types, bits = log.types, store.zeros(len(log.time), np.uint8)
    assert types is not None
    for block in store.blocks(len(log.time)):
        rows = block.start + np.flatnonzero(impression_of[block] != UNATTRIBUTED)
        np.bitwise_or.at(bits, impression_of[rows], 1 << types[rows].astype(np.uint8))
    return bits


@kernel
def _attribute(
    order: Array,
    group: Array,
    time: Array,
    user: Array,
    types: Array,
    impression: int,
    window: int,
    by_id: bool,
    anonymous: int,
    impression_of: Array,
) -> None:
    for target in range(impression):
        is_labelled = np.zeros(len(order), dtype=np.bool_)
        for row in range(len(order)):
            if types[row] == target and impression_of[row] != UNATTRIBUTED:
                is_labelled[impression_of[row]] = True
        open_rows, low = [0][:0], 0  # the impressions that a target may still label
        for high in range(1, len(order) + 1):
            first = order[low]
            is_same_group = high < len(order) and group[order[high]] == group[first]
            if is_same_group and time[order[high]] == time[first]:
                continue
            tied, low = order[low:high], high
            if by_id and group[first] == NO_KEY:
                continue
            # Among tied rows, a target goes with the impression above it in the file.
            for may_be_earlier in False, True:
                for row in tied:
                    latest = open_rows[-1] if open_rows else UNATTRIBUTED
                    delay = time[row] - time[latest]
                    if types[row] == impression and not may_be_earlier:
                        if delay and user[row] != anonymous:  # those are other people's
                            open_rows.clear()
                        if not is_labelled[row]:
                            open_rows.append(row)
                    elif (
                        types[row] == target
                        and impression_of[row] == UNATTRIBUTED
                        and latest != UNATTRIBUTED
                        and delay <= (window if may_be_earlier else 0)
                    ):
                        impression_of[row] = open_rows.pop()
            if not is_same_group:
                open_rows.clear()
