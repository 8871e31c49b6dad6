"""Live events with an `event_id`, set against those of the model's log as `merge_logs` would."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from deeptimestream.features.timelines import EventColumns
from deeptimestream.log.event_keys import NO_KEY, event_keys
from deeptimestream.log.repeats import upgraded_marks
from deeptimestream.ops.cpu.search import bisect_each
from deeptimestream.ops.cpu.simd import kernel
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.serving.ledger import Entry
from deeptimestream.storage.arrays import Array, frozen
from deeptimestream.units import DAY

_NOT_LOGGED = -1
_NEVER_VOID = 1 << 62  # other copies, which no log can outnumber


def join_to_log(
    dataset: Dataset, entries: Sequence[Entry], rows: EventColumns, counts: Array
) -> None:
    """Correct `rows` and `counts`, which are as `SegmentStore.apply` takes them, in place.

    An event that the log has keeps the log's time, and can add only its click. Logged events with
    other ids are no copies of it.
    """
    if (logged_keys := dataset.log.event_key) is None:
        return
    texts = zip(*((entry.event_id, entry.user, entry.item) for entry in entries), strict=True)
    keys = event_keys(*(pa.array(column, pa.string()) for column in texts))
    low, high = dataset.groups.find(rows.user)
    if dataset.log.anonymous is not None:  # they may be most of the log
        is_anonymous, ends = rows.user == dataset.log.anonymous, (low, high)
        near = (
            bisect_each(frozen(dataset.time, np.int64), rows.time + d, *ends) for d in (-DAY, DAY)
        )
        low, high = (np.where(is_anonymous, new, old) for new, old in zip(near, ends, strict=True))
    is_typed = bool(dataset.log.schema.types)
    types = (rows.marks, dataset.marks) if is_typed else (None, None)
    logged = logged_keys, dataset.order, dataset.item, dataset.time
    label = None if is_typed else dataset.label
    same = _join(keys, low, high, rows.item, rows.time, counts, *logged, label, *types)
    if rows.marks is not None and dataset.marks is not None:
        found = np.flatnonzero(same != _NOT_LOGGED)
        rows.marks[found] = upgraded_marks(dataset.marks[same[found]], rows.marks[found])


@kernel
def _join(
    keys: Array,
    low: Array,
    high: Array,
    item: Array,
    time: Array,
    counts: Array,
    logged_keys: Array,
    order: Array,
    logged_item: Array,
    logged_time: Array,
    label: Array | None,
    marks: Array | None,
    logged_marks: Array | None,
) -> Array:
    """Returns the logged event that each row is."""
    same = np.full(len(keys), _NOT_LOGGED)
    clicks, impressions, other_clicks, other_impressions = counts
    for row in np.flatnonzero(keys != NO_KEY):
        for event in range(low[row], high[row]):
            if logged_item[event] != item[row] or logged_keys[order[event]] == NO_KEY:
                continue
            if marks is not None and logged_marks is not None:  # noqa: SIM102
                if marks[row, 0] != logged_marks[event, 0]:
                    continue
            clicked = 1 if label is None else label[event]
            if logged_keys[order[event]] == keys[row]:
                time[row], impressions[row] = logged_time[event], 0
                clicks[row], other_clicks[row] = clicks[row] * (1 - clicked), _NEVER_VOID
                same[row] = event
                break
            if logged_time[event] == time[row]:
                other_impressions[row] += 1
                other_clicks[row] += clicked
    return same
