"""Several logs as one. An attribute keeps the first value that it is given."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.arrays import Array
from deeptimestream.data.log import EventLog
from deeptimestream.data.repeats import FRESH, REPLACED, fates
from deeptimestream.data.vocabulary import plain, positions_in
from deeptimestream.disk import keeper_for


def merge_logs(old: EventLog, new: EventLog) -> EventLog:
    """The old events, then all the new ones, which replace any of the same user, item and time."""
    return merge_with_news(old, new)[0]


def merge_with_news(old: EventLog, new: EventLog) -> tuple[EventLog, Array]:
    """`merge_logs`, and which of its events `old` lacked, or had with another label."""
    stack = _Stack([old, new])
    since = new.time.min(initial=np.iinfo(np.int64).max)
    recent = stack.keep.where(lambda time: time >= since, old.time)
    kept, fresh = np.ones(len(old), dtype=bool), np.ones(len(new), dtype=bool)
    if len(recent):
        rivals = [stack.columns_of(0, recent), stack.columns_of(1)]
        fate = fates(stack.keep.join(chain(*rivals)), [len(recent), len(new)], stack.keep)
        kept[recent], fresh = fate[: len(recent)] != REPLACED, fate[len(recent) :] == FRESH
    news = np.concatenate([np.zeros(kept.sum(), dtype=bool), fresh])
    return stack.log([kept, np.ones(len(new), dtype=bool)]), news


def merge_overlapping(logs: Sequence[EventLog], sizes: Sequence[int]) -> EventLog:
    """Logs that hold, end to end, files of these sizes. An event in several files counts once.

    It is taken from the last file that has it as a click, or else from the last that has it.
    """
    if len(sizes) == 1:
        return logs[0]
    stack = _Stack(logs)
    columns = stack.keep.join(chain(*map(stack.columns_of, range(len(logs)))))
    kept = fates(columns, sizes, stack.keep, clicks_stand=True) != REPLACED
    merged = stack.log(np.split(kept, np.cumsum([len(log) for log in logs[:-1]], dtype=int)))
    repeats = len(kept) - len(merged) + sum(log.schema.repeated_rows for log in logs)
    return replace(merged, schema=merged.schema.model_copy(update={"repeated_rows": repeats}))


class _Stack:
    """Logs with their users and items under one numbering."""

    def __init__(self, logs: Sequence[EventLog]) -> None:
        self._logs, self.keep = logs, keeper_for(sum(map(len, logs)))
        self._user_ids, self._users, self._user_attributes = _merge_entities(
            [log.user_ids for log in logs], [log.user_attributes for log in logs]
        )
        self._item_ids, self._items, self._item_attributes = _merge_entities(
            [log.item_ids for log in logs], [log.item_attributes for log in logs]
        )

    def columns_of(self, number: int, rows: Array | None = None) -> Iterator[list[Array]]:
        """The user, item, time and any label of one log's `rows`, a block at a time."""
        log, users, items = self._logs[number], self._users[number], self._items[number]
        for block in self.keep.blocks(len(log if rows is None else rows)):
            at = block if rows is None else rows[block]
            label = [] if log.label is None else [log.label[at]]
            yield [users[log.user[at]], items[log.item[at]], log.time[at], *label]

    def log(self, kept: Sequence[Array]) -> EventLog:
        """The events that each log's mask marks."""
        keep, first = self.keep, self._logs[0]
        masks = [mask[block] for mask in kept for block in keep.blocks(len(mask))]
        blocks = chain(*map(self.columns_of, range(len(kept))))
        user, item, time, *label = keep.join(
            [column[mask] for column in block] for block, mask in zip(blocks, masks, strict=True)
        )
        context = pa.table({})
        if names := first.schema.context:
            tables = (log.context[block] for log in self._logs for block in keep.blocks(len(log)))
            batches = (
                pa.record_batch({name: plain(table[name]) for name in names}).filter(mask)
                for table, mask in zip(tables, masks, strict=True)
            )
            layout = pa.schema({name: plain(first.context[name][:0]).type for name in names})
            context = keep.table(layout, batches)
        return EventLog(
            user_ids=self._user_ids,
            item_ids=self._item_ids,
            user=user,
            item=item,
            time=time,
            label=label[0] if label else None,
            context=context,
            user_attributes=self._user_attributes,
            item_attributes=self._item_attributes,
            schema=first.schema,
        )


def _merge_entities(
    ids: Sequence[pa.Array], tables: Sequence[pa.Table]
) -> tuple[pa.Array, list[Array], pa.Table]:
    """All the ids, where each log's own are among them, and their attributes."""
    ids = [own.cast(pa.string()) for own in ids]
    merged = pa.concat_arrays(ids).unique().sort()
    places, attributes = [positions_in(merged, own) for own in ids], dict[str, pa.Array]()
    for table, place in zip(tables, places, strict=True):
        rows = np.full(len(merged), -1)
        rows[place] = np.arange(len(place))
        for name in tables[0].column_names:
            own = plain(table[name]).take(pa.array(rows, mask=rows < 0))
            attributes[name] = pc.coalesce(attributes[name], own) if name in attributes else own
    return merged, places, pa.table(attributes)
