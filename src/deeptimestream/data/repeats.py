"""Events that several files hold. One file speaks for each user, item and time."""

from collections.abc import Sequence

import numpy as np

from deeptimestream.arrays import Array, Keep, changes, frozen, offsets_of
from deeptimestream.ops.cpu.search import bisect
from deeptimestream.ops.cpu.simd import kernel

FRESH, REPEAT, REPLACED = range(3)  # a repeat replaces an event that had its label too


def fates(
    columns: Sequence[Array], sizes: Sequence[int], keep: Keep, clicks_stand: bool = False
) -> Array:
    """For the user, item, time and any label of events from files of these sizes, end to end.

    The last file speaks, or if `clicks_stand`, the last that has a click.
    """
    user, item, time, *label = columns
    order, is_first = keep.order(user, time, item), np.zeros(len(user), dtype=bool)
    for column in (user, item, time):  # one at a time, as each is read at random
        for block in keep.blocks(len(order)):
            before = min(block.start, 1)
            is_first[block] |= changes(column[order[block.start - before : block.stop]])[before:]
    fate, starts = np.zeros(len(order), dtype=np.int8), offsets_of(np.array(sizes))
    labels = frozen(label[0] if label else np.zeros_like(fate), np.int8)
    _decide(frozen(order, order.dtype), is_first, labels, starts, clicks_stand, fate)
    return fate


@kernel
def _decide(
    order: Array, is_first: Array, label: Array, starts: Array, clicks_stand: bool, fate: Array
) -> None:
    low = 0
    for high in range(1, len(order) + 1):
        if high < len(order) and not is_first[high]:
            continue
        # The sort is stable, so the events of one user, item and time are in file order.
        events, low = order[low:high], high
        chosen = events[-1]
        for event in events:
            if clicks_stand and label[event]:
                chosen = event
        file, labels_replaced = bisect(starts, chosen + 1, 0, len(starts)) - 1, 0  # a bit for each
        for event in events:
            if not starts[file] <= event < starts[file + 1]:
                fate[event] = REPLACED
                labels_replaced |= 1 << label[event]
            elif labels_replaced >> label[event] & 1:
                fate[event] = REPEAT
