"""Events that several files hold. The last file with a user, item and time speaks for them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from deeptimestream.arrays import Array, Keep, changes, frozen, offsets_of
from deeptimestream.data.log import EventLog
from deeptimestream.disk import keeper_for
from deeptimestream.kernels.search import bisect
from deeptimestream.kernels.simd import kernel

FRESH, REPEAT, REPLACED = range(3)  # a repeat replaces an event that had its label too


def without_replaced(log: EventLog, sizes: Sequence[int]) -> EventLog:
    """`sizes` are the numbers of events from each file."""
    if len(sizes) < 2:
        return log
    keep = keeper_for(len(log))
    columns: list[Array] = [c for c in (log.user, log.item, log.time, log.label) if c is not None]
    kept = fates(columns, sizes, keep) != REPLACED
    if kept.all():
        return log
    blocks, context = keep.blocks(len(log)), log.context
    user, item, time, *label = keep.join([c[b][kept[b]] for c in columns] for b in blocks)
    if log.schema.context:
        pieces = (context[block].filter(kept[block]).to_batches() for block in blocks)
        context = keep.table(context.schema, (batch for piece in pieces for batch in piece))
    clicked = label[0] if label else None
    return replace(log, user=user, item=item, time=time, label=clicked, context=context)


def fates(columns: Sequence[Array], sizes: Sequence[int], keep: Keep) -> Array:
    """For the user, item, time and any label of events from files of these sizes, end to end."""
    user, item, time, *label = columns
    order, is_first = keep.order(user, time, item), np.zeros(len(user), dtype=bool)
    for column in (user, item, time):  # one at a time, as each is read at random
        for block in keep.blocks(len(order)):
            before = min(block.start, 1)
            is_first[block] |= changes(column[order[block.start - before : block.stop]])[before:]
    fate, starts = np.zeros(len(order), dtype=np.int8), offsets_of(np.array(sizes))
    labels = frozen(label[0] if label else np.zeros_like(fate), np.int8)
    _decide(frozen(order, order.dtype), is_first, labels, starts, fate)
    return fate


@kernel
def _decide(order: Array, is_first: Array, label: Array, starts: Array, fate: Array) -> None:
    low = 0
    for high in range(1, len(order) + 1):
        if high < len(order) and not is_first[high]:
            continue
        last_file = starts[bisect(starts, order[high - 1] + 1, 0, len(starts)) - 1]
        labels_replaced = 0  # a bit for each; the sort is stable, so those events come first
        for event in order[low:high]:
            if event < last_file:
                fate[event] = REPLACED
                labels_replaced |= 1 << label[event]
            elif labels_replaced >> label[event] & 1:
                fate[event] = REPEAT
        low = high
