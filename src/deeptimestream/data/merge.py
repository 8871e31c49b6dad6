"""Two logs as one."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.arrays import Array
from deeptimestream.data.log import EventLog
from deeptimestream.data.repeats import FRESH, REPLACED, fates
from deeptimestream.data.vocabulary import plain, positions_in
from deeptimestream.disk import keeper_for


def merge_logs(old: EventLog, new: EventLog) -> EventLog:
    """The old events, then all the new ones, which replace any of the same user, item and time.

    An attribute keeps its old value, where it had one.
    """
    return merge_with_news(old, new)[0]


def merge_with_news(old: EventLog, new: EventLog) -> tuple[EventLog, Array]:
    """`merge_logs`, and which of its events `old` lacked, or had with another label."""
    keep, logs = keeper_for(len(old) + len(new)), (old, new)
    user_ids, users, user_attributes = _merge_entities(
        (old.user_ids, new.user_ids), (old.user_attributes, new.user_attributes)
    )
    item_ids, items, item_attributes = _merge_entities(
        (old.item_ids, new.item_ids), (old.item_attributes, new.item_attributes)
    )
    labelled = old.label is not None and new.label is not None

    def columns(side: int, rows: Array | slice) -> list[Array]:
        log = logs[side]
        label = [log.label[rows]] if labelled and log.label is not None else []
        return [users[side][log.user[rows]], items[side][log.item[rows]], log.time[rows], *label]

    since = new.time.min(initial=np.iinfo(np.int64).max)
    recent = keep.where(lambda time: time >= since, old.time)
    kept = np.ones(len(old), dtype=bool), np.ones(len(new), dtype=bool)
    fresh = kept[1]
    if len(recent):
        rivals = [(0, recent[block]) for block in keep.blocks(len(recent))]
        rows = (columns(*piece) for piece in rivals + [(1, b) for b in keep.blocks(len(new))])
        fate = fates(keep.join(rows), [len(recent), len(new)], keep)
        kept[0][recent], fresh = fate[: len(recent)] != REPLACED, fate[len(recent) :] == FRESH
    news = np.concatenate([np.zeros(kept[0].sum(), dtype=bool), fresh])

    pieces = [(side, block) for side in (0, 1) for block in keep.blocks(len(logs[side]))]
    user, item, time, *label = keep.join(
        [column[kept[side][block]] for column in columns(side, block)] for side, block in pieces
    )

    def context() -> Iterator[pa.RecordBatch]:
        for side, block in pieces:
            cells = {name: plain(logs[side].context[name][block]) for name in old.schema.context}
            yield pa.record_batch(cells).filter(kept[side][block])

    layout = pa.schema({name: plain(old.context[name][:0]).type for name in old.schema.context})
    merged = EventLog(
        user_ids=user_ids,
        item_ids=item_ids,
        user=user,
        item=item,
        time=time,
        label=label[0] if labelled else None,
        context=keep.table(layout, context()) if old.schema.context else pa.table({}),
        user_attributes=user_attributes,
        item_attributes=item_attributes,
        schema=old.schema,
    )
    return merged, news


def _merge_entities(
    ids: tuple[pa.Array, pa.Array], tables: tuple[pa.Table, pa.Table]
) -> tuple[pa.Array, list[Array], pa.Table]:
    """All the ids, where each log's own are among them, and their attributes."""
    ids = ids[0].cast(pa.string()), ids[1].cast(pa.string())
    merged = pa.concat_arrays(ids).unique().sort()
    rows = [pc.index_in(merged, value_set=own) for own in ids]
    attributes = {
        name: pc.coalesce(*(plain(t[name]).take(r) for t, r in zip(tables, rows, strict=True)))
        for name in tables[0].column_names
    }
    return merged, [positions_in(merged, own) for own in ids], pa.table(attributes)
